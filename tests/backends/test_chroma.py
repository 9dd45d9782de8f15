import time

import chromadb
import numpy as np
import pytest
from langchain_chroma import Chroma
from llama_index.core import StorageContext, VectorStoreIndex
from llama_index.core.schema import NodeRelationship, RelatedNodeInfo, TextNode
from llama_index.vector_stores.chroma import ChromaVectorStore
from store_suite import StoreSuite, nodes_of
from support import (
    LISTS,
    QUIET,
    SCALARS,
    P,
    WordEmbedding,
    WordEmbeddings,
    ids,
    new_collection,
    new_name,
    word_vectors,
)

from hybrid_rrf import HybridIndex, HybridRRFRetriever, llama_index
from hybrid_rrf.adapters import Request
from hybrid_rrf.backends import backend_for
from hybrid_rrf.backends.contract import CHUNKS, BackendContract
from hybrid_rrf.langchain import RankBM25Retriever

LINKS = {NodeRelationship.SOURCE: RelatedNodeInfo(node_id="manual")}


def by_langchain(client=None):
    client = client or chromadb.EphemeralClient(QUIET)
    return Chroma.from_documents(P, WordEmbeddings(), client=client, collection_name=new_name())


def by_llama_index():
    store = ChromaVectorStore(new_collection())
    nodes = [
        TextNode(id_=d.id, text=d.page_content, metadata=d.metadata, relationships=LINKS) for d in P
    ]
    VectorStoreIndex(
        nodes,
        storage_context=StorageContext.from_defaults(vector_store=store),
        embed_model=WordEmbedding(),
    )
    return store


@pytest.mark.parametrize("make", [by_langchain, by_llama_index])
def test_either_frameworks_collection_works_from_both_and_is_not_written_to(make):
    store = make()
    before = store._collection.get()
    [document] = HybridRRFRetriever.from_chroma(store, embedding=word_vectors).invoke(
        "pump", filter={"team": "red"}
    )
    [node] = llama_index.HybridRRFRetriever.from_chroma(
        store, word_vectors, similarity_top_k=1
    ).retrieve("seal")
    assert (document.id, node.node_id, node.text) == ("a", "a", "pump seal")
    assert document.metadata["rrf_legs"].keys() == {"lexical", "semantic"}
    assert [key for key in document.metadata if not key.startswith("rrf_")] == ["team"]
    assert node.node.relationships == (LINKS if make is by_llama_index else {})
    assert store._collection.get() == before


def test_llama_index_reads_the_nodes_that_we_write():
    store = ChromaVectorStore(new_collection())
    HybridIndex.from_chroma(store, word_vectors).upsert(
        [TextNode(id_="a", text="pump", relationships=LINKS)]
    )
    [node] = store.get_nodes(["a"])
    assert (node.text, node.relationships) == ("pump", LINKS)


def test_the_embedding_is_taken_from_the_store_or_required():
    class Words(chromadb.EmbeddingFunction):
        def __init__(self):
            pass

        def __call__(self, input):
            return word_vectors(input)

    own = new_collection(embedding_function=Words())
    own.add(ids=["a"], documents=["pump seal"])
    for store in (own, by_langchain()):
        assert HybridIndex.from_chroma(store).search("pump seal").legs["semantic"][0] == "a"
    for store in (new_collection(), by_llama_index()):
        with pytest.raises(ValueError, match="embedding="):
            HybridIndex.from_chroma(store)


@pytest.fixture(params=["embedded", "server"])
def collection(request):
    client = request.getfixturevalue("chroma_server") if request.param == "server" else None
    return by_langchain(client)._collection


def test_others_deletes_and_edits_hold_at_once(collection):
    retriever = HybridRRFRetriever.from_chroma(collection, word_vectors, max_staleness=3600, k=1)
    collection.update(
        ids=["b"], documents=["pump valve, revised"], embeddings=word_vectors(["pump valve"])
    )
    collection.delete(ids=["a"])
    [top] = retriever.invoke("pump seal")
    assert (top.page_content, top.metadata["rrf_rank"]) == ("pump valve, revised", 1)
    collection.update(ids=["b"], metadatas=[{"team": "green"}])
    assert ids(retriever.search("pump", filter={"team": "blue"}).pool) == ["c"]


def test_others_new_chunks_reach_the_lexical_leg(collection):
    patient = HybridRRFRetriever.from_chroma(collection, word_vectors, max_staleness=3600)
    eager = HybridRRFRetriever.from_chroma(collection, word_vectors, max_staleness=0.05)
    collection.add(ids=["d"], documents=["oil filter"], embeddings=word_vectors(["oil filter"]))
    time.sleep(0.06)
    assert eager.search("oil").legs["lexical"] == ["d"]
    patient.refresh()
    assert patient.search("oil").legs["lexical"] == ["d"]


@pytest.mark.parametrize(
    "metadata",
    [{"a": {"b": 1}}, {"a": []}, {"a": [1, "x"]}, {"#a": 1}, {"a": 2**70}, {"a": float("inf")}],
)
def test_metadata_that_chroma_cannot_hold_is_refused_first(metadata):
    collection = new_collection()
    with pytest.raises(ValueError, match=r"Chroma cannot hold.*'bad'"):
        HybridIndex.from_chroma(collection, word_vectors).upsert(
            ["fine", {"id": "bad", "text": "", "metadata": metadata}]
        )
    assert collection.count() == 0


@pytest.mark.parametrize("space", ["l2", "cosine", "ip"])
def test_every_way_of_filtering_honours_the_distance_space(space):
    random = np.random.default_rng(0)
    vectors = random.normal(size=(3000, 4)) * random.uniform(0.8, 1.2, size=(3000, 1))
    vectors[0] *= 3 / np.linalg.norm(vectors[0])
    collection = new_collection(configuration={"hnsw": {"space": space}})
    index = HybridIndex.from_chroma(collection, lambda texts: [vectors[0]])
    index.upsert(
        {"id": str(n), "text": "", "metadata": {"n": n}, "vector": v} for n, v in enumerate(vectors)
    )
    retriever = HybridRRFRetriever(retrievers=[index.legs["semantic"]], depth=10)
    for least in (
        2990,
        2900,
        1000,
    ):  # few are scored here, some by Chroma's filter, most by overfetching
        eligible, query = vectors[least:], vectors[0]
        distances = {
            "l2": np.linalg.norm(eligible - query, axis=1),
            "cosine": -eligible @ query / np.linalg.norm(eligible, axis=1),
            "ip": -eligible @ query,
        }
        found = ids(retriever.search("q", filter={"n": {"$gte": least}}))
        assert len(found) == 10
        assert found[:3] == [str(least + at) for at in np.argsort(distances[space])[:3]]
    collection.add(ids=["new"], embeddings=[vectors[0] * 1.1], metadatas=[{"n": 5000}])
    assert "new" in ids(retriever.search("q", k=100, filter={"n": {"$gte": 1000}}))


def test_forty_thousand_rows():
    collection, count = new_collection(), 40_000
    rows = (
        {"id": str(n), "text": f"row row{n}x", "vector": [n % 200, n // 200]} for n in range(count)
    )
    HybridIndex.from_chroma(collection, word_vectors, check_model=False).upsert(rows)
    attached = HybridIndex.from_chroma(collection, None)
    lexical = attached.legs["lexical"]
    assert len(attached) == count
    assert len(lexical.search(Request("row", count)).ids) == count
    assert lexical.search(Request(f"row{count - 1}x", 1)).ids == [str(count - 1)]


class TestLangChain(BackendContract, StoreSuite):
    values = SCALARS + LISTS

    def fill(self, documents):
        (store := self.empty()).add_documents(documents)
        return store

    def empty(self):
        return Chroma(new_name(), WordEmbeddings(), client=chromadb.EphemeralClient(QUIET))

    @pytest.fixture
    def backend(self):
        backend = backend_for(new_collection())
        backend.upsert(CHUNKS)
        return backend


class TestLlamaIndex(StoreSuite):
    values = SCALARS

    def fill(self, documents):
        storage = StorageContext.from_defaults(vector_store=ChromaVectorStore(new_collection()))
        return VectorStoreIndex(
            nodes_of(documents), storage_context=storage, embed_model=WordEmbedding()
        )


@pytest.mark.parametrize("cuts_silently", [False, True])
def test_the_quotas_of_chroma_cloud(monkeypatch, cuts_silently):
    """A stand-in: a local collection that keeps to the documented quotas."""
    collection = new_collection()

    def within_quotas(method):
        def call(**arguments):
            for name in ("limit", "n_results") if cuts_silently else ():
                if name in arguments:
                    arguments[name] = min(arguments[name], 300)
            asked = [arguments.get("limit", 0), arguments.get("n_results", 0)]
            predicates = str(arguments.get("where")).count("{'n'")
            if max(*asked, len(arguments.get("ids", ()))) > 300 or predicates > 8:
                raise chromadb.errors.QuotaError("Quota exceeded")
            return method(**arguments)

        return call

    for name in ("get", "query", "upsert", "delete"):
        monkeypatch.setattr(collection, name, within_quotas(getattr(collection, name)))
    rows = [{"id": str(n), "text": f"pump part{n}", "metadata": {"n": n}} for n in range(700)]
    HybridIndex.from_chroma(collection, word_vectors).upsert(rows)
    index = HybridIndex.from_vector_store(collection, word_vectors)
    assert len(index) == 700
    assert [len(found) for found in index.search("pump", 400).legs.values()] == [400, 400]
    assert len(index.search("pump", 50, {"n": {"$in": list(range(20))}})) == 20
    assert index.delete(filter={"n": {"$lt": 500}}) == 500


def test_a_range_finds_lists_in_a_large_collection():
    collection = new_collection()
    rows = [{"id": str(n), "text": "", "metadata": {"n": n, "m": n}} for n in range(2100)]
    rows[0]["metadata"]["n"] = [0, 5000]
    HybridIndex.from_chroma(collection, word_vectors).upsert(rows)
    store = Chroma(collection.name, WordEmbeddings(), client=chromadb.EphemeralClient(QUIET))
    retriever = HybridRRFRetriever([store.as_retriever()])
    assert set(ids(retriever.invoke("q", filter={"n": {"$gt": 2098}}))) == {"0", "2099"}
    assert ids(retriever.invoke("q", filter={"m": {"$gt": 2098}})) == ["2099"]


def test_a_legs_own_filter_keeps_chromas_meaning_on_lists():
    documents = [*P, P[0].model_copy(update={"id": "d", "metadata": {"team": ["red"]}})]
    store = TestLangChain().fill(documents)
    bm25, own = RankBM25Retriever.from_documents(documents), {"filter": {"team": "red"}}
    assert ids(
        HybridRRFRetriever([bm25, store.as_retriever(search_kwargs=own)]).invoke("pump")
    ) == ["a"]
    assert ids(HybridRRFRetriever([bm25, store.as_retriever()], **own).invoke("pump")) == ["a", "d"]


def test_refresh_reaches_a_nested_retriever(collection):
    inner = HybridRRFRetriever.from_chroma(collection, word_vectors, max_staleness=3600)
    collection.add(ids=["d"], documents=["oil filter"], embeddings=word_vectors(["oil filter"]))
    HybridRRFRetriever([inner.with_config(tags=["inner"])]).refresh()
    assert inner.search("oil").legs["lexical"] == ["d"]
