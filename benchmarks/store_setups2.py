"""Builders for the Postgres and Milvus stores, as in store_setups.py."""

import atexit
import math
import os
import uuid

import psycopg
import sqlalchemy as sa
from llama_index.core.schema import TextNode
from llama_index.core.vector_stores.utils import node_to_metadata_dict
from pgvector.psycopg import register_vector
from store_setups import (
    as_dictionary,
    as_metadata_filters,
    dimension_of,
    documents_of,
    embeddings_of,
    index_on,
    nodes_of,
)


def new_database():
    """The URL of an empty database, which is dropped on exit."""
    server, name = os.environ["HYBRID_RRF_POSTGRES_URL"], f"benchmark_{uuid.uuid4().hex}"

    def run(statement):
        with psycopg.connect(server, autocommit=True) as connection:
            connection.execute(statement)

    run(f"CREATE DATABASE {name}")
    atexit.register(run, f"DROP DATABASE {name} WITH (FORCE)")
    return sa.make_url(server).set(database=name).render_as_string(hide_password=False)


def with_driver(url, driver):
    return url.replace("postgresql", f"postgresql+{driver}", 1)


def copy_rows(url, table, types, rows):
    """The stores' own inserts would take minutes. `types` gives the type of each column."""
    with psycopg.connect(url, autocommit=True) as connection:
        register_vector(connection)
        statement = f"COPY {table} ({', '.join(types)}) FROM STDIN (FORMAT BINARY)"
        with connection.cursor().copy(statement) as copy:
            copy.set_types(list(types.values()))
            for row in rows:
                copy.write_row(row)
        connection.execute(f"VACUUM ANALYZE {table}")


def rows_of(corpus):
    return zip(corpus.ids, corpus.texts, corpus.embed(corpus.texts), corpus.metadata, strict=True)


def langchain_pgvector(corpus, folder):
    from langchain_postgres import PGVector

    url = new_database()
    store = PGVector(embeddings_of(corpus), connection=with_driver(url, "psycopg"))
    with store.session_maker() as session:
        collection = store.get_collection(session).uuid
    types = {"id": "varchar", "document": "varchar", "embedding": "vector", "cmetadata": "jsonb"}
    rows = ((*row, collection) for row in rows_of(corpus))
    copy_rows(url, "langchain_pg_embedding", types | {"collection_id": "uuid"}, rows)
    return store, as_dictionary


def langchain_pgvector_store(corpus, folder):
    from langchain_postgres import PGEngine, PGVectorStore

    url = new_database()
    engine = PGEngine.from_connection_string(with_driver(url, "asyncpg"))
    engine.init_vectorstore_table("chunks", dimension_of(corpus))
    types = {"langchain_id": "uuid", "content": "text", "embedding": "vector"}
    rows = ((uuid.UUID(id_), *rest) for id_, *rest in rows_of(corpus))
    copy_rows(url, "chunks", types | {"langchain_metadata": "json"}, rows)
    return PGVectorStore.create_sync(engine, embeddings_of(corpus), "chunks"), as_dictionary


def llama_postgres(corpus, folder):
    from llama_index.vector_stores.postgres import PGVectorStore

    url = new_database()
    urls = with_driver(url, "psycopg2"), with_driver(url, "asyncpg")
    store = PGVectorStore(*urls, embed_dim=dimension_of(corpus))
    store.add([])  # creates the table
    rows = (
        (id_, text, vector, node_to_metadata_dict(TextNode(id_=id_, metadata=metadata)))
        for id_, text, vector, metadata in rows_of(corpus)
    )
    types = {"node_id": "varchar", "text": "varchar", "embedding": "vector", "metadata_": "json"}
    copy_rows(url, "data_llamaindex", types, rows)
    return index_on(store, corpus, []), as_metadata_filters


def langchain_milvus(corpus, folder):
    from langchain_milvus import Milvus

    store = Milvus(embeddings_of(corpus), connection_args={"uri": f"{folder}/milvus.db"})
    store.add_documents(documents_of(corpus), ids=corpus.ids)
    settle(store)
    return store, lambda part: {"expr": f'{part.key} == "{part.value}"'}


def llama_milvus(corpus, folder):
    from llama_index.vector_stores.milvus import MilvusVectorStore

    store = MilvusVectorStore(f"{folder}/milvus.db", dim=dimension_of(corpus), batch_size=1000)
    index = index_on(store, corpus, nodes_of(corpus))
    settle(store)
    return index, as_metadata_filters


def settle(store):
    """Have Milvus Lite write and index its rows now, and not while it is being timed."""
    store.client.flush(store.collection_name)
    store.client.release_collection(store.collection_name)
    store.client.load_collection(store.collection_name)


SETUPS = {
    "Milvus Lite, LangChain": (langchain_milvus, math.inf),
    "Milvus Lite, LlamaIndex": (llama_milvus, math.inf),
}
if "HYBRID_RRF_POSTGRES_URL" in os.environ:
    SETUPS |= {
        "PGVector, LangChain": (langchain_pgvector, math.inf),
        "PGVectorStore, LangChain": (langchain_pgvector_store, math.inf),
        "Postgres, LlamaIndex": (llama_postgres, math.inf),
    }
