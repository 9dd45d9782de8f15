"""Find the adapter for a retriever: a third party's first, and then ours."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from importlib import import_module, metadata
from typing import Any

from hybrid_rrf.adapters.known import LLAMA_RETRIEVER, RUNNABLE, Kind, kind_of
from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.core.legs import Leg, Ranking, Request, Restriction
from hybrid_rrf.core.pipeline import search
from hybrid_rrf.utils.introspection import is_a

ENTRY_POINT_GROUP = "hybrid_rrf.adapters"


def adapt(retriever: Any) -> Leg:
    if isinstance(retriever, Leg):
        return retriever
    for adapter in (*_plugins(), _built_in):
        if (leg := adapter(retriever)) is not None:
            # A service may make a retriever for each request, around the same store.
            leg.owner = retriever
            for name in ("bound", "vectorstore", "_vector_store"):
                leg.owner = getattr(leg.owner, name, leg.owner)
            return leg
    hint = " Call its as_retriever()." if hasattr(retriever, "as_retriever") else ""
    raise TypeError(
        f"A {type(retriever).__name__} cannot be a leg. Give a LangChain retriever or runnable, "
        f"a LlamaIndex retriever, one of a HybridIndex's legs, or as_leg(function).{hint}"
    )


def named_legs(retrievers: Any) -> dict[str, Leg]:
    """Legs by name. Those in a list are named after their class, and numbered if that repeats."""
    if isinstance(retrievers, Mapping):
        return {str(name): adapt(retriever) for name, retriever in retrievers.items()}
    if not isinstance(retrievers, list | tuple):
        raise TypeError(f"retrievers must be a list or a dict, not a {type(retrievers).__name__}.")
    names = [r.name if isinstance(r, Leg) else type(r).__name__ for r in retrievers]
    totals, seen, legs = Counter(names), Counter[str](), {}
    for name, retriever in zip(names, retrievers, strict=True):
        seen[name] += 1
        legs[name if totals[name] == 1 else f"{name}_{seen[name]}"] = adapt(retriever)
    return legs


def _built_in(retriever: Any) -> Leg | None:
    """A framework's adapters are imported only for a retriever of that framework."""
    if kind_of(retriever) is Kind.HYBRID:
        return NestedLeg(retriever)
    for base, module in ((RUNNABLE, ".langchain.stores"), (LLAMA_RETRIEVER, ".llama_index.legs")):
        if is_a(retriever, *base):
            leg: Leg = import_module(module, __package__).leg_for(retriever, adapt)
            return leg
    return None


@cache
def _plugins() -> list[Callable[[Any], Leg | None]]:
    return [entry.load() for entry in metadata.entry_points(group=ENTRY_POINT_GROUP)]


class NestedLeg(Leg):
    """Hands the depth and the filter to the inner retriever's own legs."""

    def __init__(self, retriever: Any) -> None:
        self._retriever = retriever

    def search(self, request: Request) -> Ranking:
        plan = self._retriever.plan.limited(request.max_concurrency)
        find = partial(search, plan, bundle=request.bundle, outer=request.recheck)
        result = find(request.query, request.depth, request.filter)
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
        carried = [restriction for leg in shared for restriction in leg.own_filters()]
        return [plan.filter, *carried] if plan.filter else carried

    def parts(self) -> Sequence[Leg]:
        return list(self._retriever.plan.active.values())
