"""Each vector store, filled with a corpus and its vectors.

A builder takes a corpus and an empty folder. It gives a LangChain store or a VectorStoreIndex, and
a function from a `Slice` to the arguments that put that filter on the store's own retriever.
"""

import atexit
import math
import os
import time
import uuid
from contextlib import suppress
from typing import NamedTuple

from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings
from llama_index.core import StorageContext, VectorStoreIndex
from llama_index.core.base.embeddings.base import BaseEmbedding
from llama_index.core.schema import TextNode
from llama_index.core.vector_stores import MetadataFilter, MetadataFilters
from llama_index.core.vector_stores.utils import node_to_metadata_dict
from systems import DEPTH, chroma_client


class Slice(NamedTuple):
    """The chunks that have a text value under a key, and the share of all that they are."""

    key: str
    value: str
    share: float

    @property
    def hits_to_sift(self):
        """Enough unfiltered hits to hold `DEPTH` of these chunks."""
        return math.ceil(1.5 * DEPTH / self.share)


def embeddings_of(corpus):
    class Given(Embeddings):
        def embed_documents(self, texts):
            return [self.embed_query(text) for text in texts]

        def embed_query(self, text):
            # Some stores embed a text of their own to learn the dimension.
            return corpus.vector_of.get(text, corpus.vector_of[corpus.texts[0]]).tolist()

    return Given()


def documents_of(corpus):
    return [Document(r["text"], id=r["id"], metadata=r["metadata"]) for r in corpus.records()]


def nodes_of(corpus):
    return [
        TextNode(
            id_=row["id"],
            text=row["text"],
            metadata=row["metadata"],
            embedding=corpus.vector_of[row["text"]].tolist(),
        )
        for row in corpus.records()
    ]


def index_on(store, corpus, nodes):
    class Given(BaseEmbedding):
        def _get_query_embedding(self, query):
            return embeddings.embed_query(query)

        _get_text_embedding = _aget_query_embedding = _get_query_embedding

    embeddings, storage = embeddings_of(corpus), StorageContext.from_defaults(vector_store=store)
    return VectorStoreIndex(nodes, storage_context=storage, embed_model=Given())


def dimension_of(corpus):
    return len(corpus.vector_of[corpus.texts[0]])


def as_dictionary(part):
    return {"filter": {part.key: part.value}}


def as_metadata_filters(part):
    return {"filters": MetadataFilters(filters=[MetadataFilter(key=part.key, value=part.value)])}


def langchain_chroma(corpus, folder):
    from langchain_chroma import Chroma

    options = {"client": chroma_client(), "collection_name": uuid.uuid4().hex}
    store = Chroma.from_documents(documents_of(corpus), embeddings_of(corpus), **options)
    return store, as_dictionary


def langchain_faiss(corpus, folder):
    from langchain_community.vectorstores import FAISS

    store = FAISS.from_documents(documents_of(corpus), embeddings_of(corpus))
    return store, lambda part: as_dictionary(part) | {"fetch_k": part.hits_to_sift}


def langchain_qdrant(corpus, folder):
    from langchain_qdrant import QdrantVectorStore
    from qdrant_client.models import FieldCondition, Filter, MatchValue

    def arguments(part):
        test = FieldCondition(key=f"metadata.{part.key}", match=MatchValue(value=part.value))
        return {"filter": Filter(must=[test])}

    documents, embeddings = documents_of(corpus), embeddings_of(corpus)
    return QdrantVectorStore.from_documents(documents, embeddings, location=":memory:"), arguments


def llama_faiss(corpus, folder):
    import faiss
    from llama_index.vector_stores.faiss import FaissVectorStore

    store = FaissVectorStore(faiss.IndexFlatL2(dimension_of(corpus)))
    return index_on(store, corpus, nodes_of(corpus)), as_metadata_filters


def llama_qdrant(corpus, folder):
    from llama_index.vector_stores.qdrant import QdrantVectorStore
    from qdrant_client import QdrantClient

    store = QdrantVectorStore("chunks", QdrantClient(":memory:"))
    return index_on(store, corpus, nodes_of(corpus)), as_metadata_filters


def llama_lancedb(corpus, folder):
    from llama_index.vector_stores.lancedb import LanceDBVectorStore

    return index_on(LanceDBVectorStore(folder), corpus, nodes_of(corpus)), as_metadata_filters


def new_database():
    """The URL of an empty database, which is dropped on exit."""
    import psycopg
    import sqlalchemy as sa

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
    import psycopg
    from pgvector.psycopg import register_vector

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
    return store, lambda part: {"expr": f'{part.key} == "{part.value}"', "param": wide_enough(part)}


def llama_milvus(corpus, folder):
    from llama_index.vector_stores.milvus import MilvusVectorStore

    store = MilvusVectorStore(f"{folder}/milvus.db", dim=dimension_of(corpus), batch_size=1000)
    index = index_on(store, corpus, nodes_of(corpus))
    settle(store)
    return index, as_metadata_filters


def wide_enough(part):
    """By default, the graph search that LangChain sets up ends with few of the hits."""
    return {"metric_type": "L2", "params": {"ef": part.hits_to_sift}}


def settle(store):
    """Have Milvus Lite write and index its rows now, and not while it is being timed."""
    from pymilvus import MilvusException

    store.client.flush(store.collection_name)
    store.client.release_collection(store.collection_name)
    for _ in range(60):
        with suppress(MilvusException):  # it may meet an index file that is still being written
            store.client.load_collection(store.collection_name)
            return
        time.sleep(1)
    store.client.load_collection(store.collection_name)


SETUPS = {
    "Chroma, LangChain": langchain_chroma,
    "FAISS, LangChain": langchain_faiss,
    "FAISS, LlamaIndex": llama_faiss,
    "Qdrant, LangChain": langchain_qdrant,
    "Qdrant, LlamaIndex": llama_qdrant,
    "LanceDB, LlamaIndex": llama_lancedb,
    "Milvus Lite, LangChain": langchain_milvus,
    "Milvus Lite, LlamaIndex": llama_milvus,
}
if "HYBRID_RRF_POSTGRES_URL" in os.environ:
    SETUPS |= {
        "PGVector, LangChain": langchain_pgvector,
        "PGVectorStore, LangChain": langchain_pgvector_store,
        "Postgres, LlamaIndex": llama_postgres,
    }
