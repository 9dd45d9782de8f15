"""LangChain retrievers over rank-bm25: ours, and `langchain-community`'s `BM25Retriever`."""

from collections.abc import Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from hybrid_rrf.adapters.general import StandsIn
from hybrid_rrf.adapters.langchain_any import LegRetriever
from hybrid_rrf.adapters.scored import best_rows
from hybrid_rrf.core.capabilities import Copy
from hybrid_rrf.core.chunks import Chunk, to_chunk
from hybrid_rrf.core.concurrency import ForkSafeLock
from hybrid_rrf.core.fusion import keyword_confidence
from hybrid_rrf.core.legs import Leg, Ranking, Request
from hybrid_rrf.lexical.analysis import Analyzer
from hybrid_rrf.lexical.bm25 import exact_first
from hybrid_rrf.lexical.postings import Postings
from hybrid_rrf.utils.arrays import Array
from hybrid_rrf.utils.introspection import is_stock

_OWNERS = ("hybrid_rrf.langchain.rank_bm25", "langchain_community.retrievers.bm25")
_inverted: WeakKeyDictionary[Any, tuple[Any, Postings, Array]] = WeakKeyDictionary()
_inverting = ForkSafeLock()


class RankBM25Leg(Leg, Copy, StandsIn):
    """Scores the retriever's own statistics, but visits only the documents that hold a term."""

    def __init__(self, retriever: Any) -> None:
        self.retriever = retriever

    def search(self, request: Request) -> Ranking:
        analyse = self.retriever.preprocess_func
        if not isinstance(analyse, Analyzer):
            return self._bm25(analyse(request.query), request)
        query = analyse.query(request.query)
        return exact_first(partial(self._bm25, query.terms), query, request)

    def _bm25(self, terms: Sequence[str], request: Request) -> Ranking:
        documents, vectorizer = self.retriever.docs, self.retriever.vectorizer
        if vectorizer is None:
            return Ranking.of([], [])
        if len(documents) != vectorizer.corpus_size:
            raise ValueError("its documents no longer match its BM25 statistics; build it again")
        scores, matched = score(vectorizer, terms)
        rows = best_rows(scores, matched, request, lambda row: documents[row].metadata)
        found = [documents[row] for row in rows]
        return Ranking(
            [document.id or None for document in found],
            lambda positions: [to_chunk(found[at]) for at in positions],
            scores[rows].tolist(),
            "bm25",
            filtered=True,
            confidence=keyword_confidence(terms, vectorizer.doc_freqs[rows[0]] if rows else ()),
        )

    def stand_in(self, count: int) -> Any:
        """Unlike `BM25Retriever`, the leg does not pad its list with chunks that do not match."""
        return LegRetriever(leg=self, count=count)

    def statistics(self) -> object:
        return self.retriever.vectorizer

    def size(self) -> int:
        return len(self.retriever.docs)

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
                scores[rows] += (vectorizer.idf.get(term) or 0) * (
                    counts * (k1 + 1) / (counts + norms)
                )
    return scores if is_okapi else np.asarray(vectorizer.get_scores(terms)), matched


def _postings_of(vectorizer: Any) -> tuple[Postings, Array]:
    with _inverting:
        counts, known = vectorizer.doc_freqs, _inverted.get(vectorizer)
        if known is None or known[0] is not counts or len(known[2]) != len(counts):
            known = counts, Postings.from_counts(counts), np.array(vectorizer.doc_len)
            _inverted[vectorizer] = known
    return known[1:]


def adapt(retriever: Any) -> Leg | None:
    """Either class, unless a subclass searches in its own way."""
    known = any(is_stock(retriever, owner, "_get_relevant_documents") for owner in _OWNERS)
    if not (known and is_stock(retriever, "langchain_core.", "invoke")):
        return None
    usable = retriever.vectorizer is None or hasattr(retriever.vectorizer, "doc_freqs")
    return RankBM25Leg(retriever) if usable else None
