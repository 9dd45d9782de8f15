"""A small rank-bm25 retriever, so that nothing here needs `langchain-community`."""

from collections.abc import Callable, Iterable
from typing import Any, Self

from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever
from pydantic import ConfigDict, Field

from hybrid_rrf.adapters.langchain_any import to_documents
from hybrid_rrf.adapters.rank_bm25 import RankBM25Leg
from hybrid_rrf.core.errors import require
from hybrid_rrf.core.legs import Request


class RankBM25Retriever(BaseRetriever):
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
        require("rank_bm25", "chroma")
        from rank_bm25 import BM25Okapi

        from hybrid_rrf.lexical.analysis import Analyzer

        docs, analyse = list(documents), preprocess_func or Analyzer(language)
        corpus = [analyse(document.page_content) for document in docs]
        vectorizer = BM25Okapi(corpus, **bm25_params or {}) if any(corpus) else None
        return cls(docs=docs, vectorizer=vectorizer, preprocess_func=analyse, **fields)

    def _get_relevant_documents(self, query: str, *, run_manager: Any) -> list[Document]:
        return to_documents(RankBM25Leg(self).search(Request(query, self.k)).chunks())
