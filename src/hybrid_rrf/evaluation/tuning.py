"""`tune`: search the settings over stored leg results, and adopt only a gain that holds up."""

import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from hybrid_rrf.core.fusion import has_scores
from hybrid_rrf.core.settings import Settings
from hybrid_rrf.evaluation.metrics import Difference
from hybrid_rrf.evaluation.queries import ALL, Queries
from hybrid_rrf.evaluation.report import Report, evaluate
from hybrid_rrf.evaluation.runs import FUSED
from hybrid_rrf.utils.arrays import Array
from hybrid_rrf.utils.rendering import plain_table

_CONSTANTS = (1, 3, 10, 30, 60)
_FACTORS = (2.0, 0.5, 4.0, 0.25, 10.0, 0.1)
_DEPTHS = (50, 20)
_RERANK_WEIGHTS = (1, 2, 0.5, 4, 10, 100, 0)
_FOLDS, _FEWEST_QUERIES = 5, 10


@dataclass(frozen=True)
class Tuning:
    """The settings to use, why, and nDCG@k by type: as it is now, and cross-validated."""

    settings: Settings
    changed: bool
    reason: str
    current: dict[str, float]
    gains: dict[str, Difference]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the settings, for `settings=` or `--settings`."""
        self.settings.save(path)

    def to_dict(self) -> dict[str, Any]:
        scores = {}
        for kind, gain in self.gains.items():
            now, later = self.current[kind], self.current[kind] + gain.mean
            scores[kind] = {"current": now, "cross_validated": later, "gain": asdict(gain)}
        outcome = {"changed": self.changed, "reason": self.reason, "ndcg": scores}
        return {"settings": self.settings.to_dict(), **outcome}

    def __repr__(self) -> str:
        rows = [
            [kind, f"{now:.3f}", f"{now + self.gains[kind].mean:.3f}", str(self.gains[kind])]
            for kind, now in self.current.items()
        ]
        lines = [self.reason, f"Settings: {self.settings.to_dict()}"]
        return plain_table(["type", "nDCG now", "cross-validated", "gain"], rows, lines, labels=1)


def tune(retriever: Any, queries: Queries | None = None, k: int = 10, filter: Any = None) -> Tuning:
    """Look for better c, depth, weights and method, or with a reranker, a better rerank_weight.

    It takes what `evaluate` takes, or its report.
    """
    if isinstance(retriever, Report):
        report = retriever
    elif queries is None:
        raise TypeError("tune needs labelled queries, or a report from evaluate.")
    else:
        report = evaluate(retriever, queries, k, filter)
    # Spelt out, so that the saved settings do not depend on a default.
    current = replace(report.plan.settings, c=report.plan.c)
    current = replace(current, weights="auto") if report.plan.settings.auto else current
    now = report.per_query[FUSED]["ndcg"]
    held_out, chosen = np.zeros(len(now)), current

    enough = len(now) >= _FEWEST_QUERIES
    if enough:
        options = [current, *_options(report, current)]
        gains = np.array([now, *(_ndcg(report, option) for option in options[1:])]) - now
        folds = _folds(report)
        for fold in range(_FOLDS):
            held_out[folds == fold] = gains[_best(report, gains, folds != fold), folds == fold]
        chosen = options[_best(report, gains, folds >= 0)]

    by_type = {kind: Difference.of(held_out[at]) for kind, at in report.types.items()}
    hurt = [kind for kind, gain in by_type.items() if gain.worse and kind != ALL]
    changed = by_type[ALL].better and not hurt and chosen is not current
    if changed:
        reason = "New settings: their gain holds on queries that they were not chosen on."
    elif not enough:
        reason = f"Settings kept: tuning needs at least {_FEWEST_QUERIES} queries."
    elif hurt:
        reason = f"Settings kept: tuning would significantly hurt {', '.join(hurt)} queries."
    else:
        reason = "Settings kept: no setting that spares every type gains more than noise."
    scores = {kind: systems[FUSED]["ndcg"] for kind, systems in report.scores.items()}
    return Tuning(chosen if changed else current, changed, reason, scores, by_type)


def _options(report: Report, current: Settings) -> Iterator[Settings]:
    """The settings to try, the plainer first. No depth can go beyond what was stored."""
    if report.reranked:  # other settings would give the reranker candidates that it has not scored
        yield from (replace(current, rerank_weight=weight) for weight in _RERANK_WEIGHTS)
        return
    plan = report.plan
    equal = {name: float(name in plan.active) for name in plan.legs}
    weightings: list[Any] = [equal]
    # With two legs, raising one is lowering the other.
    for leg in report.legs if len(report.legs) > 2 else report.legs[1:]:
        weightings += [equal | {leg: factor} for factor in _FACTORS]
    if len(report.legs) == len(plan.legs):
        weightings.append("auto")
    shallower = [d for d in _DEPTHS if report.k <= d < min(plan.depths.values())]
    rules: list[dict[str, Any]] = [{"method": "rrf", "c": c} for c in _CONSTANTS]
    if all(has_scores(r) for run in report.runs for r in run.result.fusion.lists.values()):
        rules.append({"method": "minmax", "c": None})
    for depth, rule, weights in product([current.depth, *shallower], rules, weightings):
        yield replace(current, depth=depth, weights=weights, **rule)


def _ndcg(report: Report, settings: Settings) -> Array:
    plan, lists = report.plan.with_settings(settings), []
    for run in report.runs:
        cut = {
            name: listed.first(max(plan.depths.get(name, settings.rerank_depth), report.k))
            for name, listed in run.result.fusion.lists.items()
        }
        lists.append(run.as_labels(plan.fuse(run.result.query, cut)[0].order(report.k)))
    return report.judge.ndcg(lists)


def _folds(report: Report) -> Array:
    """A fold for each query, with each type spread evenly, the same on every run."""
    random = np.random.default_rng(0)
    shuffled = [random.permutation(at) for kind, at in report.types.items() if kind != ALL]
    return np.argsort(np.concatenate(shuffled)) % _FOLDS


def _best(report: Report, gains: Array, used: Array) -> int:
    """The option that gains most on some queries, and hurts none of their types."""
    groups = [at[used[at]] for at in report.types.values() if used[at].any()]
    ranked = np.argsort(-gains[:, used].mean(axis=1).round(9), kind="stable")
    harmless = (n for n in ranked if not any(Difference.of(gains[n, at]).worse for at in groups))
    return int(next(harmless))
