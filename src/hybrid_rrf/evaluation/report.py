"""`evaluate`, and its report as JSON, terminal text, HTML and TREC files."""

import json
import os
import re
from dataclasses import asdict
from datetime import date
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from hybrid_rrf.core.plan import Plan
from hybrid_rrf.core.results import NOTICE
from hybrid_rrf.core.settings import check_count
from hybrid_rrf.evaluation.metrics import METRICS
from hybrid_rrf.evaluation.queries import Queries, load_queries
from hybrid_rrf.evaluation.runs import BEFORE_RERANK, FUSED, REASONS, QueryRun, run_query
from hybrid_rrf.evaluation.scores import Scores, findings
from hybrid_rrf.index.embedding.embedder import LOCAL_PREFIX, to_embedder
from hybrid_rrf.index.legs import IndexLeg, SemanticLeg
from hybrid_rrf.utils.rendering import plain_table, render

_WORST_QUERIES = 15
_DEPTHS = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000)


def evaluate(retriever: Any, queries: Queries, k: int = 10, filter: Any = None) -> "Report":
    """Run labelled queries through a HybridRRFRetriever or a HybridIndex, each leg once a query.

    `queries` holds records such as `{"query": "...", "relevant": ["id"], "type": "identifier"}` or
    `{"query": "...", "passages": ["a sentence that answers it"]}`. It may also be a LlamaIndex
    dataset, or the path of a JSON Lines, JSON or CSV file or of a BEIR folder.
    """
    plan = getattr(retriever, "plan", retriever)
    if not isinstance(plan, Plan):
        raise TypeError(
            f"A {type(retriever).__name__} cannot be evaluated. "
            "Wrap it first: HybridRRFRetriever(retrievers=[retriever])."
        )
    check_count("k", k)
    if taken := plan.legs.keys() & {FUSED, BEFORE_RERANK}:
        raise ValueError(f"A report needs the name {taken.pop()!r}. Give that leg another name.")
    # One query at a time, so that each leg's latency is its own.
    runs = [run_query(plan, query, k, filter) for query in load_queries(queries)]
    return Report(plan, runs, k, _about(plan, getattr(retriever, "retrievers", ())))


class Report(Scores):
    """`scores`, `regressions`, `misses` and `findings`. `about` names corpus, model and date."""

    def __init__(self, plan: Plan, runs: list[QueryRun], k: int, about: dict[str, str]) -> None:
        super().__init__(plan, runs, k)
        self.about, self.findings = about, findings(self)

    def to_dict(self) -> dict[str, Any]:
        """Everything in the report, as JSON's types."""
        return {
            "notice": NOTICE,
            "about": self.about,
            "k": self.k,
            "rule": self.runs[0].result.rule,
            "types": {
                kind: {
                    "queries": len(at),
                    "inferred": sum(self.runs[i].query.inferred for i in at),
                    "generated": sum(self.runs[i].query.generated for i in at),
                    "latency": self._latency(at),
                }
                for kind, at in self.types.items()
            },
            "scores": self.scores,
            "regressions": [
                {"type": kind, "leg": leg, **asdict(loss)} for kind, leg, loss in self.regressions
            ],
            "findings": self.findings,
            "misses": [asdict(miss) for miss in self.misses],
        }

    def save_json(self, path: str | os.PathLike[str]) -> None:
        """Write `to_dict()`."""
        Path(path).write_text(json.dumps(self.to_dict(), indent=2), encoding="utf-8")

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write one page, with no script and nothing to load."""
        reasons = {(miss.query_id, miss.id): REASONS[miss.reason] for miss in self.misses}
        details = {"curves": _curves(self), "worst": _worst(self), "reasons": reasons}
        page = render("report.html", facts=self.to_dict(), **self._table(), **details)
        Path(path).write_text(page, encoding="utf-8", errors="replace")

    def save_trec(self, folder: str | os.PathLike[str]) -> None:
        """Write `qrels.txt`, and a run file for each leg and for the fusion.

        Scores fall strictly, so that no tool reorders ties. Spaces in ids are percent-encoded.
        """
        files: dict[str, list[tuple[Any, ...]]] = {}
        files["qrels.txt"] = [(r.query.id, 0, *one) for r in self.runs for one in r.grades.items()]
        for name in self.lists:
            files[f"{quote(name, safe='')}.run"] = [
                (run.query.id, "Q0", id_, rank, len(run.lists[name]) + 1 - rank, name)
                for run in self.runs
                for rank, id_ in enumerate(run.lists[name], 1)
            ]
        Path(folder).mkdir(parents=True, exist_ok=True)
        for name, rows in files.items():
            lines = (" ".join(map(_token, row)) + "\n" for row in rows)
            Path(folder, name).write_text("".join(lines), encoding="utf-8")

    def __repr__(self) -> str:
        lines = [f"- {finding}" for finding in self.findings]
        lines += ["", f"Fused by {self.plan.rule}: a {NOTICE}."]
        return plain_table(**self._table(), lines=lines, labels=2)

    def _repr_html_(self) -> str:
        return render("summary.html", facts=self.to_dict(), **self._table())

    def _table(self) -> dict[str, Any]:
        rows = []
        for kind, about in self.to_dict()["types"].items():
            counts = {m: about[m] for m in ("inferred", "generated") if about[m]}
            marks = [f"{n} {mark}" if n < about["queries"] else mark for mark, n in counts.items()]
            title = f"{kind} ({', '.join([str(about['queries']), *marks])})"
            for name, scores in self.scores[kind].items():
                timed = about["latency"].get(name)
                latency = f"{timed['median_ms']:.1f}" if timed else ""
                rows.append([title, name, *(f"{scores[m]:.3f}" for m in METRICS), latency])
                title = ""
        at_k = [f"{metric}@{self.k}" for metric in ("recall", "nDCG", "MRR")]
        return {"header": ["type", "system", "candidate recall", *at_k, "median ms"], "rows": rows}


def _token(value: object) -> str:
    return re.sub(r"[\s%]", lambda match: quote(match[0]), str(value))


def _curves(report: Scores) -> dict[str, Any]:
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


def _worst(report: Scores) -> list[Any]:
    """The runs that fusion did worst on, and among equals those that a leg did best on."""
    fused = report.per_query[FUSED]["ndcg"]
    best_leg = np.max([report.per_query[leg]["ndcg"] for leg in report.legs], axis=0)
    worst = np.lexsort((-best_leg, fused))[:_WORST_QUERIES]
    return [(report.runs[at], fused[at]) for at in worst if fused[at] < 1]


def _about(plan: Plan, retrievers: Any) -> dict[str, str]:
    """The corpus and the model, as far as an index or a framework's vector retriever tells."""
    about = {"corpus": "not known", "model": "none known", "date": date.today().isoformat()}
    for given in retrievers.values() if isinstance(retrievers, dict) else retrievers:
        store = getattr(given, "vectorstore", getattr(given, "_vector_store", None))
        if model := getattr(given, "_embed_model", getattr(store, "embeddings", None)):
            about |= {"corpus": type(store).__name__, "model": to_embedder(model).name}
    for leg in plan.active.values():
        if isinstance(leg, IndexLeg):
            place = getattr(leg.store, "folder", "an index")
            about["corpus"] = f"{place}, {leg.store.count():,} chunks"
        if isinstance(leg, SemanticLeg):
            about["model"] = leg.embedder.name.removeprefix(LOCAL_PREFIX)
    return about
