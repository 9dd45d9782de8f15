"""Any LlamaIndex retriever: ask for more where we can, and filter what comes back."""

from dataclasses import replace
from typing import Any

from llama_index.core.schema import QueryBundle

from hybrid_rrf.adapters.inspection import OwnFilters, is_stock
from hybrid_rrf.adapters.unknown import UnknownLeg
from hybrid_rrf.core.legs import Leg, OpaqueFilter, Ranking, Request


class LlamaIndexLeg(UnknownLeg):
    """Calls the retriever as LlamaIndex would."""

    traced_by: str | None = "llama_index"

    def __init__(self, retriever: Any) -> None:
        super().__init__(retriever)
        # The inherited async methods block the loop, so those retrievers run on our thread.
        self.has_async = not is_stock(retriever, "llama_index.core.base.", "_aretrieve")
        store = getattr(retriever, "_vector_store", None)
        if is_stock(store, "llama_index.core.vector_stores.types", "aquery"):
            self.has_async = False

    def search(self, request: Request) -> Ranking:
        bundle = bundle_of(request)
        return self.filter_afterwards(
            lambda count: self.ask(self.deepened(count), bundle, request), request
        )

    def own_filters(self) -> OwnFilters:
        masked = getattr(self.retriever, "corpus_weight_mask", None)
        return super().own_filters() + ([OpaqueFilter("a mask over its corpus")] if masked else [])

    def ask(self, retriever: Any, bundle: QueryBundle, request: Request) -> Ranking:
        """Call a retriever."""
        if request.loop is not None and self.has_async:
            nodes = request.wait_for(retriever.aretrieve(bundle))
        else:
            nodes = retriever.retrieve(bundle)
        ids, scores = [node.node.id_ for node in nodes], [node.score for node in nodes]
        if None in scores:
            return Ranking.lazy(ids, nodes)
        return Ranking.lazy(ids, nodes, scores, "similarity")


def bundle_of(request: Request) -> QueryBundle:
    """A bundle for one leg alone: a vector retriever writes its model's embedding into it."""
    return QueryBundle(request.query) if request.bundle is None else replace(request.bundle)


def adapt(retriever: Any) -> Leg:
    """Every retriever can be a leg."""
    return LlamaIndexLeg(retriever)
