"""The built-in model and a HybridIndex, as LangChain's embeddings and vector store."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, Self

from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings
from langchain_core.vectorstores import VectorStore, VectorStoreRetriever

from hybrid_rrf.adapters.langchain.runnables import to_documents
from hybrid_rrf.core import pipeline
from hybrid_rrf.core.identity import to_new_chunk, with_ids
from hybrid_rrf.filters.syntax import as_one
from hybrid_rrf.index.embedding.local_model import DEFAULT_MODEL, LocalModel
from hybrid_rrf.index.hybrid_index import HybridIndex
from hybrid_rrf.langchain.binding import Narrowing

_PARENT_KEY = "doc_id"  # where ParentDocumentRetriever and MultiVectorRetriever note the parent


class LocalEmbeddings(Embeddings):
    """all-MiniLM-L6-v2, or another fastembed model by name, run in this process."""

    def __init__(self, model_name: str = DEFAULT_MODEL) -> None:
        self.local_model = LocalModel(model_name)

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        return [vector.tolist() for vector in self.local_model.documents(texts)]

    def embed_query(self, text: str) -> list[float]:
        return list(self.local_model.queries([text])[0].tolist())


class HybridStoreRetriever(Narrowing, VectorStoreRetriever):
    """In LangChain's own class, a call's filter would take the place of the retriever's."""

    def invoke(self, input: str, config: Any = None, **kwargs: Any) -> list[Document]:
        return super().invoke(input, config, **self._narrowed(kwargs))

    async def ainvoke(self, input: str, config: Any = None, **kwargs: Any) -> list[Document]:
        return await super().ainvoke(input, config, **self._narrowed(kwargs))

    def _narrowed(self, given: dict[str, Any]) -> dict[str, Any]:
        return given | {"filter": as_one([self.search_kwargs.get("filter"), given.get("filter")])}


class HybridVectorStore(VectorStore):
    """What `HybridIndex.as_vector_store()` gives. Its similarity search is the fused one."""

    def __init__(self, index: HybridIndex, **settings: Any) -> None:
        self.index, self._retriever = index, index.as_retriever(**settings)

    @classmethod
    def from_texts(
        cls,
        texts: list[str],
        embedding: Any,
        metadatas: list[dict[str, Any]] | None = None,
        *,
        ids: list[str] | None = None,
        **options: Any,
    ) -> Self:
        """A store over a new index. `options`, such as `path`, are those of `HybridIndex`."""
        store = cls(HybridIndex(embedding=embedding, **options))
        store.add_texts(texts, metadatas, ids=ids)
        return store

    def add_documents(
        self, documents: list[Document], ids: Sequence[str | None] | None = None, **options: Any
    ) -> list[str]:
        """Upsert documents. `options`, such as `replace_sources`, are those of `upsert`."""
        options.pop("batch_size", None)  # LangChain's indexing API passes it; we write once
        chunks = list(map(to_new_chunk, documents))
        if ids is not None:
            if len(ids) != len(chunks):
                raise ValueError(f"{len(ids)} ids came with {len(chunks)} documents.")
            chunks = [replace(c, id=id_ or None) for c, id_ in zip(chunks, ids, strict=True)]
        # A child's source is its parent: two parents from one file may share a sentence.
        keys = self.index.settings.place_keys
        named = list(with_ids(chunks, replace(keys, source=(_PARENT_KEY, *keys.source))))
        self.index.upsert(named, **options)
        return [str(chunk.id) for chunk in named]

    def as_retriever(self, **arguments: Any) -> VectorStoreRetriever:
        """LangChain's own would drop what belongs in `search_kwargs`, such as `filter=`."""
        fields = {n: arguments.pop(n) for n in VectorStoreRetriever.model_fields if n in arguments}
        given = fields.get("search_kwargs", {})
        if where := as_one([given.get("filter"), arguments.pop("filter", None)]):
            arguments["filter"] = where
        defaults: dict[str, Any] = {"vectorstore": self, "tags": self._get_retriever_tags()}
        return HybridStoreRetriever(**defaults | fields | {"search_kwargs": given | arguments})

    def delete(self, ids: list[str] | None = None, **options: Any) -> bool:
        """Remove the chunks that have one of the ids and pass `filter=`."""
        self.index.delete(ids, self._retriever._within(ids, options.pop("filter", None)), **options)
        return True

    def get_by_ids(self, ids: Sequence[str], /) -> list[Document]:
        return to_documents(self.index.get(ids, self._retriever.plan.filter))

    def similarity_search(self, query: str, k: int = 4, **options: Any) -> list[Document]:
        return [document for document, _ in self.similarity_search_with_score(query, k, **options)]

    def similarity_search_with_score(
        self, query: str, k: int = 4, filter: Any = None
    ) -> list[tuple[Document, float]]:
        """The best documents with their fused scores. Higher is better."""
        documents = self._retriever.invoke(query, k=k, filter=filter)
        return [(document, document.metadata["rrf_score"]) for document in documents]

    def similarity_search_by_vector(
        self, embedding: list[float], k: int = 4, **options: Any
    ) -> list[Document]:
        """The nearest documents. With no words to match, the semantic leg answers alone."""
        bundle = SimpleNamespace(embedding=embedding)
        return to_documents(pipeline.search(self._retriever.plan, "", k, bundle=bundle, **options))

    def _select_relevance_score_fn(self) -> Callable[[float], float]:
        raise NotImplementedError(
            "A fused score ranks, and is no relevance from 0 to 1. To drop weak hits, use "
            'index.as_vector_store(min_score={"semantic": 0.3}).'
        )
