"""Match labels to candidates. A label is a chunk's id, a source, a file's name, or a passage."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from hybrid_rrf.core.chunks import Metadata
from hybrid_rrf.core.pairing import keyed_id
from hybrid_rrf.core.plan import Plan
from hybrid_rrf.evaluation.passages import comparable, held_by
from hybrid_rrf.evaluation.runs import QueryRun
from hybrid_rrf.filters.tree import passes

Stored = dict[str, list[Metadata]]  # the fields of the chunks under each label


def match_labels(plan: Plan, runs: Sequence[QueryRun]) -> None:
    """Give each run its `labels`, and its `reasons` for the labels that no candidate stands for."""
    stored, complete = _look_up(plan, runs)
    source_of = plan.options.place_keys.source_of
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
                source = str(plan.options.place_keys.source_of(chunk.fields))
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
