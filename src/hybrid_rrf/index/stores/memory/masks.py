"""A filter as a mask over rows. It is answered from an inverted index of each key that it reads."""

from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from hybrid_rrf.core.chunks import Metadata
from hybrid_rrf.core.concurrency import ForkSafeLock, giving_way
from hybrid_rrf.filters.tree import COMPARISONS, Condition, Filter, Not, instant, look_up, typed
from hybrid_rrf.lexical.postings import Postings, Segment, Vocabulary
from hybrid_rrf.utils.arrays import Array

_PAGE = 10_000
# One example of each shape of value that $exists, $is_list and $is_empty tell apart.
_SHAPES = [typed(example) for example in (None, "", 1, [], [1])]
_MISSING, _EMPTY_STRING, _SINGLE, _EMPTY_LIST, _LIST = range(len(_SHAPES))


class Mask:
    """The eligible rows, in the forms that the legs need."""

    def __init__(self, flags: Array) -> None:
        self.flags = flags
        self.count = int(np.count_nonzero(flags))

    @cached_property
    def rows(self) -> Array:
        """The eligible rows, rising."""
        return np.flatnonzero(self.flags)


def flags_of(where: Filter, column: Callable[[str], "Column"], size: int) -> Array:
    """Whether each of the first `size` rows passes a filter."""
    if isinstance(where, Condition):
        return column(where.key).flags(where, size)
    if isinstance(where, Not):
        return ~flags_of(where.part, column, size)
    flags = np.full(size, where.needs_all)
    combine = np.logical_and if where.needs_all else np.logical_or
    for part in where.parts:
        combine(flags, flags_of(part, column, size), out=flags)
    return flags


class Column:
    """One key: the shape of each row's value, and the rows of each value or member of a list.

    `read` gives a row's fields. A timestamp is filed twice: as ("timestamp", its text) and as
    ("instant", its moment).
    """

    def __init__(self, key: str, read: Callable[[int], Metadata]) -> None:
        self._key, self._read, self._lock = key, read, ForkSafeLock()
        self.shapes = np.zeros(0, np.uint8)
        self._postings, self._holds_only_lists = Postings(Vocabulary()), True
        # For each kind: how many terms were known, its values in order, and their term numbers.
        self._sorted: dict[str, tuple[int, Array, Array]] = {}

    def cover(self, size: int) -> None:
        """Index the first `size` rows. Only those who need rows that are missing wait."""
        if len(self.shapes) < size:
            with self._lock:
                for first in range(len(self.shapes), size, _PAGE):
                    rows = giving_way(range(first, min(first + _PAGE, size)))
                    values = (look_up(self._read(row), self._key) for row in rows)
                    segment, shapes = _indexed(values, first, self._postings.vocabulary)
                    self._holds_only_lists &= {_SINGLE, _EMPTY_STRING}.isdisjoint(shapes)
                    self._postings = self._postings.plus([segment])
                    self.shapes = np.append(self.shapes, np.array(shapes, np.uint8))

    def flags(self, condition: Condition, size: int) -> Array:
        """Whether each of the first `size` rows passes a condition on this key."""
        self.cover(size)
        shapes, op = self.shapes[:size], condition.op
        if op in ("$exists", "$is_list", "$is_empty"):
            return np.array([condition.accepts(shape) for shape in _SHAPES]).take(shapes)
        if op in COMPARISONS:
            terms = self._in_range(condition)
        elif op in ("$in", "$contains"):
            named = [*condition.operands, *(("instant", at) for at in condition.instants)]
            numbers = map(self._postings.vocabulary.get, named)
            terms = np.array([number for number in numbers if number is not None], int)
        elif self._holds_only_lists and op.startswith("$substring"):
            return np.zeros(size, bool)  # LlamaIndex's `any` asks each list for substrings too
        else:
            terms = self._accepted_strings(condition)
        flags = np.zeros(size, bool)
        for rows in self._postings.rows_with(terms):
            flags[rows[rows < size]] = True
        if op == "$contains" or op.startswith("$substring"):  # only in lists, or never in them
            flags &= (shapes == _LIST) == (op == "$contains")
        return flags

    def _in_range(self, condition: Condition) -> Array:
        kind, bound = condition.operand
        bounds = {kind: bound}
        if kind == "string":
            moment = instant(condition.operand)
            bounds |= {"timestamp": bound} if moment is None else {"instant": moment}
        found = []
        for kind, bound in bounds.items():
            values, terms = self._in_order(kind)
            side: Any = "right" if condition.op in ("$gt", "$lte") else "left"
            at = values.searchsorted(np.array(bound, object), side)
            found.append(terms[at:] if condition.op in ("$gt", "$gte") else terms[:at])
        return np.concatenate(found)

    def _accepted_strings(self, condition: Condition) -> Array:
        found = [
            terms[np.array([condition.accepts(("string", value)) for value in values], bool)]
            for values, terms in map(self._in_order, ("string", "timestamp"))
        ]
        return np.concatenate(found)

    def _in_order(self, kind: str) -> tuple[Array, Array]:
        """Values stay Python's objects, so that large integers and floats compare exactly."""
        known, values, terms = self._sorted.get(kind, (0, np.zeros(0, object), np.zeros(0, int)))
        if known < len(self._postings.vocabulary):
            new = list(islice(self._postings.vocabulary, known, None))
            # NaN has no place in any order, and is the one value that differs from itself.
            pairs = sorted((v, n) for n, (k, v) in enumerate(new, known) if k == kind and v == v)
            added = np.array([value for value, _ in pairs], object)
            places = values.searchsorted(added)
            values = np.insert(values, places, added)
            terms = np.insert(terms, places, [number for _, number in pairs])
            self._sorted[kind] = known + len(new), values, terms
        return values, terms


def _indexed(
    values: Iterable[Any], first: int, vocabulary: Vocabulary
) -> tuple[Segment, list[int]]:
    """The postings and the shapes of the values in the rows from `first` on."""
    terms, rows, shapes = [], [], []
    for row, value in enumerate(values, first):
        shapes.append(_shape_of(value))
        for member in map(typed, value if isinstance(value, list) else [value]):
            at = instant(member)
            for term in [member] if at is None else [("timestamp", member[1]), ("instant", at)]:
                terms.append(vocabulary[term])
                rows.append(row)
    return Segment.counted(np.array(terms, int), np.array(rows, int)), shapes


def _shape_of(value: Any) -> int:
    if isinstance(value, list):
        return _LIST if value else _EMPTY_LIST
    return _MISSING if value is None else _EMPTY_STRING if value == "" else _SINGLE
