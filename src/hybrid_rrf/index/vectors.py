"""Cosine search: exact on few rows, and on many a scan of short codes that is then rescored."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from hybrid_rrf.core.arrays import Array, unit
from hybrid_rrf.index.masks import Mask

EXACT_UP_TO = 10_000
_UNCODED_ROWS = 1024  # new rows are searched exactly until there are this many
_TRAINING_ROWS, _TRAINING_ROUNDS, _CODING_PAGE = 2048, 8, 4096
_MAX_CODES = 256  # faiss adds 8-bit distances in 16 bits
_SHORTLIST, _LATE_SHARE = 3, 0.04


class Codes(NamedTuple):
    """A faiss index of the first rows, as offsets from their mean at 4 bits for a few numbers."""

    index: Any
    mean: Array
    trained_on: int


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
        done = self.codes.index.ntotal if self.codes else 0
        if self.size <= EXACT_UP_TO or self.size - done < _UNCODED_ROWS:
            return self
        with _faiss() as faiss:
            if self.codes and self.size < 2 * self.codes.trained_on:
                codes = self.codes._replace(index=faiss.clone_index(self.codes.index))
            else:
                codes = _train(faiss, self.matrix[: self.size])
            for start in range(codes.index.ntotal, self.size, _CODING_PAGE):
                page = self.matrix[start : min(start + _CODING_PAGE, self.size)]
                codes.index.add(_padded(page - codes.mean, codes.index.d))
        return self._replace(codes=codes)

    def search(self, query: Array, depth: int, mask: Mask | None) -> tuple[Array, Array]:
        """Eligible rows among which are the `depth` nearest, and their cosines."""
        query = unit(query)
        eligible = self.size if mask is None else mask.count
        count = max(_SHORTLIST * depth, 200)
        # Scoring a few times the shortlist exactly costs no more than the scan would.
        while self.codes and eligible > 4 * count:
            rows = _shortlist(self.codes, query, count, mask)
            scores = np.vecdot(self.matrix.take(rows, axis=0), query)
            # If true neighbours still turn up at the end of the shortlist, more lie beyond it.
            best = np.argsort(scores)[-depth:]
            if np.count_nonzero(best >= count * 2 // 3) <= _LATE_SHARE * depth:
                if self.codes.index.ntotal == self.size:
                    return rows, scores
                new_rows, new_scores = self._exact(query, mask, self.codes.index.ntotal)
                return np.concatenate([rows, new_rows]), np.concatenate([scores, new_scores])
            count *= 3
        return self._exact(query, mask, 0)

    def _exact(self, query: Array, mask: Mask | None, start: int) -> tuple[Array, Array]:
        # vecdot scores each row alone, so equal vectors tie wherever they stand.
        if mask is None:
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


def _train(faiss: Any, matrix: Array) -> Codes:
    sample = matrix[np.random.default_rng(0).choice(len(matrix), _TRAINING_ROWS, replace=False)]
    mean = sample.mean(axis=0)
    width = max(2, -(-len(mean) // _MAX_CODES))
    count = -(-len(mean) // width)
    index = faiss.IndexPQFastScan(count * width, count, 4, faiss.METRIC_INNER_PRODUCT)
    index.pq.cp.niter = _TRAINING_ROUNDS
    index.train(_padded(sample - mean, index.d))
    return Codes(index, mean, len(matrix))


def _shortlist(codes: Codes, query: Array, count: int, mask: Mask | None) -> Array:
    with _faiss() as faiss:
        only = mask and faiss.SearchParameters(sel=faiss.IDSelectorBitmap(mask.bits))
        _, found = codes.index.search(_padded(query[None], codes.index.d), count, params=only)
    rows: Array = found[0]
    return rows[rows >= 0] if rows[-1] < 0 else rows


def _padded(vectors: Array, width: int) -> Array:
    missing = width - vectors.shape[1]
    return np.pad(vectors, ((0, 0), (0, missing))) if missing else vectors
