"""Retrievers and stores that have no backend."""

import random
import sqlite3
import subprocess
import sys
import sysconfig
from asyncio import to_thread
from collections import deque
from contextlib import nullcontext
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cache, partial
from operator import attrgetter
from types import ModuleType
from typing import Any

import pytest
from langchain_classic.retrievers import (
    ContextualCompressionRetriever,
    EnsembleRetriever,
    MultiQueryRetriever,
    ParentDocumentRetriever,
    RePhraseQueryRetriever,
    TimeWeightedVectorStoreRetriever,
)
from langchain_classic.retrievers.document_compressors import EmbeddingsFilter
from langchain_community.retrievers import KNNRetriever, TFIDFRetriever
from langchain_community.vectorstores import FAISS, SKLearnVectorStore
from langchain_core.documents import Document
from langchain_core.language_models import FakeListLLM
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import ConfigurableField, RunnableLambda
from langchain_core.stores import InMemoryStore
from langchain_core.tools import create_retriever_tool
from langchain_core.tracers.run_collector import RunCollectorCallbackHandler
from langchain_core.vectorstores import InMemoryVectorStore, VectorStore
from langchain_text_splitters import CharacterTextSplitter
from llama_index.core import StorageContext, SummaryIndex, VectorStoreIndex
from llama_index.core.indices.query.query_transform.base import IdentityQueryTransform
from llama_index.core.llms import MockLLM
from llama_index.core.query_engine import RetrieverQueryEngine
from llama_index.core.retrievers import QueryFusionRetriever, RecursiveRetriever, TransformRetriever
from llama_index.core.schema import IndexNode, TextNode
from llama_index.core.tools import RetrieverTool
from llama_index.core.vector_stores import MetadataFilter, MetadataFilters, SimpleVectorStore
from pydantic import Field
from store_suite import nodes_of
from support import Fixed, P, WordEmbedding, WordEmbeddings, fixed, ids, notes

from hybrid_rrf import FilterError, HybridRRFRetriever, LegError, llama_index
from hybrid_rrf.adapters import as_leg, known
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
    use: Any = lambda held, query: held.invoke(query)

    def _get_relevant_documents(self, query, *, run_manager):
        return self.use(self.held, query)


@dataclass(slots=True)
class Source:
    name: str
    retriever: Any

    @property
    def chosen(self):
        return self.retriever

    def __call__(self, query):
        return self.retriever.invoke(query)


def only_a():
    return in_memory(search_kwargs={"filter": lambda document: document.id == "a"})


@pytest.mark.parametrize(
    ("hold", "use"),
    [
        (lambda leg: {"name": "kb", "r": leg}, lambda held, q: held["r"].invoke(q)),
        (lambda leg: {"r": leg, "name": "kb"}, lambda held, q: held["r"].invoke(q)),
        (lambda leg: [None, ("kb", [{"r": leg}])], lambda held, q: held[1][1][0]["r"].invoke(q)),
        (lambda leg: Source("kb", leg), lambda held, q: held.retriever.invoke(q)),
        (lambda leg: Source("kb", leg), lambda held, q: held.chosen.invoke(q)),
        (lambda leg: Source("kb", leg), lambda held, q: attrgetter("retriever")(held).invoke(q)),
        (lambda leg: Source("kb", leg), lambda held, q: held(q)),
        (lambda leg: deque([leg]), lambda held, q: held[0].invoke(q)),
        (lambda leg: type("Settings", (), {"r": leg})(), lambda held, q: held.r.invoke(q)),
        (lambda leg: leg.invoke, lambda held, q: held(q)),
        (lambda leg: cache(lambda: leg), lambda held, q: held().invoke(q)),
        (lambda leg: partial(leg.invoke, config={}), lambda held, q: held(q)),
        (lambda leg: RunnableLambda(lambda q: leg.invoke(q)), lambda held, q: held.invoke(q)),
        (
            lambda leg: create_retriever_tool(leg, "kb", "Searches."),
            lambda held, q: [Document(held.invoke(q), id="a")],
        ),
    ],
)
def test_a_held_retrievers_filter_is_found_wherever_it_is(hold, use):
    assert ids(beside_bm25(Holding(held=hold(only_a()), use=use)).invoke("pump")) == ["a"]


@pytest.mark.parametrize(
    ("hold", "use"),
    [
        (RetrieverTool.from_defaults, lambda held, q: held.call(q).raw_output),
        (
            partial(RetrieverQueryEngine.from_args, llm=MockLLM()),
            lambda held, q: held.query(q).source_nodes,
        ),
    ],
)
def test_a_filter_is_found_inside_llama_indexs_tools_and_engines(hold, use):
    red = MetadataFilters(filters=[MetadataFilter(key="team", value="red")])
    result = beside_bm25(Holding(held=hold(own_store(P, filters=red)), use=use)).search("pump")
    assert result.legs["bm25"] == ["a"]


def test_llama_indexs_nodes_are_not_searched_for_retrievers(monkeypatch):
    read, attributes = [], known._attributes
    monkeypatch.setattr(
        known, "_attributes", lambda *it: read.append(type(it[0])) or attributes(*it)
    )
    beside_bm25(Holding(held=nodes_of(MANY), use=lambda held, query: held[:1])).invoke("pump")
    assert Holding in read and TextNode not in read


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


APPLICATION = """
class Knowledge:
    def __init__(self, retriever):
        self._retriever = retriever

    def find(self, query):
        return self._retriever.invoke(query)
"""


@pytest.mark.parametrize("place", [sysconfig.get_path("purelib"), "/srv"])
def test_where_an_application_is_installed_plays_no_part(place, monkeypatch):
    application = ModuleType("knowledge_app")
    application.__file__ = f"{place}/knowledge_app.py"
    monkeypatch.setitem(sys.modules, application.__name__, application)
    exec(compile(APPLICATION, application.__file__, "exec"), vars(application))
    leg = Holding(held=application.Knowledge(only_a()), use=lambda held, query: held.find(query))
    assert ids(beside_bm25(leg).invoke("pump")) == ["a"]


def test_auto_merging_works_wherever_the_packages_are_installed():
    """Under `pip install --target`, no library is where `sysconfig` says that libraries are."""
    program = """
import sysconfig
sysconfig.get_path = lambda name, *_, **__: "/elsewhere"
from llama_index.core import MockEmbedding, VectorStoreIndex
from llama_index.core.retrievers import AutoMergingRetriever
from llama_index.core.schema import IndexNode, TextNode
from hybrid_rrf.llama_index import HybridRRFRetriever
index = VectorStoreIndex([TextNode(id_="a", text="pump")], embed_model=MockEmbedding(4))
leg = AutoMergingRetriever(index.as_retriever(), index.storage_context)
print(HybridRRFRetriever([leg]).retrieve("pump")[0].node_id)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "a\n"


def test_what_the_search_does_not_name_has_no_effect():
    private = only_a()

    class Public(Fixed):
        for_admins: Any = None

        def audit(self, query):
            return private.invoke(query) + self.for_admins.invoke(query)

    result = beside_bm25(Public(documents=P, for_admins=only_a())).search("pump")
    assert result.legs["bm25"] == ["a", "b"]


def test_an_opaque_retriever_is_not_rebuilt_around_a_deeper_one():
    leg = Holding(held=in_memory(MANY))
    assert len(HybridRRFRetriever([leg]).search("pump").pool) == 4


@pytest.mark.parametrize(
    ("method", "keeps_backend"),
    [("add_research_notes", True), ("log_query", True), ("similarity_search_with_score", False)],
)
def test_only_a_listed_method_costs_a_store_its_backend(method, keeps_backend):
    kind = type("Notes", (InMemoryVectorStore,), {method: lambda self: None})
    store = kind.from_documents(P, WordEmbeddings())
    with nullcontext() if keeps_backend else pytest.raises(TypeError, match="no backend"):
        assert ids(HybridRRFRetriever.from_vector_store(store).invoke("seal", k=1)) == ["a"]


class Flaky(Fixed):
    """Takes up to `most` hits, and fails its first `failures` calls."""

    top_k: int = 4
    most: int = 10_000
    failures: int = 0
    asked: list = Field(default_factory=list)

    def _get_relevant_documents(self, query, *, run_manager):
        self.asked.append(self.top_k)
        if self.top_k > self.most or len(self.asked) <= self.failures:
            raise RuntimeError("429")
        return self.documents[: self.top_k]


def test_an_error_that_does_not_repeat_says_nothing_about_a_limit():
    leg = Flaky(documents=MANY, failures=1)
    result = HybridRRFRetriever([leg]).search("pump")
    assert (len(result.pool), result.notes, leg.asked) == (100, [], [100, 4, 100])


def test_an_outage_is_an_error_after_two_calls():
    leg = Flaky(documents=MANY, failures=1000)
    with pytest.raises(LegError, match="429"):
        HybridRRFRetriever([leg]).invoke("pump")
    assert leg.asked == [100, 4]


def test_a_count_that_is_refused_twice_gives_the_usual_hits_and_the_remedy():
    leg = Flaky(documents=MANY, most=50)
    result = HybridRRFRetriever([leg]).search("pump")
    assert (len(result.pool), leg.asked) == (4, [100, 4, 100])
    assert "Set its depth" in result.notes[0]
    assert len(HybridRRFRetriever([leg], depth=50).search("pump").pool) == 50


@pytest.mark.parametrize("count", [1, 3])
def test_a_scores_sign_does_not_depend_on_the_other_hits(count):
    def by_distance(query, depth, filter):
        return list(zip(P, [0.2, 0.5, 0.9], strict=True))[:count]

    class ByDistance(VectorStore):
        from_texts = None

        def similarity_search(self, query, k=4):
            return [document for document, _ in self.similarity_search_with_score(query, k)]

        def similarity_search_with_score(self, query, k=4):
            return by_distance(query, k, None)

        def _select_relevance_score_fn(self):
            return self._cosine_relevance_score_fn

    legs = {"function": as_leg(by_distance), "store": ByDistance().as_retriever()}
    votes = HybridRRFRetriever(legs).search("pump")[0].metadata["rrf_legs"].values()
    assert [(v["score"], v["score_kind"]) for v in votes] == [(0.2, "score"), (-0.2, "-distance")]


def test_a_time_weighted_retriever_marks_only_what_it_would_mark_alone():
    def marked(wrap):
        long_ago = datetime(2020, 1, 1)
        store = FAISS.from_texts(["first"], WordEmbeddings(), relevance_score_fn=lambda _: 0.5)
        memory = TimeWeightedVectorStoreRetriever(vectorstore=store, k=2)
        memory.add_documents(MANY[:30], current_time=long_ago)
        wrap(memory).invoke("pump")
        read = (d for d in memory.memory_stream if d.metadata["last_accessed_at"] > long_ago)
        return [document.page_content for document in read]

    def hybrid(leg):
        return HybridRRFRetriever([leg], filter={"team": "red"})

    alone = marked(lambda memory: memory)
    assert len(alone) == 2
    assert marked(hybrid) == alone
    assert marked(lambda memory: hybrid(memory.with_retry())) == alone
    assert marked(lambda memory: hybrid(memory | list)) == alone


class Rephrasing(FakeListLLM):
    responses: list = Field(default_factory=lambda: ["pump"])
    calls: list = Field(default_factory=list)

    def _call(self, prompt, *_, **__):
        self.calls.append(prompt)
        return "pump"

    async def _acall(self, prompt, *_, **__):
        return self._call(prompt)


@pytest.mark.parametrize(
    "wrap",
    [
        MultiQueryRetriever.from_llm,
        RePhraseQueryRetriever.from_llm,
        lambda retriever, llm: llm | retriever,
        lambda retriever, llm: EnsembleRetriever(retrievers=[(llm | retriever).with_retry()]),
    ],
)
async def test_an_llm_is_called_once_and_a_rare_tenant_is_still_found_whole(wrap):
    leg = wrap(in_memory(MANY), llm := Rephrasing())
    retriever = HybridRRFRetriever([leg], k=20, depth=20, filter={"team": "red"})
    for result in (retriever.search("a question"), await retriever.asearch("a question")):
        assert (len(result), result.notes) == (15, [])
    assert len(llm.calls) == 2


def test_an_llm_is_called_once_in_a_chain_that_is_filtered_afterwards():
    leg = (llm := Rephrasing()) | in_memory(MANY) | list
    result = HybridRRFRetriever([leg], depth=40).search("pump", filter={"team": "red"})
    assert len(llm.calls) == 1 and "may have missed" in result.notes[0]


@pytest.mark.parametrize("use_async", [False, True])
async def test_llama_indexs_wrappers_hand_the_filter_to_their_retrievers(use_async):
    inner = VectorStoreIndex(nodes_of(MANY), embed_model=WordEmbedding()).as_retriever()
    fusion = QueryFusionRetriever([inner], MockLLM(), num_queries=1, use_async=use_async)
    for leg in (fusion, TransformRetriever(inner, IdentityQueryTransform())):
        retriever = HybridRRFRetriever([leg], k=20, depth=20, filter={"team": "red"})
        for result in (await to_thread(retriever.search, "pump"), await retriever.asearch("pump")):
            assert (len(result), result.notes) == (15, [])


def test_a_later_step_may_add_what_the_filter_reads():
    def tagged(documents):
        return [Document(d.page_content, id=d.id, metadata={"tag": d.id}) for d in documents]

    for inner in (in_memory(), RankBM25Retriever.from_documents(P)):
        assert ids(HybridRRFRetriever([inner | tagged]).invoke("pump", filter={"tag": "b"})) == [
            "b"
        ]


@pytest.mark.parametrize("kind", [FAISS, InMemoryVectorStore])
@pytest.mark.parametrize("options", [{}, {"fetch_k": 30, "lambda_mult": 0.2}])
def test_an_mmr_leg_starts_with_its_own_hits_and_reaches_the_depth(kind, options):
    pick = random.Random(0)
    texts = [" ".join(f"word{pick.randrange(40)}" for _ in range(5)) for _ in range(300)]
    store = kind.from_texts(texts, WordEmbeddings())
    leg = store.as_retriever(search_type="mmr", search_kwargs={"k": 10, **options})
    [found] = HybridRRFRetriever([leg]).search("word1 word2").legs.values()
    assert (
        found[:10]
        == ids(leg.invoke("word1 word2"))
        != ids(store.search("word1 word2", "similarity", k=10))
    )
    assert len(found) == 100


RED = {"team": "red"}
BOUND_WRAPPERS = {
    "bind, retry": lambda vectors: vectors.bind(filter=RED).with_retry(),
    "retry, bind": lambda vectors: vectors.with_retry().bind(filter=RED),
    "fallbacks, bind": lambda vectors: vectors.with_fallbacks([vectors]).bind(filter=RED),
    "hybrid": lambda vectors: HybridRRFRetriever([vectors]).with_config().bind(k=5, filter=RED),
}


@pytest.mark.parametrize("wrap", BOUND_WRAPPERS.values(), ids=BOUND_WRAPPERS)
def test_arguments_that_are_bound_to_a_wrapper_reach_its_retriever(wrap):
    result = beside_bm25(wrap(in_memory(MANY)), MANY, k=20).search("pump")
    assert [len(hit.metadata["rrf_legs"]) for hit in result] == [2] * 15


def test_a_bound_k_does_not_limit_the_depth():
    bm25 = RankBM25Retriever.from_documents(MANY)
    for leg in (bm25, EnsembleRetriever(retrievers=[bm25]), in_memory(MANY).with_retry()):
        assert len(HybridRRFRetriever([leg.bind(k=5)], k=30).invoke("pump")) == 30


def test_a_filter_behind_an_index_node_is_found():
    filters = MetadataFilters(filters=[MetadataFilter(key="team", value="red")])
    red = own_store(P, filters=filters)
    link = IndexNode(text="parts", index_id="v", obj=red)
    assert ids(beside_bm25(SummaryIndex(objects=[link]).as_retriever()).invoke("pump")) == ["a"]

    engines = {"v": RetrieverQueryEngine.from_args(red, llm=MockLLM())}
    recursive = RecursiveRetriever("root", {"root": own_store(P)}, query_engine_dict=engines)
    with pytest.raises(FilterError, match="different filters"):
        beside_bm25(recursive).invoke("pump")


def test_a_wrappers_subclass_can_read_its_retrievers_fields():
    class ByTag(EnsembleRetriever):
        def weighted_reciprocal_rank(self, lists):
            return lists[["best" in r.tags for r in self.retrievers].index(True)]

    leg = ByTag(retrievers=[in_memory(tags=["best"])])
    assert ids(HybridRRFRetriever([leg]).invoke("fan belt"))[0] == "c"


unfiltered = in_memory()


def test_a_string_is_not_taken_for_a_variable():
    inner = FAISS.from_documents(P, WordEmbeddings()).as_retriever(search_kwargs={"filter": RED})
    leg = RunnableLambda(lambda query: [d for d in inner.invoke(query) if d.id != "unfiltered"])
    assert ids(beside_bm25(leg).invoke("pump")) == ["a"]


@pytest.mark.parametrize("singles", [0, 1, 40])
def test_a_llama_index_store_that_does_not_look_into_lists_still_gives_them(singles):
    class ComparesWhole(SimpleVectorStore):
        def query(self, query, **options):
            wanted = {f.key: f.value for f in getattr(query.filters, "filters", ())}.items()
            passing = [i for i, flat in self.data.metadata_dict.items() if wanted <= flat.items()]
            return super().query(replace(query, filters=None, node_ids=passing), **options)

    groups = [["a", "b"], *["a"] * singles, *["c"] * 50]
    documents = [
        Document(f"pump part{n}", id=str(n), metadata={"groups": g}) for n, g in enumerate(groups)
    ]
    storage = StorageContext.from_defaults(vector_store=ComparesWhole())
    index = VectorStoreIndex(
        nodes_of(documents), storage_context=storage, embed_model=WordEmbedding()
    )
    retriever = HybridRRFRetriever([index.as_retriever()], k=20, depth=20)
    hits = retriever.invoke("pump part0", filter={"groups": "a"})
    assert hits[0].id == "0" and len(hits) == min(singles + 1, 20)
    # Here the nearest chunks all fail the filter, and the one with a list lies just behind them.
    near = [
        Document("pump part0 part1 part0", id=f"n{n}", metadata={"groups": ["c"]})
        for n in range(30)
    ]
    index.insert_nodes(nodes_of(near))
    retriever = HybridRRFRetriever([index.as_retriever()], k=20, depth=20)
    assert retriever.invoke("pump part0 part1 part0", filter={"groups": "a"})[0].id == "0"


async def test_a_leg_that_is_tied_to_its_thread():
    database = sqlite3.connect(":memory:")

    def search(query, depth, filter):
        return [{"id": "a", "text": database.execute("SELECT ?", [query]).fetchone()[0]}]

    legs = [as_leg(search), as_leg(search), fixed("b")]
    for _ in range(20):
        assert ids(HybridRRFRetriever(legs).invoke("q", {"max_concurrency": 1})) == ["a", "b"]
        assert len(HybridRRFRetriever(legs, max_concurrency=1).batch(["q", "r"])) == 2
        assert ids(llama_index.HybridRRFRetriever(legs, max_concurrency=1).retrieve("q")) == [
            "a",
            "b",
        ]
        nested = HybridRRFRetriever([HybridRRFRetriever(legs), fixed("b")], max_concurrency=4)
        assert len(nested.invoke("q", {"max_concurrency": 1})) == 2
    with pytest.raises(LegError, match="max_concurrency=1"):
        await HybridRRFRetriever(legs).ainvoke("q")
