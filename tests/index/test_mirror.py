"""What a copy of a store reads and holds, and when."""

import pytest
from langchain_chroma import Chroma
from langchain_core.runnables import ConfigurableField
from support import P, WordEmbeddings, ids, new_name
from words_suite import check_forked_workers

from hybrid_rrf import HybridRRFRetriever, StoreError, create_text_index
from hybrid_rrf.backends.chroma import ChromaBackend
from hybrid_rrf.index.stores import mirror


@pytest.fixture
def store(chroma_server):
    return Chroma.from_documents(
        P, WordEmbeddings(), client=chroma_server, collection_name=new_name()
    )


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(mirror, "monotonic", lambda: now[0])
    return now


@pytest.fixture
def read(monkeypatch):
    """The ids of each read of the whole store."""
    reads, scan = [], ChromaBackend.scan

    def spy(self, where=None, vectors=False):
        chunks = list(scan(self, where, vectors))
        reads.extend([] if vectors else [sorted(ids(chunks))])
        return chunks

    monkeypatch.setattr(ChromaBackend, "scan", spy)
    return reads


def found(retriever, query):
    return retriever.search(query).legs["lexical"]


def test_a_server_is_counted_often_and_read_every_five_minutes(store, clock, read):
    retriever = HybridRRFRetriever.from_vector_store(store)
    store.add_texts(["oil filter", "garden hose"], ids=["d", "a"])  # a new chunk, and an edit
    clock[0] = 5
    assert (found(retriever, "oil"), found(retriever, "hose")) == (["d"], [])
    clock[0] = 294
    assert (found(retriever, "hose"), len(read)) == ([], 1)
    clock[0] = 300
    assert (found(retriever, "hose"), len(read)) == (["a"], 2)


def test_a_chunk_that_replaced_another_is_noticed_although_the_count_stays(store, clock, read):
    retriever = HybridRRFRetriever.from_vector_store(store)
    store.delete(["a"])
    store.add_texts(["oil filter"], ids=["d"])
    assert retriever.invoke("oil filter")[0].id == "d"  # by its vector
    clock[0] = 5
    assert (found(retriever, "oil"), len(read)) == (["d"], 1)


def test_an_edit_shows_within_a_staleness_that_was_given_and_on_refresh(store, clock):
    given, default = (
        HybridRRFRetriever.from_vector_store(store, max_staleness=s) for s in (9, None)
    )
    store.add_texts(["garden hose"], ids=["a"])
    clock[0] = 9
    default.refresh()
    assert found(given, "hose") == found(default, "hose") == ["a"]


def test_a_filter_limits_the_copy_until_a_config_replaces_it(store, read):
    retriever = HybridRRFRetriever.from_vector_store(store, filter={"team": "blue"})
    assert ids(retriever.invoke("pump", filter={"n": {"$exists": False}})) == ["b", "c"]
    assert read == [["b", "c"]]
    store.add_texts(["oil filter"], [{"team": "red"}], ids=["d"])
    retriever.refresh()
    assert retriever.plan.legs["lexical"].store.mirror.count() == 2
    retriever = retriever.configurable_fields(filter=ConfigurableField("filter"))
    best = retriever.invoke("seal", {"configurable": {"filter": {"team": "red"}}})[0]
    assert (best.id, len(best.metadata["rrf_legs"])) == ("a", 2)


def test_forked_workers_get_their_own_answers(store):
    retriever = HybridRRFRetriever.from_vector_store(store)
    check_forked_workers(retriever, {d.page_content: d.page_content for d in P})


def test_a_store_that_cannot_search_words_says_so(store):
    with pytest.raises(StoreError, match="create_text_index"):
        HybridRRFRetriever.from_vector_store(store, lexical="store")
    with pytest.raises(StoreError, match="cannot search words"):
        create_text_index(store)
    with pytest.raises(ValueError, match='"auto", "store" or "memory"'):
        HybridRRFRetriever.from_vector_store(store, lexical="database")
