"""Any retriever or function as a leg, asked for more until it reaches the depth."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any
from weakref import WeakSet

from hybrid_rrf.adapters import known, restrictions
from hybrid_rrf.adapters.known import (
    Kind,
    is_retriever,
    keeps_count,
    kind_of,
    reachable,
    retrievers_in,
)
from hybrid_rrf.adapters.restrictions import FILTER_NAMES, read_arguments, read_filter, unshareable
from hybrid_rrf.core.chunks import Chunk, to_chunk
from hybrid_rrf.core.concurrency import wait_for
from hybrid_rrf.core.legs import Leg, Ranking, Request, Restriction, VectorStoreLeg, widen
from hybrid_rrf.core.plan import written_filter
from hybrid_rrf.errors import FilterError
from hybrid_rrf.filters.syntax import to_dictionary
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
Search = Callable[[str, int, dict[str, Any] | None], Any]
_MOST_TO_ASK, _FEW_HITS = 10_000, 10
_MISSED = "this leg could only be filtered afterwards, so it may have missed eligible chunks."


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


def as_leg(search: Search) -> Leg:
    """Make a leg of `search(query, depth, filter)`, which may be async.

    `filter` is in the dictionary form, or None. The function returns documents, nodes or records,
    best first, each alone or as a pair with its score, which is higher for a better hit. Its hits
    are checked against the filter again, so it may apply only a part of the filter.
    """
    if not callable(search):
        raise TypeError(f"as_leg takes a function of (query, depth, filter), not {search!r:.80}.")
    return _FunctionLeg(search)


class _FunctionLeg(Leg):
    def __init__(self, search: Search) -> None:
        self._search, self.owner = search, getattr(search, "__self__", search)
        self.name = getattr(search, "__name__", "leg").replace("<lambda>", "leg")

    def search(self, request: Request) -> Ranking:
        def fetch(count: int | None) -> Ranking:
            hits = self._search(request.query, count or _FEW_HITS, to_dictionary(request.filter))
            return ranking_of(wait_for(hits) if inspect.iscoroutine(hits) else hits)

        return deepen(fetch, request)


def deepen(fetch: Callable[[int | None], Ranking], request: Request) -> Ranking:
    """Ask for more while too few hits pass the filter. `fetch(None)` asks for the usual few."""
    answers: list[Ranking] = []
    refusals: list[str] = []

    def attempt(count: int) -> Ranking:
        # An error is put down to the count only if fewer hits are given, and it then repeats.
        for is_repeat in () if refusals else (False, True):
            try:
                answers.append(fetch(count))
                break
            except (OSError, FilterError):  # these have nothing to do with the count
                raise
            except Exception as error:
                if is_repeat:
                    refusals.append(
                        f"it failed twice when asked for {count} hits ({type(error).__name__}), "
                        f"and gave {len(answers[-1].ids)}. Set its depth to any limit it has."
                    )
                elif not answers:
                    answers.append(fetch(None))
        return answers[-1]

    ranking = widen(attempt, request, _MOST_TO_ASK)
    return noting_misses(replace(ranking, notes=[*ranking.notes, *refusals]), request)


def noting_misses(ranking: Ranking, request: Request) -> Ranking:
    """The ranking, with a note if the filter has left it short of the depth."""
    enough = min(request.depth, len(ranking.ids))
    if request.filter and len(ranking.passing(request.filter).ids) < enough:
        return replace(ranking, notes=[*ranking.notes, _MISSED])
    return ranking


def ranking_of(
    hits: Iterable[Any], score_kind: str = "score", read: Callable[[Any], Chunk] = to_chunk
) -> Ranking:
    """Documents, nodes, records or strings, each alone or in a pair with its score."""
    if isinstance(hits, str | Mapping):
        raise TypeError(f"it returned a {type(hits).__name__}, not a list of documents")
    hits = list(hits)
    items = [hit[0] if isinstance(hit, tuple) else hit for hit in hits]
    given: Any = (h[1] if isinstance(h, tuple) else getattr(h, "score", None) for h in hits)
    sign = -1 if score_kind == "-distance" else 1
    scores = [sign * float(score) for score in takewhile(lambda s: s is not None, given)]
    best, kind = (scores, score_kind) if len(scores) == len(items) else (None, None)
    are_documents = read is to_chunk and any(hasattr(item, "page_content") for item in items[:1])
    ids = [getattr(item, "id", None) for item in items] if are_documents else [None]
    return Ranking.on_demand(ids, items, read, best, score_kind=kind)
