"""Scores for each query, as trec_eval defines them, and paired comparisons of them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from hybrid_rrf.utils.arrays import Array

METRICS = ("candidate_recall", "recall", "ndcg", "mrr")
# Below this, a few like differences give an interval of no width, which would prove anything.
FEWEST_QUERIES = 5

Lists = Sequence[Sequence[str]]


class Judge:
    """Scores ranked lists, one for each query, against the grades of those queries' labels."""

    def __init__(self, labels: Sequence[Mapping[str, int]], k: int) -> None:
        self.k = k
        self._labels = [{id_: g for id_, g in grades.items() if g > 0} for grades in labels]
        ideal = (sorted(grades.values(), reverse=True)[:k] for grades in self._labels)
        self._ideal_dcg = np.array([_dcg(enumerate(grades, 1)) or 1.0 for grades in ideal])

    def all(self, lists: Lists) -> dict[str, Array]:
        """Every metric. Candidate recall reads the whole list, and the others its first k."""
        mrr = np.array([1 / min(at, default=math.inf) for at in self._found(lists, self.k)])
        values = self.recall(lists, None), self.recall(lists, self.k), self.ndcg(lists), mrr
        return dict(zip(METRICS, values, strict=True))

    def ndcg(self, lists: Lists) -> Array:
        """nDCG@k, with a label's grade as its gain."""
        dcg = np.array([_dcg(found.items()) for found in self._found(lists, self.k)])
        return np.asarray(dcg / self._ideal_dcg)

    def recall(self, lists: Lists, depth: int | None) -> Array:
        """The share of the labels that are among the first `depth` of each list."""
        pairs = zip(self._found(lists, depth), self._labels, strict=True)
        return np.array([len(found) / max(len(labels), 1) for found, labels in pairs])

    def _found(self, lists: Lists, depth: int | None) -> Iterable[dict[int, int]]:
        """For each list, the grade at each rank that holds a label. A repeated id counts once."""
        for ids, grades in zip(lists, self._labels, strict=True):
            ranked = enumerate(dict.fromkeys(ids[:depth]), 1)
            yield {rank: grades[id_] for rank, id_ in ranked if id_ in grades}


def _dcg(ranks_and_grades: Iterable[tuple[int, int]]) -> float:
    return sum(grade / math.log2(rank + 1) for rank, grade in ranks_and_grades)


@cache
def t_critical(freedom: int) -> float:
    """The t that 95% of Student's distribution lies within, for these degrees of freedom."""
    # With t = sqrt(freedom) * tan(angle), the density of the angle is cos(angle) ** (freedom - 1).
    angles = np.linspace(0, min(math.pi / 2, 12 / math.sqrt(freedom)), 20_001)
    middles = (angles[1:] + angles[:-1]) / 2
    area = np.cumsum(np.cos(middles) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(0.95 * area[-1], area, angles[1:]))


@dataclass(frozen=True)
class Difference:
    """A mean of paired differences and its 95% t interval."""

    mean: float
    low: float
    high: float
    queries: int

    @classmethod
    def of(cls, differences: Array) -> "Difference":
        count, mean = len(differences), float(differences.mean())
        if count < FEWEST_QUERIES:
            return cls(mean, -1.0, 1.0, count)
        margin = float(t_critical(count - 1) * differences.std(ddof=1) / np.sqrt(count))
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
        if self.queries < FEWEST_QUERIES:
            return f"{self.mean:+.3f} (too few queries for an interval)"
        verdict = "significant" if self.better or self.worse else "may be chance"
        return f"{self.mean:+.3f} (95% interval {self.low:+.3f} to {self.high:+.3f}: {verdict})"
