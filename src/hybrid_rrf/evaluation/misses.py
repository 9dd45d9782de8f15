"""Why each relevant chunk is not in the top k."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from hybrid_rrf.core.capabilities import Scans, offering
from hybrid_rrf.core.chunks import Metadata
from hybrid_rrf.core.identity import DEFAULT_PLACE_KEYS
from hybrid_rrf.core.pairing import keyed_id
from hybrid_rrf.core.plan import Plan
from hybrid_rrf.evaluation.trials import FUSED, Trial

REASONS = {
    "not_returned": "no leg returned it",
    "below_k": "fusion ranked it below k",
    "filtered": "the filter excluded it",
    "not_in_corpus": "it is not in the corpus",
}


@dataclass(frozen=True)
class Miss:
    """A label that a query did not find, and its rank in each list that has it."""

    query_id: str
    id: str
    reason: str
    ranks: dict[str, int]


def ranks_of(trial: Trial, systems: Sequence[str]) -> dict[str, dict[str, int]]:
    """For each label, its rank in each of the lists that hold it."""
    ranks: dict[str, dict[str, int]] = {label: {} for label in trial.query.relevant}
    for system in systems:
        for rank, name in enumerate(trial.listed(system), 1):
            if name in ranks:
                ranks[name][system] = rank
    return ranks


def explain_misses(plan: Plan, trials: Sequence[Trial], k: int) -> list[Miss]:
    """A reason for every label outside a query's top k."""
    missed = [
        (trial, label, ranks)
        for trial in trials
        for label, ranks in ranks_of(trial, [*plan.active, FUSED]).items()
        if ranks.get(FUSED, k + 1) > k
    ]
    stored, complete = _look_up(plan, {label for _, label, ranks in missed if not ranks})
    misses = []
    for trial, label, ranks in missed:
        where, copies = trial.result.filter, stored.get(label, [])
        if ranks:
            reason = "below_k"
        elif not copies:
            reason = "not_in_corpus" if complete else "not_returned"
        else:
            reason = "filtered" if where and not any(map(where.matches, copies)) else "not_returned"
        misses.append(Miss(trial.query.id, label, reason, ranks))
    return misses


def _look_up(plan: Plan, labels: set[str]) -> tuple[dict[str, list[Metadata]], bool]:
    """The fields of the chunks under each label, and whether every leg could be asked."""
    stored: dict[str, list[Metadata]] = defaultdict(list)
    usual = plan.options.id_key is None and plan.options.place_keys == DEFAULT_PLACE_KEYS
    complete = True
    for name, leg in plan.active.items() if labels else ():
        scanning = offering(leg, Scans)
        chunks = scanning and scanning.scan(sorted(labels) if usual else None)
        complete &= chunks is not None
        for chunk in chunks or ():
            names = {str(plan.options.place_keys.source_of(chunk.fields))}
            with suppress(ValueError):
                names.add(
                    keyed_id(chunk, plan.options.id_key, name)
                    if plan.options.id_key
                    else str(chunk.id)
                )
            for label in names & labels:
                stored[label].append(chunk.fields)
    return stored, complete
