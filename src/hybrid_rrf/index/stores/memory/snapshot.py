"""One state of a corpus in memory. A change gives a new snapshot, so readers take no lock."""

import json
from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from operator import itemgetter
from typing import Any

import numpy as np

from hybrid_rrf.core.chunks import Chunk, searched_text
from hybrid_rrf.core.concurrency import giving_way
from hybrid_rrf.core.fusion import holds_one_word
from hybrid_rrf.core.legs import Ranking, Request
from hybrid_rrf.filters.tree import Filter
from hybrid_rrf.index.protocol import IndexSettings
from hybrid_rrf.index.records import Row
from hybrid_rrf.index.stores.memory.masks import Column, Mask, flags_of
from hybrid_rrf.index.stores.memory.vectors import Vectors
from hybrid_rrf.lexical.analysis import Analyzer
from hybrid_rrf.lexical.bm25 import BM25, Lexicon, exact_first
from hybrid_rrf.utils.arrays import VECTOR_TYPE, Array, check_dimension, leaders, pages, unit

_ROW_BYTES = 2000  # a vector, and what Python adds
_PAGE = 2048
_CACHED_MASKS = 64
_TOLERATED_DEAD_BYTES = 2_000_000
_decode = json.JSONDecoder().raw_decode  # `loads` takes twice as long, to look for spaces


class Table:
    """Every row that a corpus has held. Snapshots share a table, and each reads its first rows."""

    def __init__(self) -> None:
        self.numbers, self.ids = array("q"), list[str]()
        # Text, metadata and node. The last two stay JSON, which is compact and cannot be changed.
        self.contents: list[tuple[str, str, str | None]] = []
        self.sizes = array("q")  # roughly how many bytes of memory each row takes
        self.columns: dict[str, Column] = {}
        self.latest: dict[str, int] = {}  # each id's last row
        self.earlier: dict[int, int] = {}  # the row that had a row's id before it

    def extend(self, rows: Iterable[Row]) -> None:
        """Append rows. A row stands for its id from then on."""
        for position, (number, id_, text, metadata, node, _) in enumerate(rows, len(self.ids)):
            self.ids.append(id_)
            self.numbers.append(number)
            self.contents.append((text, metadata, node))
            self.sizes.append(_ROW_BYTES + len(text) + len(metadata) + len(node or ""))
            if id_ in self.latest:
                self.earlier[position] = self.latest[id_]
            self.latest[id_] = position

    def ids_of(self, rows: Sequence[int]) -> list[str]:
        """The ids of some rows. `itemgetter` reads scattered ones several times faster."""
        return list(itemgetter(*rows)(self.ids)) if len(rows) > 1 else [self.ids[r] for r in rows]

    def column(self, key: str) -> Column:
        """The index of a metadata key, made when a filter first reads that key."""
        ids, contents = self.ids, self.contents  # with no cycle, an old table is freed at once
        if key not in self.columns:
            self.columns.setdefault(key, Column(key, lambda n: _chunk(ids[n], *contents[n]).fields))
        return self.columns[key]

    def row(self, at: int, vector: Any = None) -> Row:
        """A row as it was added."""
        return Row(self.numbers[at], self.ids[at], *self.contents[at], vector)

    def chunk(self, at: int) -> Chunk:
        return _chunk(self.ids[at], *self.contents[at])


def _chunk(id_: str, text: str, metadata: str, node: str | None) -> Chunk:
    return Chunk(id_, text, _decode(metadata)[0], node and _decode(node)[0])


class Snapshot:
    """The first rows of a table, which of them are alive, and the structures that search them."""

    def __init__(self, settings: IndexSettings) -> None:
        self.settings = settings
        self.analyzer = Analyzer(settings.language)
        self.table = Table()
        self.alive: Array = np.zeros(0, bool)
        self.lexicon = Lexicon.empty()
        self.vectors = Vectors(np.zeros((0, 0), np.float32))
        self._masks: dict[Filter | None, Mask] = {}

    @cached_property
    def count(self) -> int:
        return int(np.count_nonzero(self.alive))

    @property
    def dimension(self) -> int | None:
        """The size of the vectors, once there are any."""
        return self.vectors.matrix.shape[1] or None

    def changed(
        self,
        rows: Iterable[Row],
        count: int,
        removed: Iterable[str] = (),
        analysed: Lexicon | None = None,
    ) -> "Snapshot":
        """Remove some ids, then add `count` rows, each of which replaces any that has its id.

        `analysed` spares work: it is the lexicon of this snapshot's rows and the first new ones.
        """
        dying = set(self.rows_of(removed))
        # If no row survives, the new ones may even have vectors of another size.
        base = Snapshot(self.settings) if len(dying) == self.count else self
        new = base._plus(rows, count, analysed)
        if base is self:
            dying.update(self.rows_of(new.table.ids[len(self.alive) :]))
            new.alive[list(dying)] = False
        sizes = np.frombuffer(new.table.sizes[:], np.int64)
        if sizes.sum(where=~new.alive) > max(sizes.sum() // 3, _TOLERATED_DEAD_BYTES):
            new = new._compacted()
        for key, column in self.table.columns.copy().items():
            if len(column.shapes) >= len(self.alive):  # else a query is at it, and would hold us up
                new.table.column(key).cover(len(new.alive))
        return new

    def rows_of(self, ids: Iterable[str]) -> list[int]:
        return [row for row in map(self.row_of, ids) if row is not None]

    def select(self, ids: Sequence[str] | None, where: Filter | None) -> list[int]:
        """The rows that have one of the ids and pass the filter."""
        mask = self.mask(where)
        if ids is None:
            return list(range(self.count)) if mask is None else mask.rows.tolist()
        return [row for row in self.rows_of(dict.fromkeys(ids)) if not mask or mask.flags[row]]

    def ids(self, ids: Sequence[str] | None = None, where: Filter | None = None) -> list[str]:
        return self.table.ids_of(self.select(ids, where))

    def chunks(self, rows: Iterable[int], vectors: bool) -> Iterator[Chunk]:
        for row in rows:
            chunk = self.table.chunk(row)
            if vectors and self.dimension:
                chunk.vector = self.vectors.matrix[row].copy()
            yield chunk

    def holds(self, new: Row) -> bool:
        """Whether writing this row would change nothing."""
        row = self.row_of(new.id)
        if row is None or self.table.contents[row] != new[2:-1]:
            return False
        gap = 0 if new.vector is None else abs(self.vectors.matrix[row] - unit(new.vector)).max()
        return bool(gap < 1e-6)

    def mask(self, where: Filter | None) -> Mask | None:
        """The eligible rows, worked out once for both legs. None if every row is eligible."""
        if where is None and self.count == len(self.alive):
            return None
        mask = self._masks.get(where)
        if mask is None:
            passing = True if where is None else flags_of(where, self.table.column, len(self.alive))
            if len(self._masks) >= _CACHED_MASKS:
                self._masks.clear()
            mask = self._masks[where] = Mask(self.alive & passing)
        return mask

    def fetch(self, ids: Sequence[str]) -> list[Chunk | None]:
        return [None if row is None else self.table.chunk(row) for row in map(self.row_of, ids)]

    def lexical(self, request: Request) -> Ranking:
        return exact_first(self._by_terms, self.analyzer, request, self.settings.search_metadata)

    def semantic(self, vector: Array, request: Request) -> Ranking:
        if self.dimension is None:
            return Ranking([], source=self.fetch)
        check_dimension(vector, self.dimension)
        rows, scores = self.vectors.search(vector, request.depth, self.mask(request.filter))
        return self._ranking(rows, scores, request.depth, "cosine")

    def _by_terms(self, terms: Sequence[str], request: Request) -> Ranking:
        mask = self.mask(request.filter)
        eligible = mask.flags if mask else None
        rows, scores, found_in = self._bm25.search(terms, request.depth, eligible)
        ranking = self._ranking(rows, scores, request.depth, "bm25")
        for best in self.rows_of(ranking.ids[:1]):
            held = [t for t, at in found_in.items() if at[at.searchsorted(best) % len(at)] == best]
            ranking.one_word = holds_one_word(terms, held)
        return ranking

    @cached_property
    def _bm25(self) -> BM25:
        return BM25(self.lexicon, self.alive, self.settings.k1, self.settings.b)

    def row_of(self, id_: str) -> int | None:
        """The row of an id, if it is here."""
        row = self.table.latest.get(id_)
        while row is not None and row >= len(self.alive):  # a later snapshot's
            row = self.table.earlier.get(row)
        return row if row is not None and self.alive[row] else None

    def _ranking(self, rows: Array, scores: Array, depth: int, kind: str) -> Ranking:
        """The best rows, with ties by id so that the order of writes cannot show."""
        best = leaders(scores, depth)
        best = best[np.argsort(-scores[best])]  # which leaves Python only the ties to sort
        ids, kept = self.table.ids_of(rows[best].tolist()), scores[best].tolist()
        ranked = Ranking if len(set(kept)) == len(kept) else Ranking.by_score
        return ranked(ids, kept, kind, source=self.fetch, filtered=True).first(depth)

    def _plus(self, rows: Iterable[Row], count: int, analysed: Lexicon | None) -> "Snapshot":
        table, size, vectors = self.table, len(self.alive), self.vectors
        if len(table.ids) > size:  # an interrupted change has left rows behind
            table = Table()
            table.extend(map(self.table.row, range(size)))
        for page in pages(giving_way(rows), _PAGE):
            table.extend(page)
            if page[0].vector is not None:
                block = np.frombuffer(b"".join([row.vector for row in page]), VECTOR_TYPE)
                vectors = vectors.plus(block.reshape(len(page), -1), size + count)
        lexicon, keys = analysed or self.lexicon, self.settings.search_metadata
        start = len(lexicon.lengths)
        texts = [
            searched_text(table.chunk(at), keys) if keys or node else text
            for at, (text, _, node) in enumerate(table.contents[start:], start)
        ]
        new = Snapshot(self.settings)
        new.lexicon = lexicon.plus(texts, self.analyzer)
        new.table, new.vectors = table, vectors.coded()
        new.alive = np.concatenate([self.alive, np.ones(count, bool)])
        return new

    def _compacted(self) -> "Snapshot":
        """The same chunks in a new table, without the rows that were deleted or replaced."""
        living, matrix = np.flatnonzero(self.alive).tolist(), self.vectors.matrix
        rows = (self.table.row(at, matrix[at] if self.dimension else None) for at in living)
        return Snapshot(self.settings)._plus(rows, len(living), self.lexicon.only(self.alive))
