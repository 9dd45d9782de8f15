"""LlamaIndex's `VectorIndexRetriever`, over any store."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from llama_index.core.indices.vector_store.retrievers import VectorIndexRetriever
from llama_index.core.schema import QueryBundle
from llama_index.core.vector_stores import FilterOperator, MetadataFilter, MetadataFilters

from hybrid_rrf.adapters.bm25 import LlamaBM25Leg
from hybrid_rrf.adapters.known import Kind, kind_of
from hybrid_rrf.adapters.llama_index.retrievers import LlamaIndexLeg
from hybrid_rrf.adapters.restrictions import read_filter
from hybrid_rrf.adapters.retriever import Adapt
from hybrid_rrf.adapters.vector import BackendLeg, StoreRetrieverLeg, VectorSearch
from hybrid_rrf.backends.protocol import Assisting
from hybrid_rrf.backends.pushdown import plain_equalities
from hybrid_rrf.backends.registry import backend_for_leg
from hybrid_rrf.backends.search import Diversity
from hybrid_rrf.core.chunks import Chunk, to_chunk
from hybrid_rrf.core.legs import Leg, OpaqueFilter, Ranking, Request, Restriction
from hybrid_rrf.utils.introspection import altered, memo


def leg_for(retriever: Any, adapt: Adapt) -> Leg:
    """Every retriever can be a leg."""
    if isinstance(retriever, VectorIndexRetriever):
        leg = StoreLeg(retriever, adapt)
        backend = backend_for_leg(leg.store, retriever._index)
        return BackendLeg(leg, backend) if backend else leg
    if kind_of(retriever) is Kind.BM25 and not retriever.object_map:  # which resolves its nodes
        return LlamaBM25Leg(retriever)
    return LlamaIndexLeg(retriever, adapt)


class StoreLeg(LlamaIndexLeg, StoreRetrieverLeg):
    """Without a backend, the store is sent the plain part of the filter."""

    def __init__(self, retriever: Any, adapt: Adapt) -> None:
        super().__init__(retriever, adapt)
        self.store = retriever._vector_store

    def get(self, ids: Sequence[str]) -> Iterable[Chunk]:
        if self.store.stores_text:
            return map(to_chunk, self.store.get_nodes(node_ids=list(ids)))
        nodes = (self.retriever._docstore.get_document(id_, raise_error=False) for id_ in ids)
        return map(to_chunk, filter(None, nodes))

    def search(self, request: Request) -> Ranking:
        own = self.retriever._filters
        plain = [
            MetadataFilter(key=key, value=values, operator=FilterOperator.IN)
            if len(values) > 1
            else MetadataFilter(key=key, value=values[0])
            for key, values in plain_equalities(request.filter)
        ]
        if plain and (own is None or own.condition in (None, "and")):
            filters = MetadataFilters(filters=[*(own.filters if own else ()), *plain])
            # A store may refuse filters, or find nothing because it does not look into lists.
            with suppress(ValueError, NotImplementedError):
                ranking = self.search_with(altered(self.retriever, _filters=filters), request)
                if ranking.ids:
                    return ranking
        return super().search(request)

    def bundle_for(self, request: Request) -> QueryBundle:
        bundle, retriever = super().bundle_for(request), self.retriever
        if self.kind and retriever._needs_embedding() and bundle.embedding_strs:
            bundle.embedding = request.vector(retriever._embed_model.get_query_embedding).tolist()
        return bundle

    def own_filters(self) -> list[Restriction]:
        listed = [OpaqueFilter(f"a list of {name}") for name in _listed_ids(self.retriever)]
        return super().own_filters() + listed

    def describe(self) -> VectorSearch:
        retriever, given = self.retriever, self.retriever._kwargs
        mode, top_k = retriever._vector_store_query_mode, retriever._similarity_top_k
        # Beside a store that keeps text, the index holds only nodes that are more than text.
        resolves = self.store.stores_text and retriever._index.index_struct.nodes_dict
        is_plain = (
            self.kind and mode in ("default", "mmr") and not (resolves or retriever.object_map)
        )
        count = given.get("mmr_prefetch_k") or max(given.get("mmr_prefetch_factor", 4) * top_k, 20)
        mmr = Diversity(int(count), given.get("mmr_threshold", 0.5)) if mode == "mmr" else None
        embed = retriever._embed_model.get_query_embedding if is_plain else None
        return VectorSearch(given | _listed_ids(retriever), embed, mmr)

    def search_through(self, backend: Assisting, request: Request) -> Ranking:
        retriever, arguments = self.retriever, dict(backend.search_arguments(request.filter))
        # A store drops MetadataFilters beside a filter in its own dialect, so we must know them.
        unread = any(isinstance(r, OpaqueFilter) for r in read_filter(retriever._filters))
        if unread or arguments == backend.arguments:
            return self.search(request)
        changes = {f"_{n}": arguments.pop(n) for n in ("node_ids", "doc_ids") if n in arguments}
        changes["_filters"] = None  # they are part of the request's filter
        copy = altered(retriever, _kwargs=retriever._kwargs | arguments, **changes)
        return self.search_with(copy, request)


def _listed_ids(retriever: Any) -> dict[str, list[str]]:
    """The lists of ids that restrict a retriever. `as_retriever` lists every node of the index."""
    listed = {"doc_ids": retriever._doc_ids} if retriever._doc_ids else {}
    node_ids, indexed = retriever._node_ids, retriever._index.index_struct.nodes_dict
    if node_ids is None or (not node_ids and retriever._vector_store.stores_text):
        return listed
    known, state = memo(retriever._index), (id(node_ids), len(node_ids), len(indexed))
    if (verdict := known.get("lists every node")) is None or verdict[0] != state:
        complete = bool(indexed) and set(node_ids).issuperset(indexed.values())
        verdict = known["lists every node"] = state, complete, node_ids
    return listed if verdict[1] or not (node_ids or indexed) else listed | {"node_ids": node_ids}
