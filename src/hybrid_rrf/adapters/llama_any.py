"""Any LlamaIndex retriever: ask for more where we can, and filter what comes back."""

from dataclasses import replace
from typing import Any

from llama_index.core.schema import QueryBundle

from hybrid_rrf.adapters.depth import ranking_of
from hybrid_rrf.adapters.general import GeneralLeg
from hybrid_rrf.core.concurrency import called_from_async, once, wait_for
from hybrid_rrf.core.legs import Leg, OpaqueFilter, Ranking, Request, Restriction
from hybrid_rrf.utils.introspection import is_stock


class LlamaIndexLeg(GeneralLeg):
    """Calls the retriever as LlamaIndex would."""

    def __init__(self, retriever: Any) -> None:
        super().__init__(retriever)
        # The inherited async methods block the loop, so those retrievers run on our thread.
        store = getattr(retriever, "_vector_store", None)
        self._has_async = not (
            is_stock(retriever, "llama_index.core.base.", "_aretrieve")
            or is_stock(store, "llama_index.core.vector_stores.types", "aquery")
        )

    def ask(self, retriever: Any, request: Request, count: int) -> Ranking:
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


def adapt(retriever: Any) -> Leg:
    """Every retriever can be a leg."""
    return LlamaIndexLeg(retriever)
