"""One hybrid search: run the legs, identify, filter, fuse, load, rerank, annotate.

Every interface calls `search`: both frameworks and the index, sync, async and in batches.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations, compress
from typing import Any, TypeVar, cast

from hybrid_rrf.core.capabilities import runs_inline
from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.core.concurrency import Outcome, Task, one_search, run_all
from hybrid_rrf.core.fusion import Fused, Fusion, RankedList, raw_scores, with_evidence
from hybrid_rrf.core.legs import Leg, Ranking, Remote, Request, widen
from hybrid_rrf.core.pairing import Identified, agree, identify
from hybrid_rrf.core.plan import Plan, Scope, StoreCheck, check_required, scope_of
from hybrid_rrf.core.recheck import rechecks
from hybrid_rrf.core.results import Hit, SearchResult, annotate
from hybrid_rrf.core.settings import MAX_DEPTH, RERANK, check_count
from hybrid_rrf.errors import FilterError, leg_failure
from hybrid_rrf.filters.tree import NOTHING, Filter, passes, verdict

T = TypeVar("T")
# How a framework's class calls a leg, so that the call shows in that framework's traces.
Observer = Callable[[str, Leg, Request], Ranking]
MAX_QUERY_LENGTH = 100_000

_PAIRED = "Matched across legs by fingerprint, as their ids differ. assign_ids gives stable ones."
_TEXTS_DIFFER = "The legs hold different texts under this id; this is the longest. Re-index both."
_AMBIGUOUS = (
    "Another leg returned this text without an id, and it fits several chunks, so that vote was "
    "dropped. Give chunks ids, as assign_ids does."
)
_APART = (
    "This looks like the same chunk as {!r} from another leg, but their ids do not say so and "
    "their votes stay apart. Give both legs the same ids, or set id_key."
)
Filters = Mapping[str, Filter | None]


@dataclass(slots=True)
class Candidates:
    """The eligible hits, their fusion, and the chunks of the best."""

    identified: Identified
    rankings: Mapping[str, Ranking]
    fusion: Fusion
    notes: list[str]  # on the weights
    best: list[Fused]
    copies: dict[str, list[Chunk]]


@one_search()
def search(
    plan: Plan,
    query: str,
    k: int | None = None,
    filter: Any = None,
    *,
    bundle: Any = None,
    observe: Observer = lambda _, leg, request: leg.search(request),
    hits_only: bool = False,
) -> SearchResult:
    """The best `k` chunks. With `hits_only`, stores are not asked for the rest of the pool."""
    query = checked_query(query)
    k = plan.settings.k if k is None else k
    check_count("k", k)
    scope = scope_of(plan, filter)
    check_required(plan, scope)
    depths = {name: max(plan.depths[name], k) for name in plan.active}
    partial_ok = plan.options.on_error == "degrade"
    requests = {n: Request(query, depths[n], scope.filters[n], bundle, partial_ok) for n in depths}

    reranks = plan.options.rerank is not None and plan.settings.rerank_weight > 0
    count = max(k, plan.settings.rerank_depth) if reranks else k

    answers = _run_legs(plan, scope, requests, observe)
    notes = _failure_notes(plan, answers, essential=not answers.values)
    rankings = _recheck(plan, answers)
    found = _candidates(plan, query, scope, rankings, depths, count, hits_only)
    seconds = answers.seconds
    if reranks and found.copies:
        vote = _rerank(plan, query, found)
        notes += _failure_notes(plan, vote)
        found.fusion, _ = plan.fuse({**found.fusion.lists, **vote.values})
        found.best = found.fusion.top(k)
        seconds |= vote.seconds
    notes += [f"{name}: {note}" for name, ranking in rankings.items() for note in ranking.notes]
    notes += found.notes

    def pool() -> list[Hit]:
        every = found.fusion.top()
        copies = load(every, found.rankings, scope.filters)
        return _hits(plan, replace(found, best=every, copies=copies), notes)

    hits, unnamed = _hits(plan, found, notes), found.identified.unnamed
    return SearchResult(
        query, hits, scope.filter, found.fusion, plan.rule, seconds, notes, unnamed, pool
    )


def checked_query(query: Any) -> str:
    """Refuse what is not a query. Half a surrogate pair, which no store takes, becomes "?"."""
    if not isinstance(query, str):
        raise TypeError(f"The query must be a string, not a {type(query).__name__}.")
    if len(query) > MAX_QUERY_LENGTH:
        raise ValueError(
            f"The query has {len(query):,} characters, and the limit is {MAX_QUERY_LENGTH:,}. "
            "Search for a part or a summary of it."
        )
    return query.encode(errors="replace").decode()


def _run_legs(
    plan: Plan, scope: Scope, requests: Mapping[str, Request], observe: Observer
) -> Outcome[Ranking]:
    def ask(name: str) -> Ranking:
        leg, request = plan.legs[name], requests[name]
        if request.filter == NOTHING:
            return Ranking.of([])
        if checks := scope.store_checks[name]:
            leg = _Admitted(leg, checks)
        return _guarded(plan, partial(observe, name, leg, request))

    timeout = plan.options.timeout
    tasks = {
        name: Task(partial(ask, name), leg.owner_id, timeout is None and runs_inline(leg))
        for name, leg in plan.active.items()
    }
    return run_all(tasks, timeout)


class _Admitted(Leg):
    """A leg, less the hits that another leg's store does not admit under its own filter."""

    def __init__(self, leg: Leg, checks: Sequence[StoreCheck]) -> None:
        self._leg, self._checks = leg, checks

    def search(self, request: Request) -> Ranking:
        def admitted(ranking: Ranking) -> Ranking:
            for check in self._checks:
                ranking = ranking.passing(request.filter)
                allowed = check([chunk for chunk in ranking.chunks() if chunk])
                ranking = ranking.keep(list(compress(range(len(allowed)), allowed)))
            return ranking

        def fetch(count: int) -> Ranking:
            return self._leg.search(replace(request, depth=count))

        return widen(fetch, request, MAX_DEPTH, admitted)


def _recheck(plan: Plan, answers: Outcome[Ranking]) -> dict[str, Ranking]:
    """The legs' answers, with a copy's chunks taken from the store that it copies."""
    checks = rechecks(plan.legs, answers.values, answers.failures) if plan.options.recheck else {}
    if not checks:
        return answers.values
    tasks = {
        name: Task(
            partial(_guarded, plan, check), ("recheck", plan.legs[name].owner_id), inline=True
        )
        for name, check in checks.items()
    }
    checked = run_all(tasks, plan.options.timeout)
    degraded = _failure_notes(plan, checked)
    unchecked = {name: replace(answers.values[name], notes=degraded) for name in checked.failures}
    return answers.values | unchecked | checked.values


def _rerank(plan: Plan, query: str, found: Candidates) -> Outcome[RankedList]:
    best = list(found.copies.items())[: plan.settings.rerank_depth]
    chunks = [replace(fullest(copies), id=id_) for id_, copies in best]
    rerank = plan.options.rerank
    model = rerank.args[0] if isinstance(rerank, partial) else rerank  # as the user gave it
    task = Task(partial(rerank, query, chunks), id(getattr(model, "__self__", model)))
    return run_all({RERANK: task}, plan.options.timeout)


def _guarded(plan: Plan, rank: Callable[[], Ranking]) -> Ranking:
    """Fetch chunks now, if a store that fails later would escape `timeout` or `on_error`."""
    ranking = rank()
    guarded = plan.options.timeout is not None or plan.options.on_error == "degrade"
    return ranking.loaded() if guarded and isinstance(ranking.store, Remote) else ranking


def _failure_notes(plan: Plan, outcome: Outcome[T], essential: bool = False) -> list[str]:
    """Raise for the tasks that failed, unless the user would rather have a degraded result."""
    if not outcome.failures:
        return []
    for error in outcome.failures.values():
        if isinstance(error, FilterError):  # the other legs must not answer in spite of it
            raise error
    if essential or plan.options.on_error == "raise":
        raise leg_failure(outcome.failures) from next(iter(outcome.failures.values()))
    return [f"Degraded result. {leg_failure(outcome.failures)}"]


def _candidates(
    plan: Plan,
    query: str,
    scope: Scope,
    answers: Mapping[str, Ranking],
    depths: Mapping[str, int],
    count: int,
    hits_only: bool,
) -> Candidates:
    """Identify, filter and fuse the hits, and load the best `count`.

    The first pass reads as few chunks as it can. If the best turn out to be stale or to hold
    twins, the second pass reads them all.
    """
    for thorough in (False, True):
        identified = identify(answers, plan.options.id_key, plan.options.place_keys, thorough)
        checked = [
            name
            for name, ranking in answers.items()
            if thorough
            or (scope.filters[name] and not ranking.filtered)
            or (isinstance(ranking.store, Remote) and not hits_only)
        ]
        admitted = admit(identified.rankings, scope.filters, checked)
        rankings = {n: cut(n, r, depths[n], plan.min_scores[n]) for n, r in admitted.items()}
        lists = {name: as_list(ranking) for name, ranking in rankings.items()}
        if plan.settings.auto or not hits_only:  # `tune` tries the automatic weights on a result
            lists = with_evidence(query, lists, partial(first_text, rankings))
        fusion, notes = plan.fuse(lists)
        best = fusion.top(count)
        copies = load(best, rankings, scope.filters)
        found = Candidates(identified, rankings, fusion, notes, best, copies)
        if len(copies) == len(best) and not _twins(plan, found):
            break
    return found


def _twins(plan: Plan, found: Candidates) -> dict[str, str]:
    """For each loaded id, another that looks like the same chunk and that no leg tells from it."""
    if len({copies[0].text for copies in found.copies.values()}) == len(found.copies):
        return {}
    by_text, twins = defaultdict(list), {}
    for id_, copies in found.copies.items():
        by_text[copies[0].text].append(id_)
    legs = [set(ranking.ids) for ranking in found.rankings.values()]
    for ids in by_text.values():
        for first, second in combinations(ids, 2):
            if not any(first in leg and second in leg for leg in legs) and agree(
                found.copies[first][0], found.copies[second][0], plan.options.place_keys
            ):
                twins[first], twins[second] = second, first
    return twins


def _hits(plan: Plan, found: Candidates, notes: list[str]) -> list[Hit]:
    hits, twins, rule = [], _twins(plan, found), plan.rule
    for fused in found.best:
        if copies := found.copies.get(fused.id):
            own = list(notes)
            if fused.id in found.identified.paired:
                own.append(_PAIRED)
            if fused.id in found.identified.ambiguous:
                own.append(_AMBIGUOUS)
            if len({copy.text for copy in copies}) > 1:
                own.append(_TEXTS_DIFFER)
            if fused.id in twins:
                own.append(_APART.format(twins[fused.id]))
            hits.append(annotate(fused, fullest(copies), found.fusion, rule, own))
    return hits


def admit(
    rankings: Mapping[str, Ranking], filters: Filters, checked: Collection[str]
) -> dict[str, Ranking]:
    """Drop the hits of the `checked` legs that are gone or ineligible.

    If a copy is gone, or holds a value that fails the filter, its id is out on every leg.
    """
    admitted, barred = dict(rankings), set()
    for name in checked:
        where, loaded, kept = filters[name], rankings[name].loaded(), []
        for position, chunk in enumerate(loaded.chunks()):
            if chunk and passes(where, chunk.fields):
                kept.append(position)
            elif chunk is None or (where and verdict(where, chunk.fields) is False):
                barred.add(loaded.ids[position])
        admitted[name] = loaded.keep(kept)
    for name, ranking in admitted.items() if barred else ():
        admitted[name] = ranking.keep([i for i, id_ in enumerate(ranking.ids) if id_ not in barred])
    return admitted


def cut(name: str, ranking: Ranking, depth: int, min_score: float | None) -> Ranking:
    """Keep each id's first hit, if it scores enough, down to the depth."""
    ids = ranking.ids
    if min_score is None and len(ids) <= depth and len({None, *ids}) > len(ids):
        return ranking
    firsts: dict[str, int] = {}
    for position, id_ in enumerate(ids):
        if id_ is not None:
            firsts.setdefault(id_, position)
    positions = list(firsts.values())
    if min_score is not None:
        scores = raw_scores(name, as_list(ranking), "min_score")
        positions = [position for position in positions if scores[position] >= min_score]
    return ranking.keep(positions[:depth])


def as_list(ranking: Ranking) -> RankedList:
    """A ranking that has been cut, as a plain value."""
    ids = cast("Sequence[str]", ranking.ids)
    return RankedList(ids, ranking.scores, ranking.score_kind, ranking.confidence)


def first_text(rankings: Mapping[str, Ranking], name: str) -> str:
    """The text of a leg's first hit, with its metadata, since a leg may search a title too."""
    try:
        [chunk] = rankings[name].load([0])
    except Exception as error:
        raise leg_failure({name: error}) from error
    values = [chunk.text, *chunk.metadata.values()] if chunk else []
    return " | ".join(value for value in values if isinstance(value, str))


def load(
    best: Sequence[Fused], rankings: Mapping[str, Ranking], filters: Filters
) -> dict[str, list[Chunk]]:
    """Each id's chunk from each store that returned it, with one request a store.

    An id is left out if one of its copies turns out to be gone or ineligible.
    """
    legs_by_store = defaultdict(list)
    for name, ranking in rankings.items():
        legs_by_store[id(ranking.store or ranking)].append(name)
    copies: dict[str, list[Chunk]] = {fused.id: [] for fused in best}
    failed = set()
    for names in legs_by_store.values():
        name, ranking = names[0], rankings[names[0]]
        wanted = [fused for fused in best if not fused.legs.keys().isdisjoint(names)]
        try:
            if ranking.store:
                chunks = ranking.store.fetch([fused.id for fused in wanted])
            else:
                chunks = ranking.load([fused.legs[name]["rank"] - 1 for fused in wanted])
        except Exception as error:
            raise leg_failure(dict.fromkeys(names, error)) from error
        for fused, chunk in zip(wanted, chunks, strict=True):
            if chunk and passes(filters[name], chunk.fields):
                copies[fused.id].append(chunk)
            else:
                failed.add(fused.id)
    return {id_: chunks for id_, chunks in copies.items() if id_ not in failed}


def fullest(copies: Sequence[Chunk]) -> Chunk:
    """The copy to return, chosen so that the order of the legs cannot matter."""
    best = copies[0]
    if len(copies) == 1:
        return best
    if any(copy.text != best.text or copy.metadata != best.metadata for copy in copies[1:]):
        best = min(copies, key=_fullest_first)
    node = next((copy.node for copy in (best, *copies) if copy.node is not None), None)
    return Chunk(best.id, best.text, best.metadata, node)


def _fullest_first(chunk: Chunk) -> tuple[int, str, int, list[str]]:
    entries = sorted(map(repr, chunk.metadata.items()))
    return -len(chunk.text), chunk.text, -len(entries), entries
