"""The store is the record."""

import chromadb
import pytest
from langchain_chroma import Chroma
from langchain_classic.retrievers import (
    ContextualCompressionRetriever,
    EnsembleRetriever,
    ParentDocumentRetriever,
)
from langchain_classic.retrievers.document_compressors import DocumentCompressorPipeline
from langchain_community.retrievers import BM25Retriever as CommunityBM25
from langchain_community.vectorstores.utils import filter_complex_metadata
from langchain_core.documents import Document
from langchain_core.runnables import ConfigurableField, RunnableLambda
from langchain_core.stores import InMemoryStore
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_text_splitters import CharacterTextSplitter
from llama_index.core import VectorStoreIndex
from llama_index.retrievers.bm25 import BM25Retriever
from store_suite import nodes_of
from support import QUIET, WordEmbedding, WordEmbeddings, fixed, ids, new_name, notes, word_vectors

from hybrid_rrf import FilterError, HybridIndex, HybridRRFRetriever, LegError
from hybrid_rrf.adapters import as_leg
from hybrid_rrf.langchain import RankBM25Retriever

PAGES = [Document(f"pump part{n} page", id=f"p{n}", metadata={"tenant": "a"}) for n in range(20)]


BARE = [Document(d.page_content, metadata=d.metadata) for d in PAGES]


def texts(documents):
    return [document.page_content for document in documents]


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


def test_a_bm25_that_may_be_a_copy_is_an_error_that_asks(store):
    store.delete(ids(PAGES[::3]))
    for options in ({}, {"on_error": "degrade"}):
        with pytest.raises(FilterError, match=r'recheck="always".*recheck=False'):
            over(store, **options).invoke("pump")
    assert len(over(store, recheck=False).invoke("pump")) == 20
    assert set(ids(over(store, recheck="always").invoke("pump"))) == set(ids(PAGES)) - set(
        ids(PAGES[::3])
    )


def test_another_corpus_is_left_alone():
    store = InMemoryVectorStore.from_texts(["fan", "belt"], WordEmbeddings())
    assert set(ids(over(store).search("pump", 30))) > set(ids(PAGES))


def test_a_store_that_is_filled_later_is_the_record_from_then_on():
    retriever = over(store := InMemoryVectorStore(WordEmbeddings()))
    assert len(retriever.invoke("pump")) == 20
    store.add_documents([Document(f"{d.page_content}, revised", id=d.id) for d in PAGES[1:]])
    assert sorted(texts(retriever.invoke("pump"))) == sorted(
        f"{t}, revised" for t in texts(PAGES[1:])
    )


@pytest.mark.parametrize("named", [True, False])
def test_a_copy_is_known_by_text_if_the_store_has_other_ids_and_metadata(named):
    mine = [
        Document(d.page_content, id=d.id if named else None, metadata={"tags": ["x", "y"]})
        for d in PAGES
    ]
    store = InMemoryVectorStore(WordEmbeddings())
    store.delete(store.add_texts(texts(PAGES), [{"tags": "x, y"}] * 20)[:1])
    retriever = HybridRRFRetriever(
        [RankBM25Retriever.from_documents(mine), store.as_retriever()], k=40
    )
    found = retriever.invoke("pump")
    assert sorted(texts(found)) == sorted(texts(PAGES[1:]))
    assert {len(d.metadata["rrf_legs"]) for d in found} == {2}


def test_a_deleted_node_is_not_kept_alive_by_an_equal_one():
    index = VectorStoreIndex(nodes := nodes_of([BARE[0], *BARE]), embed_model=WordEmbedding())
    legs = [BM25Retriever.from_defaults(nodes=nodes), index.as_retriever()]
    index.delete_nodes([nodes[0].node_id], delete_from_docstore=True)
    found = HybridRRFRetriever(legs).invoke("part0")
    assert [d.id for d in found if "part0" in d.page_content] == [nodes[1].node_id]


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


def test_chunks_with_and_without_ids_are_both_checked(store):
    kept, deleted = Document("part0 addendum"), Document("part0 erratum")
    _, deleted_id = store.add_documents([kept, deleted])
    store.delete(["p0", deleted_id])
    bm25 = RankBM25Retriever.from_documents([*PAGES, kept, deleted])
    found = texts(HybridRRFRetriever([bm25, store.as_retriever()]).invoke("part0"))
    assert [text for text in found if "part0" in text] == ["part0 addendum"]


def test_metadata_that_the_store_lacks_goes_with_a_note(store):
    richer = [Document(d.page_content, id=d.id, metadata=d.metadata | {"n": 1}) for d in PAGES]
    legs = [RankBM25Retriever.from_documents(richer), store.as_retriever()]
    assert "out of date" in HybridRRFRetriever(legs).search("pump", filter={"n": 1}).notes[0]


class OwnSearch(InMemoryVectorStore):
    """It has no backend, so a chunk without an id can only be searched for."""

    def similarity_search(self, query, k=4, **options):
        return super().similarity_search(query, k, **options)


@pytest.mark.parametrize("kind", [InMemoryVectorStore, OwnSearch])
@pytest.mark.parametrize("bm25", [RankBM25Retriever, CommunityBM25])
def test_a_copy_without_ids_is_checked_by_text(kind, bm25):
    documents = [Document(f"pump part{n}", metadata={"n": n}) for n in range(200)]
    store = kind(WordEmbeddings())
    stored = store.add_documents(documents)
    retriever = HybridRRFRetriever([bm25.from_documents(documents), store.as_retriever()], depth=10)
    assert texts(retriever.invoke("part7"))[0] == "pump part7"
    store.delete([stored[7]])
    assert "pump part7" not in texts(retriever.invoke("part7"))
    assert "pump part7" not in [hit.text for hit in retriever.search("part7").pool]
    assert texts(retriever.invoke("part8"))[0] == "pump part8"


@pytest.mark.parametrize("options", [{}, {"timeout": 30}, {"on_error": "degrade"}])
def test_a_store_that_must_be_searched_is_searched_only_for_returned_hits(options):
    class Counted(OwnSearch):
        searches = 0

        def similarity_search(self, query, k=4):
            self.searches += 1
            return super().similarity_search(query, k)

    documents = [Document(f"pump part{n} side{n}") for n in range(1000)]
    store = Counted.from_documents(documents, WordEmbeddings())
    legs = [RankBM25Retriever.from_documents(documents), store.as_retriever()]
    retriever = HybridRRFRetriever(legs, k=4, **options)
    retriever.invoke("pump")
    store.searches = 0
    assert len(retriever.invoke("pump")) == len(retriever.search("pump")) == 4
    assert store.searches <= 2 * (1 + 4)


def test_a_deleted_chunk_is_not_kept_alive_by_another_tenants_equal_text():
    documents = [*BARE, Document(BARE[0].page_content, metadata={"tenant": "b"})]
    store = InMemoryVectorStore(WordEmbeddings())
    store.delete(store.add_documents(documents)[:1])
    retriever = HybridRRFRetriever(
        [RankBM25Retriever.from_documents(documents), store.as_retriever()]
    )
    found = [d for d in retriever.invoke("part0") if "part0" in d.page_content]
    assert [d.metadata["tenant"] for d in found] == ["b"]


def test_nodes_that_were_split_twice_are_checked_by_text():
    index = VectorStoreIndex(stored := nodes_of(BARE), embed_model=WordEmbedding())
    legs = [BM25Retriever.from_defaults(nodes=nodes_of(BARE)), index.as_retriever()]
    index.delete_nodes([stored[0].node_id], delete_from_docstore=True)
    assert BARE[0].page_content not in texts(HybridRRFRetriever(legs).invoke("part0"))


def compressed(retriever):
    nothing = DocumentCompressorPipeline(transformers=[])
    return ContextualCompressionRetriever(base_compressor=nothing, base_retriever=retriever)


ELSEWHERE = InMemoryVectorStore.from_texts(["fan belt"], WordEmbeddings()).as_retriever()
SHAPES = {
    "a second store": lambda bm25, vectors: [bm25, ELSEWHERE, vectors],
    "f | bm25": lambda bm25, vectors: [RunnableLambda(str.lower) | bm25, vectors],
    "bm25 | f": lambda bm25, vectors: [bm25 | list, vectors],
    "retry": lambda bm25, vectors: [bm25.with_retry(), vectors.with_retry()],
    "vectors | f": lambda bm25, vectors: [bm25, vectors | list],
    "ensemble": lambda *legs: [EnsembleRetriever(retrievers=list(legs))],
    "compressed ensemble": lambda *legs: [compressed(EnsembleRetriever(retrievers=list(legs)))],
    "compressed, configurable": lambda bm25, vectors: [
        compressed(bm25.configurable_fields(k=ConfigurableField("k"))),
        vectors,
    ],
    "inner hybrid": lambda bm25, vectors: [HybridRRFRetriever([bm25, ELSEWHERE]), vectors],
}


@pytest.mark.parametrize("documents", [PAGES, BARE], ids=["ids", "no ids"])
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
async def test_a_deleted_chunk_is_gone_however_the_legs_are_wrapped(shape, documents):
    store = InMemoryVectorStore(WordEmbeddings())
    stored = store.add_documents(documents)
    retriever = HybridRRFRetriever(
        shape(RankBM25Retriever.from_documents(documents), store.as_retriever())
    )
    assert texts(retriever.invoke("part0"))[0] == "pump part0 page"
    store.delete(stored[:1])
    for found in (retriever.invoke("part0"), await retriever.ainvoke("part0")):
        assert found and "pump part0 page" not in texts(found)


def test_an_index_and_a_store_of_parents_are_records_too():
    index = HybridIndex(None, word_vectors)
    index.upsert(PAGES)
    index.delete(["p0"])
    parents = ParentDocumentRetriever(
        vectorstore=InMemoryVectorStore(WordEmbeddings()),
        docstore=InMemoryStore(),
        child_splitter=CharacterTextSplitter(" ", chunk_size=5, chunk_overlap=0),
    )
    parents.add_documents(BARE, ids=ids(PAGES))
    parents.docstore.mdelete(["p0"])
    for leg, documents in ((index.legs["semantic"], PAGES), (parents, BARE)):
        found = HybridRRFRetriever([RankBM25Retriever.from_documents(documents), leg]).invoke(
            "part0"
        )
        assert found and "pump part0 page" not in texts(found)


@pytest.mark.parametrize("k", [1, 10])
def test_live_chunks_are_found_behind_a_hundred_deleted_ones(k):
    best = [Document(f"seal {n}", id=f"gone{n}") for n in range(100)]
    live = [Document(f"a seal among many other words {n}", id=f"live{n}") for n in range(5)]
    documents = [*best, *live, *(Document(f"fan {n}", id=str(n)) for n in range(900))]
    store = InMemoryVectorStore.from_documents(documents, WordEmbeddings())
    store.delete(ids(best))
    legs = {"bm25": RankBM25Retriever.from_documents(documents), "vectors": store.as_retriever()}
    retriever = HybridRRFRetriever(legs, k=k)
    assert sorted(retriever.search("seal").legs["bm25"]) == ids(live)
    assert any("bm25" in d.metadata["rrf_legs"] for d in retriever.invoke("seal"))


@pytest.mark.parametrize("named", [True, False])
def test_a_list_that_the_store_never_had_counts(named):
    def documents():
        return [
            Document(
                d.page_content,
                id=d.id if named else None,
                metadata={"n": n, "groups": [n % 2] if n > 1 else n},
            )
            for n, d in enumerate(PAGES)
        ]

    store = InMemoryVectorStore.from_documents(
        filter_complex_metadata(documents()), WordEmbeddings()
    )
    legs = [RankBM25Retriever.from_documents(documents()), store.as_retriever()]
    for where in ({"groups": 1}, {"groups": {"$nin": [0]}}):
        found = HybridRRFRetriever(legs, k=20).invoke("pump", filter=where)
        assert sorted(d.metadata["n"] for d in found) == list(range(1, 20, 2))
        assert "out of date" not in notes(found[0])


def test_a_list_that_was_taken_from_a_stored_chunk_is_gone():
    documents = [Document(d.page_content, id=d.id, metadata={"groups": ["all"]}) for d in PAGES]
    store = InMemoryVectorStore.from_documents(documents, WordEmbeddings())
    store.add_documents([Document(PAGES[0].page_content, id="p0")])
    legs = [RankBM25Retriever.from_documents(documents), store.as_retriever()]
    assert "p0" not in ids(HybridRRFRetriever(legs).invoke("part0", filter={"groups": "all"}))


def test_a_stores_text_wins_over_a_longer_one(store):
    old = Document("pump part0 page, and a sentence that was withdrawn", id="p0")
    for other in (fixed(old), as_leg(lambda *_: [old])):
        for legs in ([other, store.as_retriever()], [store.as_retriever().with_retry(), other]):
            [best] = HybridRRFRetriever(legs, k=1).invoke("pump part0 page")
            assert best.page_content == "pump part0 page" and "different texts" in notes(best)
