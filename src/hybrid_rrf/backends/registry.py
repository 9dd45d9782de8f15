"""Find the backend for a vector store."""

from importlib import import_module
from typing import Any

from hybrid_rrf.backends.protocol import Backend
from hybrid_rrf.core.chunks import is_a

# The module in this package for each class of store. It has `attach(store, index)`, where `index`
# is LlamaIndex's VectorStoreIndex or None, and gives None for a set-up that it cannot serve.
BACKENDS = {
    "chromadb.api.models.Collection.Collection": "chroma",
    "langchain_chroma.vectorstores.Chroma": "chroma",
    "llama_index.vector_stores.chroma.base.ChromaVectorStore": "chroma",
    "langchain_core.vectorstores.in_memory.InMemoryVectorStore": "memory",
    "llama_index.core.vector_stores.simple.SimpleVectorStore": "memory",
    "langchain_community.vectorstores.faiss.FAISS": "faiss",
    "llama_index.vector_stores.faiss.base.FaissVectorStore": "faiss",
    "langchain_qdrant.qdrant.QdrantVectorStore": "qdrant",
    "llama_index.vector_stores.qdrant.base.QdrantVectorStore": "qdrant",
    "llama_index.vector_stores.lancedb.base.LanceDBVectorStore": "lancedb",
    "langchain_postgres.vectorstores.PGVector": "postgres",
    "langchain_postgres.v2.vectorstores.PGVectorStore": "postgres",
    "llama_index.vector_stores.postgres.base.PGVectorStore": "postgres",
    "langchain_milvus.vectorstores.milvus.Milvus": "milvus",
    "llama_index.vector_stores.milvus.base.MilvusVectorStore": "milvus",
}


def backend_for(source: Any) -> Backend | None:
    """The backend for a store of either framework, a VectorStoreIndex or a chromadb collection."""
    if isinstance(source, Backend):
        return source
    is_index = is_a(source, "llama_index.core.indices.vector_store.base", "VectorStoreIndex")
    store, index = (source.vector_store, source) if is_index else (source, None)
    for path, module in BACKENDS.items():
        if is_a(store, *path.rsplit(".", 1)):
            backend: Backend | None = import_module(f"{__package__}.{module}").attach(store, index)
            if backend and index is not None:
                backend.embedding = index._embed_model
            return backend
    return None
