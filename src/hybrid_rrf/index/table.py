"""Every row that a corpus has held. Snapshots share one table, and each reads its first rows."""

from array import array
from collections.abc import Iterator, MutableSequence, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

from hybrid_rrf.core.chunks import Chunk, Metadata
from hybrid_rrf.index.masks import Column
from hybrid_rrf.index.records import Row, decode
from hybrid_rrf.index.searched_text import searched_text

_ROW_BYTES = 2000  # a vector, and what Python adds


class Table:
    """Rows in columns. Metadata stays JSON text, which is compact and cannot be changed."""

    def __init__(self) -> None:
        self.numbers = array("q")
        self.sizes = array("q")  # roughly how many bytes of memory each row takes
        self.ids: list[str] = []
        self.texts: list[str] = []
        self._metadata: list[str] = []
        self._nodes: list[str | None] = []
        self._lists: tuple[MutableSequence[Any], ...] = (
            self.numbers,
            self.ids,
            self.texts,
            self._metadata,
            self._nodes,
        )
        self._latest: dict[str, int] = {}
        self._earlier: dict[int, int] = {}
        self.columns: dict[str, Column] = {}

    def extend(self, rows: Sequence[Row]) -> None:
        """Append rows. A row stands for its id from then on."""
        start = len(self.ids)
        for column, values in zip(self._lists, zip(*rows, strict=True), strict=False):
            column.extend(values)
        for position, row in enumerate(rows, start):
            if row.id in self._latest:
                self._earlier[position] = self._latest[row.id]
            self._latest[row.id] = position
            self.sizes.append(_ROW_BYTES + len(row.text) + len(row.metadata) + len(row.node or ""))

    def truncate(self, size: int) -> None:
        """Forget the rows from `size` on, which no snapshot has seen."""
        for position in reversed(range(size, len(self.ids))):
            id_, earlier = self.ids[position], self._earlier.pop(position, None)
            if self._latest.get(id_) == position:
                if earlier is None:
                    del self._latest[id_]
                else:
                    self._latest[id_] = earlier
        for column in self._lists:
            del column[size:]
        del self.sizes[size:]
        self.columns = {k: c for k, c in self.columns.copy().items() if len(c.shapes) <= size}

    def latest_row(self, id_: str, size: int) -> int | None:
        """The last of the first `size` rows that has this id."""
        row = self._latest.get(id_)
        while row is not None and row >= size:
            row = self._earlier.get(row)
        return row

    def ids_of(self, rows: Sequence[int]) -> list[str]:
        """The ids of some rows. `itemgetter` reads scattered ones several times faster."""
        return list(itemgetter(*rows)(self.ids)) if len(rows) > 1 else [self.ids[r] for r in rows]

    def column(self, key: str) -> Column:
        """The index of a metadata key, made when a filter first reads that key."""
        read = partial(_fields, self._metadata, self._nodes)
        return self.columns.get(key) or self.columns.setdefault(key, Column(key, read))

    def row(self, at: int) -> Row:
        """A row, without its vector."""
        return Row(
            self.numbers[at],
            self.ids[at],
            self.texts[at],
            self._metadata[at],
            self._nodes[at],
            None,
        )

    def searched_texts(self, start: int, search_metadata: Sequence[str]) -> list[str]:
        """The texts by which the rows from `start` on are found."""
        return [
            searched_text(self.chunk(at), search_metadata)
            if search_metadata or self._nodes[at]
            else self.texts[at]
            for at in range(start, len(self.texts))
        ]

    def chunk(self, at: int) -> Chunk:
        """A row as a new chunk."""
        return decode(self.ids[at], self.texts[at], self._metadata[at], self._nodes[at])


def _fields(
    metadata: list[str], nodes: list[str | None], start: int, end: int
) -> Iterator[Metadata]:
    return (decode(None, "", metadata[at], nodes[at]).fields for at in range(start, end))
