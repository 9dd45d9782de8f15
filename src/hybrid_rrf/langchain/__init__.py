"""hybrid-rrf for LangChain."""

from hybrid_rrf.core.results import format_context as format_context
from hybrid_rrf.langchain.index import HybridVectorStore as HybridVectorStore
from hybrid_rrf.langchain.index import LocalEmbeddings as LocalEmbeddings
from hybrid_rrf.langchain.prompts import DOCUMENT_PROMPT as DOCUMENT_PROMPT
from hybrid_rrf.langchain.prompts import create_search_tool as create_search_tool
from hybrid_rrf.langchain.rank_bm25 import RankBM25Retriever as RankBM25Retriever
from hybrid_rrf.langchain.retriever import HybridRRFRetriever as HybridRRFRetriever
