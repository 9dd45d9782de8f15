"""A HybridRRFRetriever of either framework, as a leg of another."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from hybrid_rrf.core.capabilities import Refreshes, Scans, offering
from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.core.legs import Leg, Ranking, Request, Restriction
from hybrid_rrf.core.pipeline import search
from hybrid_rrf.filters.syntax import parse_filter
from hybrid_rrf.utils.introspection import is_stock


class NestedLeg(Leg, Refreshes, Scans):
    """Hands the depth and the filter to the inner retriever's own legs."""

    def __init__(self, retriever: Any) -> None:
        self._retriever = retriever

    def search(self, request: Request) -> Ranking:
        plan, query = self._retriever.plan, request.query
        result = search(
            plan, query, request.depth, request.filter, bundle=request.bundle, hits_only=True
        )
        # A fingerprint is no id: the outer retriever may yet find the chunk's real one.
        hits = [
            Chunk(None, hit.text, hit.metadata, hit.node) if hit.id in result.unnamed else hit
            for hit in result
        ]
        ranking = Ranking.of(hits, [hit.score for hit in result], score_kind="fused")
        return replace(ranking, notes=result.notes, filtered=True)

    def own_filters(self) -> list[Restriction]:
        plan = self._retriever.plan
        own = parse_filter(plan.options.filter)
        shared = plan.legs.values() if plan.options.share_filters else ()
        return [*([own] if own else []), *(r for leg in shared for r in leg.own_filters())]

    def refresh(self) -> None:
        self._retriever.refresh()

    def scan(self, names: Sequence[str] | None) -> Iterable[Chunk] | None:
        legs = [offering(leg, Scans) for leg in self._retriever.plan.active.values()]
        scans = [leg and leg.scan(None) for leg in legs]
        return None if None in scans else chain.from_iterable(scans)


def adapt(retriever: Any) -> Leg | None:
    """Our own two classes, unless a subclass searches in its own way."""
    ours = is_stock(retriever, "hybrid_rrf.llama_index.retriever", "_retrieve") or is_stock(
        retriever, "hybrid_rrf.langchain.retriever", "invoke", "_get_relevant_documents"
    )
    return NestedLeg(retriever) if ours else None
