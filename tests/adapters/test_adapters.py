"""Every adapter is held to the same rules, on the real retrievers and stores."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import chromadb
import numpy as np
import pytest
from hypothesis import given, settings
from langchain_chroma import Chroma
from langchain_classic.retrievers import (
    ContextualCompressionRetriever,
    EnsembleRetriever,
    MultiQueryRetriever,
    MultiVectorRetriever,
)
from langchain_classic.retrievers.document_compressors import EmbeddingsFilter
from langchain_community.retrievers import BM25Retriever
from langchain_community.vectorstores import FAISS
from langchain_core.documents import Document
from langchain_core.language_models import FakeListLLM
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import ConfigurableField, RunnableBranch, RunnableLambda
from langchain_core.stores import InMemoryStore
from langchain_core.vectorstores import InMemoryVectorStore
from llama_index.core import StorageContext, VectorStoreIndex
from llama_index.core.llms import MockLLM
from llama_index.core.retrievers import (
    QueryFusionRetriever,
    RecursiveRetriever,
    VectorIndexRetriever,
)
from llama_index.core.schema import NodeRelationship, QueryBundle, RelatedNodeInfo, TextNode
from llama_index.core.vector_stores import MetadataFilter, MetadataFilters
from llama_index.retrievers.bm25 import BM25Retriever as LlamaBM25Retriever
from llama_index.vector_stores.chroma import ChromaVectorStore
from rank_bm25 import BM25Okapi, BM25Plus
from support import (
    LISTS,
    QUIET,
    SCALARS,
    Fixed,
    P,
    WordEmbedding,
    WordEmbeddings,
    filters,
    fixed,
    ids,
    new_collection,
    new_name,
    notes,
    varied_documents,
    word_vectors,
)  # fmt: skip

from hybrid_rrf import FilterError, HybridRRFRetriever, LegError, llama_index
from hybrid_rrf.adapters.bm25 import score
from hybrid_rrf.filters.syntax import parse_filter
from hybrid_rrf.langchain import RankBM25Retriever

RED = MetadataFilters(filters=[MetadataFilter(key="team", value="red")])


def nodes(documents):
    return [
        TextNode(
            id_=d.id,
            text=d.page_content,
            metadata=d.metadata,
            excluded_embed_metadata_keys=list(d.metadata),
        )
        for d in documents
    ]


def chroma(documents, **options):
    client = chromadb.EphemeralClient(QUIET)
    store = Chroma.from_documents(
        documents, WordEmbeddings(), client=client, collection_name=new_name()
    )
    return store.as_retriever(**options)


def in_memory(documents, **options):
    return InMemoryVectorStore.from_documents(documents, WordEmbeddings()).as_retriever(**options)


def llama_simple(documents, **options):
    return VectorStoreIndex(nodes(documents), embed_model=WordEmbedding()).as_retriever(**options)


def llama_chroma(documents, **options):
    store = ChromaVectorStore(new_collection())
    store.flat_metadata = False  # lets lists through
    storage = StorageContext.from_defaults(vector_store=store)
    index = VectorStoreIndex(nodes(documents), storage_context=storage, embed_model=WordEmbedding())
    return index.as_retriever(**options)


def llama_bm25(documents, **options):
    return LlamaBM25Retriever.from_defaults(nodes=nodes(documents), **options)


LEXICAL = {
    "rank_bm25": RankBM25Retriever.from_documents,
    "community_bm25": BM25Retriever.from_documents,
    "llama_bm25": llama_bm25,
}
ADAPTERS = LEXICAL | {
    "chroma": chroma,
    "chroma_mmr": lambda documents: chroma(documents, search_type="mmr"),
    "in_memory": in_memory,
    "in_memory_mmr": lambda documents: in_memory(documents, search_type="mmr"),
    "llama_simple": llama_simple,
    "llama_chroma": llama_chroma,
    "llama_chroma_indirect": lambda documents: llama_chroma(
        documents, vector_store_kwargs={"where_document": None}
    ),
    "nested": lambda documents: HybridRRFRetriever(retrievers=[in_memory(documents)]),
    "nested_llama": lambda documents: llama_index.HybridRRFRetriever([llama_simple(documents)]),
}
VARIED = varied_documents(SCALARS + LISTS)
every_adapter = pytest.mark.parametrize("adapter", ADAPTERS)


@cache
def varied_leg(adapter):
    return ADAPTERS[adapter](VARIED)


def hybrid(*legs, **settings):
    return HybridRRFRetriever(retrievers=list(legs), **settings)


@every_adapter
@settings(max_examples=80)
@given(where=filters)
def test_a_leg_returns_exactly_what_the_evaluator_allows(adapter, where):
    parsed = parse_filter(where)
    eligible = {d.id for d in VARIED if parsed is None or parsed.matches(d.metadata)}
    leg = varied_leg(adapter)
    assert set(ids(hybrid(leg, k=100).search("pump", filter=where))) == eligible
    shallow = hybrid(leg, k=3, depth=3).search("pump", filter=where)
    assert len(shallow.pool) == min(3, len(eligible))
    assert not shallow.notes or adapter.endswith(("mmr", "indirect"))


@every_adapter
@settings(max_examples=10)
@given(where=filters)
def test_the_order_of_legs_never_matters(adapter, where):
    legs = {"x": varied_leg(adapter), "y": varied_leg("in_memory"), "z": varied_leg("llama_bm25")}
    forwards, backwards = (
        HybridRRFRetriever(retrievers=dict(order), c=2).search("pump part7", filter=where)
        for order in (legs.items(), reversed(legs.items()))
    )
    assert forwards == backwards
    for hit in forwards:
        ranks = [listed.index(hit.id) + 1 for listed in forwards.legs.values() if hit.id in listed]
        assert hit.score == pytest.approx(sum(1 / (2 + rank) for rank in ranks))


@every_adapter
def test_small_corpus(adapter):
    retriever = hybrid(ADAPTERS[adapter](P), RankBM25Retriever.from_documents(P), k=3)
    assert ids(retriever.invoke("pump", filter={"team": "red"})) == ["a"]
    assert retriever.invoke("pump", filter={"team": "green"}) == []
    assert len(retriever.invoke("pump", k=50)) == (2 if adapter in LEXICAL else 3)


@every_adapter
def test_the_filter_comes_before_the_cut(adapter):
    crowd = [
        Document(f"pump pump part{n}", id=f"n{n}", metadata={"day": "2020"}) for n in range(499)
    ]
    wanted = Document("pump fan belt hose oil", id="wanted", metadata={"day": "2024"})
    retriever = hybrid(ADAPTERS[adapter]([*crowd, wanted]), depth=20)
    for where in ({"day": "2024"}, {"day": {"$gt": "2023"}}):
        assert ids(retriever.invoke("pump", filter=where)) == ["wanted"]


def test_an_eligible_chunk_that_chromas_graph_cannot_reach_is_found():
    crowd = [Document("pump", id=f"n{n}") for n in range(499)]
    leg = chroma([*crowd, Document("fan", id="wanted", metadata={"day": "2024"})])
    assert ids(hybrid(leg, depth=20).invoke("pump", filter={"day": {"$gt": "2023"}})) == ["wanted"]


@every_adapter
def test_many_threads_with_different_filters_leave_the_leg_as_it_was(adapter):
    leg = ADAPTERS[adapter](P)
    before = {
        name: copy.copy(value)
        for name, value in vars(leg).items()
        if isinstance(value, int | dict | list | None)
    }
    retriever, teams = hybrid(leg), ["red", "blue"] * 20
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda team: retriever.invoke("pump", filter={"team": team}), teams)
    assert [{d.metadata["team"] for d in result} for result in results] == [{t} for t in teams]
    assert {name: vars(leg)[name] for name in before} == before
    assert P[0].metadata == {"team": "red"}


@pytest.mark.parametrize("adapter", LEXICAL)
def test_a_chunk_that_shares_no_term_is_not_a_hit(adapter):
    assert hybrid(LEXICAL[adapter](P)).invoke("zebra") == []


def test_empty_corpora():
    empty = Chroma(new_name(), WordEmbeddings(), client=chromadb.EphemeralClient(QUIET))
    legs = (
        RankBM25Retriever.from_documents([]),
        empty.as_retriever(),
        in_memory([]),
        llama_simple([]),
    )
    assert hybrid(*legs).invoke("pump", filter={"team": "red"}) == []


class Holder(BaseRetriever):
    _inner: object

    def __init__(self, inner):
        super().__init__()
        self._inner = inner

    def _get_relevant_documents(self, query, *, run_manager):
        return self._inner.invoke(query)


def red_chroma():
    return chroma(P, search_kwargs={"filter": {"team": "red"}})


FILTERED_LEGS = {
    "chroma": red_chroma,
    "bound": lambda: chroma(P).bind(filter={"team": "red"}),
    "llama_simple": lambda: llama_simple(P, filters=RED),
    "llama_chroma": lambda: llama_chroma(P, filters=RED),
    "llama_where": lambda: llama_chroma(P, vector_store_kwargs={"where": {"team": "red"}}),
    "nested": lambda: hybrid(in_memory(P), filter={"team": "red"}),
    "inside_another": lambda: EnsembleRetriever(retrievers=[red_chroma()]),
    "retried": lambda: red_chroma().with_retry(),
    "with_fallbacks": lambda: red_chroma().with_fallbacks([red_chroma()]),
    "in_a_chain": lambda: str.lower | red_chroma() | list,
    "bound_nested": lambda: hybrid(chroma(P)).bind(filter={"team": "red"}),
    "bound_configurable": lambda: (
        chroma(P)
        .configurable_fields(search_kwargs=ConfigurableField("s"))
        .bind(filter={"team": "red"})
    ),
    "in_a_branch": lambda: RunnableBranch((bool, red_chroma()), red_chroma()),
    "in_a_private_attribute": lambda: Holder(red_chroma()),
    "recursive": lambda: RecursiveRetriever("v", {"v": llama_simple(P, filters=RED)}),
}


@pytest.mark.parametrize("kind", FILTERED_LEGS)
def test_a_filter_on_one_leg_binds_every_leg(kind):
    legs = FILTERED_LEGS[kind](), RankBM25Retriever.from_documents(P)
    assert ids(hybrid(*legs).invoke("pump")) == ["a"]
    assert hybrid(*legs).invoke("pump", filter={"team": "blue"}) == []
    apart = hybrid(*legs, share_filters=False)
    assert list(apart.search("pump").legs.values()) == [["a"], ["a", "b"]]
    assert list(apart.search("pump", filter={"team": "blue"}).legs.values()) == [[], ["b"]]


def test_a_filter_that_is_set_later_or_by_config_binds_too():
    leg = chroma(P)
    retriever = hybrid(leg, RankBM25Retriever.from_documents(P))
    leg.search_kwargs["filter"] = {"team": "red"}
    assert ids(retriever.invoke("pump")) == ["a"]

    configurable = chroma(P).configurable_fields(search_kwargs=ConfigurableField("search"))
    retriever = hybrid(configurable, RankBM25Retriever.from_documents(P))
    config = {"configurable": {"search": {"filter": {"team": "red"}}}}
    assert ids(retriever.invoke("pump", config)) == ["a"]
    assert ids((hybrid(retriever) | list).invoke("pump", config)) == ["a"]
    assert len(retriever.invoke("pump")) == 3


def test_different_filters_are_an_error():
    blue = chroma(P, search_kwargs={"filter": {"team": "blue"}})
    with pytest.raises(FilterError, match=r"different filters.*share_filters=False"):
        hybrid(blue, llama_simple(P, filters=RED))


@pytest.mark.parametrize(
    "leg",
    [
        lambda: in_memory(P, search_kwargs={"filter": lambda d: d.id == "a"}),
        lambda: chroma(P, search_kwargs={"where_document": {"$contains": "seal"}}),
        lambda: chroma(P, search_kwargs={"ids": ["a"]}),
        lambda: hybrid(chroma(P, search_kwargs={"where_document": {"$contains": "seal"}})),
        lambda: VectorIndexRetriever(llama_simple(P)._index, node_ids=["a"]),
        lambda: VectorIndexRetriever(llama_chroma(P)._index, node_ids=["a"]),
    ],
)
@pytest.mark.parametrize("named", [True, False])
def test_a_store_says_which_of_the_other_legs_hits_pass_its_own_filter(leg, named):
    documents = P if named else [Document(d.page_content, metadata=d.metadata) for d in P]
    [hit] = hybrid(leg(), RankBM25Retriever.from_documents(documents)).search("pump")
    assert (hit.id, len(hit.metadata["rrf_legs"])) == ("a", 2)


@pytest.mark.parametrize("leg", [lambda: llama_bm25(P, filters=RED)])
def test_a_filter_that_cannot_be_shared_is_an_error(leg):
    with pytest.raises(FilterError, match="cannot be applied to the other legs"):
        hybrid(leg(), fixed(*P))
    assert ids(hybrid(leg(), fixed(), share_filters=False).invoke("pump")) == ["a"]


def test_different_filters_inside_a_leg_are_not_anded():
    both = EnsembleRetriever(retrievers=[red_chroma(), chroma(P).bind(filter={"team": "blue"})])
    assert len(hybrid(both).invoke("pump")) == 3
    with pytest.raises(FilterError, match="inside it carry different filters"):
        hybrid(both, fixed(*P))


def test_a_filter_on_a_fallback_alone_is_not_put_on_the_first_choice():
    leg = chroma(P).with_fallbacks([red_chroma()])
    assert len(hybrid(leg).invoke("pump")) == 3
    assert ids(hybrid(leg, fixed(*P), filter={"team": "red"}).invoke("pump")) == ["a"]


def test_a_retriever_that_is_swapped_in_later_binds_too():
    inner = EnsembleRetriever(retrievers=[chroma(P)])
    retriever = hybrid(inner, fixed(*P))
    inner.retrievers = [red_chroma()]
    assert ids(retriever.invoke("pump")) == ["a"]


def test_a_filter_on_summaries_is_not_put_on_their_documents():
    parents = InMemoryStore()
    parents.mset([(document.id, document) for document in P])
    summaries = [Document("pump", metadata={"doc_id": "a", "kind": "summary"})]
    leg = MultiVectorRetriever(
        vectorstore=chroma(summaries).vectorstore,
        docstore=parents,
        search_kwargs={"filter": {"kind": "summary"}},
    )
    assert ids(hybrid(leg).invoke("pump")) == ["a"]


def test_a_chroma_legs_own_filter_may_use_our_operators():
    leg = chroma(P, search_kwargs={"filter": {"team": {"$gt": "blue"}}})
    assert ids(hybrid(leg).invoke("pump")) == ["a"]


def test_the_same_filters_on_both_llama_index_legs():
    assert ids(hybrid(llama_bm25(P, filters=RED), llama_chroma(P, filters=RED)).invoke("pump")) == [
        "a"
    ]


@pytest.mark.parametrize("make", [llama_simple, llama_chroma, llama_bm25])
def test_a_key_that_llama_index_writes_over_is_still_the_users(make):
    documents = [Document("pump", id=id_, metadata={"doc_id": id_}) for id_ in "ab"]
    assert ids(hybrid(make(documents)).invoke("pump", filter={"doc_id": "b"})) == ["b"]


def test_a_filter_can_name_a_nodes_source_document():
    links = {NodeRelationship.SOURCE: RelatedNodeInfo(node_id="manual")}
    both = [TextNode(id_="a", text="pump", relationships=links), TextNode(id_="b", text="pump")]
    leg = VectorStoreIndex(both, embed_model=WordEmbedding()).as_retriever()
    assert ids(hybrid(leg).invoke("pump", filter={"ref_doc_id": "manual"})) == ["a"]


def test_the_tutorial_set_up_without_ids_pairs_up():
    bare = [Document(d.page_content, metadata=d.metadata) for d in P]
    top = hybrid(BM25Retriever.from_documents(bare), chroma(bare)).invoke("pump seal")
    assert [len(d.metadata["rrf_legs"]) for d in top] == [2, 2, 1]


@pytest.mark.parametrize("adapter", ["chroma", "in_memory", "llama_simple", "llama_chroma"])
def test_depth_minimum_score_and_a_given_embedding(adapter):
    legs = {"lexical": RankBM25Retriever.from_documents(P), "semantic": ADAPTERS[adapter](P)}
    retriever = llama_index.HybridRRFRetriever(
        legs, 1, depth={"semantic": 2}, min_score={"semantic": 0.9}
    )
    assert retriever.retrieve("zebra") == []
    assert ids(
        retriever.retrieve(QueryBundle("zebra", embedding=word_vectors(["fan belt"])[0]))
    ) == ["c"]
    retriever.min_score = None
    assert len(retriever.search("zebra").pool) == 2


def test_one_legs_embedding_does_not_reach_another():
    bundle = QueryBundle("pump")
    llama_index.HybridRRFRetriever([llama_simple(P)]).retrieve(bundle)
    assert bundle.embedding is None


class Limited(Fixed):
    k: int = 2
    most: int = 10_000

    def _get_relevant_documents(self, query, *, run_manager):
        if self.k > self.most:
            raise ValueError("k is too large")
        return self.documents[: self.k]


def test_an_unknown_retriever_is_asked_for_more():
    documents = [Document("x", id=str(n), metadata={"n": n}) for n in range(500)]
    leg = Limited(documents=documents)
    assert len(hybrid(leg).search("q").pool) == 100
    [last] = hybrid(leg, depth=20).invoke("q", filter={"n": 499})
    assert "filtered afterwards" in notes(last)
    assert leg.k == 2
    assert ids(hybrid(Limited(documents=documents, most=100)).invoke("q", filter={"n": 99})) == [
        "99"
    ]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda documents: chroma(documents).with_retry(),
        lambda documents: BM25Retriever.from_documents(documents) | list,
        lambda documents: MultiQueryRetriever.from_llm(
            in_memory(documents), FakeListLLM(responses=["pump"])
        ),
        lambda documents: EnsembleRetriever(retrievers=[in_memory(documents)]),
        lambda documents: QueryFusionRetriever(
            [llama_bm25(documents)], MockLLM(), num_queries=1, use_async=False
        ),
    ],
)
def test_depth_reaches_a_retriever_inside_another(wrap):
    leg = wrap([Document(f"pump part{n}", id=str(n)) for n in range(30)])
    assert [len(hybrid(leg, depth=depth).search("pump").pool) for depth in (20, 100)] == [20, 30]


def test_a_compressor_is_not_given_more_to_read():
    inner = in_memory(P, search_kwargs={"k": 1})
    compressor = EmbeddingsFilter(embeddings=WordEmbeddings())
    leg = ContextualCompressionRetriever(base_retriever=inner, base_compressor=compressor)
    assert len(hybrid(leg).invoke("pump")) == 1


def test_faiss_filters_more_than_its_default_of_twenty():
    documents = [Document(f"pump part{n}", id=str(n), metadata={"n": n % 2}) for n in range(80)]
    store = FAISS.from_documents(documents, WordEmbeddings())
    leg = store.as_retriever(search_kwargs={"filter": {"n": 0}})
    assert len(hybrid(leg).search("pump").pool) == 40


def test_a_wrapped_bm25_is_not_padded():
    assert hybrid(BM25Retriever.from_documents(P).with_retry()).invoke("zebra") == []


def test_a_retriever_that_holds_itself():
    leg = fixed(*P)
    vars(leg)["parent"] = EnsembleRetriever(retrievers=[leg])
    assert ids(hybrid(leg).invoke("pump")) == ["a", "b", "c"]


def test_a_runnable_that_returns_no_list_is_an_error():
    with pytest.raises(LegError, match="a str, not a list"):
        hybrid(RunnableLambda(str.upper)).invoke("pump")


def test_hits_without_ids_pair_through_a_nested_retriever():
    bare = [Document(d.page_content, metadata=d.metadata) for d in P]
    top = hybrid(hybrid(BM25Retriever.from_documents(bare)), chroma(bare)).invoke("pump seal")
    assert [len(d.metadata["rrf_legs"]) for d in top] == [2, 2, 1]


def test_a_subclass_that_hides_chunks_is_not_bypassed():
    class Guarded(BM25Retriever):
        def _get_relevant_documents(self, query, *, run_manager):
            return [
                d
                for d in super()._get_relevant_documents(query, run_manager=run_manager)
                if d.id == "b"
            ]

    class GuardedStore(InMemoryVectorStore):
        def similarity_search(self, query, k=4, **options):
            return [d for d in super().similarity_search(query, k, **options) if d.id == "b"]

    store = GuardedStore.from_documents(P, WordEmbeddings())
    assert ids(hybrid(Guarded.from_documents(P), store.as_retriever()).invoke("pump")) == ["b"]


@pytest.mark.parametrize("kind", [BM25Okapi, BM25Plus])
def test_scores_equal_rank_bm25s_own(kind):
    pick = random.Random(0)
    corpus = [pick.choices("aaaabbbcdefgh", k=pick.randrange(12)) for _ in range(200)]
    vectorizer = kind(corpus, k1=1.1, b=0.6)
    for _ in range(30):
        query = pick.choices("abcdhz", k=pick.randrange(5))
        scores, matched = score(vectorizer, query)
        assert np.array_equal(scores, vectorizer.get_scores(query))
        assert matched.tolist() == [not set(query).isdisjoint(words) for words in corpus]
