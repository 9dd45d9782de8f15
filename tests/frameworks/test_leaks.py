"""Every way to give a filter applies it or raises."""

import asyncio
from contextlib import suppress
from functools import partial

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from langchain_classic.chains import create_retrieval_chain
from langchain_classic.retrievers import (
    EnsembleRetriever,
    MergerRetriever,
    SelfQueryRetriever,
)
from langchain_community.query_constructors.chroma import ChromaTranslator
from langchain_community.retrievers import BM25Retriever, TFIDFRetriever
from langchain_community.vectorstores import FAISS
from langchain_core.documents import Document
from langchain_core.load import dumpd
from langchain_core.runnables import ConfigurableField, RunnableLambda
from langchain_core.structured_query import Comparator, Comparison, StructuredQuery
from langchain_core.vectorstores import InMemoryVectorStore
from llama_index.core import VectorStoreIndex
from llama_index.core.llms import MockLLM
from llama_index.core.retrievers import VectorIndexAutoRetriever
from llama_index.core.vector_stores import MetadataFilter, MetadataFilters
from llama_index.core.vector_stores.types import VectorStoreInfo
from store_suite import nodes_of
from support import WordEmbedding, WordEmbeddings, ids, notes, word_vectors

from hybrid_rrf import FilterError, HybridIndex, HybridRRFRetriever, llama_index
from hybrid_rrf.langchain import RankBM25Retriever, create_search_tool

DOCUMENTS = [
    Document(f"pump part{n}", id=f"d{n}", metadata={"team": "ab"[n % 2], "site": "xyz"[n % 3]})
    for n in range(24)
]
A, B, X = {"team": "a"}, {"team": "b"}, {"site": "x"}


def passing(*filters):
    return {d.id for d in DOCUMENTS if all(f.items() <= d.metadata.items() for f in filters)}


def found(results):
    return set(ids(results))


def llama_filters(where):
    return MetadataFilters(filters=[MetadataFilter(key=k, value=v) for k, v in where.items()])


@pytest.fixture
def index():
    index = HybridIndex(None, word_vectors)
    index.upsert(DOCUMENTS)
    return index


def bm25():
    return RankBM25Retriever.from_documents(DOCUMENTS, k=30)


@pytest.mark.parametrize("options", [{}, {"share_filters": False}, {"on_error": "degrade"}])
def test_our_legs_carry_their_retrievers_filter_and_required_keys(index, options):
    for make in (index.as_retriever, index.as_llama_index_retriever):
        shared = make(filter=X, require_filter=["team"])
        for legs in (shared.retrievers, list(shared.retrievers.values())):
            retriever = llama_index.HybridRRFRetriever(legs, 30, A, **options)
            assert found(retriever.retrieve("pump")) == passing(A, X)
            with pytest.raises(FilterError, match="requires a filter on 'team'"):
                llama_index.HybridRRFRetriever(legs, 30, None, **options).retrieve("pump")
        narrowed = HybridRRFRetriever(shared.with_filter(B).retrievers, k=30, **options)
        again = HybridRRFRetriever(narrowed.retrievers, k=30)
        assert found(narrowed.invoke("pump")) == found(again.invoke("pump")) == passing(B, X)


def test_carried_filters_follow_the_retriever_and_do_not_bind_itself(index):
    shared = index.as_retriever(filter=A, k=30)
    assert found(
        HybridRRFRetriever([*shared.retrievers.values(), bm25()], k=30).invoke("pump")
    ) == passing(A)
    listed = HybridRRFRetriever(list(index.legs.values()), filter=A)
    assert found(HybridRRFRetriever(listed.retrievers, k=30).invoke("pump")) == passing(A)
    shared.filter = B
    assert found(shared.invoke("pump")) == passing(B)
    assert found(HybridRRFRetriever(shared.retrievers, k=30).invoke("pump")) == passing(B)
    with pytest.raises(TypeError):  # it would be lost
        shared.retrievers["more"] = bm25()


def test_a_dump_does_not_shed_a_carried_filter(tmp_path):
    shared = HybridIndex(tmp_path, None).as_retriever(filter=A)
    assert str(tmp_path) in str(dumpd(shared))
    assert str(tmp_path) not in str(dumpd(HybridRRFRetriever(shared.retrievers)))


RETRIEVERS = {
    "hybrid": lambda index: index.as_retriever(k=30),
    "bm25": lambda index: bm25(),
    "store": lambda index: index.as_vector_store().as_retriever(k=30),
}
WRAPPERS = {
    "bare": lambda r: r,
    "piped": lambda r: r | list,
    "piped twice": lambda r: (r | list).pipe(list) | list,
    "config, piped": lambda r: r.with_config(tags=["t"]) | list,
    "retry": lambda r: r.with_retry(),
    "piped, retry": lambda r: (r | list).with_retry(),
    "fallbacks": lambda r: (r | list).with_fallbacks([r]),
    "configurable, piped": lambda r: r.configurable_fields(tags=ConfigurableField("tags")) | list,
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
@pytest.mark.parametrize("make", RETRIEVERS.values(), ids=RETRIEVERS)
async def test_a_later_filter_only_narrows(index, make, wrap):
    for bound in (wrap(make(index)).bind(filter=A), wrap(make(index)).with_filter(A)):
        assert found(bound.invoke("pump")) == found(bound.invoke("pump", filter=None)) == passing(A)
        assert not bound.invoke("pump", filter=B)
        for results in (
            bound.bind(filter=X).invoke("pump"),
            await bound.ainvoke("pump", filter=X),
            *bound.batch(["pump"], filter=X),
            *bound.stream("pump", filter=X),
        ):
            assert found(results) == passing(A, X)
    assert found(wrap(make(index)).map().bind(filter=A).invoke(["pump"], filter=X)[0]) == passing(
        A, X
    )


@pytest.mark.parametrize("make", RETRIEVERS.values(), ids=RETRIEVERS)
@pytest.mark.parametrize("name", ["filters", "where"])
async def test_a_filter_under_another_name_is_refused(index, make, name):
    with pytest.raises(TypeError, match=name):
        make(index).invoke("pump", **{name: A})
    with pytest.raises(TypeError, match=name):
        await make(index).ainvoke("pump", **{name: A})


def test_a_vector_stores_retriever_takes_a_filter_either_way(index):
    store = index.as_vector_store()
    for retriever in (
        store.as_retriever(k=30, filter=A),
        store.as_retriever(search_kwargs={"k": 30, "filter": A}),
        index.as_vector_store(filter=A).as_retriever(k=30),
    ):
        assert found(retriever.invoke("pump", filter=X)) == passing(A, X)
        assert found(HybridRRFRetriever([bm25(), retriever], k=30).invoke("pump")) == passing(A)
    with pytest.raises(TypeError, match="filters"):
        store.as_retriever(filters=A).invoke("pump")


def test_a_config_cannot_lift_the_filter_of_a_vector_stores_retriever(index):
    retriever = index.as_vector_store().as_retriever(filter=A)
    retriever = retriever.configurable_fields(search_kwargs=ConfigurableField("search"))
    for given_filter, expected in (({}, passing(A)), (X, passing(A, X)), (B, passing(B))):
        arguments = {"k": 30, "filter": given_filter}
        assert found(retriever.invoke("pump", {"configurable": {"search": arguments}})) == expected
        assert arguments == {"k": 30, "filter": given_filter}


def test_a_vector_stores_own_filter_binds_its_reads_and_deletes(index):
    langchain, llama = index.as_vector_store(filter=A), index.as_llama_index_vector_store(filter=A)
    assert ids(langchain.get_by_ids(["d0", "d1"])) == ids(llama.get_nodes(["d0", "d1"])) == ["d0"]
    assert found(llama.get_nodes(filters=llama_filters(X))) == passing(A, X)
    leg = VectorStoreIndex.from_vector_store(llama, WordEmbedding()).as_retriever()
    assert found(HybridRRFRetriever([bm25(), leg], k=30).invoke("pump")) == passing(A)
    with pytest.raises(FilterError, match="requires"):
        index.as_llama_index_vector_store(require_filter=["team"]).get_nodes()
    for delete in (langchain.delete, llama.delete_nodes):
        with pytest.raises(ValueError, match="needs ids or a filter"):
            delete()
    with pytest.raises(TypeError, match="filter"):
        llama.delete_nodes(["d0"], filter=X)
    llama.delete("d2", filters=llama_filters(X))
    langchain.delete(["d1"])
    assert len(index) == 24
    llama.clear()
    assert found(index) == passing(B)


@pytest.mark.parametrize("shares", [True, False])
@pytest.mark.parametrize("kind", [RankBM25Retriever, BM25Retriever, TFIDFRetriever])
def test_a_filter_that_is_bound_to_a_leg_binds_that_leg_too(kind, shares):
    leg = kind.from_documents(DOCUMENTS)
    for bound in (leg.bind(filter=A), EnsembleRetriever(retrievers=[leg]).bind(filter=A)):
        hits = HybridRRFRetriever([bound], k=30, share_filters=shares).invoke("pump")
        assert [d.metadata["team"] for d in hits] == ["a"] * 12


def test_a_bound_filter_adds_to_the_one_in_search_kwargs():
    store = FAISS.from_documents(DOCUMENTS, WordEmbeddings())
    leg = store.as_retriever(search_kwargs={"filter": A})
    assert found(HybridRRFRetriever([bm25(), leg.bind(filter=X)]).invoke("pump")) == passing(A, X)
    with pytest.raises(FilterError, match="two filters that we cannot join"):
        HybridRRFRetriever([bm25(), leg.bind(filter=lambda metadata: True)])


def test_a_bound_retriever_goes_where_a_retriever_does(index):
    answer = RunnableLambda(lambda given: found(given["context"]))
    for bound in (
        index.as_retriever(k=30).bind(filter=A),
        index.as_retriever().bind(k=30, filter=A),
    ):
        assert create_retrieval_chain(bound, answer).invoke({"input": "pump"})["answer"] == passing(
            A
        )
        assert "part1\n" not in create_search_tool(bound).invoke("pump") + "\n"


def self_query(calls, comparison=Comparison(Comparator.EQ, "team", "a"), **options):  # noqa: B008
    def llm(question):
        calls.append(question)
        return StructuredQuery(query="pump", filter=comparison, limit=None)

    return SelfQueryRetriever(
        vectorstore=FAISS.from_documents(DOCUMENTS, WordEmbeddings()),
        query_constructor=RunnableLambda(llm),
        structured_query_translator=ChromaTranslator(),
        **options,
    )


def test_the_filter_that_an_llm_writes_binds_every_leg():
    calls = []
    retriever = HybridRRFRetriever([bm25(), self_query(calls)], k=30)
    assert found(retriever.invoke("team a's pump")) == passing(A) and len(calls) == 1
    assert found(retriever.invoke("pump", filter=X)) == passing(A, X)
    retriever.retrievers = [bm25(), self_query([], search_kwargs={"filter": X})]
    assert found(retriever.invoke("pump")) == passing(A, X)
    retriever.retrievers = [bm25(), self_query([], None)]
    assert found(retriever.invoke("pump")) == passing()


def test_an_llms_filter_is_never_the_required_one_and_cannot_hide_in_a_wrapper():
    with pytest.raises(FilterError, match="requires"):
        HybridRRFRetriever([bm25(), self_query([])], require_filter=["team"]).invoke("pump")
    with pytest.raises(FilterError, match="an LLM writes it"):
        HybridRRFRetriever([bm25(), self_query([]).with_retry()]).invoke("pump")


def test_llama_indexs_auto_retriever_binds_every_leg():
    class Writer(MockLLM):
        def predict(self, *_, **__):
            return '{"query": "pump", "filters": [{"key": "team", "value": "a"}]}'

    leg = VectorIndexAutoRetriever(
        VectorStoreIndex(nodes_of(DOCUMENTS), embed_model=WordEmbedding()),
        VectorStoreInfo(metadata_info=[], content_info="parts"),
        llm=Writer(),
        extra_filters=llama_filters(X),
    )
    assert found(llama_index.HybridRRFRetriever([bm25(), leg], 30).retrieve("pump")) == passing(
        A, X
    )


def test_a_store_that_looks_into_lists_under_its_own_filter_gets_a_note():
    class IntoLists(InMemoryVectorStore):
        def similarity_search(self, query, k=4, filter=None):
            [wanted] = filter["groups"]["$in"]
            return super().similarity_search(
                query, k, filter=lambda d: wanted in d.metadata["groups"]
            )

    documents = [Document("pump", id=g, metadata={"groups": [g, "all"]}) for g in "ab"]
    store = IntoLists.from_documents(documents, WordEmbeddings())
    leg = store.as_retriever(search_kwargs={"filter": {"groups": {"$in": ["a"]}}})
    [hit] = HybridRRFRetriever([RankBM25Retriever.from_documents(documents), leg]).invoke("pump")
    assert hit.id == "a" and "does not look into lists" in notes(hit)


class OwnFaiss(FAISS):
    """It has no backend."""

    def similarity_search(self, query, k=4, **options):
        return super().similarity_search(query, k, **options)


# Each takes a leg and a filter. Those that use the filter are listed apart.
PLAIN = {
    "config": lambda leg, _: leg.with_config(tags=["t"]),
    "retry": lambda leg, _: leg.with_retry(stop_after_attempt=1),
    "fallbacks": lambda leg, _: leg.with_fallbacks([leg]),
    "k": lambda leg, _: leg.bind(k=3),
    "f | leg": lambda leg, _: RunnableLambda(lambda query, **_: query) | leg,
    "leg | f": lambda leg, _: leg | list,
    "ensemble": lambda leg, _: EnsembleRetriever(retrievers=[leg]),
    "merger": lambda leg, _: MergerRetriever.model_construct(retrievers=[leg]),
    "hybrid": lambda leg, _: HybridRRFRetriever([leg]),
}
FILTERING = {
    "bind": lambda leg, where: leg.bind(filter=where),
    "filtered hybrid": lambda leg, where: HybridRRFRetriever([leg], filter=where),
    "with_filter": lambda leg, where: HybridRRFRetriever([leg]).with_filter(where),
}
some_filter = st.sampled_from([A, X])
steps = st.lists(st.tuples(st.sampled_from([*PLAIN, *FILTERING]), some_filter), max_size=3)


def holds(where, document):
    return where.items() <= document.metadata.items()


def wrapped(leg, steps, filters):
    for name, where in steps:
        # LangChain itself lets a second `bind` replace the first, before we see either.
        if name != "bind" or "filter" not in getattr(leg, "kwargs", ()):
            leg = (PLAIN | FILTERING)[name](leg, where)
            filters += [where] if name in FILTERING else []
    return leg


def test_no_composition_leaks_or_serves_a_deleted_chunk():
    answered = []

    @settings(max_examples=300)
    @given(
        kind=st.sampled_from([FAISS, OwnFaiss, InMemoryVectorStore, HybridIndex]),
        lexical=st.sampled_from([RankBM25Retriever, BM25Retriever]),
        named=st.booleans(),
        around=st.tuples(steps, steps, steps),
        on_store=st.none() | some_filter,
        on_call=st.none() | some_filter,
        is_async=st.booleans(),
    )
    def check(kind, lexical, named, around, on_store, on_call, is_async):
        documents = [d if named else d.model_copy(update={"id": None}) for d in DOCUMENTS]
        if kind is HybridIndex:
            store = HybridIndex(None, word_vectors).as_vector_store()
            store.add_documents(documents)
        else:
            store = kind.from_documents(documents, WordEmbeddings())
        store.delete([d.id for d in store.similarity_search("pump part0", 1)])
        filters = [where for where in (on_store, on_call) if where]
        if kind is InMemoryVectorStore:  # whose filter is a function
            assume("bind" not in dict(around[1]))
            on_store = on_store and partial(holds, on_store)
        vectors = store.as_retriever(search_kwargs={"filter": on_store} if on_store else {})
        with suppress(FilterError):
            legs = [lexical.from_documents(documents), vectors]
            legs = [wrapped(leg, its, filters) for leg, its in zip(legs, around, strict=False)]
            retriever = HybridRRFRetriever([wrapped(HybridRRFRetriever(legs), around[2], filters)])
            ask = retriever.ainvoke if is_async else retriever.invoke
            hits = ask("pump part0", k=30, filter=on_call)
            hits = asyncio.run(hits) if is_async else hits
            allowed = {f"pump part{id_[1:]}" for id_ in passing(*filters) - {"d0"}}
            assert hits and {d.page_content for d in hits} <= allowed
            answered.append(True)

    check()
    assert len(answered) > 150
