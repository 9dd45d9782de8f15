"""Postgres with pgvector. The stores' own queries stop short under an index, so we write SQL."""

from typing import Any

from hybrid_rrf.backends.postgres import table
from hybrid_rrf.backends.postgres.backend import LlamaIndexPostgres, Postgres
from hybrid_rrf.backends.protocol import Backend
from hybrid_rrf.utils.introspection import is_a


def attach(store: Any, index: Any) -> Backend | None:
    """None for a store that embeds in the database or rewrites its queries."""
    if is_a(store, "langchain_postgres.vectorstores", "PGVector"):
        return Postgres(table.of_pgvector(store), store.embeddings, matches_in_lists=True)
    if is_a(store, "langchain_postgres.v2.vectorstores", "PGVectorStore"):
        inner = store._PGVectorStore__vs
        backend = Postgres(table.of_pgvector_store(inner, store._engine), store.embeddings)
        backend.mode = "hybrid" if inner.hybrid_search_config else "dense"
        return None if hasattr(store.embeddings, "embed_query_inline_template") else backend
    return None if store._customize_query_fn else LlamaIndexPostgres(table.of_llama_index(store))
