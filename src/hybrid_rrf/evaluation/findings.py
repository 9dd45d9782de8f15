"""What the numbers say, in plain words."""

from collections import Counter
from collections.abc import Iterator
from itertools import combinations
from typing import TYPE_CHECKING

from hybrid_rrf.evaluation.misses import REASONS
from hybrid_rrf.evaluation.queries import ALL

if TYPE_CHECKING:
    from hybrid_rrf.evaluation.report import Report

_ENOUGH_QUERIES = 30


def findings(report: "Report") -> list[str]:
    """The most urgent first."""
    checks = (_unknown_labels, _regressions, _broken_legs, _worth, _misses, _caveats)
    return [finding for check in checks for finding in check(report)]


def _unknown_labels(report: "Report") -> Iterator[str]:
    if unknown := sorted({miss.id for miss in report.misses if miss.reason == "not_in_corpus"}):
        yield (
            f"{len(unknown)} labels, such as {unknown[0]!r}, are neither the id nor the source of "
            "a chunk. They lower every score."
        )


def _regressions(report: "Report") -> Iterator[str]:
    for kind, leg, difference in report.regressions:
        yield (
            f"On {kind} queries, fusion is worse than the leg {leg!r} alone: "
            f"nDCG@{report.k} {difference}."
        )
    if not report.regressions and len(report.legs) > 1:
        yield "On no query type is fusion significantly worse than one of its legs."


def _broken_legs(report: "Report") -> Iterator[str]:
    results, total = [trial.result for trial in report.trials], len(report.trials)
    for leg in report.legs:
        if failed := sum(leg not in result.seconds for result in results):
            yield f"The leg {leg!r} failed on {failed} of {total} queries, which score 0 for it."
        if empty := sum(not result.legs.get(leg) for result in results) - failed:
            share = "any query" if empty == total else f"{empty} of {total} queries"
            yield f"The leg {leg!r} returned nothing for {share}."
    seen = {leg: {i for r in results for i in r.legs.get(leg, ())} for leg in report.legs}
    for first, second in combinations(report.legs, 2):
        if seen[first] and seen[second] and seen[first].isdisjoint(seen[second]):
            yield (
                f"The legs {first!r} and {second!r} never share an id, so no chunk gets two votes. "
                "If they hold the same chunks, give them the same ids (assign_ids, or id_key)."
            )


def _worth(report: "Report") -> Iterator[str]:
    """Whether the other legs add anything to plain BM25."""
    kinds = {
        (leg, ranking.score_kind)
        for trial in report.trials
        for leg, ranking in trial.result.fusion.lists.items()
    }
    lexical = [
        leg
        for leg in report.legs
        if (leg, "bm25") in kinds or leg.lower().startswith(("lexical", "bm25"))
    ]
    others = [leg for leg in report.legs if leg not in lexical]
    if not (lexical and others):
        return
    gain = report.against(ALL, lexical[0])
    verdict = (
        "earns" if gain.better else "does not earn" if gain.worse else "has not shown that it earns"
    )
    cost = max(report.latency[leg]["median_ms"] for leg in others)
    helped = [kind for kind in report.types if report.against(kind, lexical[0]).better]
    exception = f" It does gain on {', '.join(helped)} queries." if helped else ""
    yield (
        f"Semantic search ({', '.join(map(repr, others))}) {verdict} its cost of {cost:.1f} ms a "
        f"query: against {lexical[0]!r} alone, fusion's nDCG@{report.k} is {gain}."
        f"{'' if gain.better else exception}"
    )


def _misses(report: "Report") -> Iterator[str]:
    if reasons := Counter(miss.reason for miss in report.misses):
        total = sum(len(trial.query.relevant) for trial in report.trials)
        counts = "; ".join(f"{REASONS[reason]} ({n})" for reason, n in reasons.most_common())
        yield f"Of {total} labels, {len(report.misses)} missed the top {report.k}: {counts}."


def _caveats(report: "Report") -> Iterator[str]:
    queries = [trial.query for trial in report.trials]
    sizes = {kind: len(at) for kind, at in report.types.items() if kind != ALL}
    if few := [f"{kind} ({size})" for kind, size in sizes.items() if size < _ENOUGH_QUERIES]:
        yield f"Too few queries to tell (under {_ENOUGH_QUERIES} a type): {', '.join(few)}."
    if inferred := sum(query.inferred for query in queries):
        yield f"The type of {inferred} queries was inferred from their text."
    if generated := sum(query.generated for query in queries):
        yield f"{generated} queries were generated from rare codes. They test exact lookup only."
