"""A database on a real server, and the three Postgres stores in it."""

import os
import uuid

import pytest
import sqlalchemy as sa
from backends.filled import (
    for_langchain,
    index_over,
)
from langchain_postgres import PGEngine, PGVector, PGVectorStore
from langchain_postgres.v2.hybrid_search_config import HybridSearchConfig
from llama_index.vector_stores.postgres import PGVectorStore as LlamaIndexStore
from sqlalchemy.ext.asyncio import create_async_engine
from support import (
    WordEmbeddings,
)

from hybrid_rrf import create_text_index
from hybrid_rrf.backends.contract import DIMENSION
from hybrid_rrf.backends.registry import backend_for

URL = os.environ.get("HYBRID_RRF_POSTGRES_URL")
needs_postgres = pytest.mark.skipif(
    not URL, reason="set HYBRID_RRF_POSTGRES_URL, as printed by .ci/postgres start"
)
KINDS = ["pgvector", "pgvector_store", "llama_index"]


class Database:
    """A database of its own, with a maker for each kind of store."""

    def __init__(self, url):
        self.url = url
        self.engine = sa.create_engine(self.with_driver("psycopg"))
        self.host = PGEngine.from_connection_string(self.with_driver("asyncpg"))
        self.llama_engine = sa.create_engine(self.with_driver("psycopg2"))
        self.run("CREATE EXTENSION vector")

    def with_driver(self, driver):
        return self.url.set(drivername=f"postgresql+{driver}").render_as_string(False)

    def run(self, sql):
        with self.engine.begin() as connection:
            result = connection.execute(sa.text(sql))
            return result.all() if result.returns_rows else None

    def new_table(self, **options):
        self.table = f"t{uuid.uuid4().hex}"
        self.host.init_vectorstore_table(self.table, DIMENSION, **options)
        return self.table

    def pgvector(self, chunks, **options):
        self.table = "langchain_pg_embedding"
        store = PGVector(
            WordEmbeddings(),
            connection=self.engine,
            collection_name=uuid.uuid4().hex,
            embedding_length=DIMENSION,
            **options,
        )
        if chunks:
            store.add_embeddings(**for_langchain(chunks))
        return store

    def pgvector_store(self, chunks, columns=(), id_column="langchain_id", hybrid=False, **options):
        config = {"hybrid_search_config": HybridSearchConfig() if hybrid else None}
        table = self.new_table(metadata_columns=list(columns), id_column=id_column, **config)
        names = [column.name for column in columns]
        store = PGVectorStore.create_sync(
            self.host, WordEmbeddings(), table, metadata_columns=names, **config, **options
        )
        store.add_embeddings(**for_langchain(chunks))
        return store

    def llama_store(self, **options):
        options.setdefault("table_name", f"t{uuid.uuid4().hex}")
        store = LlamaIndexStore(
            embed_dim=DIMENSION,
            engine=self.llama_engine,
            async_engine=create_async_engine(self.with_driver("asyncpg"), poolclass=sa.NullPool),
            **options,
        )
        self.table = f"data_{store.table_name}"
        return store

    def llama_index(self, chunks, **options):
        return index_over(self.llama_store(**options), chunks)

    def store(self, kind, chunks, indexed=False, **options):
        store = getattr(self, kind)(chunks, **options)
        if indexed:
            create_text_index(store)
        return store

    def backend(self, kind, chunks, **options):
        return backend_for(self.store(kind, chunks, **options))
