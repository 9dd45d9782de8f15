"""A small rank-bm25 retriever, so that nothing here needs `langchain-community`."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from typing import Any, Self

from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever
from pydantic import ConfigDict, Field
from rank_bm25 import BM25Okapi

from hybrid_rrf.adapters.bm25 import RankBM25Leg
from hybrid_rrf.adapters.langchain.runnables import to_documents
from hybrid_rrf.core.concurrency import off_loop
from hybrid_rrf.core.legs import Request
from hybrid_rrf.filters.syntax import parse_filter
from hybrid_rrf.langchain.binding import Narrowing
from hybrid_rrf.lexical.analysis import MARKS, Analyzer


class RankBM25Retriever(Narrowing, BaseRetriever):
    """Okapi BM25 over documents in memory, with hybrid-rrf's text analysis."""

    model_config = ConfigDict(extra="forbid")

    docs: list[Document] = Field(repr=False)
    vectorizer: Any = Field(repr=False)
    preprocess_func: Callable[[str], list[str]]
    k: int = 4

    @classmethod
    def from_documents(
        cls,
        documents: Iterable[Document],
        *,
        language: str = "english",
        preprocess_func: Callable[[str], list[str]] | None = None,
        bm25_params: dict[str, float] | None = None,
        **fields: Any,
    ) -> Self:
        """Index documents. `bm25_params` go to `rank_bm25.BM25Okapi`."""
        docs, analyse = list(documents), preprocess_func or Analyzer(language)
        terms_of = analyse.document if isinstance(analyse, Analyzer) else analyse
        corpus = [terms_of(document.page_content) for document in docs]
        vectorizer = BM25Okapi(corpus, **bm25_params or {}) if any(corpus) else None
        if vectorizer:
            # Lucene's IDF. That of rank-bm25 is 0 or less for a term in half of the documents.
            holding = Counter(chain.from_iterable(vectorizer.doc_freqs))
            vectorizer.idf = {t: math.log((len(docs) + 1) / (n + 0.5)) for t, n in holding.items()}
        if vectorizer and isinstance(analyse, Analyzer):
            vectorizer.doc_len = [sum(t[0] not in MARKS for t in terms) for terms in corpus]
            vectorizer.avgdl = sum(vectorizer.doc_len) / len(docs) or 1
        return cls(docs=docs, vectorizer=vectorizer, preprocess_func=analyse, **fields)

    def _get_relevant_documents(
        self, query: str, *, run_manager: Any, k: int | None = None, filter: Any = None
    ) -> list[Document]:
        request = Request(query, self.k if k is None else k, parse_filter(filter))
        return to_documents(RankBM25Leg(self).search(request).chunks())

    async def _aget_relevant_documents(self, query: str, *, run_manager: Any, **more: Any) -> Any:
        more["run_manager"] = run_manager.get_sync()
        return await off_loop(partial(self._get_relevant_documents, query, **more))
