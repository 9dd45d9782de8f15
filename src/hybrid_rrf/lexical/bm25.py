"""BM25 as Lucene defines it, over rows that can be added and deleted.

Statistics come from the living rows at query time, so edits leave no trace in the scores.
"""

import math
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hybrid_rrf.core.arrays import Array
from hybrid_rrf.lexical.analysis import MARKS, Analyzer, words_of
from hybrid_rrf.lexical.postings import Postings, Segment, Vocabulary

_PAGE = 10_000
_CACHED_WORDS, _LONGEST_CACHED_WORD = 500_000, 64


class Lexicon(NamedTuple):
    """The postings and length of every row ever added."""

    postings: Postings
    lengths: Array

    @classmethod
    def empty(cls) -> "Lexicon":
        """A lexicon of no rows."""
        return cls(Postings(Vocabulary()), np.zeros(0, np.int32))

    def plus(self, texts: Sequence[str], analyzer: Analyzer) -> "Lexicon":
        """Analyse texts, which take the next rows."""
        words = _PackedWords(analyzer, self.postings.vocabulary)
        lengths = [self.lengths]

        def segments() -> Iterator[Segment]:
            for start in range(0, len(texts), _PAGE):
                packed = [words.pack(text) for text in texts[start : start + _PAGE]]
                codes = np.frombuffer(b"".join(packed), np.uint32)
                rows = np.repeat(np.arange(len(packed)), [len(text) // 4 for text in packed])
                unmarked = np.bincount(rows[codes & 1 == 0], minlength=len(packed))
                lengths.append(unmarked.astype(np.int32))
                yield Segment.counted(codes >> 1, rows + len(self.lengths) + start)

        return Lexicon(self.postings.plus(segments()), np.concatenate(lengths))


class _PackedWords(dict[str, bytes]):
    """Each word's term numbers as bytes, so that a text is analysed by one `join`.

    The lowest bit of a number tells whether the term is a marked one.
    """

    def __init__(self, analyzer: Analyzer, vocabulary: Vocabulary) -> None:
        self._analyzer, self._vocabulary = analyzer, vocabulary

    def pack(self, text: str) -> bytes:
        words = b"".join(map(self.__getitem__, words_of(text)))
        return words + self._numbered(self._analyzer.traits(text))

    def __missing__(self, word: str) -> bytes:
        packed = self._numbered(self._analyzer.terms_of(word))
        if len(self) >= _CACHED_WORDS:
            self.clear()
        if len(word) <= _LONGEST_CACHED_WORD:
            self[word] = packed
        return packed

    def _numbered(self, terms: list[str]) -> bytes:
        return array("I", [self._vocabulary[t] << 1 | (t[0] in MARKS) for t in terms]).tobytes()


class BM25:
    """Scores the rows that are alive in one state of the corpus."""

    def __init__(self, lexicon: Lexicon, alive: Array, k1: float, b: float) -> None:
        self._postings, self._alive = lexicon.postings, alive
        self._count = int(np.count_nonzero(alive))
        average = int(lexicon.lengths.sum(where=alive)) / max(self._count, 1)
        self._norms = k1 * (1 - b + b * lexicon.lengths / (average or 1))

    def search(
        self, terms: Sequence[str], depth: int, eligible: Array | None
    ) -> tuple[Array, Array, dict[str, Array]]:
        """Rows among which are the `depth` best, their scores, and the rows of each term found."""
        holders, counts, factors = {}, [], []
        for term, repeats in Counter(terms).items():
            if found := self._postings.lookup(term):
                holders[term] = found[0]
                counts.append(found[1])
                factors.append(repeats * self._idf(found[0]))
        if not holders:
            return np.zeros(0, np.intp), np.zeros(0), holders

        rows = np.concatenate(list(holders.values()), dtype=np.intp)
        frequency = np.concatenate(counts, dtype=np.float64)
        weights = np.repeat(factors, [len(count) for count in counts])
        if eligible is not None:
            kept = np.flatnonzero(eligible.take(rows))
            rows, frequency, weights = rows.take(kept), frequency.take(kept), weights.take(kept)
        weights *= frequency
        frequency += self._norms.take(rows)
        weights /= frequency
        scores = np.bincount(rows, weights, len(self._alive))
        best = np.flatnonzero(scores >= self._floor(scores, holders, depth))
        return best, scores[best], holders

    def _idf(self, rows: Array) -> float:
        all_alive = self._count == len(self._alive)
        holding = len(rows) if all_alive else int(np.count_nonzero(self._alive.take(rows)))
        return math.log(1 + (self._count - holding + 0.5) / (holding + 0.5))

    @staticmethod
    def _floor(scores: Array, holders: dict[str, Array], depth: int) -> float:
        """A score that the best rows all reach, found cheaply among the rows of a rare term."""
        for rows in sorted(holders.values(), key=len):
            if len(rows) >= depth:
                scored = scores.take(rows)
                scored = scored[scored > 0]
                if len(scored) >= depth:
                    return float(np.partition(scored, -depth)[-depth])
        return math.ulp(0.0)
