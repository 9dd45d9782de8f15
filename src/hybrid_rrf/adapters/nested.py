"""A HybridRRFRetriever of either framework, as a leg of another."""

from collections.abc import Iterable, Sequence
from typing import Any

from hybrid_rrf.adapters.inspection import OwnFilters, is_stock, read_filter
from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.core.legs import Leg, Ranking, Request
from hybrid_rrf.core.pipeline import Call


class NestedLeg(Leg):
    """Hands the depth and the filter to the inner retriever's own legs."""

    def __init__(self, retriever: Any) -> None:
        self._retriever = retriever

    def search(self, request: Request) -> Ranking:
        call = Call(bundle=request.bundle, loop=request.loop, shared=request.shared)
        result = self._retriever.engine.search(request.query, request.depth, request.filter, call)
        scores = [hit.score for hit in result]
        # A fingerprint is no id: the outer retriever may yet find the chunk's real one.
        hits = [
            Chunk(None if hit.id in result.unnamed else hit.id, hit.text, hit.metadata, hit.node)
            for hit in result
        ]
        return Ranking.of(hits, scores, score_kind="fused", notes=result.notes, filtered=True)

    def own_filters(self) -> OwnFilters:
        engine = self._retriever.engine
        shared = [
            f for leg in engine.legs.values() if engine.share_filters for f in leg.own_filters()
        ]
        return read_filter(engine.filter) + shared

    def scan(self, names: Sequence[str] | None) -> Iterable[Chunk] | None:
        scans = [leg.scan(None) for leg in self._retriever.engine.active.values()]
        return None if None in scans else (chunk for scan in scans for chunk in scan)


def adapt(retriever: Any) -> Leg | None:
    """Our own two classes, unless a subclass searches in its own way."""
    ours = is_stock(retriever, "hybrid_rrf.llama_index.retriever", "_retrieve") or is_stock(
        retriever, "hybrid_rrf.langchain.retriever", "invoke", "_get_relevant_documents"
    )
    return NestedLeg(retriever) if ours else None
