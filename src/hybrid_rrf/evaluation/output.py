"""A report as terminal text, as HTML, and as TREC files."""

import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from hybrid_rrf.evaluation.metrics import METRICS
from hybrid_rrf.evaluation.runs import FUSED, REASONS
from hybrid_rrf.utils.rendering import printable, render

if TYPE_CHECKING:
    from hybrid_rrf.evaluation.report import Report

_WORST_QUERIES = 15
_DEPTHS = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000)


def plain_table(
    header: Sequence[str], rows: Iterable[Sequence[str]], lines: Iterable[str], labels: int
) -> str:
    """A table whose first `labels` columns are words and the rest numbers, with lines below."""
    columns = [
        Column(name, justify="left" if at < labels else "right", overflow="fold")
        for at, name in enumerate(header)
    ]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    buffer = io.StringIO()
    Console(file=buffer, width=110, color_system=None, force_jupyter=False).print(table)
    return "\n".join([buffer.getvalue(), *map(printable, lines)])


def text(report: "Report") -> str:
    """The table and the findings."""
    facts = report.to_dict()
    lines = [f"- {finding}" for finding in report.findings]
    lines += ["", f"Fused by {facts['rule']}: a {facts['notice']}."]
    return plain_table(_header(report), _rows(facts), lines, labels=2)


def fragment(report: "Report") -> str:
    """The table and the findings, for a notebook."""
    return render("summary.html", **_summary(report))


def page(report: "Report") -> str:
    """The whole report."""
    reasons = {(miss.query_id, miss.id): REASONS[miss.reason] for miss in report.misses}
    details = {"curves": _curves(report), "worst": _worst(report), "reasons": reasons}
    return render("report.html", **_summary(report), **details)


def write_trec(report: "Report", folder: Path) -> None:
    """Scores fall strictly, so that no tool reorders ties. Spaces in ids are percent-encoded."""
    folder.mkdir(parents=True, exist_ok=True)
    queries = [run.query for run in report.runs]
    qrels = [
        f"{_token(run.query.id)} 0 {_token(label)} {grade}\n"
        for run in report.runs
        for label, grade in run.grades.items()
    ]
    (folder / "qrels.txt").write_text("".join(qrels), encoding="utf-8")
    for name, lists in report.lists.items():
        lines = [
            f"{_token(query.id)} Q0 {_token(id_)} {rank} {len(ids) + 1 - rank} {_token(name)}\n"
            for query, ids in zip(queries, lists, strict=True)
            for rank, id_ in enumerate(ids, 1)
        ]
        (folder / f"{quote(name, safe='')}.run").write_text("".join(lines), encoding="utf-8")


def _token(name: str) -> str:
    return re.sub(r"[\s%]", lambda match: quote(match[0]), name)


def _header(report: "Report") -> list[str]:
    at_k = [f"{metric}@{report.k}" for metric in ("recall", "nDCG", "MRR")]
    return ["type", "system", "candidate recall", *at_k, "median ms"]


def _rows(facts: dict[str, Any]) -> list[list[str]]:
    rows = []
    for kind, systems in facts["scores"].items():
        about = facts["types"][kind]
        marks = [
            f"{about[m]} {m}" if about[m] < about["queries"] else m
            for m in ("inferred", "generated")
            if about[m]
        ]
        title = f"{kind} ({', '.join([str(about['queries']), *marks])})"
        for name, scores in systems.items():
            timed = about["latency"].get(name)
            latency = f"{timed['median_ms']:.1f}" if timed else ""
            rows.append([title, name, *(f"{scores[metric]:.3f}" for metric in METRICS), latency])
            title = ""
    return rows


def _summary(report: "Report") -> dict[str, Any]:
    facts = report.to_dict()
    return {"facts": facts, "header": _header(report), "rows": _rows(facts)}


def _curves(report: "Report") -> dict[str, Any]:
    """Candidate recall if each leg were cut at a depth. The pool is then the union of the legs."""
    deepest = max(len(ids) for leg in report.legs for ids in report.lists[leg])
    depths = [depth for depth in _DEPTHS if depth < deepest] + [max(deepest, 1)]
    recall: dict[str, list[float]] = {name: [] for name in (*report.legs, FUSED)}
    for depth in depths:
        cut = {leg: [ids[:depth] for ids in report.lists[leg]] for leg in report.legs}
        cut[FUSED] = [list(set().union(*lists)) for lists in zip(*cut.values(), strict=True)]
        for name, lists in cut.items():
            recall[name].append(float(report.judge.recall(lists, depth * len(report.legs)).mean()))
    return {"depths": depths, "recall": recall}


def _worst(report: "Report") -> list[Any]:
    """The runs that fusion did worst on, and among equals those that a leg did best on."""
    fused = report.per_query[FUSED]["ndcg"]
    best_leg = np.max([report.per_query[leg]["ndcg"] for leg in report.legs], axis=0)
    worst = np.lexsort((-best_leg, fused))[:_WORST_QUERIES]
    return [(report.runs[at], fused[at]) for at in worst if fused[at] < 1]
