"""Any LlamaIndex retriever as a leg, and its `VectorIndexRetriever` over any store."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import repeat
from typing import Any

from llama_index.core.base.base_retriever import BaseRetriever
from llama_index.core.indices.vector_store.retrievers import VectorIndexRetriever
from llama_index.core.schema import NodeWithScore, QueryBundle
from llama_index.core.vector_stores import FilterOperator, MetadataFilter, MetadataFilters
from llama_index.core.vector_stores.types import BasePydanticVectorStore

from hybrid_rrf.adapters.bm25 import LlamaBM25Leg
from hybrid_rrf.adapters.known import Kind, kind_of
from hybrid_rrf.adapters.llama_index.nodes import stored_node
from hybrid_rrf.adapters.restrictions import RewrittenLeg, read_filter
from hybrid_rrf.adapters.retriever import Adapt, RetrieverLeg, ranking_of
from hybrid_rrf.adapters.vector import BackendLeg, StoreRetrieverLeg, VectorSearch
from hybrid_rrf.backends.protocol import Assisting
from hybrid_rrf.backends.pushdown import plain_equalities
from hybrid_rrf.backends.registry import backend_for_leg
from hybrid_rrf.backends.search import Diversity
from hybrid_rrf.core.chunks import Chunk, to_chunk
from hybrid_rrf.core.concurrency import called_from_async, off_loop, once, wait_for
from hybrid_rrf.core.legs import Leg, OpaqueFilter, Ranking, Request, Restriction
from hybrid_rrf.utils.introspection import altered, definer, memo


def leg_for(retriever: Any, adapt: Adapt) -> Leg:
    """Every retriever can be a leg."""
    if isinstance(retriever, VectorIndexRetriever):
        leg = StoreLeg(retriever, adapt)
        backend = backend_for_leg(leg.store, retriever._index)
        return BackendLeg(leg, backend) if backend else leg
    if kind_of(retriever) is Kind.BM25 and not retriever.object_map:  # which resolves its nodes
        return LlamaBM25Leg(retriever)
    return LlamaIndexLeg(retriever, adapt)


class LlamaIndexLeg(RetrieverLeg):
    """Calls the retriever as LlamaIndex would."""

    def __init__(self, retriever: Any, adapt: Adapt) -> None:
        super().__init__(retriever, adapt)
        self.rewritten = self._rewritten if self.kind is Kind.SELF_QUERY else None
        # The inherited async methods block the loop, so those retrievers run on our thread.
        store = getattr(retriever, "_vector_store", None)
        self._has_async = definer(retriever, "_aretrieve") is not BaseRetriever
        self._has_async &= definer(store, "aquery") is not BasePydanticVectorStore

    def stand_in(self, part: Any, request: Request, answers: list[Ranking]) -> Any:
        return _StandIn(self.leg_of(part), request, answers)

    def _rewritten(self, query: str) -> Leg:
        spec = self.retriever.generate_retrieval_spec(QueryBundle(query))
        retriever, bundle = self.retriever._build_retriever_from_spec(spec)
        return RewrittenLeg(self, self.adapt(retriever), bundle.query_str)

    def ask(self, retriever: Any, request: Request, count: int | None) -> Ranking:
        bundle = once((self, request.query), lambda: self.bundle_for(request))
        if self._has_async and called_from_async():
            return ranking_of(wait_for(retriever.aretrieve(bundle)))
        return ranking_of(retriever.retrieve(bundle))

    def bundle_for(self, request: Request) -> QueryBundle:
        """A bundle for this leg alone: a vector retriever writes its model's embedding into it."""
        if request.bundle is None:
            return QueryBundle(request.query)
        bundle: QueryBundle = replace(request.bundle, query_str=request.query)
        return bundle

    def own_filters(self) -> list[Restriction]:
        masked = getattr(self.retriever, "corpus_weight_mask", None)
        return super().own_filters() + ([OpaqueFilter("a mask over its corpus")] if masked else [])


class _StandIn(BaseRetriever):
    def __init__(self, leg: Leg, request: Request, answers: list[Ranking]) -> None:
        super().__init__()
        self._leg, self._request, self._answers = leg, request, answers

    def _retrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        request = replace(self._request, query=query_bundle.query_str, bundle=query_bundle)
        ranking = self._leg.search(request).passing(request.filter).first(request.depth)
        self._answers.append(ranking)
        hits = zip(ranking.chunks(), ranking.scores or repeat(None), strict=False)
        return [NodeWithScore(node=stored_node(hit), score=score) for hit, score in hits if hit]

    async def _aretrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        return await off_loop(partial(self._retrieve, query_bundle))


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
        sent = Ranking.of([])
        if plain and (own is None or own.condition in (None, "and")):
            filters = MetadataFilters(filters=[*(own.filters if own else ()), *plain])
            with suppress(ValueError, NotImplementedError):  # a store may refuse filters
                sent = self.search_with(altered(self.retriever, _filters=filters), request)
        if sent.ids and getattr(self.store, "flat_metadata", False):
            return sent
        # A store that holds lists may not look into them, so it is also searched with no filter.
        # If it gave enough hits, that search is widened only once a list has come up.
        is_full = len(sent.ids) >= request.depth
        unsent = super().search(replace(request, filter=None) if is_full else request)
        values = (hit.metadata.get(f.key) for hit in unsent.chunks() if hit for f in plain)
        if is_full and any(isinstance(value, list) for value in values):
            unsent = super().search(request)
        kept = unsent.passing(request.filter)
        if sent.ids and set(kept.ids) <= set(sent.ids):
            return sent
        rest = sent.those(id_ not in kept.ids for id_ in sent.ids)  # which lie further away
        ids, hits = [*kept.ids, *rest.ids], [*kept.hits, *rest.hits]
        scores = kept.scores and [*kept.scores, *(rest.scores or ())]
        return replace(kept, ids=ids, hits=hits, scores=scores)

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
        is_plain = mode in ("default", "mmr") and not (resolves or retriever.object_map)
        count = given.get("mmr_prefetch_k") or max(given.get("mmr_prefetch_factor", 4) * top_k, 20)
        mmr = Diversity(int(count), given.get("mmr_threshold", 0.5)) if mode == "mmr" else None
        embed = retriever._embed_model.get_query_embedding if self.kind and is_plain else None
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
