"""hybrid-rrf for LangChain."""

from hybrid_rrf.core.results import format_context
from hybrid_rrf.langchain.index import HybridVectorStore, LocalEmbeddings
from hybrid_rrf.langchain.prompts import DOCUMENT_PROMPT, create_search_tool
from hybrid_rrf.langchain.rank_bm25 import RankBM25Retriever
from hybrid_rrf.langchain.retriever import HybridRRFRetriever

__all__ = [
    "DOCUMENT_PROMPT",
    "HybridRRFRetriever",
    "HybridVectorStore",
    "LocalEmbeddings",
    "RankBM25Retriever",
    "create_search_tool",
    "format_context",
]
