"""The built-in model and a HybridIndex, as LlamaIndex's embedding and vector store."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from llama_index.core.base.embeddings.base import BaseEmbedding
from llama_index.core.bridge.pydantic import PrivateAttr
from llama_index.core.schema import BaseNode, Document, QueryBundle, TextNode
from llama_index.core.vector_stores.types import (
    BasePydanticVectorStore,
    VectorStoreQuery,
    VectorStoreQueryResult,
)

from hybrid_rrf.adapters.llama_index.nodes import stored_node, to_node
from hybrid_rrf.core import pipeline
from hybrid_rrf.core.concurrency import off_loop
from hybrid_rrf.core.plan import Plan, check_required
from hybrid_rrf.errors import StoreError
from hybrid_rrf.filters.syntax import as_one, parse_filter
from hybrid_rrf.filters.tree import all_of
from hybrid_rrf.index.embedding.local_model import DEFAULT_MODEL, LocalModel
from hybrid_rrf.index.hybrid_index import HybridIndex
from hybrid_rrf.index.legs import SemanticLeg
from hybrid_rrf.index.stores.memory.store import MemoryStore
from hybrid_rrf.retriever import HybridRetriever
from hybrid_rrf.utils.arrays import as_vector, unit

_HYBRID_MODES, _LEXICAL_MODES = ("default", "hybrid", "semantic_hybrid"), ("text_search", "sparse")
# Cosines to our own vector for a query: the same model's, and that of the query's mean with
# other texts, as HyDE makes it.
_SAME_MODEL, _RELATED = 0.95, 0.7


class LocalEmbedding(BaseEmbedding):
    """all-MiniLM-L6-v2, or another fastembed model by name, run in this process."""

    model_name: str = DEFAULT_MODEL

    @property
    def local_model(self) -> LocalModel:
        """The model, which is loaded once for the whole process."""
        return LocalModel(self.model_name)

    def _get_query_embedding(self, query: str) -> list[float]:
        return list(self.local_model.queries([query])[0].tolist())

    async def _aget_query_embedding(self, query: str) -> list[float]:
        return await asyncio.to_thread(self._get_query_embedding, query)

    def _get_text_embedding(self, text: str) -> list[float]:
        return self._get_text_embeddings([text])[0]

    def _get_text_embeddings(self, texts: list[str]) -> list[list[float]]:
        return [vector.tolist() for vector in self.local_model.documents(texts)]


class HybridVectorStore(BasePydanticVectorStore):
    """What `HybridIndex.as_llama_index_vector_store()` gives. Its default mode is hybrid."""

    stores_text: bool = True

    _index: HybridIndex = PrivateAttr()
    _retriever: HybridRetriever = PrivateAttr()
    _knows_model: bool = PrivateAttr(default=False)

    def __init__(self, index: HybridIndex, **settings: Any) -> None:
        super().__init__(stores_text=True, is_embedding_query="semantic" in index.legs)
        self._index, self._retriever = index, index.as_llama_index_retriever(**settings)

    @property
    def client(self) -> HybridIndex:
        return self._index

    def add(self, nodes: Sequence[BaseNode], **options: Any) -> list[str]:
        """Upsert nodes. `options`, such as `replace_sources`, are those of `upsert`."""
        known = {name: options[name] for name in ("replace", "replace_sources") if name in options}
        self._index.upsert(nodes, progress=False, **known)
        return [node.node_id for node in nodes]

    def delete(self, ref_doc_id: str, **options: Any) -> None:
        """Remove a document's nodes, and the document itself if it was stored whole."""
        given = options.pop("filters", None)
        self.delete_nodes(None, as_one([given, {"ref_doc_id": ref_doc_id}]), **options)
        self.delete_nodes([ref_doc_id], as_one([given, {"ref_doc_id": {"$exists": False}}]))

    def delete_nodes(self, node_ids: Any = None, filters: Any = None, **unknown: Any) -> None:
        _refuse(unknown)
        self._index.delete(node_ids, self._retriever._within(node_ids, filters))

    def clear(self) -> None:
        self.delete_nodes([node.node_id for node in self.get_nodes()])

    def get_nodes(self, node_ids: list[str] | None = None, filters: Any = None) -> list[BaseNode]:
        where = all_of(self._retriever.plan.filter, parse_filter(filters))
        check_required(self._retriever.require_filter if node_ids is None else (), where)
        return list(map(stored_node, self._index.get(node_ids, where)))

    def persist(self, persist_path: str, fs: Any = None) -> None:
        """Every write is already stored, unless the index is in memory."""
        if type(self._index._store) is MemoryStore:
            raise StoreError(
                "This HybridIndex is in memory, so persist() cannot save its chunks. Give it a "
                'folder, or copy it to one: index.copy_to(HybridIndex("folder")).'
            )

    def query(self, query: VectorStoreQuery, **unknown: Any) -> VectorStoreQueryResult:
        _refuse(unknown)
        documents = {"ref_doc_id": {"$in": query.doc_ids}} if query.doc_ids else None
        where = all_of(parse_filter(query.filters), parse_filter(documents))
        text = query.query_str or ""
        bundle = QueryBundle(text, embedding=self._vector_for(query))
        plan, k = self._plan_for(query), query.similarity_top_k
        hits = pipeline.search(plan, text, k, where, bundle=bundle)
        # Other stores give a whole document back as a TextNode, and `NodeWithScore.text` needs one.
        found = (to_node(hit).node for hit in hits)
        nodes = [TextNode.from_dict(n.to_dict()) if isinstance(n, Document) else n for n in found]
        return VectorStoreQueryResult(nodes, [hit.score for hit in hits], [hit.id for hit in hits])

    # LlamaIndex's own async methods would block the event loop.

    async def async_add(self, nodes: Sequence[BaseNode], **options: Any) -> list[str]:
        return await asyncio.to_thread(self.add, nodes, **options)

    async def adelete(self, ref_doc_id: str, **options: Any) -> None:
        await asyncio.to_thread(self.delete, ref_doc_id, **options)

    async def aquery(self, query: VectorStoreQuery, **unknown: Any) -> VectorStoreQueryResult:
        async with self._retriever._turn():
            return await off_loop(partial(self.query, query, **unknown))

    def _plan_for(self, query: VectorStoreQuery) -> Plan:
        modes, plan = (*_HYBRID_MODES, *_LEXICAL_MODES), self._retriever.plan
        if query.mode not in modes:
            raise ValueError(f"The query mode {query.mode} is not one of {modes}.")
        if query.node_ids:  # as a retriever that names no nodes passes []
            plan = Plan(self._index._subset(query.node_ids).legs, plan.options)
        alpha = 0 if query.mode in _LEXICAL_MODES else query.alpha
        if alpha is None or "semantic" not in plan.legs:
            return plan
        return plan.with_settings(replace(plan.settings, weights=[1 - alpha, alpha]))

    def _vector_for(self, query: VectorStoreQuery) -> list[float] | None:
        """The caller's vector, unless its `embed_model` is another model than the index's."""
        given, leg = query.query_embedding, self._index.legs.get("semantic")
        if given is None or self._knows_model or not query.query_str:
            return given
        if not (isinstance(leg, SemanticLeg) and leg.model_check.enabled):
            return given
        ours, theirs = unit(leg.embed(query.query_str)), unit(as_vector(given, "the query"))
        cosine = ours @ theirs if len(ours) == len(theirs) else 0
        self._knows_model = bool(cosine >= _SAME_MODEL)
        return given if cosine >= _RELATED else list(ours.tolist())


def _refuse(unknown: dict[str, Any]) -> None:
    if unknown:  # they may be meant as a restriction
        raise TypeError(f"Unknown vector_store_kwargs {sorted(unknown)}. Use filters=.")
