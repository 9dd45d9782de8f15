import pytest
from llama_index.core import Document, QueryBundle, Settings, StorageContext, VectorStoreIndex
from llama_index.core.evaluation import RetrieverEvaluator
from llama_index.core.instrumentation import get_dispatcher
from llama_index.core.instrumentation.span_handlers import SimpleSpanHandler
from llama_index.core.llms import CompletionResponse, MockLLM
from llama_index.core.node_parser import HierarchicalNodeParser, get_leaf_nodes
from llama_index.core.postprocessor import LLMRerank, LongContextReorder
from llama_index.core.query_engine import RetrieverQueryEngine
from llama_index.core.retrievers import AutoMergingRetriever, QueryFusionRetriever
from llama_index.core.schema import (
    IndexNode,
    MediaResource,
    MetadataMode,
    Node,
    NodeRelationship,
    NodeWithScore,
    RelatedNodeInfo,
    TextNode,
)  # fmt: skip
from llama_index.core.tools import RetrieverTool
from llama_index.retrievers.bm25 import BM25Retriever
from support import P, WordEmbedding, fixed, ids

from hybrid_rrf import NOTICE, HybridIndex
from hybrid_rrf.llama_index import HybridRRFRetriever, KeepNotice, LocalEmbedding

NODES = [TextNode(id_=d.id, text=d.page_content, metadata=d.metadata) for d in P]


class Manual(TextNode):
    edition: int = 1


@pytest.fixture
def hybrid():
    vectors = VectorStoreIndex(NODES, embed_model=WordEmbedding()).as_retriever()
    return HybridRRFRetriever(
        [BM25Retriever.from_defaults(nodes=NODES), vectors], similarity_top_k=2
    )


async def test_the_model_sees_the_notice_alone(hybrid):
    engine = RetrieverQueryEngine.from_args(hybrid, llm=MockLLM())  # it repeats its prompt
    tool = RetrieverTool.from_defaults(hybrid)
    for seen in map(str, (engine.query("seal"), await engine.aquery("seal"), tool.call("seal"))):
        assert NOTICE in seen and "pump seal" in seen
        assert seen.count("rrf_") == seen.count("rrf_notice")


def test_embeddings_see_no_annotation_and_originals_are_unchanged(hybrid):
    for retriever in (hybrid, HybridRRFRetriever([fixed("a")])):
        top = retriever.retrieve("seal")[0]
        assert "rrf_" not in top.node.get_content(MetadataMode.EMBED)
        assert top.score == top.metadata["rrf_score"]
    assert (NODES[0].metadata, NODES[0].excluded_llm_metadata_keys) == ({"team": "red"}, [])


def test_the_annotation_survives_rerankers(hybrid):
    class Chooser(MockLLM):
        def predict(self, prompt, **arguments):
            return "Doc: 2, Relevance: 9"

    for reranker in (LLMRerank(llm=Chooser()), LongContextReorder()):
        top = reranker.postprocess_nodes(hybrid.retrieve("seal"), query_str="seal")[0]
        assert top.metadata["rrf_notice"] == NOTICE
        assert top.metadata["rrf_score"] < 0.3


@pytest.mark.parametrize(
    "node",
    [
        Manual(id_="a", text="pump", edition=3, start_char_idx=5),
        IndexNode(id_="a", text="pump", index_id="other"),
        Node(id_="a", text_resource=MediaResource(text="pump")),
    ],
    ids=lambda node: type(node).__name__,
)
def test_nodes_come_back_whole(node, tmp_path):
    node.relationships[NodeRelationship.SOURCE] = RelatedNodeInfo(node_id="manual")
    HybridIndex(tmp_path, WordEmbedding()).upsert([node])
    [found] = HybridIndex(tmp_path, WordEmbedding()).as_llama_index_retriever().retrieve("pump")
    annotated = {"metadata", "excluded_llm_metadata_keys", "excluded_embed_metadata_keys"}
    assert type(found.node) is type(node)
    assert found.node.model_dump(exclude=annotated) == node.model_dump(exclude=annotated)


def test_a_wrapped_node_keeps_its_class():
    leg = VectorStoreIndex([], embed_model=WordEmbedding()).as_retriever()
    leg._retrieve = lambda bundle: [NodeWithScore(node=Manual(text="pump", edition=3))]
    assert HybridRRFRetriever([leg]).retrieve("pump")[0].node.edition == 3


def test_each_leg_is_a_span(hybrid):
    handlers = get_dispatcher().span_handlers
    handlers.append(handler := SimpleSpanHandler())
    try:
        hybrid.retrieve("seal")
    finally:
        handlers.pop()
    children = [
        s for s in handler.completed_spans if "HybridRRFRetriever._retrieve" in (s.parent_id or "")
    ]
    names = sorted(span.id_.split("-")[0] for span in children)
    assert names == ["BM25Retriever.retrieve", "VectorIndexRetriever.retrieve"]


async def test_retriever_evaluator(hybrid):
    evaluator = RetrieverEvaluator.from_metric_names(["mrr", "hit_rate"], retriever=hybrid)
    result = await evaluator.aevaluate("seal", expected_ids=["a"])
    assert result.metric_vals_dict == {"mrr": 1, "hit_rate": 1}


def test_from_nodes_with_the_real_model():
    nodes = [node.model_copy(update={"excluded_embed_metadata_keys": ["team"]}) for node in NODES]
    retriever = HybridRRFRetriever.from_nodes(
        nodes, LocalEmbedding(), similarity_top_k=1, filters={"team": "blue"}
    )
    assert ids(retriever.retrieve("a strap that drives the ventilator")) == ["c"]


async def test_what_an_index_node_stands_for_is_held_to_the_filter_and_annotated():
    pointers = [
        IndexNode(id_=f"to {node.id_}", text="pump", index_id=node.id_, metadata={"team": "red"})
        for node in NODES
    ]
    retriever = HybridRRFRetriever.from_nodes(
        pointers, None, filters={"team": "red"}, object_map={node.id_: node for node in NODES}
    )
    for [found] in (retriever.retrieve("pump"), await retriever.aretrieve("pump")):
        assert (found.node_id, found.metadata["rrf_notice"]) == ("a", NOTICE)
    assert NODES[0].metadata == {"team": "red"}


def test_auto_merged_parents_keep_the_notice():
    text = " ".join(f"Step {n} is about the pump." for n in range(40))
    parser = HierarchicalNodeParser.from_defaults([512, 64], chunk_overlap=0)
    nodes, storage = (
        parser.get_nodes_from_documents([Document(text=text)]),
        StorageContext.from_defaults(),
    )
    storage.docstore.add_documents(nodes)
    merging = AutoMergingRetriever(
        HybridRRFRetriever.from_nodes(get_leaf_nodes(nodes), None), storage
    )
    engine = RetrieverQueryEngine.from_args(merging, MockLLM(), node_postprocessors=[KeepNotice()])
    response = engine.query("pump")
    assert [node.text for node in response.source_nodes] == [text]
    assert NOTICE in str(response)


def test_texts_that_stand_for_the_query_are_embedded(hybrid):
    bundle = QueryBundle("zebra", custom_embedding_strs=["fan belt", "fan"])
    for retriever in (hybrid, HybridRRFRetriever.from_nodes(NODES, WordEmbedding())):
        assert ids(retriever.retrieve(bundle))[0] == "c"
        assert (
            ids(retriever.retrieve(QueryBundle("zebra", custom_embedding_strs=["seal"])))[0] == "a"
        )


@pytest.mark.parametrize(
    ("chosen", "used"),
    [(None, "MiniLM"), ("words", "words"), ("text-embedding-ada-002", "MiniLM")],
)
def test_from_nodes_uses_the_model_that_the_user_set(monkeypatch, chosen, used):
    monkeypatch.setattr(Settings, "_embed_model", chosen and WordEmbedding(model_name=chosen))
    assert used in HybridRRFRetriever.from_nodes(NODES).retrievers["semantic"].embedder.name


async def test_with_filter(hybrid):
    blue = hybrid.with_filter({"team": "blue"})
    assert (type(blue), blue.similarity_top_k) == (HybridRRFRetriever, 2)
    assert ids(blue.retrieve("pump")) == ids(await blue.aretrieve("pump")) == ["b", "c"]
    assert blue.with_filter({"team": "red"}).retrieve("pump") == []
    assert ids(HybridRRFRetriever([blue, fixed(*P)]).retrieve("pump")) == ["b", "c"]
    assert "a" in ids(hybrid.retrieve("pump"))


async def test_a_subclass_with_a_cache_is_held_to_with_filter(hybrid):
    cache = {}

    class Caching(HybridRRFRetriever):
        def _retrieve(self, bundle):
            return cache.setdefault(bundle.query_str, super()._retrieve(bundle))

    shared = Caching(hybrid.retrievers)
    assert len(shared.retrieve("pump")) == 3
    red = shared.with_filter({"team": "red"})
    assert ids(red.retrieve("pump")) == ids(await red.aretrieve("pump")) == ["a"]


@pytest.mark.parametrize("mode", ["simple", "reciprocal_rerank", "relative_score"])
def test_query_fusion_over_a_hybrid_gives_each_node_once(mode):
    class Phrases(MockLLM):
        def complete(self, *_, **__):
            return CompletionResponse(text="pump part1\npart2 pump")

    nodes = [TextNode(id_=str(n), text=f"pump part{n}") for n in range(4)]
    hybrid = HybridRRFRetriever.from_nodes(nodes, WordEmbedding())
    plain = VectorStoreIndex(nodes, embed_model=WordEmbedding()).as_retriever()
    fusion = QueryFusionRetriever(
        [hybrid, plain], Phrases(), None, mode, 4, num_queries=3, use_async=False
    )
    assert sorted(ids(fusion.retrieve("pump part0"))) == list("0123")
    [node, *_] = hybrid.retrieve("pump")
    assert "rrf_rank" in repr(node.metadata) and "rrf_rank" in node.node.to_dict()["metadata"]
