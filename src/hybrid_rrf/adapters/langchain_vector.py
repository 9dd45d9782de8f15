"""LangChain's `VectorStoreRetriever` over Chroma or `InMemoryVectorStore`."""

from collections.abc import Iterable, Sequence
from typing import Any

from langchain_core.vectorstores import InMemoryVectorStore, VectorStoreRetriever

from hybrid_rrf.adapters.inspection import altered, is_stock, is_within
from hybrid_rrf.adapters.langchain_any import LangChainLeg
from hybrid_rrf.chroma.reader import ChromaReader, scan
from hybrid_rrf.chroma.where import both, to_where
from hybrid_rrf.core.chunks import Chunk, is_a, to_chunk
from hybrid_rrf.core.legs import Leg, Ranking, Request, widen

_SEARCHES = ("similarity_search", "similarity_search_with_score")


class _VectorLeg(LangChainLeg):
    """Goes straight to the store for a plain search, which alone gives scores."""

    def __init__(self, retriever: VectorStoreRetriever, module: str) -> None:
        super().__init__(retriever)
        self.has_async = False  # both stores only pretend to be async
        self.store: Any = retriever.vectorstore
        self._stock = is_stock(self.store, module, *_SEARCHES) and self.store.embeddings is not None
        self._stock &= is_stock(retriever, "langchain_core.", "invoke", "_get_relevant_documents")
        self.traced_by = None if self._is_direct() else "langchain"

    def _is_direct(self) -> bool:
        plain = self.retriever.search_kwargs.keys() <= {"k", "filter"}
        return self._stock and plain and self.retriever.search_type == "similarity"

    def _vector(self, request: Request) -> Any:
        given = request.embedding
        return self.store.embeddings.embed_query(request.query) if given is None else given

    def _ask_with(self, native_filter: Any, count: int, request: Request) -> Ranking:
        retriever = self.deepened(count)
        arguments = retriever.search_kwargs | {"filter": native_filter}
        return self.ask(altered(retriever, search_kwargs=arguments), request)


class ChromaLeg(_VectorLeg):
    """Pushes down as much of the filter as Chroma can evaluate."""

    def search(self, request: Request) -> Ranking:
        own = self.retriever.search_kwargs.get("filter")
        where = both(None if is_within(own, request.filter) else own, to_where(request.filter))
        if self._is_direct():
            return ChromaReader(self.store._collection).nearest(
                self._vector(request), where, request
            )
        return widen(lambda count: self._ask_with(where, count, request), request)

    def scan(self, names: Sequence[str] | None) -> Iterable[Chunk]:
        return scan(self.store._collection)


class InMemoryLeg(_VectorLeg):
    """The store takes a function as its filter, so it runs our evaluator itself."""

    def search(self, request: Request) -> Ranking:
        own, where = self.retriever.search_kwargs.get("filter"), request.filter

        def passes(document: Any) -> bool:
            return (own is None or own(document)) and (
                not where or where.matches(document.metadata)
            )

        if not self._is_direct():
            return self._ask_with(passes, request.depth, request)
        found = self.store.similarity_search_with_score_by_vector(
            self._vector(request), request.depth, filter=passes if own or where else None
        )
        chunks, scores = [to_chunk(d) for d, _ in found], [score for _, score in found]
        return Ranking.of(chunks, scores, score_kind="cosine")

    def scan(self, names: Sequence[str] | None) -> Iterable[Chunk]:
        return [Chunk(row["id"], row["text"], row["metadata"]) for row in self.store.store.values()]


def adapt(retriever: Any) -> Leg | None:
    """Vector store retrievers over the stores whose filters we can speak."""
    if isinstance(retriever, VectorStoreRetriever):
        if isinstance(retriever.vectorstore, InMemoryVectorStore):
            return InMemoryLeg(retriever, "langchain_core.")
        if is_a(retriever.vectorstore, "langchain_chroma.vectorstores", "Chroma"):
            return ChromaLeg(retriever, "langchain_chroma.")
    return None
