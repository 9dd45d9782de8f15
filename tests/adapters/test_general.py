"""Retrievers and stores that have no backend."""

from collections import deque
from dataclasses import dataclass
from functools import partial
from typing import Any

import pytest
from langchain_classic.retrievers import ContextualCompressionRetriever, ParentDocumentRetriever
from langchain_classic.retrievers.document_compressors import EmbeddingsFilter
from langchain_community.retrievers import KNNRetriever, TFIDFRetriever
from langchain_community.vectorstores import SKLearnVectorStore
from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import ConfigurableField, RunnableLambda
from langchain_core.stores import InMemoryStore
from langchain_core.tracers.run_collector import RunCollectorCallbackHandler
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_text_splitters import CharacterTextSplitter
from llama_index.core import StorageContext, VectorStoreIndex
from llama_index.core.llms import MockLLM
from llama_index.core.query_engine import RetrieverQueryEngine
from llama_index.core.tools import RetrieverTool
from llama_index.core.vector_stores import MetadataFilter, MetadataFilters, SimpleVectorStore
from store_suite import nodes_of
from support import Fixed, P, WordEmbedding, WordEmbeddings, fixed, ids, notes

from hybrid_rrf import FilterError, HybridRRFRetriever
from hybrid_rrf.adapters import as_leg, holders
from hybrid_rrf.langchain import RankBM25Retriever

MANY = [
    Document(f"pump part{n}", metadata={"team": "blue" if n % 20 else "red"}) for n in range(300)
]


class CountingEmbeddings(WordEmbeddings):
    queries = 0

    def embed_query(self, text):
        self.queries += 1
        return super().embed_query(text)


def beside_bm25(leg, documents=P, **options):
    legs = {"bm25": RankBM25Retriever.from_documents(documents), "other": leg}
    return HybridRRFRetriever(legs, **options)


def in_memory(documents=P, **options):
    return InMemoryVectorStore.from_documents(documents, WordEmbeddings()).as_retriever(**options)


class OwnStore(SimpleVectorStore):
    """With a search of its own, it has no backend."""

    def query(self, query, **options):
        return super().query(query, **options)


def own_store(documents, **options):
    storage = StorageContext.from_defaults(vector_store=OwnStore())
    nodes = nodes_of(documents)
    index = VectorStoreIndex(nodes, storage_context=storage, embed_model=WordEmbedding())
    return index.as_retriever(**options)


NO_BACKEND = {
    "scikit-learn": lambda d: SKLearnVectorStore.from_documents(d, WordEmbeddings()).as_retriever(),
    "k-NN": lambda documents: KNNRetriever.from_documents(documents, WordEmbeddings()),
    "TF-IDF": TFIDFRetriever.from_documents,
    "a LlamaIndex store": own_store,
}


@pytest.mark.parametrize("make", NO_BACKEND.values(), ids=NO_BACKEND)
async def test_it_fuses_and_filters(make):
    retriever = beside_bm25(make(MANY), MANY, k=20, depth=20)
    for result in (
        retriever.search("pump", filter={"team": "red"}),
        await retriever.asearch("pump", filter={"team": {"$ne": "blue"}}),
    ):
        assert sorted(hit.text for hit in result) == sorted(d.page_content for d in MANY[::20])
        assert {len(hit.metadata["rrf_legs"]) for hit in result} == {2}


def test_a_store_gives_scores_embeds_once_and_is_asked_for_no_more_than_it_holds():
    store = SKLearnVectorStore.from_documents(MANY, embeddings := CountingEmbeddings())
    result = beside_bm25(store.as_retriever(), MANY).search("pump part20", 20, {"team": "red"})
    vote = result[0].metadata["rrf_legs"]["other"]
    assert (len(result.legs["other"]), vote["score_kind"]) == (15, "-distance")
    assert vote["score"] == pytest.approx(0, abs=1e-6)
    assert embeddings.queries == 1
    small = SKLearnVectorStore.from_documents(P, WordEmbeddings()).as_retriever()
    assert len(beside_bm25(small).search("pump").legs["other"]) == 3


def test_a_llama_index_store_is_sent_the_plain_part_of_the_filter():
    sent = []

    class Watched(SimpleVectorStore):
        def query(self, query, **options):
            sent.append(query.filters and [(f.key, f.value) for f in query.filters.filters])
            return super().query(query, **options)

    documents = [*P, Document("pump", id="d", metadata={"team": "o'x", "groups": ["hr"]})]
    storage = StorageContext.from_defaults(vector_store=Watched())
    index = VectorStoreIndex(
        nodes_of(documents), storage_context=storage, embed_model=WordEmbedding()
    )
    retriever = HybridRRFRetriever([index.as_retriever()])
    assert ids(retriever.invoke("pump", filter={"team": "red", "n": {"$ne": 1}})) == ["a"]
    assert sent[0] == [("team", "red")]
    assert ids(retriever.invoke("pump", filter={"team": "o'x"})) == ["d"]
    assert ids(retriever.invoke("pump", filter={"groups": "hr"})) == ["d"]
    assert "o'x" not in str(sent)


def test_an_empty_or_on_a_leg_finds_nothing():
    nobody = MetadataFilters(filters=[], condition="or")
    assert beside_bm25(own_store(P, filters=nobody)).invoke("pump") == []


def test_a_stores_own_filter_is_never_read_more_widely_than_it_may_mean():
    documents = [*P, Document("pump", id="no team")]
    others = MetadataFilters(filters=[MetadataFilter(key="team", value="blue", operator="!=")])
    result = beside_bm25(own_store(documents, filters=others), documents).search("pump")
    assert result.legs["bm25"] == ["a"]


@pytest.mark.parametrize("leg", [in_memory, NO_BACKEND["scikit-learn"]])
def test_an_unknown_search_argument_fails_closed(leg):
    retriever = leg(P)
    retriever.search_kwargs["namespace"] = "acme"
    with pytest.raises(FilterError, match=r"'namespace'.*Move the filter.*share_filters=False"):
        beside_bm25(retriever)


class Holding(BaseRetriever):
    held: Any

    def _get_relevant_documents(self, query, *, run_manager):
        return P[:1]


@dataclass(slots=True)
class Source:
    name: str
    retriever: Any


@pytest.mark.parametrize(
    "hold",
    [
        lambda leg: {"name": "kb", "retriever": leg},
        lambda leg: {"retriever": leg, "name": "kb"},
        lambda leg: [None, ("kb", [{"deep": leg}])],
        lambda leg: Source("kb", leg),
        lambda leg: deque([leg]),
        lambda leg: type("Settings", (), {"default": leg})(),
        lambda leg: leg.invoke,
        lambda leg: partial(leg.invoke, config={}),
        lambda leg: RunnableLambda(lambda query: leg.invoke(query)),
    ],
)
def test_a_held_retrievers_filter_is_found_wherever_it_is(hold):
    filtered = in_memory(search_kwargs={"filter": lambda document: document.id == "a"})
    assert ids(beside_bm25(Holding(held=hold(filtered))).invoke("pump")) == ["a"]


@pytest.mark.parametrize(
    "hold", [RetrieverTool.from_defaults, partial(RetrieverQueryEngine.from_args, llm=MockLLM())]
)
def test_a_filter_is_found_inside_llama_indexs_tools_and_engines(hold):
    red = MetadataFilters(filters=[MetadataFilter(key="team", value="red")])
    result = beside_bm25(Holding(held=hold(own_store(P, filters=red)))).search("pump")
    assert result.legs["bm25"] == ["a"]


def test_llama_indexs_nodes_are_not_searched_for_retrievers(monkeypatch):
    read, attributes = [], holders._attributes
    monkeypatch.setattr(holders, "_attributes", lambda it: read.append(it) or attributes(it))
    beside_bm25(Holding(held=nodes_of(P))).invoke("pump")
    assert set(map(type, read)) == {Holding}


def test_an_unrelated_k_is_left_alone():
    seen = []

    class Fusing(Fixed):
        k: int = 60

        def _get_relevant_documents(self, query, *, run_manager):
            seen.append(self.k)
            return self.documents

    HybridRRFRetriever([Fusing(documents=P)]).invoke("pump", filter={"team": "red"})
    assert seen == [60]


@pytest.mark.parametrize(
    "make", [in_memory, partial(fixed, *P), partial(RankBM25Retriever.from_documents, P)]
)
@pytest.mark.parametrize("traced", [False, True])
def test_a_legs_own_callbacks_fire_once(make, traced):
    own, outer = RunCollectorCallbackHandler(), RunCollectorCallbackHandler()
    retriever = HybridRRFRetriever([make().with_config(callbacks=[own])])
    retriever.invoke("pump", {"callbacks": [outer] if traced else []})
    assert len(own.traced_runs) == 1
    assert [len(run.child_runs) for run in outer.traced_runs] == [1] * traced


def test_a_config_cannot_remove_a_legs_filter():
    leg = in_memory(search_kwargs={"filter": {"team": "red"}})
    retriever = beside_bm25(leg.configurable_fields(search_kwargs=ConfigurableField("search")))
    with pytest.raises(FilterError, match="removes the filter"):
        retriever.invoke("pump", {"configurable": {"search": {}}})


def test_a_reranker_inside_a_leg_that_drops_ids_and_adds_keys():
    class Scoring(EmbeddingsFilter):
        def compress_documents(self, documents, query, callbacks=None):
            return [Document(d.page_content, metadata=d.metadata | {"vote": 1}) for d in documents]

    compressor = Scoring(embeddings=WordEmbeddings())
    leg = ContextualCompressionRetriever(base_retriever=in_memory(), base_compressor=compressor)
    assert [len(d.metadata["rrf_legs"]) for d in beside_bm25(leg).invoke("pump")] == [2, 2, 1]


@pytest.mark.parametrize("fields", [None, ["doc_id"]])
def test_a_rare_tenants_parents_are_all_found(fields):
    parents = ParentDocumentRetriever(
        vectorstore=InMemoryVectorStore(WordEmbeddings()),
        docstore=InMemoryStore(),
        child_splitter=CharacterTextSplitter(" ", chunk_size=5, chunk_overlap=0),
    )
    parents.add_documents(
        [Document("pump " * 9 + d.page_content, metadata=d.metadata) for d in MANY]
    )
    parents.child_metadata_fields = fields
    retriever = HybridRRFRetriever([parents], k=20, depth=20)
    assert len(retriever.invoke("pump", filter={"team": "red"})) == 15
    assert len(retriever.invoke("pump")) == 20


async def test_as_leg():
    asked = []

    def search(query, depth, filter):
        asked.append((depth, filter))
        return [(document, 1 / (1 + n)) for n, document in enumerate(MANY[:depth])]

    async def async_search(*arguments):
        return search(*arguments)

    for function in (search, async_search):
        retriever = HybridRRFRetriever([as_leg(function)], k=5, depth=5, filter={"team": "red"})
        for found in (retriever.invoke("q"), await retriever.ainvoke("q")):
            assert [d.page_content for d in found] == [d.page_content for d in MANY[:100:20]]
            assert not notes(found[0])
    assert asked[0] == (5, {"team": "red"})


def test_a_filter_that_is_configured_around_a_wrapper_binds_the_others():
    leg = in_memory().configurable_fields(search_kwargs=ConfigurableField("search")).with_retry()
    red = {"search": {"filter": lambda document: document.id == "a"}}
    assert ids(beside_bm25(leg.with_config(configurable=red)).invoke("pump")) == ["a"]


def test_a_k_that_cuts_an_inner_retrievers_hits_is_raised():
    class Top(Holding):
        k: int = 2

        def _get_relevant_documents(self, query, *, run_manager):
            return self.held.invoke(query)[: self.k]

    assert len(HybridRRFRetriever([Top(held=in_memory())]).invoke("pump")) == 3


def test_a_search_that_is_patched_on_the_store_is_not_bypassed():
    leg = in_memory()
    leg.vectorstore.similarity_search = lambda query, **options: P[:1]
    assert ids(HybridRRFRetriever([leg]).invoke("pump")) == ["a"]


def test_an_inner_required_filter_is_never_degraded():
    inner = HybridRRFRetriever([in_memory()], require_filter=["team"])
    with pytest.raises(FilterError, match="requires"):
        beside_bm25(inner, on_error="degrade").invoke("pump")
