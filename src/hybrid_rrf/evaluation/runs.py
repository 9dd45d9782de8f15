"""Run each query once, and keep what its candidates have to do with its labels."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from hybrid_rrf.core.pipeline import search
from hybrid_rrf.core.plan import Plan
from hybrid_rrf.core.results import SearchResult
from hybrid_rrf.evaluation.passages import comparable, held_by
from hybrid_rrf.evaluation.queries import LabelledQuery
from hybrid_rrf.filters.syntax import parse_filter
from hybrid_rrf.filters.tree import all_of

# A report's names for the order that a search returns, and for that order without its reranker.
FUSED, BEFORE_RERANK = "fused", "before_rerank"
REASONS = {
    "not_returned": "no leg returned it",
    "below_k": "fusion ranked it below k",
    "filtered": "the filter excluded it",
    "not_in_corpus": "it is not in the corpus",
    "ambiguous": "several files have that name",
}


@dataclass
class QueryRun:
    """A query, its result, and the grade of each of its labels."""

    query: LabelledQuery
    result: SearchResult
    grades: dict[str, int]
    # By candidate id: its source, the passages that it holds, and the label that it stands for.
    sources: dict[str, str] = field(default_factory=dict)
    passages: dict[str, list[str]] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)  # why no leg could return a label
    lists: dict[str, list[str]] = field(default_factory=dict)  # each system's, in labels' terms

    def as_labels(self, ids: Iterable[str]) -> list[str]:
        """A ranking in the labels' terms. A label's later chunks only take up places."""
        names: dict[str, None] = {}
        for id_ in ids:
            label = self.labels.get(id_, id_)
            name = next(n for n in (label, id_, f"{id_} again") if n not in names)
            names[name] = None
        return list(names)

    def ranks(self, label: str) -> dict[str, int]:
        """A label's rank in each of the lists that hold it."""
        return {name: ids.index(label) + 1 for name, ids in self.lists.items() if label in ids}


def run_query(plan: Plan, query: LabelledQuery, k: int, filter: Any) -> QueryRun:
    """Search, and read the candidates unless their ids account for every label."""
    result = search(plan, query.text, k, all_of(parse_filter(filter), query.filter))
    run = QueryRun(query, result, dict(query.relevant))
    if unmatched := [label for label in query.relevant if label not in result.fusion.scores]:
        passages = {p: comparable(query.passages[p]) for p in unmatched if p in query.passages}
        for hit in replace(result).pool:  # of a copy, or the report would keep every pool
            if (source := plan.options.place_keys.source_of(hit.fields)) is not None:
                run.sources[hit.id] = str(source)
            if held := held_by(hit.text, passages):
                run.passages[hit.id] = held
    return run
