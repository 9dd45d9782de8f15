"""How stores score vectors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.utils.arrays import Array, unit


@dataclass(frozen=True)
class Metric:
    """How a store scores a vector against a query. Higher is better."""

    name: str
    scores: Callable[[Array, Array], Array]  # of a matrix's rows against one vector

    def of(self, chunks: Sequence[Chunk], query: Array) -> list[float]:
        """The scores of some chunks that have their vectors."""
        rows = np.reshape([chunk.vector for chunk in chunks], (len(chunks), len(query)))
        return list(self.scores(rows, query).tolist())


# For unit vectors all three equal the cosine, so one `min_score` suits them all.
COSINE = Metric("cosine", lambda rows, query: unit(rows) @ unit(query))
INNER_PRODUCT = Metric("inner product", lambda rows, query: rows @ query)
EUCLIDEAN = Metric("1 - squared l2 / 2", lambda rows, query: 1 - ((rows - query) ** 2).sum(1) / 2)
