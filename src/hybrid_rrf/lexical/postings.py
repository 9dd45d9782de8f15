"""Inverted lists in NumPy arrays. They never change: adding rows gives new postings."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, compress, count
from typing import Any, NamedTuple

import numpy as np

from hybrid_rrf.utils.arrays import Array

_LARGEST_MERGE = 2_000_000  # bounds the memory that one merge borrows


class Segment(NamedTuple):
    """For term number `terms[i]`, `rows` and `counts` from `starts[i]` to `starts[i + 1]`."""

    terms: Array
    starts: Array
    rows: Array
    counts: Array

    @classmethod
    def counted(cls, terms: Array, rows: Array) -> "Segment":
        """From one (term, row) pair for each occurrence."""
        pairs = terms.astype(np.int64) << 32 | rows
        pairs.sort()
        firsts = _firsts(pairs)
        counts, pairs = np.diff(firsts, append=len(pairs)), pairs.take(firsts)
        return cls.of(pairs >> 32, pairs.astype(np.int32), counts)

    @classmethod
    def sorted(cls, terms: Array, rows: Array, counts: Array) -> "Segment":
        """From distinct (term, row, count) triples in which each term's rows rise."""
        order = np.argsort(terms, kind="stable")
        return cls.of(terms[order], rows[order].astype(np.int32, copy=False), counts[order])

    @classmethod
    def of(cls, terms: Array, rows: Array, counts: Array) -> "Segment":
        """From triples that are in order."""
        firsts = _firsts(terms)
        counts = counts.astype(np.min_scalar_type(counts.max(initial=0)))
        return cls(terms[firsts].astype(np.int64), np.append(firsts, len(terms)), rows, counts)

    @classmethod
    def merged(cls, parts: Sequence["Segment"]) -> "Segment":
        """One segment for segments of rising rows."""
        return cls.sorted(*map(np.concatenate, zip(*(p.triples() for p in parts), strict=True)))

    def triples(self) -> tuple[Array, Array, Array]:
        """The term, the row and the count of each posting."""
        return self.terms.astype(np.int32).repeat(np.diff(self.starts)), self.rows, self.counts


class Vocabulary(defaultdict[Any, int]):
    """Numbers each term when it is first looked up by subscript."""

    def __init__(self, terms: Iterable[Any] = ()) -> None:
        super().__init__(None, zip(terms, count()))
        self.default_factory = count(len(self)).__next__

    def __reduce__(self) -> tuple[Any, ...]:
        return Vocabulary, (list(self),)


def runs(ends: Array, sizes: Array) -> Array:
    """The positions from `end - size` up to `end`, for one pair after another."""
    positions = np.repeat(ends - np.cumsum(sizes), sizes)
    positions += np.arange(len(positions))
    return positions


class Postings(NamedTuple):
    """Which rows hold each term, and how often. Later postings share the vocabulary."""

    vocabulary: Vocabulary
    segments: tuple[Segment, ...] = ()

    @classmethod
    def from_counts(cls, documents: Sequence[Mapping[Any, int]]) -> "Postings":
        """From each row's term frequencies."""
        vocabulary = Vocabulary()
        terms = np.fromiter(map(vocabulary.__getitem__, chain.from_iterable(documents)), np.int32)
        counts = np.fromiter(chain.from_iterable(d.values() for d in documents), np.int32)
        rows = np.repeat(np.arange(len(documents)), [len(document) for document in documents])
        return cls(vocabulary, (Segment.sorted(terms, rows, counts),))

    def plus(self, added: Iterable[Segment]) -> "Postings":
        """Append segments of later rows. Similar sizes merge, so a row moves O(log n) times."""
        segments = list(self.segments)
        for segment in added:
            merged, size = [segment], len(segment.rows)
            while segments and len(segments[-1].rows) <= min(8 * size, _LARGEST_MERGE - size):
                merged.insert(0, segments.pop())
                size += len(merged[0].rows)
            segments.append(Segment.merged(merged) if len(merged) > 1 else segment)
        return Postings(self.vocabulary, tuple(segments))

    def only(self, kept: Array) -> "Postings":
        """The rows for which `kept` is true, numbered anew, and just the terms that they hold."""
        places = np.cumsum(kept, dtype=np.int32) - 1
        segments, used = [], np.zeros(len(self.vocabulary), bool)
        for segment in self.segments:
            wanted = kept.take(segment.rows)
            terms, rows, counts = (column[wanted] for column in segment.triples())
            segments.append(Segment.of(terms, places.take(rows), counts))
            used[segments[-1].terms] = True
        numbers = np.cumsum(used) - 1
        renumbered = (segment._replace(terms=numbers[segment.terms]) for segment in segments)
        return Postings(Vocabulary(compress(self.vocabulary, used.tolist()))).plus(renumbered)

    def rows_with(self, numbers: Array) -> Iterator[Array]:
        """For each segment, the rows that hold one of the terms with these numbers."""
        wanted = np.zeros(len(self.vocabulary), bool)
        wanted[numbers] = True
        for terms, starts, rows, _ in self.segments if len(numbers) else ():
            at = np.flatnonzero(wanted.take(terms))
            yield rows.take(runs(starts[at + 1], starts[at + 1] - starts[at]))

    def lookup(self, term: Any) -> tuple[Array, Array] | None:
        """The rising rows that hold a term, and its count in each."""
        number = self.vocabulary.get(term)
        if number is None:
            return None
        found = []
        for terms, starts, rows, counts in self.segments:
            at = terms.searchsorted(number)
            if at < len(terms) and terms[at] == number:
                start, end = starts[at], starts[at + 1]
                found.append((rows[start:end], counts[start:end]))
        if len(found) < 2:
            return found[0] if found else None
        return np.concatenate([r for r, _ in found]), np.concatenate([c for _, c in found])


def _firsts(values: Array) -> Array:
    """Where each run of equal values begins."""
    begins = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=begins[1:])
    return np.flatnonzero(begins)
