"""A filter as a mask over rows. Each distinct value of a key is judged once, not each row."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import islice

import numpy as np

from hybrid_rrf.core.arrays import Array
from hybrid_rrf.core.chunks import Metadata
from hybrid_rrf.core.filters import (
    COMPARISONS,
    Condition,
    Filter,
    Not,
    Typed,
    keys_of,
    look_up,
    typed,
)
from hybrid_rrf.core.threads import ForkSafeLock
from hybrid_rrf.lexical.postings import Vocabulary

_UNSORTED_VALUES = 1000
_PAGE = 10_000


class Mask:
    """The eligible rows, in the forms that the legs need."""

    def __init__(self, flags: Array) -> None:
        self.flags = flags
        self.count = int(np.count_nonzero(flags))

    @cached_property
    def rows(self) -> Array:
        """The eligible rows, rising."""
        return np.flatnonzero(self.flags)

    @cached_property
    def bits(self) -> Array:
        """One bit a row, as faiss reads it."""
        return np.packbits(self.flags, bitorder="little")


class Columns:
    """The values of the keys that filters have used so far. Rows are only ever appended."""

    def __init__(self, read: Callable[[int, int], Iterable[Metadata]]) -> None:
        self._read = read
        self._lock = ForkSafeLock()
        self._columns: dict[str, _Column] = {}

    def flags(self, where: Filter, size: int) -> Array:
        """Whether each of the first `size` rows passes."""
        with self._lock:
            columns = {key: self._columns.setdefault(key, _Column()) for key in keys_of(where)}
            behind = {key: column for key, column in columns.items() if len(column.codes) < size}
            for start in range(
                min((len(c.codes) for c in behind.values()), default=size), size, _PAGE
            ):
                rows = list(self._read(start, min(start + _PAGE, size)))
                for key, column in behind.items():
                    column.extend(look_up(row, key) for row in rows[len(column.codes) - start :])
            return self._evaluate(where, size)

    def _evaluate(self, where: Filter, size: int) -> Array:
        if isinstance(where, Condition):
            column = self._columns[where.key]
            return column.accepted(where).take(column.codes[:size])
        if isinstance(where, Not):
            return ~self._evaluate(where.part, size)
        flags = np.full(size, where.needs_all)
        for part in where.parts:
            (np.logical_and if where.needs_all else np.logical_or)(
                flags, self._evaluate(part, size), out=flags
            )
        return flags


class _Column:
    def __init__(self) -> None:
        self.codes = np.zeros(0, np.int32)
        self._code_of = Vocabulary()
        # For each kind: how many values were known when it was sorted, its values, their codes.
        self._sorted: dict[str, tuple[int, list[Typed], Array]] = {}

    def extend(self, values: Iterable[object]) -> None:
        added = np.fromiter(map(self._code_of.__getitem__, map(typed, values)), np.int32)
        self.codes = np.concatenate([self.codes, added])

    def accepted(self, condition: Condition) -> Array:
        """Whether the condition accepts each distinct value."""
        if condition.instants or any(kind == "list" for kind, _ in self._code_of):
            return np.array([condition.accepts(value) for value in self._code_of], bool)
        table = np.zeros(len(self._code_of), bool)
        if condition.op == "$in":
            table[[self._code_of[v] for v in condition.operand if v in self._code_of]] = True
            return table
        judged = 0
        if condition.op in COMPARISONS:
            judged, values, codes = self._in_order(condition.operand[0])
            upwards = condition.op in ("$gt", "$gte")
            turn = bisect_left(values, True, key=lambda value: condition.accepts(value) == upwards)
            table[codes[turn:] if upwards else codes[:turn]] = True
        table[judged:] = [condition.accepts(v) for v in islice(self._code_of, judged, None)]
        return table

    def _in_order(self, kind: str) -> tuple[int, list[Typed], Array]:
        known = self._sorted.get(kind)
        if known is None or len(self._code_of) - known[0] > _UNSORTED_VALUES:
            values = [v for v in self._code_of if v[0] == kind and v[1] == v[1]]  # NaN has no order
            values.sort(key=lambda value: value[1])
            codes = np.array([self._code_of[value] for value in values], np.intp)
            known = self._sorted[kind] = len(self._code_of), values, codes
        return known
