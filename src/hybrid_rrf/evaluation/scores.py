"""The scores of each leg and of the fusion for each type of query, and what they say in words."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import combinations, product
from typing import NamedTuple

import numpy as np

from hybrid_rrf.core.plan import Plan
from hybrid_rrf.core.settings import RERANK
from hybrid_rrf.evaluation.metrics import Difference, Judge
from hybrid_rrf.evaluation.queries import ALL
from hybrid_rrf.evaluation.runs import BEFORE_RERANK, FUSED, REASONS, QueryRun, match_labels

_ENOUGH_QUERIES = 30
_VISIBLE = 0.0005  # the least difference that shows in three decimals
_BAD_LABELS = {
    "not_in_corpus": "match no chunk's id, source or text. Correct them",
    "ambiguous": "are the name of several files. Give more of the path",
}


class Regression(NamedTuple):
    """A type of query on which fusion's nDCG@k is significantly below a leg's."""

    type: str
    leg: str
    difference: Difference


@dataclass(frozen=True)
class Miss:
    """A label outside a query's top k, and its rank in each list that has it."""

    query_id: str
    id: str
    reason: str
    ranks: dict[str, int]


class Scores:
    """Scores by type and system. A system is a leg, the reranker, or the fusion."""

    def __init__(self, plan: Plan, runs: list[QueryRun], k: int) -> None:
        self.plan, self.runs, self.k = plan, runs, k
        self.legs = list(plan.active)
        self.reranked = plan.reranks
        kinds = np.array([run.query.type for run in runs])
        self.types = {str(kind): np.flatnonzero(kinds == kind) for kind in np.unique(kinds)}
        self.types[ALL] = np.arange(len(runs))
        match_labels(plan, runs)
        systems = [*self.legs, *([BEFORE_RERANK, RERANK] if self.reranked else []), FUSED]
        for run in runs:
            run.lists = {system: run.as_labels(self._order(run, system)) for system in systems}
        self.lists = {system: [run.lists[system] for run in runs] for system in systems}
        self.judge = Judge([run.grades for run in runs], k)
        self.per_query = {name: self.judge.all(lists) for name, lists in self.lists.items()}
        self.scores: dict[str, dict[str, dict[str, float]]] = {kind: {} for kind in self.types}
        for (kind, at), (name, metrics) in product(self.types.items(), self.per_query.items()):
            self.scores[kind][name] = {metric: float(v[at].mean()) for metric, v in metrics.items()}
        self.latency = self._latency(self.types[ALL])
        self.regressions = self._regressions()
        self.misses = list(self._misses())

    def against(self, kind: str, other: str, system: str = FUSED) -> Difference:
        """Fusion's nDCG@k, or another system's, less that of `other`, on one type of query."""
        gains = self.per_query[system]["ndcg"] - self.per_query[other]["ndcg"]
        return Difference.of(gains[self.types[kind]])

    def _order(self, run: QueryRun, system: str) -> list[str]:
        fusion = run.result.fusion
        if system == BEFORE_RERANK:
            legs = {name: listed for name, listed in fusion.lists.items() if name != RERANK}
            return self.plan.fuse(run.result.query, legs)[0].order()
        return fusion.order() if system == FUSED else run.result.legs.get(system, [])

    def _latency(self, at: Iterable[int]) -> dict[str, dict[str, float]]:
        seconds, latency = [self.runs[i].result.seconds for i in at], {}
        for name in (name for name in self.lists if name not in (FUSED, BEFORE_RERANK)):
            times = [taken[name] for taken in seconds if name in taken]
            median, p95 = np.percentile(times or [0], [50, 95]) * 1000
            latency[name] = {"median_ms": float(median), "p95_ms": float(p95)}
        return latency

    def _misses(self) -> Iterator[Miss]:
        for run in self.runs:
            for label in run.grades:
                if label not in run.lists[FUSED][: self.k]:
                    ranks = run.ranks(label)
                    reason = "below_k" if ranks else run.reasons.get(label, "not_returned")
                    yield Miss(run.query.id, label, reason, ranks)

    def _regressions(self) -> list[Regression]:
        found = []
        for leg in self.legs:
            losses = [Regression(kind, leg, self.against(kind, leg)) for kind in self.types]
            losses = [loss for loss in losses if loss.difference.worse]
            # All queries together are listed only if no one type accounts for their loss.
            found += [loss for loss in losses if loss.type != ALL] or losses
        return found


def findings(report: Scores) -> list[str]:
    """First what makes the scores doubtful, then what they show."""
    checks = (_bad_labels, _broken_legs, _best, _too_few, _losses, _worth, _reranker, _misses)
    return [finding for check in (*checks, _origins) for finding in check(report)]


def _bad_labels(report: Scores) -> Iterator[str]:
    for reason, problem in _BAD_LABELS.items():
        if labels := sorted({miss.id for miss in report.misses if miss.reason == reason}):
            yield (
                f"Some labels ({len(labels)}, such as {labels[0][:80]!r}) {problem}: they lower "
                "every score."
            )


def _broken_legs(report: Scores) -> Iterator[str]:
    results, total = [run.result for run in report.runs], len(report.runs)
    lists = [result.legs for result in results]
    for leg in report.legs:
        if failed := sum(leg not in result.seconds for result in results):
            yield f"The leg {leg!r} failed on {failed} of {total} queries, which score 0 for it."
        if empty := sum(not by_leg.get(leg) for by_leg in lists) - failed:
            share = "any query" if empty == total else f"{empty} of {total} queries"
            yield f"The leg {leg!r} returned nothing for {share}."
    seen = {leg: {id_ for by_leg in lists for id_ in by_leg.get(leg, ())} for leg in report.legs}
    for first, second in combinations(report.legs, 2):
        if seen[first] and seen[second] and seen[first].isdisjoint(seen[second]):
            yield (
                f"The legs {first!r} and {second!r} never share an id, so no chunk gets two votes. "
                "If they hold the same chunks, give them the same ids (assign_ids, or id_key)."
            )


def _best(report: Scores) -> Iterator[str]:
    if len(report.legs) < 2:
        return
    ndcg = {name: scores["ndcg"] for name, scores in report.scores[ALL].items()}
    leg = max(report.legs, key=ndcg.__getitem__)
    ranked = sorted([FUSED, *report.legs], key=ndcg.__getitem__, reverse=True)
    scores = f"nDCG@{report.k} is " + ", ".join(f"{ndcg[name]:.3f} for {name}" for name in ranked)
    if ndcg[leg] - ndcg[FUSED] >= _VISIBLE:
        lead = report.against(ALL, FUSED, leg)
        yield f"The leg {leg!r} alone is best, and beats the fusion by {lead}. {scores}."
    else:
        lead = report.against(ALL, leg)
        yield f"Over all queries, no leg beats fusion. Against {leg!r} it scores {lead}. {scores}."


def _too_few(report: Scores) -> Iterator[str]:
    sizes = {kind: len(at) for kind, at in report.types.items()}
    advice = f"Label at least {_ENOUGH_QUERIES} of each type before you choose by these scores"
    if sizes[ALL] < _ENOUGH_QUERIES:
        queries = "1 query is" if sizes[ALL] == 1 else f"{sizes[ALL]} queries are"
        yield f"{queries} too few to tell any but a large difference. {advice}."
    elif few := [f"{kind} ({size})" for kind, size in sizes.items() if size < _ENOUGH_QUERIES]:
        yield f"Some types have too few queries: {', '.join(few)}. {advice}."


def _losses(report: Scores) -> Iterator[str]:
    """Every type of query on which a leg alone is ahead, significantly or not."""
    significant = {(kind, leg) for kind, leg, _ in report.regressions}
    for kind in report.types:
        for leg in report.legs:
            loss = report.against(kind, leg)
            # With one type, or for all the queries, the finding on the best system has said it.
            is_news = kind != ALL and len(report.types) > 2 and loss.mean <= -_VISIBLE
            if is_news or (kind, leg) in significant:
                yield (
                    f"On {kind} queries, fusion is worse than the leg {leg!r} alone: "
                    f"nDCG@{report.k} {loss}."
                )


def _worth(report: Scores) -> Iterator[str]:
    """What the other legs add to plain BM25, and what they cost."""
    kinds = {leg: listed.score_kind for leg, listed in report.runs[0].result.fusion.lists.items()}
    named = {leg for leg in report.legs if leg.startswith(("lexical", "bm25"))}
    lexical = [leg for leg in report.legs if kinds.get(leg) == "bm25" or leg in named]
    others = [leg for leg in report.legs if leg not in lexical]
    # Queries that were generated from codes cannot show what semantic search is for.
    if lexical and others and not all(run.query.generated for run in report.runs):
        gain = report.against(ALL, lexical[0], BEFORE_RERANK if report.reranked else FUSED)
        cost = max(report.latency[leg]["median_ms"] for leg in others)
        yield (
            f"Adding {', '.join(map(repr, others))} to {lexical[0]!r} costs {cost:.1f} ms a query, "
            f"and changes nDCG@{report.k} by {gain}."
        )


def _reranker(report: Scores) -> Iterator[str]:
    if report.reranked:
        voted = sum(RERANK in run.result.seconds for run in report.runs)
        yield (
            f"The reranker voted on {voted} of {len(report.runs)} queries. It costs "
            f"{report.latency[RERANK]['median_ms']:.1f} ms a query, and changes nDCG@{report.k} by "
            f"{report.against(ALL, BEFORE_RERANK)}."
        )


def _misses(report: Scores) -> Iterator[str]:
    if reasons := Counter(miss.reason for miss in report.misses):
        total = sum(len(run.grades) for run in report.runs)
        counts = "; ".join(f"{REASONS[reason]} ({n})" for reason, n in reasons.most_common())
        yield f"Of {total} labels, {len(report.misses)} missed the top {report.k}: {counts}."


def _origins(report: Scores) -> Iterator[str]:
    queries = [run.query for run in report.runs]
    if inferred := sum(query.inferred for query in queries):
        yield f"The type of {inferred} queries was inferred from their text."
    if generated := sum(query.generated for query in queries):
        yield f"{generated} queries were generated from rare codes. They test exact lookup only."
