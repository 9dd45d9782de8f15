"""`evaluate`: each leg alone and the fusion, for each type of query."""

import json
import os
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hybrid_rrf.core.annotation import NOTICE
from hybrid_rrf.core.plan import Plan
from hybrid_rrf.core.settings import check_count
from hybrid_rrf.evaluation import output
from hybrid_rrf.evaluation.findings import findings
from hybrid_rrf.evaluation.metrics import Difference, Judge
from hybrid_rrf.evaluation.misses import explain_misses
from hybrid_rrf.evaluation.queries import ALL, load_queries
from hybrid_rrf.evaluation.trials import FUSED, Trial, by_type, run_trials

Queries = str | os.PathLike[str] | Iterable[Any]


class Regression(NamedTuple):
    """A type of query on which fusion's nDCG@k is significantly below a leg's."""

    type: str
    leg: str
    difference: Difference


def evaluate(retriever: Any, queries: Queries, k: int = 10, filter: Any = None) -> "Report":
    """Run labelled queries through a HybridRRFRetriever or a HybridIndex, each leg once a query.

    `queries` holds records such as `{"query": "...", "relevant": ["id"], "type": "identifier"}`,
    or is the path of a JSON Lines file, a CSV file or a BEIR folder.
    """
    plan = getattr(retriever, "plan", retriever)
    if not isinstance(plan, Plan):
        raise TypeError(
            f"A {type(retriever).__name__} cannot be evaluated. "
            "Wrap it first: HybridRRFRetriever(retrievers=[retriever])."
        )
    check_count("k", k)
    return Report(plan, run_trials(plan, load_queries(queries), k, filter), k)


class Report:
    """Scores by type and system, with `regressions`, `misses` and `findings`."""

    def __init__(self, plan: Plan, trials: list[Trial], k: int) -> None:
        self.plan, self.trials, self.k = plan, trials, k
        self.legs = list(plan.active)
        self.types = by_type(trials)
        self.judge = Judge([trial.query.relevant for trial in trials], k)
        self.lists = {name: [t.listed(name) for t in trials] for name in (*self.legs, FUSED)}
        self.per_query = {name: self.judge.all(lists) for name, lists in self.lists.items()}
        self.scores = {
            kind: {
                name: {metric: float(values[at].mean()) for metric, values in metrics.items()}
                for name, metrics in self.per_query.items()
            }
            for kind, at in self.types.items()
        }
        self.latency = {leg: self._latency(leg, self.types[ALL]) for leg in self.legs}
        self.regressions = self._regressions()
        self.misses = explain_misses(plan, trials, k)
        self.findings = findings(self)

    def against(self, kind: str, leg: str) -> Difference:
        """Fusion's nDCG@k less a leg's, on one type of query."""
        gains = self.per_query[FUSED]["ndcg"] - self.per_query[leg]["ndcg"]
        return Difference.of(gains[self.types[kind]])

    def to_dict(self) -> dict[str, Any]:
        """Everything in the report, as JSON's types."""
        return {
            "notice": NOTICE,
            "k": self.k,
            "rule": self.trials[0].result.rule,
            "types": {
                kind: {
                    "queries": len(at),
                    "inferred": sum(self.trials[i].query.inferred for i in at),
                    "generated": sum(self.trials[i].query.generated for i in at),
                    "latency": {leg: self._latency(leg, at) for leg in self.legs},
                }
                for kind, at in self.types.items()
            },
            "scores": self.scores,
            "regressions": [
                {"type": kind, "leg": leg, **asdict(difference)}
                for kind, leg, difference in self.regressions
            ],
            "findings": self.findings,
            "misses": [asdict(miss) for miss in self.misses],
        }

    def save_json(self, path: str | os.PathLike[str]) -> None:
        """Write `to_dict()`."""
        Path(path).write_text(json.dumps(self.to_dict(), indent=2), encoding="utf-8")

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write one page, with no script and nothing to load."""
        Path(path).write_text(output.page(self), encoding="utf-8", errors="replace")

    def save_trec(self, folder: str | os.PathLike[str]) -> None:
        """Write `qrels.txt`, and a run file for each leg and for the fusion."""
        output.write_trec(self, Path(folder))

    def __repr__(self) -> str:
        return output.text(self)

    def _repr_html_(self) -> str:
        return output.fragment(self)

    def _latency(self, leg: str, at: Iterable[int]) -> dict[str, float]:
        times = [s[leg] for s in (self.trials[i].result.seconds for i in at) if leg in s]
        median, p95 = np.percentile(times or [0], [50, 95]) * 1000
        return {"median_ms": float(median), "p95_ms": float(p95)}

    def _regressions(self) -> list[Regression]:
        found = []
        for leg in self.legs:
            losses = [Regression(kind, leg, self.against(kind, leg)) for kind in self.types]
            losses = [loss for loss in losses if loss.difference.worse]
            # All queries together are listed only if no one type accounts for their loss.
            found += [loss for loss in losses if loss.type != ALL] or losses
        return found
