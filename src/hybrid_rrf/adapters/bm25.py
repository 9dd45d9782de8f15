"""BM25 retrievers, which we score from their own statistics so that the filter comes first."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from hybrid_rrf.core.chunks import OVERWRITTEN_KEYS, Chunk, Metadata, from_flat, to_chunk
from hybrid_rrf.core.concurrency import ForkSafeLock
from hybrid_rrf.core.fusion import holds_one_word
from hybrid_rrf.core.legs import OpaqueFilter, Ranking, Request
from hybrid_rrf.core.recheck import BM25Leg
from hybrid_rrf.filters.tree import Filter, keys_of
from hybrid_rrf.lexical.analysis import Analyzer
from hybrid_rrf.lexical.bm25 import exact_first
from hybrid_rrf.lexical.postings import Postings
from hybrid_rrf.utils.arrays import Array, leaders
from hybrid_rrf.utils.introspection import memo

_inverting, _stemming = ForkSafeLock(), ForkSafeLock()
_ranking = partial(Ranking.on_demand, score_kind="bm25", filtered=True)


class RankBM25Leg(BM25Leg):
    """A LangChain retriever over rank-bm25. It visits only the documents that hold a term."""

    def rank(self, request: Request) -> Ranking:
        analyse = self.retriever.preprocess_func
        if not isinstance(analyse, Analyzer):
            return self._bm25(analyse(request.query), request)
        return exact_first(self._bm25, analyse, request)

    def _bm25(self, terms: Sequence[str], request: Request) -> Ranking:
        documents, vectorizer = self.retriever.docs, self.retriever.vectorizer
        if vectorizer is None:
            return Ranking.of([], [])
        if len(documents) != vectorizer.corpus_size:
            raise ValueError("its documents no longer match its BM25 statistics; build it again")
        scores, matched = score(vectorizer, terms)
        rows = _best_rows(scores, matched, request, lambda row: documents[row].metadata)
        one_word = holds_one_word(terms, vectorizer.doc_freqs[rows[0]] if rows else ())
        ids, best = [documents[row].id for row in rows], scores[rows].tolist()
        return _ranking(ids, rows, self.chunk_at, best, one_word=one_word)

    def statistics(self) -> tuple[object, int]:
        return self.retriever.vectorizer, len(self.retriever.docs)

    def chunk_at(self, row: int) -> Chunk:
        return to_chunk(self.retriever.docs[row])


def score(vectorizer: Any, terms: Sequence[str]) -> tuple[Array, Array]:
    """What `get_scores` gives, and which documents hold a term: a match can score 0 or less."""
    postings, lengths = _postings_of(vectorizer)
    scores, matched = np.zeros(len(lengths)), np.zeros(len(lengths), bool)
    kind = type(vectorizer)
    is_okapi = (kind.__module__, kind.__name__) == ("rank_bm25", "BM25Okapi")
    for term in terms:
        if found := postings.lookup(term):
            rows, counts = found[0].astype(np.intp), found[1].astype(np.float64)
            matched[rows] = True
            if is_okapi:
                k1, b = vectorizer.k1, vectorizer.b
                norms = k1 * (1 - b + b * lengths[rows] / vectorizer.avgdl)
                scores[rows] += vectorizer.idf.get(term, 0) * (counts * (k1 + 1) / (counts + norms))
    return scores if is_okapi else np.asarray(vectorizer.get_scores(terms)), matched


def _postings_of(vectorizer: Any) -> tuple[Postings, Array]:
    with _inverting:
        counts, known = vectorizer.doc_freqs, memo(vectorizer)
        if not known or known["counts"] is not counts or len(known["lengths"]) != len(counts):
            postings, lengths = Postings.from_counts(counts), np.array(vectorizer.doc_len)
            known.update(counts=counts, postings=postings, lengths=lengths)
        return known["postings"], known["lengths"]


class LlamaBM25Leg(BM25Leg):
    """LlamaIndex's `BM25Retriever`, whose own filters only zero scores and then pad the list."""

    _covering: Filter | None = None

    def rank(self, request: Request) -> Ranking:
        import bm25s

        retriever, model = self.retriever, self.retriever.bm25
        with _stemming:  # the retriever has one stemmer, which keeps state
            [words] = bm25s.tokenize(
                request.query,
                stemmer=None if retriever.skip_stemming else retriever.stemmer,
                token_pattern=retriever.token_pattern,
                return_ids=False,
                show_progress=False,
            )
        terms = model.get_tokens_ids([word for word in words if word])
        if not terms:
            return Ranking.of([], [])
        scores = model.get_scores_from_ids(terms)
        matched, starts = np.zeros(len(scores), bool), model.scores["indptr"]
        for term in terms:
            matched[model.scores["indices"][starts[term] : starts[term + 1]]] = True
        if retriever.corpus_weight_mask:
            weights = np.array(retriever.corpus_weight_mask)
            scores, matched = scores * weights, matched & (weights != 0)
        rows = _best_rows(scores, matched, request, self._field_reader(request.filter))
        return _ranking(list(map(self._id, rows)), rows, self.chunk_at, scores[rows].tolist())

    def own_filters(self) -> Sequence[OpaqueFilter]:
        if not self.retriever.corpus_weight_mask:
            return ()
        return [OpaqueFilter("BM25Retriever keeps only a mask of its filters", self._is_covered_by)]

    def statistics(self) -> tuple[object, int]:
        return self.retriever.bm25, len(self.retriever.corpus)

    def _is_covered_by(self, where: Filter) -> bool:
        """Whether the filter excludes every masked node, as when both legs were given it."""
        if where != self._covering:
            fields_of, mask = self._field_reader(where), self.retriever.corpus_weight_mask
            if any(not weight and where.matches(fields_of(row)) for row, weight in enumerate(mask)):
                return False
            self._covering = where
        return True

    def _field_reader(self, where: Filter | None) -> Callable[[int], Metadata]:
        if where is None or keys_of(where).isdisjoint(OVERWRITTEN_KEYS):
            return lambda row: self.retriever.corpus[row]
        return lambda row: self.chunk_at(row).fields

    def _id(self, row: int) -> str:
        return str(self.retriever.corpus[row]["node_id"])

    def chunk_at(self, row: int) -> Chunk:
        flat = {key: value for key, value in self.retriever.corpus[row].items() if key != "node_id"}
        return from_flat(self._id(row), None, flat)


def _best_rows(
    scores: Array, matched: Array, request: Request, fields_of: Callable[[int], Metadata]
) -> list[int]:
    """Of the rows that share a term with the query, the first `depth` that pass the filter.

    Metadata is read at each call, best row first, because users edit their documents in place.
    """
    rows, where = np.flatnonzero(matched), request.filter
    rows = rows if where else rows[leaders(scores[rows], request.depth)]
    order = rows[np.argsort(-scores[rows], kind="stable")].tolist()
    passing = (row for row in order if where is None or where.matches(fields_of(row)))
    return list(islice(passing, request.depth))
