"""Cosine search: exact on few rows, and on many a scan of short codes that is then rescored."""

import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from hybrid_rrf.index.stores.memory.masks import Mask
from hybrid_rrf.utils.arrays import Array, leaders, unit

# On macOS faiss brings an OpenMP library that aborts a process which also loads PyTorch's.
EXACT_UP_TO = sys.maxsize if sys.platform == "darwin" else 10_000
_UNCODED_ROWS = 1024  # new rows are searched exactly until there are this many
_SAMPLE, _RETRAINING_GROWTH, _PAGE = 1000, 1.25, 1024
_SHORTLIST = 6  # times the depth
_CACHED_BYTES = 20_000_000  # codes that outgrow the CPU's cache are read faster in larger blocks
_SMALL_SHARE, _USES_THAT_PAY = 0.25, 5  # such an index costs about as much as five scans


class Quantized:
    """A matrix's rows under faiss's product quantizer, at four bits for two dimensions.

    Some models put all vectors in a narrow cone. A query's large part along the cone's axis would
    drown its other parts in rounding noise, so a row's height on that axis is coded apart.
    """

    def __init__(self, matrix: Array, earlier: "Quantized | None") -> None:
        self.size, codes = len(matrix), []
        if earlier and self.size < _RETRAINING_GROWTH * earlier._trained_at:
            vars(self).update(vars(earlier), size=self.size)
            codes, matrix = [earlier._codes], matrix[earlier.size :]
        else:
            self._train(np.random.default_rng(0).choice(matrix, _SAMPLE))
        with ThreadPoolExecutor() as pool:
            codes += pool.map(self._encode, np.split(matrix, range(_PAGE, len(matrix), _PAGE)))
        self._codes: Array = np.concatenate(codes)
        self._index = self._index_of(self._codes)
        self._uses, self._subsets = WeakKeyDictionary[Mask, int](), WeakKeyDictionary[Mask, Any]()

    def shortlist(self, query: Array, count: int, mask: Mask | None) -> Array:
        """Up to `count` eligible rows that are likely to be the nearest."""
        height = query @ self._axis
        query = _paired((query - height * self._axis)[None], [height])
        with _faiss() as faiss:
            if mask and (subset := self._subset(mask)):
                _, [places] = subset.search(query, count)
                return np.asarray(mask.rows[places[places >= 0]])
            bits = mask and np.packbits(mask.flags, bitorder="little")
            only = mask and faiss.SearchParameters(sel=faiss.IDSelectorBitmap(bits))
            _, [rows] = self._index.search(query, count, params=only)
            return np.asarray(rows[rows >= 0])

    def _train(self, sample: Array) -> None:
        self._trained_at: int = self.size
        self._axis = sample.mean(axis=0)  # short if there is no cone, and then it changes little
        sample = _paired(sample, np.vecdot(sample, self._axis))
        with _faiss() as faiss:
            size = sample.shape[1]
            self._quantizer = faiss.IndexPQ(size, size // 2, 4, faiss.METRIC_INNER_PRODUCT)
            self._quantizer.pq.cp.niter = 10
            self._quantizer.train(sample)

    def _encode(self, rows: Array) -> Any:
        with _faiss():
            return self._quantizer.sa_encode(_paired(rows, np.vecdot(rows, self._axis)))

    def _subset(self, mask: Mask) -> Any:
        """A narrow filter that is used often, as a tenant's is, gets an index of its own rows."""
        self._uses[mask] = uses = self._uses.get(mask, 0) + 1
        if uses == _USES_THAT_PAY and mask.count <= _SMALL_SHARE * self.size:
            self._subsets[mask] = self._index_of(self._codes[mask.rows[mask.rows < self.size]])
        return self._subsets.get(mask)

    def _index_of(self, codes: Array) -> Any:
        with _faiss() as faiss:
            plain = faiss.clone_index(self._quantizer)
            plain.add_sa_codes(codes)
            return faiss.IndexPQFastScan(plain, 32 if codes.nbytes < _CACHED_BYTES else 96)


def _paired(rows: Array, heights: Any) -> Array:
    """Rows filled up to whole pairs of dimensions, after one more pair that holds their heights."""
    paired = np.zeros((len(rows), 2 + rows.shape[1] + rows.shape[1] % 2), np.float32)
    paired[:, 0], paired[:, 2 : 2 + rows.shape[1]] = heights, rows
    return paired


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


class Vectors(NamedTuple):
    """Unit vectors in the first `size` rows of a matrix. Later states fill the rows below."""

    matrix: Array
    size: int = 0
    quantized: Quantized | None = None

    def plus(self, page: Array, final_size: int) -> "Vectors":
        """Append vectors. Room that is never written to is never really taken."""
        matrix = self.matrix
        if final_size > len(matrix):
            matrix = np.empty((2 * final_size, page.shape[1]), np.float32)
            matrix[: self.size, : self.matrix.shape[1]] = self.matrix[: self.size]
        matrix[self.size : self.size + len(page)] = unit(page)
        return Vectors(matrix, self.size + len(page), self.quantized)

    def coded(self) -> "Vectors":
        """Bring the codes up to date, if enough rows are new for that to pay."""
        new = self.size - (self.quantized.size if self.quantized else 0)
        if self.size <= EXACT_UP_TO or new < _UNCODED_ROWS:
            return self
        return self._replace(quantized=Quantized(self.matrix[: self.size], self.quantized))

    def search(self, query: Array, depth: int, mask: Mask | None) -> tuple[Array, Array]:
        """Eligible rows among which are the `depth` nearest, and their cosines."""
        query, count = unit(query), _SHORTLIST * max(depth, 100)
        if not self.quantized or (mask.count if mask else self.size) <= 2 * count:
            rows = mask.rows if mask else np.arange(self.size)
            return rows, self._cosines(rows, query)
        listed, half = self.quantized.shortlist(query, count, mask), count // 2
        scores = self._cosines(listed[:half], query)
        # The second half is worth reading only if neighbours still turn up late in the first.
        is_settled = np.count_nonzero(leaders(scores, count // _SHORTLIST) > 2 * half // 3) <= 1
        new = np.arange(self.quantized.size, self.size)
        new = new[mask.flags[new]] if mask else new
        rest = new if is_settled else np.append(listed[half:], new)
        return np.append(listed[:half], rest), np.append(scores, self._cosines(rest, query))

    def _cosines(self, rows: Array, query: Array) -> Any:
        # vecdot scores each row alone, so equal vectors tie wherever they stand.
        if 4 * len(rows) < self.size:
            return np.vecdot(self.matrix.take(rows, axis=0), query)
        return np.vecdot(self.matrix[: self.size], query)[rows]
