"""Find the backend for a vector store."""

from importlib import import_module
from typing import Any

from hybrid_rrf.backends.protocol import Backend, TextSearch, Writable
from hybrid_rrf.core.settings import expect
from hybrid_rrf.errors import StoreError
from hybrid_rrf.utils.introspection import is_a, listed_class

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
    "langchain_postgres.vectorstores.PGVector": ".postgres.backend",
    "langchain_postgres.v2.vectorstores.PGVectorStore": ".postgres.backend",
    "llama_index.vector_stores.postgres.base.PGVectorStore": ".postgres.backend",
    "langchain_milvus.vectorstores.milvus.Milvus": ".milvus",
    "llama_index.vector_stores.milvus.base.MilvusVectorStore": ".milvus",
}
# A subclass that overrides one of these may hide some chunks, so it has no backend. Each name also
# stands for its async form, with "a" or "async_" before it, and for a private one.
_SEARCHES = """
    search similarity_search similarity_search_with_score similarity_search_with_relevance_scores
    similarity_search_by_vector similarity_search_with_score_by_vector
    max_marginal_relevance_search max_marginal_relevance_search_by_vector
    max_marginal_relevance_search_with_score_by_vector embed_query query query_with_score
    default_search mmr_search mmr_query collection_search prepare_before_search build_query
    build_query_filter apply_filters_and_limit create_filter_clause create_filter_func
    parse_to_query_result parse_documents_from_search_results db_rows_to_query_result
    Chroma__query_collection PGVector__query_collection PGVector__aquery_collection
"""
_PREFIXES = "", "a", "_", "_a", "_async_"
_SEARCH_METHODS = {prefix + name for name in _SEARCHES.split() for prefix in _PREFIXES}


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


def backend_for_leg(store: Any, source: Any) -> Backend | None:
    """The backend that searches as a store does, which it cannot if the user has changed that."""
    is_stock = listed_class(store, BACKENDS, _SEARCH_METHODS)
    return backend_for(source) if is_stock and _SEARCH_METHODS.isdisjoint(vars(store)) else None


def attached(source: Any) -> Backend:
    """The backend for a store that a user has handed over, or an error that says what to do."""
    is_stock = listed_class(getattr(source, "vector_store", source), BACKENDS, _SEARCH_METHODS)
    backend = backend_for(source) if is_stock or isinstance(source, Backend) else None
    if backend is None:
        known = ", ".join(sorted({module.split(".")[1] for module in BACKENDS.values()}))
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


def writer(backend: Backend) -> Writable:
    """The backend, if an index can write through it."""
    if not isinstance(backend, Writable):
        raise StoreError(
            "hybrid-rrf only reads this kind of store. Write with the store's own methods: "
            "the index catches up by itself, or at once if you call refresh()."
        )
    return backend


def create_text_index(store: Any, language: str | None = None) -> None:
    """Let a store's database search words, so that `from_vector_store` needs no copy.

    It is safe to call again, and while others write. `language` names the stemmer: English
    unless it is given.
    """
    backend = attached(store)
    if not isinstance(backend, TextSearch):
        raise StoreError('This kind of store cannot search words. Leave lexical="auto" for a copy.')
    backend.create_text_index(language and language.lower())


def searches_words(backend: object, lexical: str) -> bool:
    """Whether a `lexical=` means that this store's database searches the words."""
    expect(
        "lexical", lexical, '"auto", "store" or "memory"', lexical in ("auto", "store", "memory")
    )
    can = lexical != "memory" and isinstance(backend, TextSearch) and backend.has_text_index()
    if lexical == "store" and not can:
        raise StoreError(
            "This store has no text index. On Postgres or LanceDB, make one with "
            "hybrid_rrf.create_text_index(store). Qdrant and Milvus must be set up for hybrid "
            'search. On any store, lexical="memory" searches a copy.'
        )
    return can
