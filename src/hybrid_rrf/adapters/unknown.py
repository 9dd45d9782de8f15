"""A retriever that we know only by the attributes that its kind usually has."""

from collections.abc import Callable
from functools import partial
from typing import Any

from hybrid_rrf.adapters.holders import (
    finds_hits,
    held_legs,
    is_retriever,
    parts_of,
    state_of,
    swapped,
)
from hybrid_rrf.adapters.inspection import (
    OwnFilters,
    altered,
    is_within,
    read_arguments,
    read_filter,
    takes,
)
from hybrid_rrf.core.legs import Leg, OpaqueFilter, Ranking, Request, shareable, widen

FILTERED_AFTERWARDS = (
    "this leg could only be filtered afterwards, so it may have missed eligible chunks."
)
_MOST_TO_ASK = 10_000
_COUNTS = ("k", "top_k", "similarity_top_k", "_similarity_top_k", "_top_k")
_FILTERS = ("filter", "filters", "_filters")
_ARGUMENTS = ("search_kwargs", "kwargs", "_kwargs")
# A compressor may call a model for every hit, and auto-merging would merge ever more of them.
_NOT_DEEPENED = frozenset({"base_compressor", "_simple_ratio_thresh"})


class UnknownLeg(Leg):
    """Looks for counts and filters on a retriever, and on the retrievers that it holds."""

    def __init__(self, retriever: Any) -> None:
        self.retriever = retriever
        # A chain's other steps are searched too, but a model's `top_k` is not a number of hits.
        self._retrieves = is_retriever(retriever)
        self._legs = held_legs(retriever)
        self._is_leaf = not self._legs

    def own_filters(self) -> OwnFilters:
        state = state_of(self.retriever)
        found: OwnFilters = []
        for name in _ARGUMENTS:
            if name in state:
                found += read_arguments(state[name])
        for name in _FILTERS:
            if state.get(name):
                found += read_filter(state[name])
        if found and "docstore" in state and "child_splitter" not in state:
            return _opaque("it is on stand-ins, such as summaries, for what the leg returns", found)
        return found if self._is_leaf else found + self._held_filters()

    def deepened(self, count: int) -> Any:
        """A copy that returns `count` hits, or the retriever itself if it has no such setting."""
        state = vars(self.retriever)
        changes = _counts(state, count) if self._retrieves else {}
        if isinstance(state.get("kwargs"), dict) and "k" in state["kwargs"]:
            changes["kwargs"] = state["kwargs"] | {"k": count}
        if not self._is_leaf and _NOT_DEEPENED.isdisjoint(state):
            for name, part, leg in self._held():
                new = leg.deepened(count) or UnknownLeg(part).deepened(count)
                if new is not part and name in state:
                    changes[name] = swapped(changes.get(name, state[name]), part, new)
        return altered(self.retriever, **changes) if changes else self.retriever

    def filter_afterwards(
        self, fetch: Callable[[int], Ranking], request: Request, takes_count: bool = False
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

        deepens = takes_count or self.deepened(1) is not self.retriever
        ranking = widen(attempt, request, _MOST_TO_ASK if deepens else 0)
        ranking.notes = [FILTERED_AFTERWARDS]
        return ranking

    def _held(self) -> list[tuple[str, Any, Leg]]:
        """Looked up anew, since users swap the retrievers inside one between calls."""
        if [id(part) for _, part in parts_of(self.retriever)] != [id(p) for _, p, _ in self._legs]:
            self._legs = held_legs(self.retriever)
        return self._legs

    def _held_filters(self) -> OwnFilters:
        """A filter is the leg's own only if it binds every retriever inside, whichever is asked."""
        carried = [leg.own_filters() for _, part, leg in self._held() if finds_hits(part)]
        if "_vector_store" in vars(self.retriever):
            carried.append([])  # it searches a store of its own as well
        found = [where for own in carried for where in own]
        if len(set(map(shareable, carried))) < 2:
            return found
        return _opaque("the retrievers inside it carry different filters", found)


def _opaque(reason: str, filters: OwnFilters) -> OwnFilters:
    return [
        own if isinstance(own, OpaqueFilter) else OpaqueFilter(reason, partial(is_within, own))
        for own in filters
    ]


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
