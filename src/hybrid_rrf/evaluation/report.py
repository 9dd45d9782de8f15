"""`evaluate`: each leg alone and the fusion, for each type of query."""

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hybrid_rrf.core.plan import Plan
from hybrid_rrf.core.results import NOTICE
from hybrid_rrf.core.settings import RERANK, check_count
from hybrid_rrf.evaluation import output
from hybrid_rrf.evaluation.findings import findings
from hybrid_rrf.evaluation.metrics import Difference, Judge
from hybrid_rrf.evaluation.queries import ALL, Queries, load_queries
from hybrid_rrf.evaluation.runs import BEFORE_RERANK, FUSED, QueryRun, match_labels, run_query
from hybrid_rrf.index.embedding.embedder import LOCAL_PREFIX, to_embedder
from hybrid_rrf.index.legs import IndexLeg, SemanticLeg


class Regression(NamedTuple):
    """A type of query on which fusion's nDCG@k is significantly below a leg's."""

    type: str
    leg: str
    difference: Difference


@dataclass(frozen=True)
class Miss:
    """A label outside a query's top k, and its rank in each list that has it."""

    query_id: str
    id: str
    reason: str
    ranks: dict[str, int]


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


class Report:
    """Scores by type and system, with `regressions`, `misses` and `findings`.

    A system is a leg, the reranker, or the fusion. `about` names the corpus, model and date.
    """

    def __init__(self, plan: Plan, runs: list[QueryRun], k: int, about: dict[str, str]) -> None:
        self.plan, self.runs, self.k, self.about = plan, runs, k, about
        self.legs = list(plan.active)
        self.reranked = plan.reranks
        kinds = np.array([run.query.type for run in runs])
        self.types = {str(kind): np.flatnonzero(kinds == kind) for kind in np.unique(kinds)}
        self.types[ALL] = np.arange(len(runs))
        match_labels(plan, runs)
        systems = [*self.legs, *([BEFORE_RERANK, RERANK] if self.reranked else []), FUSED]
        for run in runs:
            run.lists = {system: run.as_labels(self._order(run, system)) for system in systems}
        self.lists = {system: [run.lists[system] for run in runs] for system in systems}
        self.judge = Judge([run.grades for run in runs], k)
        self.per_query = {name: self.judge.all(lists) for name, lists in self.lists.items()}
        self.scores = {
            kind: {
                name: {metric: float(values[at].mean()) for metric, values in metrics.items()}
                for name, metrics in self.per_query.items()
            }
            for kind, at in self.types.items()
        }
        self.latency = self._latency(self.types[ALL])
        self.regressions = self._regressions()
        self.misses = list(self._misses())
        self.findings = findings(self)

    def against(self, kind: str, other: str, system: str = FUSED) -> Difference:
        """Fusion's nDCG@k, or another system's, less that of `other`, on one type of query."""
        gains = self.per_query[system]["ndcg"] - self.per_query[other]["ndcg"]
        return Difference.of(gains[self.types[kind]])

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

    def _order(self, run: QueryRun, system: str) -> list[str]:
        fusion = run.result.fusion
        if system == BEFORE_RERANK:
            legs = {name: listed for name, listed in fusion.lists.items() if name != RERANK}
            return self.plan.fuse(run.result.query, legs)[0].order
        return fusion.order if system == FUSED else run.result.legs.get(system, [])

    def _latency(self, at: Iterable[int]) -> dict[str, dict[str, float]]:
        seconds, latency = [self.runs[i].result.seconds for i in at], {}
        for name in (name for name in self.lists if name not in (FUSED, BEFORE_RERANK)):
            times = [taken[name] for taken in seconds if name in taken]
            median, p95 = np.percentile(times or [0], [50, 95]) * 1000
            latency[name] = {"median_ms": float(median), "p95_ms": float(p95)}
        return latency

    def _misses(self) -> Iterator[Miss]:
        for run in self.runs:
            for label in run.grades:
                if label not in run.lists[FUSED][: self.k]:
                    ranks = run.ranks(label)
                    reason = "below_k" if ranks else run.reasons.get(label, "not_returned")
                    yield Miss(run.query.id, label, reason, ranks)

    def _regressions(self) -> list[Regression]:
        found = []
        for leg in self.legs:
            losses = [Regression(kind, leg, self.against(kind, leg)) for kind in self.types]
            losses = [loss for loss in losses if loss.difference.worse]
            # All queries together are listed only if no one type accounts for their loss.
            found += [loss for loss in losses if loss.type != ALL] or losses
        return found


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
