"""hybrid-rrf for LlamaIndex."""

from hybrid_rrf.errors import require

require("llama_index.core", "llama-index")

from hybrid_rrf.adapters.llama_index.nodes import KeepNotice  # noqa: E402
from hybrid_rrf.llama_index.index import HybridVectorStore, LocalEmbedding  # noqa: E402
from hybrid_rrf.llama_index.retriever import HybridRRFRetriever  # noqa: E402

__all__ = ["HybridRRFRetriever", "HybridVectorStore", "KeepNotice", "LocalEmbedding"]
