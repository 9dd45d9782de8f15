"""Run each query once, and match its labels: chunks' ids, sources, files' names and passages."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from hybrid_rrf.core.chunks import Metadata
from hybrid_rrf.core.pairing import keyed_id
from hybrid_rrf.core.pipeline import search
from hybrid_rrf.core.plan import Plan
from hybrid_rrf.core.results import SearchResult
from hybrid_rrf.evaluation.queries import LabelledQuery, comparable, held_by
from hybrid_rrf.filters.syntax import parse_filter
from hybrid_rrf.filters.tree import all_of, passes

# A report's names for the order that a search returns, and for that order without its reranker.
FUSED, BEFORE_RERANK = "fused", "before_rerank"
REASONS = {
    "not_returned": "no leg returned it",
    "below_k": "fusion ranked it below k",
    "filtered": "the filter excluded it",
    "not_in_corpus": "it is not in the corpus",
    "ambiguous": "several files have that name",
}
Stored = dict[str, list[Metadata]]  # the fields of the chunks under each label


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
    result = search(plan, query.text, k, all_of(parse_filter(filter), query.filter), with_pool=True)
    run = QueryRun(query, result, dict(query.relevant))
    if unmatched := [label for label in query.relevant if label not in result.fusion.scores]:
        passages = {p: comparable(query.passages[p]) for p in unmatched if p in query.passages}
        for hit in replace(result).pool:  # of a copy, or the report would keep every pool
            if (source := plan.keys.source_of(hit.fields)) is not None:
                run.sources[hit.id] = str(source)
            if held := held_by(hit.text, passages):
                run.passages[hit.id] = held
    return run


def match_labels(plan: Plan, runs: Sequence[QueryRun]) -> None:
    """Give each run its `labels`, and its `reasons` for the labels that no candidate stands for."""
    stored, complete = _look_up(plan, runs)
    source_of = plan.keys.source_of
    sources = {str(source_of(fields)) for chunks in stored.values() for fields in chunks}
    sources.update(source for run in runs for source in run.sources.values())
    by_name = defaultdict(set)
    for source in sources:
        for name in _names_of(source):
            by_name[name].add(source)

    for run in runs:
        for label in run.grades.keys() - run.result.fusion.scores.keys():
            named = {label} if label in sources else by_name[label]
            if len(named) > 1:
                run.reasons[label] = "ambiguous"
                continue
            chunks = (id_ for id_, source in run.sources.items() if source in named)
            run.labels |= {id_: label for id_ in chunks if id_ not in run.grades}
            if complete and not stored[label]:
                run.reasons[label] = "not_in_corpus"
            elif stored[label] and not any(passes(run.result.filter, f) for f in stored[label]):
                run.reasons[label] = "filtered"
        _match_passages(run)


def _match_passages(run: QueryRun) -> None:
    """A rank can find only one label, so a passage joins any other label on the same chunk."""
    joined: dict[str, str] = {}
    for id_, passages in run.passages.items():
        own = id_ if id_ in run.grades else run.labels.get(id_)
        run.labels[id_] = own or joined.get(passages[0], passages[0])
        for passage in passages:
            joined.setdefault(passage, run.labels[id_])
    run.grades = {name: g for name, g in run.grades.items() if joined.get(name, name) == name}


def _look_up(plan: Plan, runs: Sequence[QueryRun]) -> tuple[Stored, bool]:
    """The stored chunks of the labels that were not returned, and whether every leg could tell."""
    wanted, passages = set[str](), dict[str, str]()
    for run in runs:
        held = (label for labels in run.passages.values() for label in labels)
        missing = run.grades.keys() - {*run.result.fusion.scores, *run.sources.values(), *held}
        passages |= {p: comparable(run.query.passages[p]) for p in missing & {*run.query.passages}}
        wanted |= missing
    stored: Stored = defaultdict(list)
    complete, id_key = True, plan.options.id_key
    for name, leg in plan.active.items():
        # Ids and whole sources can be looked up. Only what is still not found takes a full scan.
        for names in sorted(wanted - passages.keys()), None:
            chunks = leg.scan(names) if wanted else ()
            complete &= chunks is not None
            for chunk in chunks or ():
                source = str(plan.keys.source_of(chunk.fields))
                labels = _names_of(source) if names is None else [source]
                with suppress(ValueError):
                    labels.append(keyed_id(chunk, id_key, name) if id_key else str(chunk.id))
                for label in wanted.intersection(labels + held_by(chunk.text, passages)):
                    stored[label].append(chunk.fields)
            wanted -= stored.keys()
    return stored, complete


def _names_of(source: str) -> list[str]:
    """For docs/en/faq.md: itself, en/faq.md and faq.md."""
    parts = source.replace("\\", "/").split("/")
    return [source, *("/".join(parts[at:]) for at in range(len(parts)))]
