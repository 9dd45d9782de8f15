"""Vectors rounded to two bits a dimension, which faiss scans for a shortlist."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from hybrid_rrf.index.stores.memory.masks import Mask
from hybrid_rrf.utils.arrays import Array

_SAMPLE, _PAGE, _ROWS_A_BLOCK = 2048, 1024, 64
# The four levels that best stand for a normal variable, and the cuts between them.
_LEVELS = np.array([-1.51, -0.45, 0.45, 1.51], np.float32)
_CUTS = np.array([-0.98, 0, 0.98], np.float32)
_SMALL_SHARE, _USES_THAT_PAY = 0.25, 5  # such an index costs about as much as five scans


class Codes:
    """The codes of a matrix's rows. They are too quick to make to be worth storing.

    Some models put all vectors in a narrow cone. A query's large part along the cone's axis would
    drown its other parts in rounding noise. So a row's height along that axis is coded apart, as
    two more dimensions: the height, and its rounding error.
    """

    def __init__(self, matrix: Array) -> None:
        self.size = len(matrix)
        sample = matrix[np.random.default_rng(0).choice(self.size, _SAMPLE)]
        self._axis = sample.mean(axis=0)  # short if there is no cone, and then it changes little
        heights = np.vecdot(sample, self._axis)
        steps, edges = (heights.mean() + heights.std() * at for at in (_LEVELS, _CUTS))

        def with_heights(rows: Array) -> Array:
            heights = np.vecdot(rows, self._axis)
            return np.column_stack([rows, heights, heights - steps[edges.searchsorted(heights)]])

        sample = with_heights(sample)
        self._spread = sample.std(axis=0)
        cuts = sample.mean(axis=0) + np.outer(_CUTS, self._spread)
        # Four dimensions fill a byte, and there is at least one spare dimension.
        self._codes = np.empty((self.size, len(self._spread) // 4 + 1), np.uint8)
        for start in range(0, self.size, _PAGE):
            page = with_heights(matrix[start : start + _PAGE])
            levels = np.zeros((len(page), 4 * self._codes.shape[1]), np.uint8)
            for cut in cuts:
                levels[:, : len(cut)] += page > cut
            self._codes[start : start + _PAGE] = sum(levels[:, at::4] << 2 * at for at in range(4))
        self._index = _index_of(self._codes)
        self._uses, self._subsets = WeakKeyDictionary[Mask, int](), WeakKeyDictionary[Mask, Any]()

    def ranked(self, queries: Array, count: int, mask: Mask | None) -> list[Array]:
        """For each query, up to `count` eligible rows, the likeliest first."""
        heights = np.vecdot(queries, self._axis)[:, None]
        parts = np.concatenate([queries - heights * self._axis, heights, heights], axis=1)
        weights = np.zeros((len(queries), 4 * self._codes.shape[1]), np.float32)
        weights[:, : len(self._spread)] = parts * self._spread
        # faiss scales the widest term of a score to 255 and adds the terms in 16 bits. This weight
        # on the spare dimension, which is alike in all rows, keeps the sum of many terms in range.
        weights[:, -1] = np.abs(weights).sum(axis=1) / 200
        with _faiss() as faiss:
            if mask and (subset := self._subset(mask)):
                return [mask.rows[at[at >= 0]] for at in subset.search(weights, count)[1]]
            bits = mask and np.packbits(mask.flags, bitorder="little")
            only = mask and faiss.SearchParameters(sel=faiss.IDSelectorBitmap(bits))
            return [rows[rows >= 0] for rows in self._index.search(weights, count, params=only)[1]]

    def _subset(self, mask: Mask) -> Any:
        """A narrow filter that is used often, as a tenant's is, gets an index of its own rows."""
        self._uses[mask] = uses = self._uses.get(mask, 0) + 1
        if uses == _USES_THAT_PAY and mask.count <= _SMALL_SHARE * self.size:
            self._subsets[mask] = _index_of(self._codes[mask.rows[mask.rows < self.size]])
        return self._subsets.get(mask)


def _index_of(codes: Array) -> Any:
    """faiss reads two dimensions as one code, which names one of 16 pairs of levels."""
    pairs = np.stack([np.tile(_LEVELS, 4), np.repeat(_LEVELS, 4)], axis=1).ravel()
    count = 2 * codes.shape[1]
    with _faiss() as faiss:
        plain = faiss.IndexPQ(2 * count, count, 4, faiss.METRIC_INNER_PRODUCT)
        faiss.copy_array_to_vector(np.tile(pairs, count), plain.pq.centroids)
        plain.is_trained = True
        plain.add_sa_codes(codes)
        return faiss.IndexPQFastScan(plain, _ROWS_A_BLOCK)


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
