"""One hybrid search: run the legs, identify, filter, fuse, load, rerank, annotate.

Every interface calls `search`: both frameworks and the index, sync, async and in batches.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from hybrid_rrf.core.chunks import Chunk, is_blank
from hybrid_rrf.core.concurrency import Outcome, Task, one_search, run_all, start
from hybrid_rrf.core.fusion import Fused, exact_boosts, raw_scores
from hybrid_rrf.core.legs import Ask, Hits, Leg, Ranking, Remote, Request, VectorStoreLeg, widen
from hybrid_rrf.core.pairing import Identified, agree, identify, lookalikes
from hybrid_rrf.core.plan import Plan, StoreCheck, check_required, scope_of
from hybrid_rrf.core.recheck import STALE, BM25Leg, Recheck
from hybrid_rrf.core.results import Hit, SearchResult, annotate
from hybrid_rrf.core.settings import MAX_DEPTH, RERANK, check_count
from hybrid_rrf.errors import FilterError, leg_failure
from hybrid_rrf.filters.tree import passes, verdict

# How a framework's class calls a leg, so that the call shows in that framework's traces.
Observer = Callable[[str, Leg, Request], Ranking]
Best = list[tuple[Fused, Chunk]]
MAX_QUERY_LENGTH = 100_000
_TEXTS_DIFFER = "The legs hold different texts under this id, so one is out of date. Re-index both."
_TOO_STRICT = (
    "it may have missed chunks, as it was held to the strictest meaning of another leg's filter, "
    "which does not look into lists. Move that filter to the hybrid retriever."
)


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
    outer: Recheck | None = None,
) -> SearchResult:
    """The best `k` chunks. Only `with_pool` are stores asked for the other candidates too."""
    query, k = checked_query(query), plan.settings.k if k is None else k
    check_count("k", k)
    timeout, degrades = plan.options.timeout, plan.options.on_error == "degrade"
    is_guarded = degrades or timeout is not None
    if writers := {name: leg.rewritten for name, leg in plan.legs.items() if leg.rewritten}:
        # LLMs write their legs' filters first, since those bind the other legs.
        calls = {n: Task(partial(w, query), plan.legs[n].owner_id) for n, w in writers.items()}
        written = run_all(calls if query.strip() else {}, timeout)
        _failure_notes(plan, written, essential=True)
        plan = Plan({**plan.legs, **written.values}, plan.options)
    scope, recheck = scope_of(plan, filter), _recheck_for(plan, outer)
    check_required(plan.options.require_filter, scope.filter)
    requests, asks, tasks, limit = {}, {}, {}, plan.options.max_concurrency
    for name, leg in plan.active.items():
        within = recheck if recheck and not isinstance(leg.innermost(), BM25Leg) else None
        depth, where = max(plan.depths[name], k), scope.filters[name]
        requests[name] = request = Request(query, depth, where, bundle, degrades, limit, within)
        asked = _Admitted(leg, scope.store_checks[name]) if scope.store_checks[name] else leg
        asks[name] = ask = partial(observe, name, asked)
        inline = timeout is None and leg.runs_inline(request)
        tasks[name] = Task(partial(_answer, ask, request, is_guarded), leg.owner_id, inline)
    answers = run_all(tasks, timeout, limit)
    notes = _failure_notes(plan, answers, essential=not answers.values)

    # The first pass reads as few chunks as it can. If the best turn out to be stale or blank, or
    # to look alike, the second pass reads them all.
    count = max(k, plan.settings.rerank_depth) if plan.reranks else k
    is_cheap = not (recheck and recheck.needs_searches(answers.values.values()))
    for thorough in (False, True):
        at_once = thorough or (is_cheap and (with_pool or is_guarded))
        rankings = answers.values | _rechecked(plan, recheck, answers, asks, requests, at_once)
        found = _Candidates(plan, query, requests, rankings, thorough, with_pool)
        best = found.load(count)
        is_stale = any(STALE in ranking.notes for ranking in rankings.values() if ranking.current)
        with_text = len([chunk for _, chunk in best if chunk.text.strip()])
        if not (is_stale or with_text < min(count, len(found.fusion.scores)) or found.alike(best)):
            break
    if plan.reranks and best:
        chunks = [replace(chunk, id=fused.id) for fused, chunk in best]
        rerank = partial(plan.options.rerank.rank, query, chunks[: plan.settings.rerank_depth])
        vote = run_all({RERANK: Task(rerank, plan.options.rerank.owner_id)}, timeout)
        notes += _failure_notes(plan, vote)
        answers.seconds |= vote.seconds
        found.fusion, _ = plan.fuse(query, {**found.fusion.lists, **vote.values}, found.fusion.last)
        best = found.load(k)
    notes += [f"{name}: {note}" for name, ranking in rankings.items() for note in ranking.notes]
    notes += found.notes
    for name, where in scope.filters.items() if len(set(scope.filters.values())) > 1 else ():
        if not all(passes(where, chunk.fields) for _, chunk in best):
            notes.append(f"{name}: {_TOO_STRICT}")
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


def _answer(ask: Ask, request: Request, is_guarded: bool) -> Ranking:
    """Fetch chunks now, if a store that fails later would escape `timeout` or `on_error`."""
    ranking = Ranking([]) if request.finds_nothing else ask(request)
    if is_guarded and isinstance(ranking.source, Remote):
        ranking.chunks()
    return ranking


def _recheck_for(plan: Plan, outer: Recheck | None) -> Recheck | None:
    """With the stores that BM25 may copy, here and beside a retriever that holds this one."""
    leaves = [leaf for leg in plan.legs.values() for leaf in leg.leaves()]
    leaves += outer.stores if outer else ()
    stores = {id(leaf.store): leaf for leaf in leaves if isinstance(leaf, VectorStoreLeg)}
    always = plan.options.recheck == "always" or bool(outer and outer.always)
    applies = plan.options.recheck and stores and any(isinstance(one, BM25Leg) for one in leaves)
    return Recheck(list(stores.values()), always) if applies else None


def _rechecked(
    plan: Plan,
    recheck: Recheck | None,
    answers: Outcome[Ranking],
    asks: Mapping[str, Ask],
    requests: Mapping[str, Request],
    at_once: bool,
) -> dict[str, Ranking]:
    """The answers of the BM25 legs, with their chunks taken from the stores that they copy."""
    if recheck is None:
        return {}
    tasks = {}
    recheck.answers = {leaf: None for name in answers.failures for leaf in plan.legs[name].leaves()}
    for name, ranking in answers.values.items():
        recheck.answers[leg := plan.legs[name].innermost()] = ranking
        if isinstance(leg, BM25Leg):
            check = partial(recheck, leg, asks[name], requests[name], ranking, at_once)
            tasks[name] = Task(check, ("recheck", leg.owner_id), inline=True)
    checked = run_all(tasks, plan.options.timeout)
    degraded = _failure_notes(plan, checked)
    unchecked = {name: replace(answers.values[name], notes=degraded) for name in checked.failures}
    return checked.values | unchecked


def _failure_notes(plan: Plan, outcome: Outcome[Any], essential: bool = False) -> list[str]:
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
        self._legs = {name: plan.legs[name].innermost() for name in answers}
        id_key, sources = plan.options.id_key, {ranking.source for ranking in answers.values()}
        self._share_ids = len(sources) == 1 and None not in sources and id_key is None
        self.identified = Identified(answers)
        if not self._share_ids:
            self.identified = identify(answers, id_key, plan.keys, thorough)
        checked = [
            name
            for name, ranking in answers.items()
            if thorough
            or not all(ranking.hits)
            or (requests[name].filter and not ranking.filtered)
            or (isinstance(ranking.source, Remote) and with_pool)
        ]
        self._rankings = {name: self._cut(name, r) for name, r in self._admit(checked).items()}
        boosts = {}
        if plan.settings.auto or with_pool:  # `tune` tries the automatic weights on a result
            boosts = exact_boosts(query, self._rankings, self._first_text)
        lists = {  # plain values, which a result can keep
            name: replace(r, hits=(), source=None, current=None, boost=boosts.get(name, 1.0))
            for name, r in self._rankings.items()
        }
        self.fusion, self.notes = plan.fuse(query, lists, self._blank_ids() if thorough else ())

    def load(self, count: int | None) -> Best:
        """The best ids with their chunks, at one request a store.

        An id is left out if one of its copies turns out to be gone or ineligible.
        """
        best, legs_by_source = self.fusion.top(count), defaultdict(list)
        for name, ranking in self._rankings.items():
            legs_by_source[ranking.source or name].append(name)
        copies: dict[str, dict[str, Chunk]] = {fused.id: {} for fused in best}
        for name, *others in legs_by_source.values():
            ranking = self._rankings[name]
            wanted = [fused for fused in best if not fused.legs.keys().isdisjoint([name, *others])]
            if ranking.source:
                chunks = self._read(name, partial(ranking.source, [fused.id for fused in wanted]))
            else:
                chunks = [ranking.hits[fused.legs[name]["rank"] - 1] for fused in wanted]
            if ranking.current:  # if its first hit is gone, so may be all that kept others out
                current = partial(ranking.current, [*chunks, *ranking.chunks(1)])
                chunks = self._read(name, current, self._plan.options.timeout)
            for fused, chunk in zip(wanted, chunks, strict=False):
                if not (chunk and passes(self._requests[name].filter, chunk.fields)):
                    copies.pop(fused.id, None)
                elif fused.id in copies:
                    copies[fused.id][name] = chunk
        return [(f, self._fullest(f.id, copies[f.id])) for f in best if f.id in copies]

    def alike(self, best: Best) -> dict[str, str]:
        """A note for each of the best that may be the same chunk as another."""
        if self._share_ids or len({chunk.text for _, chunk in best}) == len(best):
            return {}
        chunks = {fused.id: chunk for fused, chunk in best}
        return lookalikes(chunks, self._rankings.values(), self._plan.keys)

    def hits(self, best: Best | None, notes: list[str]) -> list[Hit]:
        """The best, or else every candidate, annotated."""
        best = self.load(None) if best is None else best
        hits, alike = [], self.alike(best)
        for fused, chunk in best:
            own = filter(None, [self.identified.notes.get(fused.id), alike.get(fused.id)])
            hits.append(annotate(fused, chunk, self.fusion, self._plan.rule, [*notes, *own]))
        return hits

    def _fullest(self, id_: str, by_leg: Mapping[str, Chunk]) -> Chunk:
        """The copy to return, whatever the order of the legs. A store overrules any other."""
        best, *others = copies = list(by_leg.values())
        if not others:
            return best
        if any(copy.text != best.text or copy.metadata != best.metadata for copy in others):
            if any(copy.text != best.text for copy in others):
                self.identified.notes[id_] = _TEXTS_DIFFER
            stored = [c for n, c in by_leg.items() if isinstance(self._legs[n], VectorStoreLeg)]
            record = min(stored or copies, key=_fullest_first)
            best = min((c for c in copies if c is record or agree(c, record)), key=_fullest_first)
        node = next((copy.node for copy in (best, *copies) if copy.node is not None), None)
        return best if node is best.node else replace(best, node=node)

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

    def _blank_ids(self) -> set[str]:
        """The hits that a leg found by the vector of no text, which means nothing."""
        blank = set()
        for name, ranking in self._rankings.items():
            if (keys := self._legs[name].embedded_keys) is not None:
                hits = zip(ranking.ids, ranking.chunks(), strict=True)
                blank |= {id_ for id_, hit in hits if hit and is_blank(hit, keys)}
        return blank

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
        [chunk] = self._read(name, partial(ranking.chunks, 1))
        values = [chunk.text, *chunk.metadata.values()] if chunk else []
        return " | ".join(value for value in values if isinstance(value, str))

    def _read(self, name: str, read: Callable[[], Hits], timeout: float | None = None) -> Hits:
        """Read chunks after a leg has answered. A failure is still that leg's."""
        try:
            return read() if timeout is None else start(read).result(timeout)
        except Exception as error:
            raise leg_failure({name: error}) from error


def _fullest_first(chunk: Chunk) -> tuple[int, str, int, list[str]]:
    entries = sorted(map(repr, chunk.metadata.items()))
    return -len(chunk.text), chunk.text, -len(entries), entries
