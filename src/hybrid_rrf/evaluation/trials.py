"""Run each query once, and keep what the legs said."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hybrid_rrf.core.arrays import Array
from hybrid_rrf.core.filter_syntax import parse_filter
from hybrid_rrf.core.filters import all_of
from hybrid_rrf.core.pipeline import search
from hybrid_rrf.core.plan import Plan
from hybrid_rrf.core.results import SearchResult
from hybrid_rrf.evaluation.queries import ALL, LabelledQuery

FUSED = "fused"


@dataclass
class Trial:
    """One query and its result. `sources` gives the labelled source of a hit that has one."""

    query: LabelledQuery
    result: SearchResult
    sources: dict[str, str]

    def listed(self, system: str) -> list[str]:
        """A leg's list or the fused pool, in the labels' terms."""
        order = self.result.fusion.order
        return self.credited(order if system == FUSED else self.result.legs.get(system, ()))

    def credited(self, ids: Iterable[str]) -> list[str]:
        """The first chunk of a labelled source stands for it. Its others only take up places."""
        if not self.sources:
            return list(ids)
        names: dict[str, None] = {}
        for id_ in ids:
            source = self.sources.get(id_)
            names[id_ if source is None or source in names else source] = None
        return list(names)


def run_trials(plan: Plan, queries: Sequence[LabelledQuery], k: int, filter: Any) -> list[Trial]:
    """One query at a time, so that each leg's latency is its own."""
    if FUSED in plan.legs:
        raise ValueError(f"A report calls the fusion {FUSED!r}. Give that leg another name.")
    where, trials = parse_filter(filter), []
    for query in queries:
        result = search(plan, query.text, k, all_of(where, query.filter))
        sources = {}
        if not query.relevant.keys() <= result.fusion.scores.keys():
            for hit in result.pool:
                source = plan.options.place_keys.source_of(hit.fields)
                if (
                    source is not None
                    and str(source) in query.relevant
                    and hit.id not in query.relevant
                ):
                    sources[hit.id] = str(source)
        trials.append(Trial(query, result, sources))
    return trials


def by_type(trials: Sequence[Trial]) -> dict[str, Array]:
    """The positions of each type's queries, and last of all the queries."""
    positions = defaultdict(list)
    for at, trial in enumerate(trials):
        positions[trial.query.type].append(at)
    return {kind: np.array(at) for kind, at in sorted(positions.items())} | {
        ALL: np.arange(len(trials))
    }
