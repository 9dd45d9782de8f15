"""Find the backend for a vector store."""

from importlib import import_module
from typing import Any

from hybrid_rrf.backends.protocol import Backend
from hybrid_rrf.utils.introspection import is_a

# The module for each class of store. It has `attach(store, index)`, where `index`
# is LlamaIndex's VectorStoreIndex or None, and gives None for a set-up that it cannot serve.
BACKENDS = {
    "chromadb.api.models.Collection.Collection": ".chroma",
    "langchain_chroma.vectorstores.Chroma": ".chroma",
    "llama_index.vector_stores.chroma.base.ChromaVectorStore": ".chroma",
    "langchain_core.vectorstores.in_memory.InMemoryVectorStore": ".memory",
    "llama_index.core.vector_stores.simple.SimpleVectorStore": ".memory",
    "langchain_community.vectorstores.faiss.FAISS": ".faiss",
    "llama_index.vector_stores.faiss.base.FaissVectorStore": ".faiss",
    "llama_index.vector_stores.faiss.map_store.FaissMapVectorStore": ".faiss",
    "langchain_qdrant.qdrant.QdrantVectorStore": ".qdrant",
    "llama_index.vector_stores.qdrant.base.QdrantVectorStore": ".qdrant",
    "llama_index.vector_stores.lancedb.base.LanceDBVectorStore": ".lancedb",
    "langchain_postgres.vectorstores.PGVector": ".postgres",
    "langchain_postgres.v2.vectorstores.PGVectorStore": ".postgres",
    "llama_index.vector_stores.postgres.base.PGVectorStore": ".postgres",
    "langchain_milvus.vectorstores.milvus.Milvus": ".milvus",
    "llama_index.vector_stores.milvus.base.MilvusVectorStore": ".milvus",
}


def backend_for(source: Any) -> Backend | None:
    """The backend for a store of either framework, a VectorStoreIndex or a chromadb collection."""
    if isinstance(source, Backend):
        return source
    is_index = is_a(source, "llama_index.core.indices.vector_store.base", "VectorStoreIndex")
    store, index = (source.vector_store, source) if is_index else (source, None)
    for path, module in BACKENDS.items():
        if is_a(store, *path.rsplit(".", 1)):
            backend: Backend | None = import_module(module, __package__).attach(store, index)
            if backend and index is not None:
                backend.embedding = index._embed_model
            return backend
    return None


def has_own_search(store: Any) -> bool:
    """Whether a subclass has changed a store's search, which may then hide some chunks."""
    kinds = type(store).__mro__
    names = [f"{kind.__module__}.{kind.__name__}" for kind in kinds]
    stock = next((at for at, name in enumerate(names) if name in BACKENDS), 0)
    methods = [n for kind in kinds[:stock] for n, value in vars(kind).items() if callable(value)]
    return any("search" in method or "query" in method for method in methods)


def backend_for_leg(store: Any, source: Any) -> Backend | None:
    """The backend that searches as a store does, which it cannot if the user has changed that."""
    patched = {"similarity_search", "query"}.intersection(getattr(store, "__dict__", ()))
    return None if patched or has_own_search(store) else backend_for(source)


def attached(source: Any) -> Backend:
    """The backend for a store that a user has handed over, or an error that says what to do."""
    backend = (
        None if has_own_search(getattr(source, "vector_store", source)) else backend_for(source)
    )
    if backend is None:
        known = ", ".join(sorted({module.lstrip(".") for module in BACKENDS.values()}))
        raise TypeError(
            f"hybrid-rrf has no backend for this {type(source).__name__}, as it is set up. It has "
            f"them for {known}; where LlamaIndex keeps the text apart, give the VectorStoreIndex. "
            "For any other store, wrap its retriever: HybridRRFRetriever([bm25, "
            "store.as_retriever()]). Or subclass hybrid_rrf.backends.Backend, and give that here."
        )
    return backend


def own_embedding(backend: Backend) -> Any:
    """The model that a store was given. A guess would rank at random."""
    if backend.embedding is None:
        raise ValueError(
            "This store does not say which model made its vectors. Pass that model as embedding=. "
            'If Chroma embedded the texts itself, that is embedding="all-MiniLM-L6-v2". '
            "Pass embedding=None for lexical search alone."
        )
    return backend.embedding
