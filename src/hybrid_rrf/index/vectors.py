"""Cosine search: exact on few rows, and on many a scan of short codes that is then rescored."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from hybrid_rrf.core.arrays import Array, unit
from hybrid_rrf.index.masks import Mask

# On macOS faiss brings an OpenMP library that aborts a process which also loads PyTorch's.
EXACT_UP_TO = sys.maxsize if sys.platform == "darwin" else 10_000
# New rows are searched exactly until there are this many, and then all rows are coded again.
_UNCODED_ROWS, _UNCODED_SHARE = 1024, 0.02
_SAMPLE, _CODING_PAGE = 2048, 1024
# The four levels that best stand for a normal variable, and the cuts between them.
_LEVELS, _CUTS = np.array([-1.51, -0.45, 0.45, 1.51], np.float32), (-0.98, 0, 0.98)
_SHORTLIST, _LATE_SHARE = 3, 0.02


class Codes:
    """Vectors rounded to two bits a dimension, which faiss scans. They are too quick to store."""

    def __init__(self, matrix: Array) -> None:
        self.size, dimension = matrix.shape
        sample = matrix[np.random.default_rng(0).choice(self.size, _SAMPLE)]
        mean, self._spread = sample.mean(axis=0), sample.std(axis=0)
        width = 4 * (dimension // 4 + 1)  # whole bytes, and at least one spare dimension
        with _faiss() as faiss:
            # faiss reads two dimensions as one code, which names one of 16 pairs of levels.
            self._plain = faiss.IndexPQ(width, width // 2, 4, faiss.METRIC_INNER_PRODUCT)
            pairs = np.stack([np.tile(_LEVELS, 4), np.repeat(_LEVELS, 4)], axis=1).ravel()
            faiss.copy_array_to_vector(np.tile(pairs, width // 2), self._plain.pq.centroids)
            self._plain.is_trained = True
            for page in np.split(matrix, range(_CODING_PAGE, self.size, _CODING_PAGE)):
                levels = np.zeros((len(page), width), np.uint8)
                for cut in _CUTS:
                    levels[:, :dimension] += page > mean + cut * self._spread
                self._plain.add_sa_codes(sum(levels[:, at::4] << 2 * at for at in range(4)))
            self._index = faiss.IndexPQFastScan(self._plain)

    def ranked(self, query: Array, count: int, mask: Mask | None) -> Array:
        """Up to `count` eligible rows, the likeliest first."""
        weights = np.zeros((1, self._index.d), np.float32)
        weights[0, : len(query)] = query * self._spread
        # faiss scales the widest term of a score to 255 and adds the terms in 16 bits. This weight
        # on the spare dimension, which is alike in all rows, keeps the sum of many terms in range.
        weights[0, -1] = np.abs(weights).sum() / 200
        with _faiss() as faiss:
            bits = mask and np.packbits(mask.flags, bitorder="little")
            only = mask and faiss.SearchParameters(sel=faiss.IDSelectorBitmap(bits))
            found: Array = self._index.search(weights, count, params=only)[1][0]
        return found.compress(found >= 0)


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

    def search(self, query: Array, depth: int, mask: Mask | None) -> tuple[Array, Array]:
        """Eligible rows among which are the `depth` nearest, and their cosines."""
        query, depth = unit(query), max(depth, 64)  # the test below needs neighbours to count
        eligible = self.size if mask is None else mask.count
        count = _SHORTLIST * depth
        rows, scores = np.zeros(0, np.intp), np.zeros(0, np.float32)
        # Scoring a few times the shortlist exactly costs no more than the scan would.
        while self.codes and eligible > 4 * count:
            if count > len(rows):  # a scan costs little more for more rows, so ask for spare ones
                rows, scores = self.codes.ranked(query, 4 * count, mask), scores[:0]
            more = self.matrix.take(rows[len(scores) : count], axis=0)
            scores = np.append(scores, np.vecdot(more, query))
            # If true neighbours still turn up at the end of the shortlist, more lie beyond it.
            best = np.argsort(scores)[-depth:]
            if np.count_nonzero(best >= count * 2 // 3) <= _LATE_SHARE * depth:
                new_rows, new_scores = self._exact(query, mask, self.codes.size)
                return np.append(rows[:count], new_rows), np.append(scores, new_scores)
            count = count * 3 // 2
        return self._exact(query, mask, 0)

    def _exact(self, query: Array, mask: Mask | None, start: int) -> tuple[Array, Array]:
        # vecdot scores each row alone, so equal vectors tie wherever they stand.
        if mask is None or start == self.size:
            return np.arange(start, self.size), np.vecdot(self.matrix[start : self.size], query)
        rows = mask.rows[mask.rows.searchsorted(start) :]
        if 4 * len(rows) < self.size - start:
            return rows, np.vecdot(self.matrix.take(rows, axis=0), query)
        return rows, np.vecdot(self.matrix[start : self.size], query)[rows - start]


@contextmanager
def _faiss() -> Iterator[Any]:
    """faiss on this thread alone: once OpenMP has started threads, a forked child hangs in it."""
    import faiss  # small indexes never pay for the import

    threads = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(1)
    try:
        yield faiss
    finally:
        faiss.omp_set_num_threads(threads)
