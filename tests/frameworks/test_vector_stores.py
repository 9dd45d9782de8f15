"""The index as each framework's vector store."""

import pytest
from langchain_classic.retrievers import ParentDocumentRetriever
from langchain_core.documents import Document
from langchain_core.indexing import InMemoryRecordManager
from langchain_core.indexing import index as run_indexing
from langchain_core.stores import InMemoryStore
from langchain_tests.integration_tests import VectorStoreIntegrationTests
from langchain_text_splitters import CharacterTextSplitter
from llama_index.core import Document as SourceDocument
from llama_index.core import MockEmbedding, QueryBundle, StorageContext, VectorStoreIndex
from llama_index.core.ingestion import DocstoreStrategy, IngestionPipeline
from llama_index.core.node_parser import SentenceSplitter
from llama_index.core.retrievers import VectorIndexRetriever
from llama_index.core.schema import IndexNode, TextNode
from llama_index.core.storage.docstore import SimpleDocumentStore
from llama_index.core.vector_stores import MetadataFilter, MetadataFilters, VectorStoreQuery
from support import P, WordEmbedding, WordEmbeddings, ids, word_vectors

from hybrid_rrf import NOTICE, HybridIndex, StoreError
from hybrid_rrf.langchain import HybridVectorStore
from hybrid_rrf.llama_index import HybridRRFRetriever


class TestLangChainsStandardSuite(VectorStoreIntegrationTests):
    @pytest.fixture
    def vectorstore(self, tmp_path):
        return HybridIndex(tmp_path, self.get_embeddings()).as_vector_store()


def test_a_langchain_store_searches_both_legs_under_a_filter():
    store = HybridVectorStore.from_documents(P, WordEmbeddings())
    assert ids(store.similarity_search("VALVES", k=1)) == ["b"]  # only stemming finds it
    assert ids(store.as_retriever().invoke("pump", filter={"team": "red"})) == ["a"]
    [(document, score)] = store.similarity_search_with_score("fan", k=1)
    assert (document, score) == (P[2], store.index.search("fan")[0].score)
    [vector] = word_vectors(["fan belt"])
    assert ids(store.similarity_search_by_vector(vector, filter={"team": "blue"})) == ["c", "b"]
    store.delete(filter={"team": "blue"})
    assert ids(store.index) == ["a"]


def test_what_a_langchain_store_refuses():
    store = HybridVectorStore.from_documents(P, WordEmbeddings())
    with pytest.raises(TypeError, match="namespace"):
        store.similarity_search("pump", namespace="acme")
    with pytest.raises(NotImplementedError, match="min_score"):
        store.similarity_search_with_relevance_scores("pump", score_threshold=0.5)
    with pytest.raises(ValueError, match="1 ids came with 3"):
        store.add_documents(P, ids=["x"])
    with pytest.raises(ValueError, match="needs ids or a filter"):
        store.delete()
    store.add_texts(["oil"], [{"source": "m", "groups": "all"}])
    with pytest.raises(ValueError, match="replace_sources=True"):
        store.add_texts(["oil"], [{"source": "m", "groups": "hr"}])


@pytest.mark.parametrize("metadata", [{}, {"source": "manual.md"}])
def test_parent_document_retriever(metadata):
    index = HybridIndex(embedding=word_vectors)
    retriever = ParentDocumentRetriever(
        vectorstore=index.as_vector_store(),
        docstore=InMemoryStore(),
        child_splitter=CharacterTextSplitter("\n", chunk_size=20, chunk_overlap=0),
        search_kwargs={"k": 2},
    )
    pump, fan = (Document(f"Wear gloves.\nChange {p}.", metadata=metadata) for p in ("K-7", "K-9"))
    for _ in range(2):
        retriever.add_documents([pump], ids=["pump"])
    retriever.add_documents([fan])
    assert len(index) == 4
    assert retriever.invoke("k-9")[0] == fan
    assert len(retriever.invoke("Wear gloves.")) == 2


def test_langchains_indexing_api():
    index, records = HybridIndex(embedding=word_vectors), InMemoryRecordManager("test")
    for text in ("old", "new"):
        documents = [Document(text, metadata={"source": "m"})]
        run_indexing(
            documents, records, index.as_vector_store(), cleanup="full", key_encoder="sha256"
        )
    assert [chunk.text for chunk in index] == ["new"]


def source_documents(**texts):
    teams = {"pump": "red"}
    return [
        SourceDocument(id_=name, text=text, metadata={"team": teams.get(name, "blue")})
        for name, text in texts.items()
    ]


def sources(results):
    return [result.node.ref_doc_id for result in results]


@pytest.fixture
def llama_index():
    store = HybridIndex(embedding=word_vectors).as_llama_index_vector_store()
    return VectorStoreIndex.from_documents(
        source_documents(pump="pump seals", valve="pump valve", fan="fan belt"),
        StorageContext.from_defaults(vector_store=store),
        embed_model=WordEmbedding(),
    )


@pytest.mark.parametrize("run", ["run", "arun"])
async def test_an_ingestion_pipeline_edits_and_deletes(tmp_path, run):
    pipeline = IngestionPipeline(
        transformations=[SentenceSplitter(), WordEmbedding()],
        docstore=SimpleDocumentStore(),
        docstore_strategy=DocstoreStrategy.UPSERTS_AND_DELETE,
        vector_store=HybridIndex(tmp_path, WordEmbedding()).as_llama_index_vector_store(),
    )
    for texts in ({"pump": "old seal", "fan": "belt"}, {"pump": "new seals", "oil": "filter"}):
        outcome = getattr(pipeline, run)(documents=source_documents(**texts))
        if run == "arun":
            await outcome
    store = HybridIndex(tmp_path, WordEmbedding()).as_llama_index_vector_store()
    retriever = VectorStoreIndex.from_vector_store(store, WordEmbedding()).as_retriever(
        similarity_top_k=5
    )
    for results in (retriever.retrieve("seal"), await retriever.aretrieve("seal")):
        assert [result.text for result in results] == ["new seals", "filter"]
        assert set(results[0].metadata["rrf_legs"]) == {"lexical", "semantic"}
        assert results[0].metadata["rrf_notice"] == NOTICE


def test_llama_indexs_restrictions_and_modes(llama_index):
    def found(query, **options):
        return sources(VectorIndexRetriever(llama_index, 5, **options).retrieve(query))

    blue = MetadataFilters(filters=[MetadataFilter(key="team", value="blue")])
    [fan] = ids(llama_index.vector_store.get_nodes(filters={"ref_doc_id": "fan"}))
    assert found("pump", filters=blue) == ["valve", "fan"]
    assert found("pump", filters=blue, doc_ids=["pump", "fan"]) == ["fan"]
    assert found("pump", node_ids=[fan]) == ["fan"]
    assert found("seal", vector_store_query_mode="text_search") == ["pump"]
    assert found("seal", vector_store_query_mode="hybrid", alpha=0) == ["pump"]
    by_vector = VectorStoreQuery(word_vectors(["fan belt"])[0])
    assert llama_index.vector_store.query(by_vector).ids == [fan]
    with pytest.raises(ValueError, match="is not one of"):
        found("pump", vector_store_query_mode="mmr")
    with pytest.raises(TypeError, match="where"):
        found("pump", vector_store_kwargs={"where": {"team": "red"}})


def test_llama_indexs_deletes(llama_index):
    store = llama_index.vector_store
    llama_index.update_ref_doc(source_documents(fan="fan blade")[0])
    llama_index.delete_ref_doc("valve")
    assert sorted(node.text for node in store.get_nodes()) == ["fan blade", "pump seals"]
    store.delete_nodes(filters=MetadataFilters(filters=[MetadataFilter(key="team", value="red")]))
    assert [node.metadata for node in store.get_nodes()] == [{"team": "blue"}]
    store.clear()
    assert store.get_nodes() == []


def semantic_scores(retriever, query):
    return [r.metadata["rrf_legs"]["semantic"]["score"] for r in retriever.retrieve(query)]


def test_a_querys_vector_is_used_unless_it_is_another_models(llama_index):
    right = llama_index.as_retriever()
    wrong = llama_index.as_retriever(embed_model=MockEmbedding(embed_dim=32))
    expected = semantic_scores(wrong, "pump")
    hyde = QueryBundle("pump", custom_embedding_strs=["pump valve", "pump"])
    assert semantic_scores(right, hyde) != pytest.approx(expected)
    assert semantic_scores(right, "pump") == pytest.approx(expected)


def test_a_pipeline_with_another_model_is_refused():
    store = HybridIndex(embedding=word_vectors).as_llama_index_vector_store()
    pipeline = IngestionPipeline(transformations=[MockEmbedding(embed_dim=32)], vector_store=store)
    with pytest.raises(ValueError, match="does not reproduce"):
        pipeline.run(documents=source_documents(pump="pump seal"))


def test_an_index_node_leads_to_its_object(tmp_path):
    inner = HybridRRFRetriever.from_nodes([TextNode(text="seal K-7")], word_vectors)
    nodes = [
        IndexNode(text="about pumps", index_id="pumps", obj=inner),
        IndexNode(text="about fans", index_id="fans", obj=TextNode(text="belt K-9")),
    ]
    index = HybridIndex(tmp_path, word_vectors)
    index.upsert(nodes)
    for retriever in (
        HybridRRFRetriever.from_nodes(nodes, word_vectors, k=1),
        index.as_llama_index_retriever(k=1),
    ):
        assert [retriever.retrieve(q)[0].text for q in ("pumps", "fans")] == [
            "seal K-7",
            "belt K-9",
        ]
    assert nodes[0].obj is inner


def test_a_langchain_stores_results_carry_the_notice():
    store = HybridIndex(embedding=None).as_vector_store()
    store.add_texts(["pump seal"])
    assert store.similarity_search("seal")[0].metadata["rrf_notice"] == NOTICE


def test_persist_refuses_an_index_in_memory(tmp_path):
    def persist(index):
        storage = StorageContext.from_defaults(vector_store=index.as_llama_index_vector_store())
        storage.persist(tmp_path / "storage")

    persist(HybridIndex(tmp_path / "index", None))
    with pytest.raises(StoreError, match=r"in memory.*copy_to"):
        persist(HybridIndex(None, None))
