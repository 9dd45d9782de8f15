"""A retriever that we know only by the attributes that its kind usually has."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from hybrid_rrf.adapters.inspection import (
    OwnFilters,
    altered,
    is_within,
    read_arguments,
    read_filter,
    takes,
)
from hybrid_rrf.adapters.registry import LLAMA_RETRIEVER, RUNNABLE, adapt
from hybrid_rrf.core.chunks import is_a
from hybrid_rrf.core.filters import all_of
from hybrid_rrf.core.legs import Leg, OpaqueFilter, Ranking, Request, widen

FILTERED_AFTERWARDS = (
    "this leg could only be filtered afterwards, so it may have missed eligible chunks."
)
_MOST_TO_ASK = 10_000
_COUNTS = ("k", "top_k", "similarity_top_k", "_similarity_top_k", "_top_k")
_FILTERS = ("filter", "filters", "_filters")
_ARGUMENTS = ("search_kwargs", "kwargs", "_kwargs")
_RETRIEVERS = (("langchain_core.retrievers", "BaseRetriever"), LLAMA_RETRIEVER)


class UnknownLeg(Leg):
    """Looks for counts and filters on a retriever, and on the retrievers that it holds."""

    def __init__(self, retriever: Any) -> None:
        self.retriever = retriever
        # A chain's other steps are searched too, but a model's `top_k` is not a number of hits.
        self._retrieves = any(is_a(retriever, *kind) for kind in _RETRIEVERS)
        self._held = [
            (name, part, adapt(part))
            for name, part in _parts(retriever)
            if not _leads_to(part, retriever, set())
        ]

    def own_filters(self) -> OwnFilters:
        state = vars(self.retriever)
        found: OwnFilters = []
        for name in _ARGUMENTS:
            if name in state:
                found += read_arguments(state[name])
        for name in _FILTERS:
            if state.get(name):
                found += read_filter(state[name])
        if found and "docstore" in state and "child_splitter" not in state:
            about = "it is on stand-ins, such as summaries, for what the leg returns"
            return [OpaqueFilter(about, partial(is_within, own)) for own in found]
        return found + self._held_filters() if self._held else found

    def deepened(self, count: int) -> Any:
        """A copy that returns `count` hits, or the retriever itself if it has no such setting."""
        state = vars(self.retriever)
        changes = _counts(state, count) if self._retrieves else {}
        if "k" in (state.get("kwargs") or ()):
            changes["kwargs"] = state["kwargs"] | {"k": count}
        if "base_compressor" not in state:  # which may call a model for every hit
            for name, part, leg in self._held:
                deeper = getattr(leg, "deepened", None) or UnknownLeg(part).deepened
                if (new := deeper(count)) is not part:
                    changes[name] = _swapped(changes.get(name, state[name]), part, new)
        return altered(self.retriever, **changes) if changes else self.retriever

    def filter_afterwards(
        self, fetch: Callable[[int], Ranking], request: Request, deepens: bool
    ) -> Ranking:
        """Ask for more until enough hits are eligible, and say that some may be missing."""
        if request.filter is None:
            return fetch(request.depth)
        answers: list[Ranking] = []

        def attempt(count: int) -> Ranking:
            try:
                answers.append(fetch(count))
            except Exception:
                if not answers:  # otherwise it is the service's own limit on the number of hits
                    raise
            return answers[-1]

        ranking = widen(attempt, request, _MOST_TO_ASK if deepens else 0)
        ranking.notes = [FILTERED_AFTERWARDS]
        return ranking

    def _held_filters(self) -> OwnFilters:
        carried = [leg.own_filters() for *_, leg in self._held]
        readable = {all_of(*(f for f in own if not isinstance(f, OpaqueFilter))) for own in carried}
        if len(readable - {None}) > 1:
            return [OpaqueFilter("the retrievers inside it carry different filters")]
        return [where for own in carried for where in own]


def _counts(state: dict[str, Any], count: int) -> dict[str, Any]:
    if isinstance(state.get("corpus"), list):  # bm25s refuses to be asked for more than it has
        count = min(count, len(state["corpus"]))
    changes: dict[str, Any] = {name: count for name in _COUNTS if type(state.get(name)) is int}
    if isinstance(arguments := state.get("search_kwargs"), dict):
        changes["search_kwargs"] = arguments = arguments | {"k": count}
        # MMR, and FAISS under a filter, choose among fetch_k hits, whatever k is.
        if state.get("search_type") == "mmr" or (
            "filter" in arguments
            and takes(state.get("vectorstore"), "similarity_search", "fetch_k")
        ):
            arguments["fetch_k"] = max(arguments.get("fetch_k", 0), 2 * count)
    return changes


def _parts(holder: Any) -> Iterator[tuple[str, Any]]:
    """The runnables and retrievers in an object's attributes, alone or in a list or dict."""
    for name, value in vars(holder).items():
        values = value.values() if isinstance(value, dict) else value
        for part in values if isinstance(value, dict | list | tuple) else [value]:
            if not (is_a(part, *RUNNABLE) or is_a(part, *LLAMA_RETRIEVER)):
                break  # a list of documents can be long
            yield name, part


def _leads_to(part: Any, holder: Any, seen: set[int]) -> bool:
    seen.add(id(part))
    inner = (other for _, other in _parts(part) if id(other) not in seen)
    return part is holder or any(_leads_to(other, holder, seen) for other in inner)


def _swapped(value: Any, old: Any, new: Any) -> Any:
    if isinstance(value, dict):
        return {key: new if part is old else part for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [new if part is old else part for part in value]
    return new if value is old else value
