"""Read and copy a user's retriever without changing it."""

import copy
from collections.abc import Callable
from typing import Any

from hybrid_rrf.adapters.registry import adapt
from hybrid_rrf.core.errors import FilterError
from hybrid_rrf.core.filter_syntax import parse_filter
from hybrid_rrf.core.filters import Filter
from hybrid_rrf.core.legs import Leg, OpaqueFilter, Ranking, Request, widen

FILTERED_AFTERWARDS = (
    "this leg could only be filtered afterwards, so it may have missed eligible chunks."
)
_MOST_TO_ASK = 10_000
_COUNTS = ("k", "top_k", "similarity_top_k", "_similarity_top_k", "_top_k")
_FILTERS = ("filter", "filters", "_filters")
_ARGUMENTS = ("search_kwargs", "_kwargs")
_FILTER_ARGUMENTS = ("filter", "filters", "where", "where_document", "pre_filter", "expr")
_INNER = (
    "retrievers",
    "_retrievers",
    "base_retriever",
    "retriever",
    "_retriever",
    "_vector_retriever",
)

OwnFilters = list[Filter | OpaqueFilter]


def is_stock(thing: Any, module: str, *methods: str) -> bool:
    """Whether these methods are still the library's own. We only bypass code that we know."""
    found = (getattr(thing, name, None) for name in methods)
    return all(getattr(method, "__module__", "").startswith(module) for method in found)


def altered(retriever: Any, **changes: Any) -> Any:
    """A shallow copy with other attributes, so that calls from many threads never meet."""
    clone = copy.copy(retriever)
    vars(clone).update(changes)
    return clone


def read_filter(source: Any) -> OwnFilters:
    """A leg's own filter in our terms, or else marked as one that we cannot read."""
    try:
        where = parse_filter(source)
    except FilterError as error:
        return [OpaqueFilter(str(error).rstrip("."))]
    return [] if where is None else [where]


def read_arguments(arguments: Any) -> OwnFilters:
    """The filters among the keyword arguments that a retriever hands to its store."""
    found: OwnFilters = []
    for name in _FILTER_ARGUMENTS if isinstance(arguments, dict) else ():
        if arguments.get(name) is not None:
            readable = name != "where_document"
            found += read_filter(arguments[name]) if readable else [OpaqueFilter(name)]
    return found


class UnknownLeg(Leg):
    """A retriever that we know only by the attributes that its kind usually has."""

    def __init__(self, retriever: Any) -> None:
        self.retriever = retriever
        self._inner: list[Leg] = []
        for name in _INNER:
            inner = getattr(retriever, name, None)
            for part in inner if isinstance(inner, list) else [inner]:
                if hasattr(part, "invoke") or hasattr(part, "retrieve"):
                    self._inner += _adapted_if_possible(part)

    def own_filters(self) -> OwnFilters:
        state = vars(self.retriever)
        found: OwnFilters = []
        for name in _ARGUMENTS:
            if name in state:
                found += read_arguments(state[name])
        for name in _FILTERS:
            if state.get(name):
                found += read_filter(state[name])
        return found + [own for leg in self._inner for own in leg.own_filters()]

    def deepened(self, count: int) -> Any:
        """A copy that returns `count` hits, or the retriever itself if it has no such setting."""
        state = vars(self.retriever)
        changes: dict[str, Any] = {name: count for name in _COUNTS if type(state.get(name)) is int}
        if isinstance(arguments := state.get("search_kwargs"), dict):
            changes["search_kwargs"] = arguments = arguments | {"k": count}
            if state.get("search_type") == "mmr":  # it returns at most fetch_k, whatever k is
                arguments["fetch_k"] = max(arguments.get("fetch_k", 0), 2 * count)
        return altered(self.retriever, **changes) if changes else self.retriever

    def filter_afterwards(
        self, fetch: Callable[[int], Ranking], request: Request, deepens: bool
    ) -> Ranking:
        """Ask for more until enough hits are eligible, and say that some may be missing."""
        answers: list[Ranking] = []

        def attempt(count: int) -> Ranking:
            try:
                answers.append(fetch(count))
            except Exception:
                if not answers:  # otherwise it is the service's own limit on the number of hits
                    raise
            return answers[-1]

        ranking = widen(attempt, request, _MOST_TO_ASK if deepens else 0)
        if request.filter is not None:
            ranking.notes = [FILTERED_AFTERWARDS]
        return ranking


def _adapted_if_possible(part: Any) -> list[Leg]:
    try:
        return [adapt(part)]
    except TypeError:
        return []
