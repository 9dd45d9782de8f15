import json

import pytest
from langchain.agents import create_agent
from langchain_classic.chains import create_retrieval_chain
from langchain_classic.retrievers import (
    ContextualCompressionRetriever,
    EnsembleRetriever,
    MultiQueryRetriever,
)
from langchain_classic.retrievers.document_compressors import CrossEncoderReranker, EmbeddingsFilter
from langchain_classic.retrievers.document_compressors.cross_encoder import BaseCrossEncoder
from langchain_core.documents import Document
from langchain_core.indexing import InMemoryRecordManager, index
from langchain_core.language_models import FakeListLLM, GenericFakeChatModel, ParrotFakeChatModel
from langchain_core.load import dumpd, load
from langchain_core.messages import AIMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate, format_document
from langchain_core.runnables import ConfigurableField, RunnableLambda, RunnablePassthrough
from langchain_core.tracers.run_collector import RunCollectorCallbackHandler
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_tests.integration_tests import RetrieversIntegrationTests
from support import Counting, P, WordEmbeddings, fixed, ids, word_vectors

from hybrid_rrf import NOTICE, FilterError, HybridIndex, HybridRRFRetriever, StoreError
from hybrid_rrf.langchain import (
    DOCUMENT_PROMPT,
    RankBM25Retriever,
    create_search_tool,
    format_context,
)


def legs():
    vectors = InMemoryVectorStore.from_documents(P, WordEmbeddings())
    return [RankBM25Retriever.from_documents(P), vectors.as_retriever()]


@pytest.fixture
def hybrid():
    return HybridRRFRetriever(retrievers=legs())


class TestStandardSuite(RetrieversIntegrationTests):
    retriever_constructor = HybridRRFRetriever
    retriever_query_example = "pump"

    @property
    def retriever_constructor_params(self):
        return {"retrievers": legs()}


async def test_a_calls_k_and_filter_hold_everywhere(hybrid):
    call = {"k": 1, "filter": {"team": "blue"}}
    results = [hybrid.invoke("pump", **call), await hybrid.ainvoke("pump", **call)]
    results += hybrid.batch(["pump"] * 2, **call) + await hybrid.abatch(["pump"] * 2, **call)
    assert [ids(result) for result in results] == [["b"]] * 6
    with pytest.raises(TypeError, match="filters"):
        hybrid.invoke("pump", filters={"team": "red"})


def test_it_takes_ensemble_retrievers_arguments():
    def leg(keys):
        return RunnableLambda(lambda _: [Document(key, metadata={"key": key}) for key in keys])

    arguments = {
        "retrievers": [leg("abcd"), leg("dce")],
        "weights": [0.3, 0.7],
        "c": 5,
        "id_key": "key",
    }
    ours, theirs = (
        kind(**arguments).invoke("q") for kind in (HybridRRFRetriever, EnsembleRetriever)
    )
    assert [d.page_content for d in ours] == [d.page_content for d in theirs]


def test_the_notice_and_ids_reach_the_model(hybrid):
    prompt = ChatPromptTemplate.from_template("{context}\nQuestion: {question}")
    inputs = {"context": hybrid | format_context, "question": RunnablePassthrough()}
    seen = [
        (inputs | prompt | ParrotFakeChatModel() | StrOutputParser()).invoke("seal"),
        format_document(hybrid.invoke("seal")[0], DOCUMENT_PROMPT),
        create_search_tool(hybrid).invoke({"query": "seal"}),
    ]
    for text in seen:
        assert NOTICE in text and "[id: a]" in text and "pump seal" in text


async def test_the_tool_takes_only_a_query_and_keeps_the_documents(hybrid):
    tool = create_search_tool(hybrid)
    assert list(tool.args) == ["query"]
    call = {"type": "tool_call", "id": "1", "name": tool.name, "args": {"query": "seal"}}
    assert (await tool.ainvoke(call)).artifact[0].id == "a"


class ByLength(BaseCrossEncoder):
    def score(self, text_pairs):
        return [len(text) for _, text in text_pairs]


@pytest.mark.parametrize(
    "reranker",
    [
        CrossEncoderReranker(model=ByLength(), top_n=2),
        EmbeddingsFilter(embeddings=WordEmbeddings(), k=2),
    ],
)
def test_the_annotation_survives_rerankers(hybrid, reranker):
    reranked = ContextualCompressionRetriever(
        base_compressor=reranker, base_retriever=hybrid
    ).invoke("pump")
    assert [d.metadata["rrf_notice"] for d in reranked] == [NOTICE] * 2
    assert "[id: b]" in format_context(reranked)


@pytest.mark.parametrize("asynchronous", [False, True])
async def test_each_leg_is_one_child_run(asynchronous):
    retriever = HybridRRFRetriever(retrievers=[*legs(), fixed("a")])
    config = {"callbacks": [collector := RunCollectorCallbackHandler()]}
    await retriever.ainvoke("seal", config) if asynchronous else retriever.invoke("seal", config)
    [root] = collector.traced_runs
    children = {run.name: run for run in root.child_runs}
    assert children.keys() == {"RankBM25Retriever", "VectorStoreRetriever", "Fixed"}
    assert not any(run.child_runs for run in root.child_runs)
    assert {"retriever_3", "leg:Fixed"} <= set(children["Fixed"].tags)
    assert ids(children["RankBM25Retriever"].outputs["documents"]) == ["a"]


def test_configurable_fields_and_copies(hybrid):
    configurable = hybrid.configurable_fields(
        k=ConfigurableField("k"), filter=ConfigurableField("filter")
    )
    assert ids(
        configurable.invoke("pump", {"configurable": {"k": 1, "filter": {"team": "blue"}}})
    ) == ["b"]
    assert ids(hybrid.model_copy(update={"filter": {"team": "red"}}).invoke("pump")) == ["a"]
    assert len(hybrid.invoke("pump")) == 3


def test_dump_and_load(tmp_path):
    stored = HybridIndex(tmp_path / "index")
    stored.upsert(P)
    retriever = stored.as_retriever(k=1, filter={"team": "blue"})
    dump = json.loads(json.dumps(dumpd(retriever)))
    options = {"allowed_objects": [HybridRRFRetriever], "valid_namespaces": ["hybrid_rrf"]}
    assert load(dump, **options).invoke("pump") == retriever.invoke("pump")
    (tmp_path / "index").rename(tmp_path / "moved")
    with pytest.raises(StoreError, match="there is none"):
        load(dump, **options)


def test_a_dump_holds_no_secret(tmp_path):
    class Remote(WordEmbeddings):
        api_key = "hush-hush"

        def __repr__(self):
            return self.api_key

    on_disk = HybridIndex(tmp_path, Remote()).as_retriever()
    wrapped = HybridRRFRetriever(retrievers=[fixed("hush-hush")])
    assert "hush-hush" not in json.dumps([dumpd(on_disk), dumpd(wrapped)])


def test_the_indexing_api():
    stored, records = HybridIndex(embedding=word_vectors), InMemoryRecordManager("test")
    for documents, added, deleted in ((P, 3, 0), (P[:2], 0, 1)):
        counts = index(
            documents, records, stored.as_document_index(), cleanup="full", key_encoder="sha256"
        )
        assert (counts["num_added"], counts["num_deleted"]) == (added, deleted)
    assert sorted(chunk.text for chunk in stored) == ["pump seal", "pump valve"]


def test_a_batch_embeds_its_queries_together():
    embedding = Counting()
    retriever = HybridRRFRetriever.from_documents(P, embedding)
    results = retriever.batch(["seal", "belt"])
    assert embedding.calls[1:] == [["seal", "belt"]]
    assert results == [retriever.invoke("seal"), retriever.invoke("belt")]


def test_a_batch_never_embeds_queries_as_documents_if_that_differs():
    class Instructed(WordEmbeddings):
        def embed_query(self, text):
            return super().embed_query(f"query: {text}")

    retriever = HybridRRFRetriever.from_documents(P, Instructed())
    assert retriever.batch(["seal", "belt"]) == [retriever.invoke("seal"), retriever.invoke("belt")]


def test_a_deep_copy_searches_the_same_index():
    index = HybridIndex(embedding=None)
    legs = [index.legs["lexical"], RankBM25Retriever.from_documents(P)]
    copied = HybridRRFRetriever(legs).model_copy(deep=True)
    index.upsert([{"id": "new", "text": "belt"}])
    assert ids(copied.invoke("belt")) == ["c", "new"]


class Shouting(HybridRRFRetriever):
    def _get_relevant_documents(self, query, *, run_manager):
        found = super()._get_relevant_documents(query, run_manager=run_manager)
        return [Document(d.page_content.upper()) for d in found]


class Searching(HybridRRFRetriever):
    def _get_relevant_documents(self, query, *, run_manager, shout=True):
        return [Document(hit.text.upper()) for hit in self.search(query)]


@pytest.mark.parametrize("kind", [Shouting, Searching])
async def test_a_calls_arguments_reach_through_a_subclass(kind):
    retriever, call = kind(legs()), {"k": 1, "filter": {"team": "blue"}}
    for found in (retriever.invoke("pump", **call), await retriever.ainvoke("pump", **call)):
        assert [document.page_content for document in found] == ["PUMP VALVE"]
    with pytest.raises(TypeError, match="filters"):
        retriever.invoke("pump", filters={"team": "blue"})


@pytest.mark.parametrize(
    "wrap",
    [
        lambda retriever: retriever,
        lambda retriever: retriever.with_config(tags=["x"]),
        lambda retriever: retriever.with_retry(),
        lambda retriever: retriever.bind(k=3),
        lambda retriever: retriever.with_fallbacks([retriever]),
        lambda retriever: retriever.configurable_alternatives(ConfigurableField("which")),
        lambda retriever: retriever.configurable_fields(k=ConfigurableField("k")).with_retry(),
        lambda retriever: retriever.configurable_fields(filter=ConfigurableField("filter")),
    ],
)
async def test_a_bound_filter_is_only_ever_narrowed(hybrid, wrap):
    blue = wrap(hybrid).bind(filter={"team": "blue"})
    for lifting in (None, {}, {"n": {"$ne": 1}}):
        assert ids(blue.invoke("pump", filter=lifting)) == ["b", "c"]
        assert ids(await blue.bind(filter=lifting).ainvoke("pump")) == ["b", "c"]
    assert [ids(found) for found in blue.stream("pump", filter=None)] == [["b", "c"]]
    assert blue.batch(["pump"], filter={"team": "red"}) == [[]]
    assert (
        blue.invoke("pump", {"configurable": {"filter": {"team": "green"}}}, filter={"x": 1}) == []
    )


@pytest.mark.parametrize(
    ("configured", "expected"),
    [
        (None, ["a"]),
        ({}, ["a"]),
        ({"n": {"$ne": 1}}, ["a"]),
        ({"team": {"$ne": "green"}}, ["a"]),
        ({"team": "blue"}, ["b", "c"]),
    ],
)
def test_a_configured_filter_replaces_only_what_it_names(configured, expected):
    retriever = HybridRRFRetriever(legs(), filter={"team": "red"})
    configurable = retriever.configurable_fields(filter=ConfigurableField("filter"))
    assert ids(configurable.invoke("pump", {"configurable": {"filter": configured}})) == expected


def test_several_phrasings_give_each_chunk_once(hybrid):
    llm = FakeListLLM(responses=["pump seal\nfan belt\npump valve"])
    found = MultiQueryRetriever.from_llm(hybrid, llm).invoke("anything")
    assert sorted(ids(found)) == ["a", "b", "c"]
    assert json.loads(json.dumps(found[0].metadata))["rrf_rank"] == 1


async def test_the_tool_takes_its_filter_from_the_runs_context(hybrid):
    class Model(GenericFakeChatModel):
        def bind_tools(self, tools, **options):
            return self

    def agent():
        call = {"id": "1", "name": "search", "args": {"query": "pump", "filter": {"team": "red"}}}
        tool = create_search_tool(hybrid, filter=lambda context: {"team": context["team"]})
        assert list(tool.args) == ["query"]
        return create_agent(
            Model(messages=iter([AIMessage("", tool_calls=[call]), "done"])), [tool]
        )

    question, context = {"messages": "?"}, {"team": "blue"}
    for state in (
        agent().invoke(question, context=context),
        await agent().ainvoke(question, context=context),
    ):
        assert ids(state["messages"][2].artifact) == ["b", "c"]
    with pytest.raises(FilterError, match="context"):
        agent().invoke(question)


def test_a_bound_filter_holds_for_search_too(hybrid):
    assert ids(hybrid.bind(filter={"team": "red"}).search("pump")) == ["a"]
    configurable = hybrid.configurable_fields(k=ConfigurableField("k"))
    with pytest.raises(AttributeError, match="Use invoke"):
        configurable.bind(filter={"team": "red"}).search("pump")


def test_a_subclass_with_a_cache_is_held_to_the_calls_filter():
    cache = {}

    class Caching(HybridRRFRetriever):
        def _get_relevant_documents(self, query, *, run_manager):
            if query not in cache:
                cache[query] = super()._get_relevant_documents(query, run_manager=run_manager)
            return cache[query]

    retriever = Caching(legs())
    assert len(retriever.invoke("pump")) == 3
    assert ids(retriever.bind(filter={"team": "red"}).invoke("pump")) == ["a"]


class Tagged(HybridRRFRetriever):
    label: str = ""


async def test_with_filter_keeps_the_class_the_legs_and_every_setting():
    shared = Tagged(legs(), label="kb", c=9, filter={"n": {"$ne": 1}}, require_filter=["team"])
    mine = {"team": "blue"}
    blue = shared.with_filter(mine)
    mine["team"] = "red"
    assert (type(blue), blue.label, blue.c) == (Tagged, "kb", 9)
    assert blue.plan.legs is shared.plan.legs
    assert ids(blue.invoke("pump")) == ids(await blue.asearch("pump")) == ["b", "c"]
    assert blue.with_filter({"team": "red"}).invoke("pump") == []
    for unfiltered in (shared, shared.with_filter(None)):
        with pytest.raises(FilterError, match="requires"):
            unfiltered.invoke("pump")
    with pytest.raises(FilterError, match="Unknown filter operator"):
        shared.with_filter({"team": {"$is": "red"}})


def test_a_bound_filter_gives_a_retriever_that_no_config_or_dump_widens(tmp_path):
    stored = HybridIndex(tmp_path, None)
    stored.upsert(P)
    red = stored.as_retriever().bind(filter={"team": "red"})
    answer = RunnableLambda(lambda inputs: ids(inputs["context"]))
    assert create_retrieval_chain(red, answer).invoke({"input": "pump"})["answer"] == ["a"]
    configurable = red.configurable_fields(filter=ConfigurableField("filter"))
    assert configurable.invoke("pump", {"configurable": {"filter": {"team": "blue"}}}) == []
    options = {"allowed_objects": [HybridRRFRetriever], "valid_namespaces": ["hybrid_rrf"]}
    assert ids(load(json.loads(json.dumps(dumpd(red))), **options).invoke("pump")) == ["a"]


def test_with_filter_on_a_wrapper_keeps_the_earlier_filter():
    retriever = HybridRRFRetriever([RankBM25Retriever.from_documents(P)])
    by_config = retriever.configurable_fields(k=ConfigurableField(id="k"))
    for wrapper in (retriever.with_config(tags=["x"]), retriever.with_retry(), by_config):
        narrowed = wrapper.with_filter({"team": "red"}).with_filter({"team": {"$exists": True}})
        assert ids(narrowed.invoke("pump")) == ["a"]


def test_a_subclass_that_caches_by_filter_is_told_the_bound_one():
    class CachesCalls(HybridRRFRetriever):
        cache: dict = {}  # noqa: RUF012

        def invoke(self, input, config=None, **kwargs):
            found = super().invoke(input, config, **kwargs)
            return self.cache.setdefault(repr(kwargs.get("filter")), found)

    class CachesSearches(HybridRRFRetriever):
        cache: dict = {}  # noqa: RUF012

        def _get_relevant_documents(self, query, *, run_manager, filter=None):
            found = super()._get_relevant_documents(query, run_manager=run_manager, filter=filter)
            return self.cache.setdefault(repr(filter), found)

    for kind in (CachesCalls, CachesSearches):
        retriever = kind([RankBM25Retriever.from_documents(P)])
        for team, expected in (("red", ["a"]), ("blue", ["b"])):
            assert ids(retriever.bind(filter={"team": team}).invoke("pump")) == expected


def test_refresh_reaches_through_wrappers():
    store = InMemoryVectorStore.from_documents(P, WordEmbeddings())
    retriever = HybridRRFRetriever.from_vector_store(store, max_staleness=float("inf"))
    wrappers = [retriever.with_retry(), retriever.with_fallbacks([retriever]), retriever | list]
    for word, wrapper in zip(["gasket", "hose", "nut"], wrappers, strict=True):
        store.add_texts([word])
        assert not retriever.search(word).legs["lexical"]
        wrapper.refresh()
        assert retriever.search(word).legs["lexical"]
