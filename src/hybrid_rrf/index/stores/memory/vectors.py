"""Cosine search: exact on few rows, and on many a scan of short codes that is then rescored."""

import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hybrid_rrf.index.stores.memory.codes import Codes
from hybrid_rrf.index.stores.memory.masks import Mask
from hybrid_rrf.utils.arrays import Array, unit

# On macOS faiss brings an OpenMP library that aborts a process which also loads PyTorch's.
EXACT_UP_TO = sys.maxsize if sys.platform == "darwin" else 10_000
# New rows are searched exactly until there are this many, and then all rows are coded again.
_UNCODED_ROWS, _UNCODED_SHARE = 1024, 0.02
# The first shortlist is this many times the depth. It grows while it has too many late neighbours.
_SHORTLIST, _LATE_SHARE = 3, 0.02


class Vectors(NamedTuple):
    """Unit vectors in the first `size` rows of a matrix. Later states fill the rows below."""

    matrix: Array
    size: int = 0
    codes: Codes | None = None

    def reserve(self, more: int, dimension: int) -> "Vectors":
        """Make room for rows. Memory that is never written to is never really taken."""
        if self.size + more <= len(self.matrix):
            return self
        matrix = np.empty((2 * (self.size + more), dimension), np.float32)
        if self.size:
            matrix[: self.size] = self.matrix[: self.size]
        return self._replace(matrix=matrix)

    def plus(self, page: Array) -> "Vectors":
        """Append vectors, for which room has been reserved."""
        self.matrix[self.size : self.size + len(page)] = unit(page)
        return self._replace(size=self.size + len(page))

    def coded(self) -> "Vectors":
        """Bring the codes up to date, if enough rows are new for that to pay."""
        new = self.size - (self.codes.size if self.codes else 0)
        if self.size <= EXACT_UP_TO or new < max(_UNCODED_ROWS, _UNCODED_SHARE * self.size):
            return self
        return self._replace(codes=Codes(self.matrix[: self.size]))

    def search(
        self, queries: Array, depth: int, mask: Mask | None
    ) -> Iterator[tuple[Array, Array]]:
        """For each query, eligible rows among which are the `depth` nearest, and their cosines."""
        queries, depth = unit(queries), max(depth, 64)  # a shortlist's test needs neighbours
        scans = self._scan(queries, _SHORTLIST * depth, mask)
        return (self._rescored(*pair, depth, mask) for pair in zip(queries, scans, strict=True))

    def _scan(self, queries: Array, count: int, mask: Mask | None) -> Sequence[Array | None]:
        """Shortlists with room to grow twice. None if an exact search costs no more."""
        if self.codes is None or (mask.count if mask else self.size) <= 4 * count:
            return [None] * len(queries)
        return self.codes.ranked(queries, count * 9 // 4, mask)

    def _rescored(
        self, query: Array, rows: Array | None, depth: int, mask: Mask | None
    ) -> tuple[Array, Array]:
        count, scores = _SHORTLIST * depth, np.zeros(0, np.float32)
        while self.codes and rows is not None and len(rows) >= count:
            more = self.matrix.take(rows[len(scores) : count], axis=0)
            scores = np.concatenate([scores, np.vecdot(more, query)])
            # If true neighbours still turn up at the end of the shortlist, more lie beyond it.
            best = scores.argpartition(-depth)[-depth:]
            if np.count_nonzero(best >= count * 2 // 3) <= _LATE_SHARE * depth:
                if self.codes.size == self.size:
                    return rows[:count], scores
                new_rows, new_scores = self._exact(query, mask, self.codes.size)
                return np.append(rows[:count], new_rows), np.append(scores, new_scores)
            count = count * 3 // 2
            if count > len(rows):
                [rows], scores = self._scan(query[None], count, mask), scores[:0]
        return self._exact(query, mask, 0)

    def _exact(self, query: Array, mask: Mask | None, start: int) -> tuple[Array, Array]:
        # vecdot scores each row alone, so equal vectors tie wherever they stand.
        if mask is None:
            return np.arange(start, self.size), np.vecdot(self.matrix[start : self.size], query)
        rows = mask.rows[mask.rows.searchsorted(start) :]
        if 4 * len(rows) < self.size - start:
            return rows, np.vecdot(self.matrix.take(rows, axis=0), query)
        return rows, np.vecdot(self.matrix[start : self.size], query)[rows - start]
