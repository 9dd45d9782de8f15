"""A retriever that we know only by the attributes that its kind usually has."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any

from hybrid_rrf.adapters.depth import Deepener
from hybrid_rrf.adapters.holders import held_retrievers, is_retriever, swapped
from hybrid_rrf.adapters.registry import adapt
from hybrid_rrf.adapters.restrictions import FILTER_NAMES, read_arguments, read_filter, unshareable
from hybrid_rrf.core.legs import Leg, Ranking, Request, Restriction
from hybrid_rrf.core.plan import written_filter
from hybrid_rrf.utils.introspection import altered, is_a, parameters, state_of

_COUNTS = ("top_k", "similarity_top_k", "_similarity_top_k", "_top_k")
_ARGUMENTS = ("search_kwargs", "kwargs", "_kwargs")
_FRAMEWORKS = ("langchain", "llama_index", "hybrid_rrf")
# The retrievers inside these keep their own number of hits: a compressor may call a model for
# each one, and auto-merging would merge ever more of them.
_NOT_DEEPENED = (
    ("langchain_classic.retrievers.contextual_compression", "ContextualCompressionRetriever"),
    ("llama_index.core.retrievers.auto_merging_retriever", "AutoMergingRetriever"),
)
MULTI_VECTOR = ("langchain_classic.retrievers.multi_vector", "MultiVectorRetriever")
PARENT_DOCUMENT = (
    "langchain_classic.retrievers.parent_document_retriever",
    "ParentDocumentRetriever",
)


class StandsIn(ABC):
    """A leg that can search better than its retriever, also inside another retriever."""

    @abstractmethod
    def stand_in(self, count: int) -> Any:
        """A retriever that returns this leg's best `count` hits."""


class GeneralLeg(Leg):
    """Looks for counts and filters on a retriever, and on the retrievers that it holds."""

    takes_count = False  # whether `ask` itself passes the count on

    def __init__(self, retriever: Any) -> None:
        self.retriever = retriever
        self._deepener = Deepener()
        self._counting_ks: set[int] = set()

    def ask(self, retriever: Any, request: Request, count: int) -> Ranking:
        """Call a copy of the retriever as its framework would."""
        raise NotImplementedError

    def search(self, request: Request) -> Ranking:
        return self.search_with(self.retriever, request)

    def search_with(self, retriever: Any, request: Request) -> Ranking:
        """Search a retriever that is this one, or a copy of it with other arguments."""

        def fetch(count: int) -> Ranking:
            answer = self.ask(deepened(retriever, count, self._counting_ks), request, count)
            # A user's `k` may be anything, such as the constant of a fusion. It is taken for the
            # number of hits once the retriever has returned exactly that many.
            hits = len(answer.ids)
            if hits < count and hits not in self._counting_ks and _has_k(retriever, hits):
                self._counting_ks.add(hits)
                return fetch(count)
            return answer

        def can_deepen() -> bool:
            return self.takes_count or deepened(retriever, 1, self._counting_ks) is not retriever

        if can_deepen():
            return self._deepener.search(fetch, request)
        first = fetch(request.depth)
        return self._deepener.search(fetch if can_deepen() else lambda _: first, request)

    def own_filters(self) -> list[Restriction]:
        retriever, state = self.retriever, state_of(self.retriever)
        held = held_retrievers(retriever)
        found: list[Restriction] = []
        for name in _ARGUMENTS:
            found += read_arguments(state[name]) if isinstance(state.get(name), dict) else []
        for name, value in state.items():
            found += read_filter(value) if name.lstrip("_") in FILTER_NAMES and value else []
        if is_a(retriever, *MULTI_VECTOR) and not is_a(retriever, *PARENT_DOCUMENT):
            return unshareable("it is on stand-ins, such as summaries, for what it returns", found)

        # A filter inside is the leg's own only if it binds every retriever there.
        carried = [adapt(part).own_filters() for part in held]
        if held and "_vector_store" in state:
            carried.append([])  # it searches a store of its own as well
        inside = [restriction for own in carried for restriction in own]
        if len({(written_filter(own), bool(own)) for own in carried}) > 1:
            inside = unshareable("the retrievers inside it carry different filters", inside)
        return found + inside


def deepened(retriever: Any, count: int, counting_ks: Collection[int] = ()) -> Any:
    """A copy that returns `count` hits, or the retriever itself if it has no such setting."""
    state = state_of(retriever)
    changes = _counts(retriever, count, counting_ks) if is_retriever(retriever) else {}
    if isinstance(state.get("kwargs"), dict) and "k" in state["kwargs"]:  # as `bind` leaves it
        changes["kwargs"] = state["kwargs"] | {"k": count}
    if not any(is_a(retriever, *kind) for kind in _NOT_DEEPENED):
        parts = {}
        for part in held_retrievers(retriever):
            leg = adapt(part)
            new = leg.stand_in(count) if isinstance(leg, StandsIn) else None
            if (new := new or deepened(part, count, counting_ks)) is not part:
                parts[id(part)] = new
        for name, value in state.items() if parts else ():
            if (new := swapped(value, parts)) is not value:
                changes[name] = new
    return altered(retriever, **changes)


def _counts(retriever: Any, count: int, counting_ks: Collection[int]) -> dict[str, Any]:
    state = state_of(retriever)
    changes: dict[str, Any] = {name: count for name in _COUNTS if type(state.get(name)) is int}
    if type(state.get("k")) is int and (state["k"] in counting_ks or _framework_has_k(retriever)):
        changes["k"] = count
    if isinstance(arguments := state.get("search_kwargs"), dict):
        changes["search_kwargs"] = arguments = arguments | {"k": count}
        # MMR, and some stores under a filter, choose among fetch_k hits, whatever k is.
        filters_late = "fetch_k" in parameters(state.get("vectorstore"), "similarity_search")
        if state.get("search_type") == "mmr" or (filters_late and "filter" in arguments):
            arguments["fetch_k"] = max(arguments.get("fetch_k", 0), 2 * count)
    return changes


def _has_k(retriever: Any, value: int) -> bool:
    """Whether a user's retriever, or one that it holds, has a `k` of this value."""
    is_users = is_retriever(retriever) and not _framework_has_k(retriever)
    own = is_users and state_of(retriever).get("k") == value
    return own or any(_has_k(part, value) for part in held_retrievers(retriever))


def _framework_has_k(retriever: Any) -> bool:
    return any(
        kind.__module__.startswith(_FRAMEWORKS) and "k" in getattr(kind, "model_fields", ())
        for kind in type(retriever).__mro__
    )
