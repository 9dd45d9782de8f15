import faiss
import numpy as np
import pytest
from backends.filled import (
    UNEQUAL,
    Given,
    check_arguments,
    check_metric,
    check_pushdown,
    chunks_with,
    documents_of,
    index_of,
    node_of,
    numbered,
)
from langchain_community.docstore.in_memory import InMemoryDocstore
from langchain_community.vectorstores import FAISS
from langchain_core.embeddings import DeterministicFakeEmbedding
from llama_index.vector_stores.faiss import FaissMapVectorStore, FaissVectorStore
from store_suite import StoreSuite, named, nodes_of, teams
from support import LISTS, NESTED, SCALARS, WordEmbeddings, ids, varied_documents

from hybrid_rrf import HybridRRFRetriever, LegError
from hybrid_rrf.backends import backend_for
from hybrid_rrf.backends.contract import CHUNKS, DIMENSION, QUERY, BackendContract
from hybrid_rrf.filters.syntax import parse_filter
from hybrid_rrf.langchain import RankBM25Retriever

VARIED = chunks_with([d.metadata for d in varied_documents(SCALARS + LISTS + NESTED)])


def trained(factory):
    index = faiss.index_factory(DIMENSION, factory)
    index.train(np.random.default_rng(1).normal(size=(700, DIMENSION)).astype(np.float32))
    return index


def langchain_store(chunks=CHUNKS, index=None, **options):
    store = FAISS(Given(chunks), index or trained("Flat"), InMemoryDocstore(), {}, **options)
    store.add_documents(documents_of(chunks))
    return store


def llama_index(chunks=CHUNKS, factory="Flat"):
    kind = FaissMapVectorStore if "IDMap" in factory else FaissVectorStore
    return index_of(kind(trained(factory)), map(node_of, chunks))


def hybrid(leg, chunks=CHUNKS):
    lexical = RankBM25Retriever.from_documents(documents_of(chunks))
    return HybridRRFRetriever({"lexical": lexical, "semantic": leg})


@pytest.fixture(scope="module", params=["Flat", "HNSW32", "IVF1,Flat", "llama", "IDMap2,Flat"])
def backend(request):
    if request.param in ("llama", "IDMap2,Flat"):
        return backend_for(llama_index(factory=request.param.replace("llama", "Flat")))
    return backend_for(langchain_store(index=trained(request.param)))


class TestContract(BackendContract):
    pass


class TestLangChain(StoreSuite):
    def fill(self, documents):
        return FAISS.from_documents(documents, WordEmbeddings())

    def empty(self):
        return FAISS(WordEmbeddings(), trained("Flat"), InMemoryDocstore(), {})


class TestLlamaIndex(StoreSuite):
    def fill(self, documents):
        return index_of(FaissVectorStore(faiss.IndexFlatL2(DIMENSION)), nodes_of(documents))

    def remove(self, store, id_):
        store.docstore.delete_document(id_)  # this store cannot delete a vector


class TestLlamaIndexWithAMap(StoreSuite):
    def fill(self, documents):
        return index_of(FaissMapVectorStore(trained("IDMap2,Flat")), nodes_of(documents))


@pytest.mark.parametrize(
    "factory", ["HNSW2", "IVF16,Flat", "PCA16,IVF16,SQ8", "IVF16,Flat,RFlat", "PQ4x4", "LSH"]
)
def test_an_approximate_index_reaches_the_count(factory):
    store = langchain_store(index=trained(factory))
    backend, before = backend_for(store), faiss.serialize_index(store.index).tobytes()
    assert len(set(backend.nearest(QUERY, 100, None).ids)) == 100
    assert set(backend.nearest(QUERY, 500, None).ids) == numbered(range(120))
    assert set(backend.nearest(QUERY, 3, parse_filter({"n": {"$lt": 3}})).ids) == numbered(range(3))
    assert faiss.serialize_index(store.index).tobytes() == before


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("kind", [faiss.IndexFlatL2, faiss.IndexFlatIP])
def test_scores_follow_the_metric(kind, normalize):
    store = langchain_store(UNEQUAL, kind(DIMENSION), normalize_L2=normalize)
    check_metric(backend_for(store), ids(store.similarity_search("query", 120)))


@pytest.mark.parametrize(
    "native",
    [
        {"team": "red"},
        {"team": {"$neq": "red"}, "n": {"$lt": 9}},
        {"n": [1, 2, 90]},
        {"n": True},
        {"$not": {"n": {"$gte": 5}}},
        {"$or": [{"n": 7}, {"n": 70}], "team": "the store ignores this"},
        lambda metadata: metadata["n"] % 50 == 0,
    ],
)
def test_a_filter_on_the_leg_keeps_the_stores_meaning_and_binds_bm25(native):
    store = langchain_store()
    allowed = set(ids(store.similarity_search("query", 120, filter=native, fetch_k=120)))
    check_arguments(backend_for(store), {"filter": native}, allowed)
    found = hybrid(store.as_retriever(search_kwargs={"filter": native})).search("text").legs
    assert set(found["lexical"]) == set(found["semantic"]) == allowed


@pytest.mark.parametrize(("native", "is_written"), [({"x": "red"}, True), ({"a.b": "red"}, False)])
def test_a_filter_on_the_leg_sees_into_no_list_or_path(native, is_written):
    chunks = [*VARIED, *chunks_with([{"a": {"b": "red"}}])]
    store = langchain_store(chunks)
    allowed = set(ids(store.similarity_search("query", 99, filter=native, fetch_k=99)))
    assert check_arguments(backend_for(store), {"filter": native}, allowed) == is_written


def test_a_range_on_a_missing_key_fails_the_chunk_but_a_function_may_raise():
    backend = backend_for(langchain_store(VARIED))
    passing = backend.restricted({"filter": {"x": {"$gt": 2**60}}}).scan()
    assert {chunk.metadata["x"] for chunk in passing} == {2**60 + 1}
    with pytest.raises(TypeError):
        list(backend.restricted({"filter": lambda metadata: metadata + 1}).scan())


@pytest.mark.filterwarnings("ignore:Relevance scores")
@pytest.mark.parametrize("search_type", ["mmr", "similarity_score_threshold"])
def test_the_frameworks_own_searches_find_a_rare_tenant_far_from_the_query(search_type):
    documents = named(teams({f"pump part{n}": "blue" for n in range(900)} | {"fan": "red"}))
    store = FAISS.from_documents(documents, WordEmbeddings())
    leg = store.as_retriever(search_type=search_type, search_kwargs={"score_threshold": -9.0})
    retriever = HybridRRFRetriever([leg], depth=10)
    assert [hit.text for hit in retriever.search("pump", filter={"team": "red"})] == ["fan"]


def test_a_score_threshold_is_a_distance():
    store = langchain_store()
    own = ids(store.similarity_search("query", 120, score_threshold=1.6))
    assert 0 < len(own) < 100
    leg = store.as_retriever(search_kwargs={"score_threshold": 1.6})
    assert hybrid(leg).search("text").legs["semantic"] == own


def test_a_replaced_document_is_noticed_at_once_and_moves_the_rows():
    store = langchain_store()
    backend = backend_for(store)
    versions = {backend.version()}
    for chunk in CHUNKS[:3]:
        [ninth] = backend.get([CHUNKS[9].id], vectors=True)
        assert np.allclose(ninth.vector, CHUNKS[9].vector)
        store.delete([chunk.id])
        assert not list(backend.get([chunk.id]))
        store.add_documents(documents_of([chunk]))
        versions.add(backend.version())
    assert len(versions) == 4


def test_an_index_that_is_swapped_in_is_searched():
    store = langchain_store(CHUNKS[:1])
    backend, store.index = backend_for(store), faiss.clone_index(store.index)
    store.add_documents(documents_of(CHUNKS[1:2]))
    assert set(backend.nearest(QUERY, 5, None).ids) == numbered([0, 1])


def test_only_nodes_in_the_index_are_served():
    index = llama_index(CHUNKS[:4], "IDMap2,Flat")
    backend = backend_for(index)
    assert list(backend.get([CHUNKS[0].id])) == CHUNKS[:1]
    index.docstore.add_documents(list(map(node_of, CHUNKS[4:])))
    index.delete_nodes([CHUNKS[0].id])  # which leaves it in the docstore
    assert list(backend.get([chunk.id for chunk in CHUNKS])) == list(backend.scan()) == CHUNKS[1:4]


def test_a_retriever_finds_nodes_that_were_inserted_after_it_was_made():
    index = llama_index(CHUNKS[:2])
    retriever = hybrid(index.as_retriever(), CHUNKS[:3])
    index.insert_nodes([node_of(CHUNKS[2])])
    found = retriever.search("text").legs
    assert set(found["lexical"]) == set(found["semantic"]) == numbered(range(3))


def test_a_node_is_filtered_by_its_source_document():
    nodes = [node_of(CHUNKS[0]), node_of(CHUNKS[1], source="manual")]
    backend = backend_for(index_of(FaissVectorStore(trained("Flat")), nodes))
    assert backend.nearest(QUERY, 5, parse_filter({"ref_doc_id": "manual"})).ids == [CHUNKS[1].id]
    assert check_pushdown(backend, list(backend.scan()), {"doc_id": {"$ne": "manual"}})


def test_an_empty_index_has_no_hits():
    assert not backend_for(llama_index([])).nearest(QUERY, 5, None).ids


def test_some_set_ups_are_left_to_the_general_adapter():
    assert backend_for(llama_index(CHUNKS[:1]).vector_store) is None
    assert backend_for(llama_index(CHUNKS[:1], "IDMap,Flat")) is None
    store = langchain_store(CHUNKS[:3], faiss.IndexFlat(DIMENSION, faiss.METRIC_L1))
    assert backend_for(store) is None
    assert len(hybrid(store.as_retriever(), CHUNKS[:3]).search("text")) == 3


@pytest.mark.parametrize("factory", ["PQ4x4", "LSH", "IVF2,PQ4x4", "HNSW8_PQ4x4", "PCA8,Flat"])
def test_an_index_that_compresses_knows_its_model_from_another(factory):
    store = FAISS(WordEmbeddings(), trained(factory), InMemoryDocstore(), {})
    store.add_texts([f"pump part{n}" for n in range(40)], ids=list(map(str, range(40))))
    assert (
        "7" in HybridRRFRetriever.from_vector_store(store).search("pump part7").legs["semantic"][:3]
    )
    other = HybridRRFRetriever.from_vector_store(store, DeterministicFakeEmbedding(size=DIMENSION))
    with pytest.raises(LegError, match="another model"):
        other.invoke("pump")
