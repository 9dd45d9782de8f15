"""The store is the record."""

import chromadb
import pytest
from langchain_chroma import Chroma
from langchain_classic.retrievers import ParentDocumentRetriever
from langchain_core.documents import Document
from langchain_core.stores import InMemoryStore
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_text_splitters import CharacterTextSplitter
from llama_index.core import VectorStoreIndex
from llama_index.retrievers.bm25 import BM25Retriever
from store_suite import nodes_of
from support import QUIET, WordEmbedding, WordEmbeddings, ids, new_name, notes

from hybrid_rrf import HybridRRFRetriever, LegError
from hybrid_rrf.langchain import RankBM25Retriever

PAGES = [Document(f"pump part{n} page", id=f"p{n}", metadata={"tenant": "a"}) for n in range(20)]


def over(store, **options):
    legs = {"bm25": RankBM25Retriever.from_documents(PAGES), "vectors": store.as_retriever()}
    return HybridRRFRetriever(legs, k=20, **options)


@pytest.fixture
def store():
    client = chromadb.EphemeralClient(QUIET)
    return Chroma.from_documents(PAGES, WordEmbeddings(), client=client, collection_name=new_name())


@pytest.mark.parametrize("options", [{}, {"timeout": 30}, {"weights": [1, 0]}])
def test_deleted_moved_and_edited_chunks_are_served_as_the_store_has_them(store, options):
    retriever = over(store, filter={"tenant": "a"}, **options)
    store.delete(["p0"])
    store.update_document("p1", Document(PAGES[1].page_content, metadata={"tenant": "b"}))
    store.update_document("p2", Document("pump", metadata={"tenant": "a"}))
    found = {document.id: document for document in retriever.invoke("pump")}
    assert found.keys() == {page.id for page in PAGES[2:]}
    assert found["p2"].page_content == "pump"
    assert "bm25: its copy of the store is out of date" in notes(found["p2"])


def test_a_current_copy_has_no_note_and_the_check_can_be_turned_off(store):
    assert over(store).search("pump").all_notes() == []
    store.delete(["p0"])
    assert "p0" in ids(over(store, recheck=False).invoke("part0"))


def test_a_copy_stays_one_however_far_it_drifts(store):
    retriever = over(store)
    retriever.invoke("pump")
    store.delete(ids(PAGES[1:]))
    assert ids(HybridRRFRetriever(retriever.retrievers).invoke("pump")) == ["p0"]


def test_a_larger_bm25_is_no_copy():
    store = InMemoryVectorStore.from_documents(PAGES[::2], WordEmbeddings())
    assert len(over(store).invoke("pump")) == 20


def test_the_children_in_a_store_say_nothing_about_their_parents():
    parents = ParentDocumentRetriever(
        vectorstore=InMemoryVectorStore(WordEmbeddings()),
        docstore=InMemoryStore(),
        child_splitter=CharacterTextSplitter(" ", chunk_size=5, chunk_overlap=0),
    )
    parents.add_documents(PAGES)
    result = HybridRRFRetriever([RankBM25Retriever.from_documents(PAGES), parents]).search(
        "pump", 30
    )
    assert [len(hit.metadata["rrf_legs"]) for hit in result] == [2] * 20


def test_llama_indexs_bm25_is_checked_too():
    index = VectorStoreIndex(nodes_of(PAGES), embed_model=WordEmbedding())
    legs = [BM25Retriever.from_defaults(nodes=nodes_of(PAGES)), index.as_retriever()]
    index.delete_nodes(["p0"], delete_from_docstore=True)
    assert "p0" not in ids(HybridRRFRetriever(legs).invoke("part0"))


def test_a_store_that_is_down_degrades_only_on_request(store):
    retriever = over(store)
    retriever.invoke("pump")
    store.delete_collection()
    with pytest.raises(LegError):
        retriever.invoke("pump")
    retriever.on_error = "degrade"
    assert "could not be checked" in notes(retriever.invoke("pump")[0])


def test_a_hit_without_an_id_does_not_stop_the_check(store):
    bm25 = RankBM25Retriever.from_documents([*PAGES, Document("part0 addendum")])
    store.delete(["p0"])
    texts = [
        d.page_content for d in HybridRRFRetriever([bm25, store.as_retriever()]).invoke("part0")
    ]
    assert "part0 addendum" in texts and PAGES[0].page_content not in texts


def test_metadata_that_the_store_lacks_goes_with_a_note(store):
    richer = [Document(d.page_content, id=d.id, metadata=d.metadata | {"n": 1}) for d in PAGES]
    legs = [RankBM25Retriever.from_documents(richer), store.as_retriever()]
    assert "out of date" in HybridRRFRetriever(legs).search("pump", filter={"n": 1}).notes[0]
