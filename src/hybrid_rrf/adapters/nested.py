"""A HybridRRFRetriever of either framework, as a leg of another."""

from collections.abc import Sequence
from typing import Any

from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.core.legs import Leg, Ranking, Request, Restriction
from hybrid_rrf.core.pipeline import search


class NestedLeg(Leg):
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
        scores = [hit.score for hit in result]
        return Ranking.of(hits, scores, score_kind="fused", notes=result.notes, filtered=True)

    def own_filters(self) -> list[Restriction]:
        plan = self._retriever.plan
        shared = plan.legs.values() if plan.options.share_filters else ()
        return [
            *([plan.filter] if plan.filter else []),
            *(r for leg in shared for r in leg.own_filters()),
        ]

    def parts(self) -> Sequence[Leg]:
        return list(self._retriever.plan.active.values())
