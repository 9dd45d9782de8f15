"""A retriever that we call as its framework would: a known wrapper, or an opaque one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakSet

from hybrid_rrf.adapters import known, restrictions
from hybrid_rrf.adapters.depth import deepen, noting_misses
from hybrid_rrf.adapters.known import Kind, is_retriever, keeps_count, kind_of
from hybrid_rrf.adapters.reach import reachable, retrievers_in
from hybrid_rrf.adapters.restrictions import FILTER_NAMES, read_arguments, read_filter, unshareable
from hybrid_rrf.core.legs import Leg, Ranking, Request, Restriction, VectorStoreLeg
from hybrid_rrf.core.plan import written_filter
from hybrid_rrf.utils.introspection import altered, is_a, parameters, state_of

Adapt = Callable[[Any], Leg]
_COUNTS = ("top_k", "similarity_top_k", "_similarity_top_k", "_top_k")
_ARGUMENTS = ("search_kwargs", "kwargs", "_kwargs")
_FRAMEWORKS = ("langchain", "llama_index", "hybrid_rrf")
_CALL_AN_LLM = (
    ("langchain_core.language_models.base", "BaseLanguageModel"),
    ("llama_index.core.base.llms.base", "BaseLLM"),
)
_MOST_KEPT_LEGS = 64
_counts_by_k = WeakSet[type]()  # users' classes whose `k` has turned out to be the number of hits


class RetrieverLeg(Leg):
    """Asks a copy of a retriever for more hits, and reads the filters on it and inside it."""

    takes_count = False  # whether `ask` itself passes the count on
    bound: Mapping[str, Any] = {}  # the arguments that `ask` adds to each call

    def __init__(self, retriever: Any, adapt: Adapt) -> None:
        self.retriever, self.adapt, self.kind = retriever, adapt, kind_of(retriever)
        self.alters_hits = self.kind is not Kind.PASSING
        if self.kind and (last := state_of(retriever).get("last")):  # a sequence may end in it
            self.alters_hits = list(map(id, retrievers_in(retriever))) != [id(last)]
        self._legs: dict[int, tuple[Any, Leg]] = {}

    def ask(self, retriever: Any, request: Request, count: int | None) -> Ranking:
        """Call a copy of the retriever as its framework would."""
        raise NotImplementedError

    def stand_in(self, part: Any, request: Request, answers: list[Ranking]) -> Any:
        """A retriever that answers as a part's leg does to the request, and keeps the answers."""
        raise NotImplementedError

    def search(self, request: Request) -> Ranking:
        return self.search_with(self.retriever, request)

    def search_with(self, retriever: Any, request: Request) -> Ranking:
        """Search a retriever that is this one, or a copy of it with other arguments."""
        inner: list[Ranking] = []

        def fetch(count: int | None) -> Ranking:
            inner.clear()
            deeper = count and self._deepened(retriever, replace(request, depth=count), inner)
            return self.ask(deeper or self._rechecking(retriever, request, inner), request, count)

        def answer() -> Ranking:
            can_widen = self.takes_count or self.parts() or _counts(retriever, 1)
            if can_widen and self.alters_hits and not self._is_asked_once():
                return deepen(fetch, request)
            return noting_misses(fetch(request.depth), request)

        ranking, k = answer(), state_of(retriever).get("k")
        # A user's `k` may be anything, such as the constant of a fusion. It is taken for the
        # number of hits once the retriever has returned exactly that many.
        is_count = type(k) is int and k == len(ranking.ids) < request.depth
        if is_count and type(retriever) not in _counts_by_k and not _has_stock_k(retriever):
            _counts_by_k.add(type(retriever))
            ranking = ranking if self._is_asked_once() else answer()
        notes = dict.fromkeys(note for answer in [*inner, ranking] for note in answer.notes)
        return replace(ranking, notes=list(notes), made_up_ids=any(r.made_up_ids for r in inner))

    def parts(self) -> Sequence[Leg]:
        return list(map(self.leg_of, _searching_parts(self.retriever)))

    def own_filters(self) -> list[Restriction]:
        state, found = state_of(self.retriever), read_arguments(self.bound)
        for name in _ARGUMENTS:
            found += read_arguments(state[name]) if isinstance(state.get(name), dict) else []
        for name, value in state.items():
            found += read_filter(value) if name.lstrip("_") in FILTER_NAMES and value else []
        if any(is_a(self.retriever, *kind) for kind in known.SELF_QUERYING):
            found.append(restrictions.WRITTEN_BY_LLM)
        if is_a(self.retriever, *known.MULTI_VECTOR) and not is_a(self.retriever, *known.PARENTS):
            return unshareable("it is on summaries, or the like, of what it returns", found)

        # A filter inside is the leg's own only if it binds every retriever there.
        carried = [self.leg_of(part).own_filters() for part in retrievers_in(self.retriever)]
        if carried and "_vector_store" in state:
            carried.append([])  # it searches a store of its own as well
        inside = [restriction for own in carried for restriction in own]
        if len({(written_filter(own), bool(own)) for own in carried}) > 1:
            inside = unshareable("the retrievers inside it carry different filters", inside)
        return found + inside

    def leg_of(self, part: Any) -> Leg:
        """The leg for a retriever inside. It is kept, since a backend can be slow to attach."""
        if len(self._legs) > _MOST_KEPT_LEGS:
            self._legs = {}
        # The part is kept too, so that no other object can take its identity.
        kept = self._legs.get(id(part)) or self._legs.setdefault(id(part), (part, self.adapt(part)))
        return kept[1]

    def _deepened(self, retriever: Any, request: Request, answers: list[Ranking]) -> Any:
        """A copy that returns `request.depth` hits. A known wrapper is rebuilt around stand-ins."""
        inside = set(map(id, _searching_parts(retriever)))

        def replaced(part: Any) -> Any:
            if id(part) not in inside:
                return part
            if not self.alters_hits:
                return self.stand_in(part, request, answers)
            # A later step may add what the filter reads, or expect a store's own documents.
            finds_hits = is_retriever(state_of(part).get("default", part))  # if it is configurable
            is_store = finds_hits and isinstance(self.leg_of(part), VectorStoreLeg)
            if finds_hits and (not is_store or kind_of(part) is Kind.PARENTS):
                return self.stand_in(part, replace(request, filter=None), answers)
            return self._deepened(part, request, answers)

        if keeps_count(retriever):
            return self._rechecking(retriever, request, answers)
        opened = known.rebuilt(retriever, replaced) if inside else retriever
        return altered(opened, **_counts(retriever, request.depth))

    def _rechecking(self, part: Any, request: Request, answers: list[Ranking]) -> Any:
        """A copy that keeps its own counts, but whose BM25 hits are checked against the stores."""
        default = part.default if is_a(part, *known.CONFIGURABLE) else part
        if request.recheck and kind_of(default) in (Kind.BM25, Kind.HYBRID):
            count = getattr(default, "k", None) or default.similarity_top_k
            return self.stand_in(part, replace(request, depth=count, filter=None), answers)
        if not (request.recheck and kind_of(part)) or default is not part:
            return part
        return known.rebuilt(part, lambda inner: self._rechecking(inner, request, answers))

    def _is_asked_once(self) -> bool:
        called = [v for r in reachable(self.retriever).values() for v in (r, *state_of(r).values())]
        calls_llm = any(is_a(part, *kind) for part in called for kind in _CALL_AN_LLM)
        return calls_llm or keeps_count(self.retriever)


def _searching_parts(retriever: Any) -> list[Any]:
    """What a known wrapper gets its hits from."""
    if (kind := kind_of(retriever)) is Kind.PASSING:
        return known.wrapped_in(retriever)
    return retrievers_in(retriever) if kind else []


def _counts(retriever: Any, count: int) -> dict[str, Any]:
    """The attributes with which a retriever returns `count` hits."""
    state = state_of(retriever)
    changes: dict[str, Any] = {name: count for name in _COUNTS if type(state.get(name)) is int}
    if type(state.get("k")) is int and (type(retriever) in _counts_by_k or _has_stock_k(retriever)):
        changes["k"] = count
    if isinstance(state.get("kwargs"), dict) and "k" in state["kwargs"]:  # as `bind` leaves it
        changes["kwargs"] = state["kwargs"] | {"k": count}
    if isinstance(arguments := state.get("search_kwargs"), dict):
        changes["search_kwargs"] = arguments = arguments | {"k": count}
        # MMR, and some stores under a filter, choose among fetch_k hits, whatever k is.
        filters_late = "fetch_k" in parameters(state.get("vectorstore"), "similarity_search")
        if state.get("search_type") == "mmr" or (filters_late and "filter" in arguments):
            arguments["fetch_k"] = max(arguments.get("fetch_k", 0), 2 * count)
    return changes


def _has_stock_k(retriever: Any) -> bool:
    return any(
        kind.__module__.startswith(_FRAMEWORKS) and "k" in getattr(kind, "model_fields", ())
        for kind in type(retriever).__mro__
    )
