"""Scores for each query, from pytrec_eval, and paired comparisons of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pytrec_eval
from scipy.special import stdtrit

from hybrid_rrf.core.arrays import Array

METRICS = ("candidate_recall", "recall", "ndcg", "mrr")
# Below this, a few like differences give an interval of no width, which would prove anything.
FEWEST_QUERIES = 5


class Judge:
    """Scores ranked lists, one for each query, against those queries' labels."""

    def __init__(self, labels: Sequence[Mapping[str, int]], k: int) -> None:
        self.k = k
        self._qrels = {
            str(at): {str(n): g for n, g in enumerate(graded.values())}
            for at, graded in enumerate(labels)
        }
        self._numbers = [{id_: str(n) for n, id_ in enumerate(labelled)} for labelled in labels]

    def all(self, lists: Sequence[Sequence[str]]) -> dict[str, Array]:
        """Every metric. Candidate recall reads the whole list, and the others its first k."""
        return {
            "candidate_recall": self.recall(lists, max(1, *map(len, lists))),
            "recall": self.recall(lists, self.k),
            "ndcg": self.ndcg(lists),
            "mrr": self._measure("recip_rank", lists, self.k),
        }

    def ndcg(self, lists: Sequence[Sequence[str]]) -> Array:
        """nDCG@k."""
        return self._measure(f"ndcg_cut_{self.k}", lists, self.k)

    def recall(self, lists: Sequence[Sequence[str]], depth: int) -> Array:
        """The share of the relevant labels among the first `depth` of each list."""
        return self._measure("set_recall", lists, depth)

    def _measure(self, name: str, lists: Sequence[Sequence[str]], depth: int) -> Array:
        # trec_eval gets numbers for ids, and falling scores so that it keeps our order.
        run = {
            str(at): {
                numbers.get(id_, f"x{rank}"): -float(rank) for rank, id_ in enumerate(ids[:depth])
            }
            for at, (ids, numbers) in enumerate(zip(lists, self._numbers, strict=True))
            if ids
        }
        scores = pytrec_eval.RelevanceEvaluator(self._qrels, {name}).evaluate(run) if run else {}
        return np.array([scores[at][name] if at in scores else 0.0 for at in self._qrels])


@dataclass(frozen=True)
class Difference:
    """A mean of paired differences and its 95% t interval."""

    mean: float
    low: float
    high: float
    queries: int

    @classmethod
    def of(cls, differences: Array) -> "Difference":
        """From one difference for each query."""
        count, mean = len(differences), float(differences.mean())
        if count < FEWEST_QUERIES:
            return cls(mean, -1.0, 1.0, count)
        margin = float(stdtrit(count - 1, 0.975) * differences.std(ddof=1) / np.sqrt(count))
        return cls(mean, mean - margin, mean + margin, count)

    @property
    def worse(self) -> bool:
        """Whether the loss is significant."""
        return self.high < -1e-9

    @property
    def better(self) -> bool:
        """Whether the gain is significant."""
        return self.low > 1e-9

    def __str__(self) -> str:
        interval = f"95% interval {self.low:+.3f} to {self.high:+.3f}"
        return f"{self.mean:+.3f} ({interval}, {self.queries} queries)"
