"""Inverted lists in NumPy arrays. They never change: adding rows gives new postings."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from hybrid_rrf.core.arrays import Array

_LARGEST_MERGE = 8_000_000  # bounds the memory that one merge borrows


class Segment(NamedTuple):
    """For term number `terms[i]`, `rows` and `counts` from `starts[i]` to `starts[i + 1]`."""

    terms: Array
    starts: Array
    rows: Array
    counts: Array

    @classmethod
    def counted(cls, terms: Array, rows: Array) -> "Segment":
        """From one (term, row) pair for each occurrence."""
        pairs, counts = np.unique(terms.astype(np.int64) << 32 | rows, return_counts=True)
        return cls.sorted(pairs >> 32, pairs & 0xFFFFFFFF, counts)

    @classmethod
    def sorted(cls, terms: Array, rows: Array, counts: Array) -> "Segment":
        """From distinct (term, row, count) triples in which each term's rows rise."""
        order = np.argsort(terms, kind="stable")
        terms = terms[order]
        firsts = np.flatnonzero(np.diff(terms, prepend=terms.dtype.type(-1)))
        return cls(
            terms[firsts].astype(np.int64),
            np.append(firsts, len(terms)),
            rows.astype(np.int32, copy=False)[order],
            counts.astype(np.min_scalar_type(counts.max(initial=0)), copy=False)[order],
        )

    @classmethod
    def merged(cls, parts: Sequence["Segment"]) -> "Segment":
        """One segment for segments of rising rows. Each posting is copied straight to its place."""
        terms = np.sort(np.concatenate([part.terms for part in parts]))
        terms = terms[np.diff(terms, prepend=-1) > 0]  # np.unique hashes, which is far slower
        places = [terms.searchsorted(part.terms) for part in parts]
        starts = np.zeros(len(terms) + 1, np.int64)
        for part, at in zip(parts, places, strict=True):
            starts[at + 1] += np.diff(part.starts)
        free = np.cumsum(starts, out=starts).copy()
        rows = np.empty(starts[-1], np.int32)
        counts = np.empty(starts[-1], np.result_type(*(part.counts for part in parts)))
        for part, at in zip(parts, places, strict=True):
            sizes = np.diff(part.starts)
            targets = np.repeat(free[at] - part.starts[:-1], sizes)
            targets += np.arange(len(targets), dtype=np.int32)
            rows[targets], counts[targets] = part.rows, part.counts
            free[at] += sizes
        return cls(terms, starts, rows, counts)


class Vocabulary(dict[Any, int]):
    """Numbers each term when it is first looked up by subscript."""

    def __missing__(self, term: Any) -> int:
        self[term] = number = len(self)
        return number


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
