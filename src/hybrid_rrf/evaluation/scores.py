"""The scores of each leg alone and of the fusion, for each type of query."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from hybrid_rrf.core.plan import Plan
from hybrid_rrf.core.settings import RERANK
from hybrid_rrf.evaluation.metrics import Difference, Judge
from hybrid_rrf.evaluation.queries import ALL
from hybrid_rrf.evaluation.runs import BEFORE_RERANK, FUSED, QueryRun, match_labels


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
