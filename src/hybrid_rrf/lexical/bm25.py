"""BM25 as Lucene defines it, over rows that can be added and deleted.

Statistics come from the living rows at query time, so edits leave no trace in the scores.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from hybrid_rrf.core.chunks import searched_text
from hybrid_rrf.core.concurrency import giving_way
from hybrid_rrf.core.legs import Ranking, Request
from hybrid_rrf.lexical.analysis import MARKS, Analyzer, words_of
from hybrid_rrf.lexical.postings import Postings, Segment, Vocabulary, runs
from hybrid_rrf.utils.arrays import Array

_PAGE = 4096
_REMEMBERED_WORDS = 500_000
_REMEMBERED_SCORES_A_ROW = 32
_LEAST_SCORE = 1e-30
_HITS_READ, _MOST_HITS_READ = 100, 1000


class Lexicon(NamedTuple):
    """The postings and length of every row ever added."""

    postings: Postings
    lengths: Array

    @classmethod
    def empty(cls) -> "Lexicon":
        return cls(Postings(Vocabulary()), np.zeros(0, np.int32))

    def plus(self, texts: Sequence[str], analyzer: Analyzer) -> "Lexicon":
        """Analyse texts, which take the next rows."""
        lengths = [self.lengths]

        def segments() -> Iterator[Segment]:
            words = _Words(analyzer, self.postings.vocabulary)
            for start in range(0, len(texts), _PAGE):
                if len(words.numbers) > _REMEMBERED_WORDS:
                    words = _Words(analyzer, self.postings.vocabulary)
                page = texts[start : start + _PAGE]
                codes, rows = words.analysed(page)
                unmarked = np.bincount(rows[codes & 1 == 0], minlength=len(page))
                lengths.append(unmarked.astype(np.int32))
                yield Segment.counted(codes >> 1, rows + (len(self.lengths) + start))

        return Lexicon(self.postings.plus(segments()), np.concatenate(lengths))

    def only(self, kept: Array) -> "Lexicon":
        """The rows for which `kept` is true, with no trace of the others."""
        return self if kept.all() else Lexicon(self.postings.only(kept), self.lengths[kept])


class _Words:
    """Analyses each distinct word once, and leaves the work on each occurrence to NumPy.

    A term's code is twice its number, plus one if the term is a marked one.
    """

    def __init__(self, analyzer: Analyzer, vocabulary: Vocabulary) -> None:
        self._analyzer, self._vocabulary = analyzer, vocabulary
        self.numbers = Vocabulary()
        # The codes of every word's terms, one word after another, and how many each word has.
        self._codes = self._sizes = np.zeros(0, np.int32)

    def analysed(self, texts: Sequence[str]) -> tuple[Array, Array]:
        """The code of each occurrence of a term, and the position of its text."""
        numbers: list[int] = []
        ends = []
        for text in giving_way(texts):
            numbers += map(self.numbers.__getitem__, words_of(text))
            ends.append(len(numbers))
        new_words = islice(self.numbers, len(self._sizes), None)
        codes, sizes = self._coded(map(self._analyzer.terms_of, new_words))
        self._codes, self._sizes = np.append(self._codes, codes), np.append(self._sizes, sizes)

        words, positions = np.array(numbers, np.int32), np.arange(len(texts), dtype=np.int32)
        sizes = self._sizes.take(words)
        codes = self._codes.take(runs(np.cumsum(self._sizes).take(words), sizes))
        rows = positions.repeat(np.diff(ends, prepend=0)).repeat(sizes)
        definitions, sizes = self._coded(map(self._analyzer.definitions, texts))
        return np.append(codes, definitions), np.append(rows, positions.repeat(sizes))

    def _coded(self, lists: Iterable[Sequence[str]]) -> tuple[Array, Array]:
        """The codes of the terms in some lists, and the length of each list."""
        terms: list[str] = []
        sizes = []
        for listed in giving_way(lists):
            terms += listed
            sizes.append(len(listed))
        numbers = np.fromiter(map(self._vocabulary.__getitem__, terms), np.int32)
        marked = np.array([term[0] in MARKS for term in terms], bool)
        return 2 * numbers + marked, np.array(sizes, np.int32)


class BM25:
    """Scores the rows that are alive in one state of the corpus."""

    def __init__(self, lexicon: Lexicon, alive: Array, k1: float, b: float) -> None:
        self._postings, self._alive = lexicon.postings, alive
        self._count = int(np.count_nonzero(alive))
        average = int(lexicon.lengths.sum(where=alive)) / max(self._count, 1)
        self._norms = k1 * (1 - b + b * lexicon.lengths / (average or 1))
        # Common terms cost the most to score, and come up in query after query.
        self._scored: dict[str, tuple[Array, Array]] = {}
        self._scored_size = 0

    def search(
        self, terms: Sequence[str], depth: int, eligible: Array | None
    ) -> tuple[Array, Array, dict[str, Array]]:
        """Rows among which are the `depth` best, their scores, and the rows of each term found."""
        scores, found_in = np.zeros(len(self._alive), np.float32), {}
        for term, repeats in Counter(terms).items():
            if found := self._scored.get(term) or self._score(term):
                found_in[term], term_scores = found
                np.add.at(scores, found[0], term_scores if repeats == 1 else repeats * term_scores)
        high = scores >= _floor(scores, found_in.values(), depth, eligible)
        [best] = (high if eligible is None else high & eligible).nonzero()
        return best, scores[best], found_in

    def _score(self, term: str) -> tuple[Array, Array] | None:
        """The rows that hold a term, and what it adds to each one's score."""
        if not (found := self._postings.lookup(term)):
            return None
        rows, counts = found[0].astype(np.intp), found[1]
        holding = np.count_nonzero(self._alive[rows])
        self._scored_size += len(rows)
        if self._scored_size > _REMEMBERED_SCORES_A_ROW * len(self._alive):
            self._scored, self._scored_size = {}, len(rows)
        scores = idf(holding, self._count) * counts / (counts + self._norms[rows])
        self._scored[term] = scored = rows, scores.astype(np.float32)
        return scored


def idf(holding: Any, total: float) -> float:
    """The weight of a term that some of all the chunks hold."""
    return math.log(1 + (total - holding + 0.5) / (holding + 0.5))


def _floor(scores: Array, found_in: Iterable[Array], depth: int, eligible: Array | None) -> float:
    """A score that the best eligible rows all reach, found cheaply among those of a rare term."""
    for rows in sorted(found_in, key=len):
        if len(rows) >= depth and eligible is not None:
            rows = rows[eligible[rows]]
        if len(rows) >= depth:
            return float(np.partition(scores[rows], -depth)[-depth])
    return _LEAST_SCORE


def exact_first(
    bm25: Callable[[Sequence[str], Request], Ranking],
    analyzer: Analyzer,
    request: Request,
    search_metadata: Sequence[str] = (),
    indexes_codes: bool = True,
) -> Ranking:
    """Run a BM25 search. For each phrase or code that it holds, a hit gains up to the top score.

    Postings hold no positions, so the order of the parts is checked in the best hits' text.
    """
    query = analyzer.query(request.query)
    search = partial(bm25, query.terms)

    def gains_in(ranking: Ranking, hits: int) -> list[float]:
        texts = [searched_text(c, search_metadata) if c else "" for c in ranking.chunks(hits)]
        return [sum(e.importance for e in query.exact if e.is_in(text)) for text in texts]

    if not query.exact:
        return search(request)
    ranking = search(replace(request, depth=max(request.depth, _HITS_READ)))
    # Where a code is also a term of its own, BM25 has mostly put its chunks first already.
    most = [sum(e.importance for e in query.exact)]
    if query.is_quoted or not indexes_codes or gains_in(ranking, 1) != most:
        gains = gains_in(ranking, _HITS_READ)
        if query.is_quoted and len(gains) == _HITS_READ and not any(gains):
            ranking = search(replace(request, depth=max(request.depth, _MOST_HITS_READ)))
            gains = gains_in(ranking, _MOST_HITS_READ)
        ranking = raised(ranking, gains)
    return ranking.first(request.depth)


def raised(ranking: Ranking, gains: list[float]) -> Ranking:
    """A ranking whose first hits each gain a share of the top score."""
    if not ranking.scores or gains == sorted(gains, reverse=True):
        return ranking
    scores = list(ranking.scores)
    for position, gain in enumerate(gains):
        scores[position] += gain * ranking.scores[0]
    order = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)
    return replace(ranking, scores=scores).keep(order)
