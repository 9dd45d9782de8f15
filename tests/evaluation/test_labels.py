import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.documents import Document
from llama_index.core import SimpleDirectoryReader, VectorStoreIndex
from llama_index.core.node_parser import SentenceSplitter
from pydantic import BaseModel
from support import WordEmbedding, fixed

from hybrid_rrf import HybridIndex, HybridRRFRetriever, evaluate, llama_index
from hybrid_rrf.evaluation.queries import comparable, held_by, load_queries

SEAL = "Replace the seal of the pump every two years."
BELT = "Tighten the belt of the fan when it squeals."


def index_of(*texts, sources=()):
    index = HybridIndex(embedding=None)
    metadata = [{"source": source} for source in sources] or [{}] * len(texts)
    index.upsert(
        {"id": f"c{n}", "text": text, "metadata": metadata[n]} for n, text in enumerate(texts)
    )
    return index


def outcome(retriever, query="pump seal", k=10, **labels):
    report = evaluate(retriever, [{"query": query, **labels}], k)
    return report.scores["all"]["fused"]["ndcg"], [miss.reason for miss in report.misses]


@pytest.mark.parametrize(
    ("chunk", "passage", "found"),
    [
        ("Intro. **REPLACE** the seal of the\npump every two years! More.", SEAL, True),
        ("Clean the con-\ndenser's ﬁlter.", "clean the condenser’s filter", True),
        ("先停机。更换水泵的密封垫片。", "更换水泵的密封垫片", True),
        ("Intro. Replace the seal of the pump", SEAL, True),
        ("two years. More text follows here.", SEAL, False),
        (SEAL, f"{BELT} {SEAL} {BELT}", True),
        ("the pump", f"{BELT} {SEAL} {BELT}", False),
        (
            "Hold the button for ten seconds to reset the T-9.",
            "ten seconds to reset the AX-3",
            False,
        ),
        ("", SEAL, False),
    ],
)
def test_which_chunks_hold_a_passage(chunk, passage, found):
    assert bool(held_by(chunk, {"p": comparable(passage)})) == found


@given(st.integers(0, 250), st.integers(1, 150), st.integers(12, 200))
def test_a_passage_survives_any_chunking(start, length, size):
    words = [f"w{n}x" for n in range(400)]
    chunks = [" ".join(words[at : at + size]) for at in range(0, 400, size)]
    passage = comparable(" ".join(words[start : start + length]))
    found = {at for at, chunk in enumerate(chunks) if held_by(chunk, {"p": passage})}
    assert found and found <= set(range(start // size, (start + length - 1) // size + 1))


def test_passages_as_labels():
    index = index_of(f"Pumps. {SEAL} Oil it too.", BELT, "pump seal")
    assert outcome(index, passages=[SEAL]) == (pytest.approx(0.6309, abs=1e-4), [])
    assert outcome(index, passages=[SEAL], k=1) == (0, ["below_k"])
    assert outcome(index, passages=[BELT]) == (0, ["not_returned"])
    assert outcome(index, passages=["Nobody wrote this."]) == (0, ["not_in_corpus"])


@pytest.mark.parametrize("more", [{}, {"relevant": ["c0"]}, {"relevant": ["a.md"]}])
def test_a_chunk_that_holds_every_label_is_a_perfect_answer(more):
    index = index_of(f"{SEAL} {BELT}", sources=["a.md"])
    assert outcome(index, k=1, passages=[SEAL, BELT], **more) == (1, [])


def test_overlapping_chunks_earn_a_passage_once():
    retriever = HybridRRFRetriever(
        retrievers=[fixed(Document(SEAL, id="a"), Document(SEAL, id="b"), Document(BELT, id="c"))]
    )
    report = evaluate(retriever, [{"query": "q", "passages": [SEAL, BELT]}], k=2)
    assert report.scores["all"]["fused"]["recall"] == 0.5
    assert report.misses[0].ranks["fused"] == 3


def test_file_names():
    index = index_of(SEAL, BELT, BELT, sources=["/kb/en/faq.md", "/kb/de/faq.md", r"C:\kb\fan.md"])
    assert outcome(index, relevant=["en/faq.md"]) == (1, [])
    assert outcome(index, relevant=["fan.md"]) == (0, ["not_returned"])
    assert outcome(index, relevant=["aq.md"]) == (0, ["not_in_corpus"])
    assert outcome(index, relevant=["faq.md"]) == (0, ["ambiguous"])
    report = evaluate(index, [{"query": "pump", "relevant": ["faq.md"]}])
    assert "name of several files" in report.findings[0]


def test_a_whole_source_wins_over_a_file_name():
    index = index_of(SEAL, BELT, sources=["sub/README.md", "README.md"])
    assert outcome(index, relevant=["README.md"]) == (0, ["not_returned"])


@pytest.fixture
def load_nodes(tmp_path):
    (tmp_path / "kb").mkdir()
    (tmp_path / "kb" / "stale-cache.md").write_text(" ".join(f"Cache step {n}." for n in range(99)))
    (tmp_path / "kb" / "fan.md").write_text(BELT)
    return lambda size: SentenceSplitter(chunk_size=size, chunk_overlap=0).get_nodes_from_documents(
        SimpleDirectoryReader(tmp_path / "kb").load_data()
    )


def over(nodes):
    vectors = VectorStoreIndex(nodes, embed_model=WordEmbedding())
    return llama_index.HybridRRFRetriever(retrievers=[vectors.as_retriever()])


def test_a_file_name_for_a_directory_readers_node(load_nodes):
    assert outcome(over(load_nodes(1024)), "Cache step", relevant=["stale-cache.md"]) == (1, [])


# llama-index-core 0.14.10 has these two classes, and later versions have dropped them.
class EmbeddingQAFinetuneDataset(BaseModel):
    queries: dict
    corpus: dict
    relevant_docs: dict
    mode: str = "text"


class BaseExample(BaseModel):
    """The dataset declares this class, so its `model_dump` leaves out every field."""


class LabelledRagDataExample(BaseExample):
    query: str
    query_by: dict | None = None
    reference_contexts: list | None = None
    reference_answer: str = ""


class LabelledRagDataset(BaseModel):
    examples: list[BaseExample]


def test_llama_index_question_sets_outlive_their_nodes(load_nodes, tmp_path):
    nodes = load_nodes(1024)
    [node] = [node for node in nodes if "Cache" in node.text]
    pairs = EmbeddingQAFinetuneDataset(
        queries={"q": "Cache step"},
        corpus={node.node_id: node.text for node in nodes},
        relevant_docs={"q": [node.node_id]},
    )
    example = LabelledRagDataExample(query="Cache step", reference_contexts=[node.text])
    rag = LabelledRagDataset(examples=[example])
    for retriever in over(nodes), over(load_nodes(160)):
        for dataset in pairs, rag:
            (tmp_path / "set.json").write_text(dataset.model_dump_json(serialize_as_any=True))
            for given_as in dataset, tmp_path / "set.json":
                assert evaluate(retriever, given_as).scores["all"]["fused"]["ndcg"] == 1


def test_passages_in_a_spreadsheet(tmp_path):
    rows = 'question,passage,source\npump,"Oil it; twice, gently",a.md\n'
    rows += 'fan,"[""Belt"", ""Ü""]",b.md\n'
    (tmp_path / "q.csv").write_bytes(rows.encode("cp1252"))
    assert [list(query.relevant) for query in load_queries(tmp_path / "q.csv")] == [
        ["Oil it; twice, gently"],
        ["Belt", "Ü"],
    ]


@pytest.mark.parametrize(
    ("queries", "message"),
    [
        ([{"query": "q", "passages": ["..."]}], "no letter or digit"),
        ({"queries": {"1": "q"}, "responses": {}}, "No labels are under"),
    ],
)
def test_labels_that_cannot_match_are_refused(queries, message):
    with pytest.raises(ValueError, match=message):
        load_queries(queries)


def test_the_page_says_what_was_measured_and_what_came_instead(tmp_path, load_nodes):
    index = HybridIndex(tmp_path / "manuals")
    index.upsert([{"id": "a", "text": SEAL, "metadata": {"source": "pumps.pdf", "page": 3}}])
    report = evaluate(index, [{"query": "seal", "passages": [BELT]}])
    report.save_html(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    for shown in ("manuals, 1 chunks", "all-MiniLM-L6-v2", report.about["date"], BELT):
        assert shown in page
    assert f"a, pumps.pdf, page 3</small><br>{SEAL}" in page.partition("returned instead")[2]
    about = evaluate(over(load_nodes(1024)), [{"query": "fan", "passages": [BELT]}]).about
    assert about["corpus"] == "SimpleVectorStore" and "WordEmbedding" in about["model"]
