"""The peers and us, each set up as its docs advise: 100 candidates a leg, and the top 10.

Each builder gives `searcher(where)`, which gives a function from a query to ids. `where` is None
or (key, "==" or "!=", value). A searcher that cannot filter gives None.
"""

import uuid

import numpy as np

DEPTH, K = 100, 10


def chroma_client():
    import chromadb

    return chromadb.EphemeralClient(chromadb.Settings(anonymized_telemetry=False))


def as_dict(where):
    return where and {where[0]: {"$eq" if where[1] == "==" else "$ne": where[2]}}


def langchain_legs(corpus):
    from langchain_chroma import Chroma
    from langchain_community.retrievers import BM25Retriever
    from langchain_core.documents import Document
    from langchain_core.embeddings import Embeddings

    class Given(Embeddings):
        def embed_documents(self, texts):
            return corpus.embed(texts)

        def embed_query(self, text):
            return corpus.vector_of[text]

    documents = [Document(r["text"], id=r["id"], metadata=r["metadata"]) for r in corpus.records()]
    store = Chroma.from_documents(
        documents, Given(), client=chroma_client(), collection_name=uuid.uuid4().hex
    )
    return [
        BM25Retriever.from_documents(documents, k=DEPTH),
        store.as_retriever(search_kwargs={"k": DEPTH}),
    ]


def ensemble_of(legs):
    from langchain_classic.retrievers import EnsembleRetriever

    ensemble = EnsembleRetriever(retrievers=legs)
    return lambda query: [document.id for document in ensemble.invoke(query)[:K]]


def langchain(corpus, folder):
    search = ensemble_of(langchain_legs(corpus))
    return lambda where: None if where else search


def query_fusion(legs, mode="reciprocal_rerank"):
    from llama_index.core.llms import MockLLM
    from llama_index.core.retrievers import QueryFusionRetriever

    fusion = QueryFusionRetriever(
        legs, MockLLM(), mode=mode, similarity_top_k=K, num_queries=1, use_async=False
    )
    return lambda query: [node.node_id for node in fusion.retrieve(query)]


def llama_index(corpus, folder):
    from llama_index.core import StorageContext, VectorStoreIndex
    from llama_index.core.base.embeddings.base import BaseEmbedding
    from llama_index.core.schema import TextNode
    from llama_index.core.vector_stores import MetadataFilter, MetadataFilters
    from llama_index.retrievers.bm25 import BM25Retriever
    from llama_index.vector_stores.chroma import ChromaVectorStore

    class Given(BaseEmbedding):
        def _get_query_embedding(self, query):
            return corpus.vector_of[query].tolist()

        _get_text_embedding = _aget_query_embedding = _get_query_embedding

    nodes = [
        TextNode(
            id_=row["id"],
            text=row["text"],
            metadata=row["metadata"],
            excluded_embed_metadata_keys=list(row["metadata"]),
        )
        for row in corpus.records()
        if row["text"]  # LlamaIndex refuses an empty node
    ]
    store = ChromaVectorStore(chroma_client().create_collection(uuid.uuid4().hex))
    storage = StorageContext.from_defaults(vector_store=store)
    index = VectorStoreIndex(nodes, storage_context=storage, embed_model=Given())
    unfiltered = BM25Retriever(nodes, similarity_top_k=DEPTH)

    def searcher(where, mode="reciprocal_rerank"):
        filters = where and MetadataFilters(
            filters=[MetadataFilter(key=where[0], operator=where[1], value=where[2])]
        )
        lexical = (
            BM25Retriever(nodes, similarity_top_k=DEPTH, filters=filters) if where else unfiltered
        )
        return query_fusion(
            [lexical, index.as_retriever(similarity_top_k=DEPTH, filters=filters)], mode
        )

    return searcher


def lance(corpus, folder):
    import lancedb
    import pyarrow as pa

    vectors = np.array(corpus.embed(corpus.texts))
    columns = {key: [row[key] for row in corpus.metadata] for key in corpus.metadata[0]}
    columns["vector"] = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
    table = lancedb.connect(folder).create_table(
        "chunks", pa.table({"id": corpus.ids, "text": corpus.texts, **columns})
    )
    table.create_fts_index("text")
    if len(vectors) > 10_000:  # a smaller table is searched exactly
        table.create_index(metric="cosine", index_type="IVF_SQ")
    for key in ("tenth", "thousandth"):
        table.create_scalar_index(key, index_type="BITMAP")
    shown = ["id", "text", *corpus.metadata[0]]

    def searcher(where):
        def search(query):
            request = table.search(query_type="hybrid").vector(corpus.vector_of[query]).text(query)
            if where:
                request = request.where(
                    f"{where[0]} {where[1].replace('==', '=')} '{where[2]}'", prefilter=True
                )
            rows = request.distance_type("cosine").select(shown).limit(DEPTH).to_arrow()
            return [row["id"] for row in rows.slice(0, K).to_pylist()]

        return search

    return searcher


def our_index(corpus, folder=None):
    from hybrid_rrf import HybridIndex

    index = HybridIndex(folder, corpus.embed)
    index.upsert(corpus.records(), progress=False)
    return index


def searching(index, where=None):
    where = as_dict(where)
    return lambda query: [hit.id for hit in index.search(query, filter=where)]


def invoking(retriever, where=None):
    where = as_dict(where)
    return lambda query: [document.id for document in retriever.invoke(query, filter=where)]


def ours(corpus, folder):
    retriever = our_index(corpus, folder).as_retriever()
    return lambda where: invoking(retriever, where)


BUILDERS = {
    "LangChain ensemble": langchain,
    "LlamaIndex fusion": llama_index,
    "LanceDB": lance,
    "hybrid-rrf": ours,
}
