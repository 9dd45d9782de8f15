"""One hybrid search: run the legs, identify, filter, fuse, load, rerank, annotate.

Every interface calls `search`: both frameworks and the index, sync, async and in batches.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.core.concurrency import Outcome, Task, one_search, run_all
from hybrid_rrf.core.fusion import Fused, exact_boosts, raw_scores
from hybrid_rrf.core.legs import Leg, Ranking, Remote, Request, VectorStoreLeg, widen
from hybrid_rrf.core.pairing import Identified, identify, lookalikes
from hybrid_rrf.core.plan import Plan, StoreCheck, check_required, scope_of
from hybrid_rrf.core.recheck import copy_in, rechecked
from hybrid_rrf.core.results import Hit, SearchResult, annotate
from hybrid_rrf.core.settings import MAX_DEPTH, RERANK, check_count
from hybrid_rrf.errors import FilterError, leg_failure
from hybrid_rrf.filters.tree import NOTHING, passes, verdict

# How a framework's class calls a leg, so that the call shows in that framework's traces.
Observer = Callable[[str, Leg, Request], Ranking]
Best = list[tuple[Fused, list[Chunk]]]  # each with its chunk from every store that returned it
MAX_QUERY_LENGTH = 100_000
_TEXTS_DIFFER = "The legs hold different texts under this id; this is the longest. Re-index both."


@one_search()
def search(
    plan: Plan,
    query: str,
    k: int | None = None,
    filter: Any = None,
    *,
    bundle: Any = None,
    observe: Observer = lambda _, leg, request: leg.search(request),
    with_pool: bool = False,
) -> SearchResult:
    """The best `k` chunks. Only `with_pool` are stores asked for the other candidates too."""
    query, k = checked_query(query), plan.settings.k if k is None else k
    check_count("k", k)
    scope = scope_of(plan, filter)
    check_required(plan, scope)
    timeout, degrades = plan.options.timeout, plan.options.on_error == "degrade"
    requests, tasks = {}, {}
    for name, leg in plan.active.items():
        depth = max(plan.depths[name], k)
        requests[name] = Request(query, depth, scope.filters[name], bundle, degrades)
        asked = _Admitted(leg, scope.store_checks[name]) if scope.store_checks[name] else leg
        ask = partial(observe, name, asked, requests[name])
        ask = partial(Ranking, []) if scope.filters[name] == NOTHING else ask
        inline = timeout is None and leg.runs_inline(requests[name])
        tasks[name] = Task(partial(_guarded, plan, ask), leg.owner_id, inline)
    answers = run_all(tasks, timeout)
    notes = _failure_notes(plan, answers, essential=not answers.values)
    rankings = _recheck(plan, answers)

    # The first pass reads as few chunks as it can. If the best turn out to be stale or to look
    # alike, the second pass reads them all.
    count = max(k, plan.settings.rerank_depth) if plan.reranks else k
    for thorough in (False, True):
        found = _Candidates(plan, query, requests, rankings, thorough, with_pool)
        best = found.load(count)
        if len(best) == min(count, len(found.fusion.scores)) and not found.lookalikes(best):
            break
    if plan.reranks and best:
        chunks = [replace(_fullest(copies), id=fused.id) for fused, copies in best]
        rerank = partial(plan.options.rerank.rank, query, chunks[: plan.settings.rerank_depth])
        vote = run_all({RERANK: Task(rerank, plan.options.rerank.owner_id)}, timeout)
        notes += _failure_notes(plan, vote)
        answers.seconds |= vote.seconds
        found.fusion, _ = plan.fuse(query, {**found.fusion.lists, **vote.values})
        best = found.load(k)
    notes += [f"{name}: {note}" for name, ranking in rankings.items() for note in ranking.notes]
    notes += found.notes
    pool = partial(found.hits, None, notes)
    fusion, unnamed, seconds = found.fusion, found.identified.unnamed, answers.seconds
    result = SearchResult(query, scope.filter, fusion, plan.rule, seconds, notes, unnamed, pool)
    result += found.hits(best, notes)
    return result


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


class _Admitted(Leg):
    """A leg, less the hits that another leg's store does not admit under its own filter."""

    def __init__(self, leg: Leg, checks: Sequence[StoreCheck]) -> None:
        self._leg, self._checks = leg, checks

    def search(self, request: Request) -> Ranking:
        def admitted(ranking: Ranking) -> Ranking:
            for check in self._checks:
                ranking = ranking.passing(request.filter)
                ranking = ranking.those(check([chunk for chunk in ranking.chunks() if chunk]))
            return ranking

        def fetch(count: int) -> Ranking:
            return self._leg.search(replace(request, depth=count))

        return widen(fetch, request, MAX_DEPTH, admitted)


def _guarded(plan: Plan, rank: Callable[[], Ranking]) -> Ranking:
    """Fetch chunks now, if a store that fails later would escape `timeout` or `on_error`."""
    ranking = rank()
    guarded = plan.options.timeout is not None or plan.options.on_error == "degrade"
    if guarded and isinstance(ranking.source, Remote):
        ranking.chunks()
    return ranking


def _recheck(plan: Plan, answers: Outcome[Ranking]) -> dict[str, Ranking]:
    """The legs' answers, with a copy's chunks taken from the store that it copies."""
    stores = {
        leaf: name not in answers.failures
        for name, leg in plan.legs.items()
        for leaf in leg.leaves()
        if plan.options.recheck and isinstance(leaf, VectorStoreLeg)
    }
    tasks = {}
    for name, ranking in answers.values.items():
        if stores and any(ranking.ids) and (copy := copy_in(plan.legs[name])):
            check = partial(_guarded, plan, partial(rechecked, ranking, copy, stores))
            tasks[name] = Task(check, ("recheck", copy.owner_id), inline=True)
    if not tasks:
        return answers.values
    checked = run_all(tasks, plan.options.timeout)
    degraded = _failure_notes(plan, checked)
    unchecked = {name: replace(answers.values[name], notes=degraded) for name in checked.failures}
    return answers.values | unchecked | checked.values


def _failure_notes(plan: Plan, outcome: Outcome[Ranking], essential: bool = False) -> list[str]:
    """Raise for the tasks that failed, unless the user would rather have a degraded result."""
    for error in outcome.failures.values():
        if isinstance(error, FilterError):  # the other legs must not answer in spite of it
            raise error
    if outcome.failures and (essential or plan.options.on_error == "raise"):
        raise leg_failure(outcome.failures) from next(iter(outcome.failures.values()))
    return [f"Degraded result. {leg_failure(outcome.failures)}"] if outcome.failures else []


class _Candidates:
    """The legs' distinct, eligible hits under their stable ids, and the fusion of those."""

    def __init__(
        self,
        plan: Plan,
        query: str,
        requests: Mapping[str, Request],
        answers: dict[str, Ranking],
        thorough: bool,
        with_pool: bool,
    ) -> None:
        self._plan, self._requests = plan, requests
        id_key, sources = plan.options.id_key, {ranking.source for ranking in answers.values()}
        self._share_ids = len(sources) == 1 and None not in sources and id_key is None
        self.identified = Identified(answers)
        if not self._share_ids:
            self.identified = identify(answers, id_key, plan.keys, thorough)
        checked = [
            name
            for name, ranking in answers.items()
            if thorough
            or (requests[name].filter and not ranking.filtered)
            or (isinstance(ranking.source, Remote) and with_pool)
        ]
        self._rankings = {name: self._cut(name, r) for name, r in self._admit(checked).items()}
        boosts = {}
        if plan.settings.auto or with_pool:  # `tune` tries the automatic weights on a result
            boosts = exact_boosts(query, self._rankings, self._first_text)
        lists = {  # plain values, which a result can keep
            name: replace(r, hits=(), source=None, boost=boosts.get(name, 1.0))
            for name, r in self._rankings.items()
        }
        self.fusion, self.notes = plan.fuse(query, lists)

    def load(self, count: int | None) -> Best:
        """The best ids with their chunks, at one request a store.

        An id is left out if one of its copies turns out to be gone or ineligible.
        """
        best, legs_by_source = self.fusion.top(count), defaultdict(list)
        for name, ranking in self._rankings.items():
            legs_by_source[ranking.source or name].append(name)
        copies, failed = defaultdict(list), set()
        for name, *others in legs_by_source.values():
            ranking, where = self._rankings[name], self._requests[name].filter
            wanted = [fused for fused in best if not fused.legs.keys().isdisjoint([name, *others])]
            if ranking.source:
                chunks = self._fetch(name, [fused.id for fused in wanted])
            else:
                chunks = [ranking.hits[fused.legs[name]["rank"] - 1] for fused in wanted]
            for fused, chunk in zip(wanted, chunks, strict=True):
                if chunk and passes(where, chunk.fields):
                    copies[fused.id].append(chunk)
                else:
                    failed.add(fused.id)
        return [(fused, copies[fused.id]) for fused in best if fused.id not in failed]

    def lookalikes(self, best: Best) -> dict[str, str]:
        """A note for each of the best that may be the same chunk as another."""
        if self._share_ids or len({copies[0].text for _, copies in best}) == len(best):
            return {}
        chunks = {fused.id: copies[0] for fused, copies in best}
        return lookalikes(chunks, self._rankings.values(), self._plan.keys)

    def hits(self, best: Best | None, notes: list[str]) -> list[Hit]:
        """The best, or else every candidate, annotated."""
        best = self.load(None) if best is None else best
        hits, alike, rule = [], self.lookalikes(best), self._plan.rule
        for fused, copies in best:
            differ = _TEXTS_DIFFER if len({copy.text for copy in copies}) > 1 else None
            own = filter(None, [self.identified.notes.get(fused.id), differ, alike.get(fused.id)])
            hits.append(annotate(fused, _fullest(copies), self.fusion, rule, [*notes, *own]))
        return hits

    def _admit(self, checked: list[str]) -> dict[str, Ranking]:
        """Drop the hits of the `checked` legs that are gone or ineligible.

        If a copy is gone, or holds a value that fails the filter, its id is out on every leg.
        """
        admitted, barred = dict(self.identified.rankings), set()
        for name in checked:
            where, ranking, kept = self._requests[name].filter, admitted[name], []
            for id_, chunk in zip(ranking.ids, ranking.chunks(), strict=True):
                kept.append(chunk and passes(where, chunk.fields))
                if not chunk or (where and not kept[-1] and verdict(where, chunk.fields) is False):
                    barred.add(id_)
            admitted[name] = ranking.those(kept)
        for name, ranking in admitted.items() if barred else ():
            admitted[name] = ranking.those(id_ not in barred for id_ in ranking.ids)
        return admitted

    def _cut(self, name: str, ranking: Ranking) -> Ranking:
        """Keep each id's first hit, if it scores enough, down to the depth."""
        ids, min_score = ranking.ids, self._plan.min_scores[name]
        if len({"", *ids}) <= len(ids):
            firsts = {id_: at for at, id_ in reversed(list(enumerate(ids))) if id_}
            ranking = ranking.keep(sorted(firsts.values()))
        if min_score is not None:
            scores = raw_scores(name, ranking, "min_score")
            ranking = ranking.those(score >= min_score for score in scores)
        return ranking.first(self._requests[name].depth)

    def _first_text(self, name: str) -> str:
        """The text of a leg's first hit, with its metadata, since a leg may search a title too."""
        ranking = self._rankings[name]
        [chunk] = ranking.hits[:1] or self._fetch(name, ranking.ids[:1])
        values = [chunk.text, *chunk.metadata.values()] if chunk else []
        return " | ".join(value for value in values if isinstance(value, str))

    def _fetch(self, name: str, ids: Sequence[str]) -> Sequence[Chunk | None]:
        try:
            return Ranking(ids, source=self._rankings[name].source).chunks()
        except Exception as error:
            raise leg_failure({name: error}) from error


def _fullest(copies: Sequence[Chunk]) -> Chunk:
    """The copy to return, chosen so that the order of the legs cannot matter."""
    best = copies[0]
    if any(copy.text != best.text or copy.metadata != best.metadata for copy in copies[1:]):
        best = min(copies, key=_fullest_first)
    node = next((copy.node for copy in (best, *copies) if copy.node is not None), None)
    return best if node is best.node else replace(best, node=node)


def _fullest_first(chunk: Chunk) -> tuple[int, str, int, list[str]]:
    entries = sorted(map(repr, chunk.metadata.items()))
    return -len(chunk.text), chunk.text, -len(entries), entries
