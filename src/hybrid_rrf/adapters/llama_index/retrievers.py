"""Any LlamaIndex retriever as a leg."""

from dataclasses import replace
from functools import partial
from itertools import repeat
from typing import Any

from llama_index.core.base.base_retriever import BaseRetriever
from llama_index.core.schema import NodeWithScore, QueryBundle
from llama_index.core.vector_stores.types import BasePydanticVectorStore

from hybrid_rrf.adapters.depth import ranking_of
from hybrid_rrf.adapters.llama_index.nodes import stored_node
from hybrid_rrf.adapters.retriever import Adapt, RetrieverLeg
from hybrid_rrf.core.concurrency import called_from_async, off_loop, once, wait_for
from hybrid_rrf.core.legs import Leg, OpaqueFilter, Ranking, Request, Restriction
from hybrid_rrf.utils.introspection import definer


class LlamaIndexLeg(RetrieverLeg):
    """Calls the retriever as LlamaIndex would."""

    def __init__(self, retriever: Any, adapt: Adapt) -> None:
        super().__init__(retriever, adapt)
        # The inherited async methods block the loop, so those retrievers run on our thread.
        store = getattr(retriever, "_vector_store", None)
        self._has_async = definer(retriever, "_aretrieve") is not BaseRetriever
        self._has_async &= definer(store, "aquery") is not BasePydanticVectorStore

    def stand_in(self, part: Any, request: Request, answers: list[Ranking]) -> Any:
        return _StandIn(self.leg_of(part), request, answers)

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
        return [
            NodeWithScore(node=stored_node(chunk), score=score) for chunk, score in hits if chunk
        ]

    async def _aretrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        return await off_loop(partial(self._retrieve, query_bundle))
