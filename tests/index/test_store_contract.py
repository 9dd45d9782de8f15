"""What every store must do."""

from datetime import UTC, datetime, time
from pathlib import Path
from uuid import UUID

import pytest
from hypothesis import given, settings
from langchain_core.documents import Document
from llama_index.core.schema import NodeRelationship, RelatedNodeInfo, TextNode
from support import (
    LISTS,
    NESTED,
    SCALARS,
    Counting,
    P,
    filters,
    ids,
    varied_documents,
    word_vectors,
)  # fmt: skip

from hybrid_rrf import HybridIndex, HybridRRFRetriever
from hybrid_rrf.filters.syntax import parse_filter


@pytest.fixture
def index(open_index):
    index = open_index(word_vectors)
    index.upsert(P)
    return index


def contents(index):
    return {chunk.id: (chunk.text, chunk.metadata) for chunk in index}


def test_an_empty_store(open_index):
    index = open_index(word_vectors)
    assert (len(index), index.search("pump"), index.delete(["a"]), index.upsert([])) == (
        0,
        [],
        0,
        [],
    )


def test_both_legs_search_everything_under_one_filter(index):
    assert index.search("seal").legs["lexical"] == ["a"]
    assert index.search("pump seal", k=50).legs == {
        "lexical": ["a", "b"],
        "semantic": ["a", "b", "c"],
    }
    assert index.search("pump", filter={"team": "red"}).legs == {
        "lexical": ["a"],
        "semantic": ["a"],
    }
    assert index.search("pump", filter={"team": "green"}) == []
    assert index.search("pump seal")[0].metadata["rrf_legs"]["semantic"]["score"] == pytest.approx(
        1, abs=1e-5
    )


@pytest.mark.parametrize("query", ["zebra", "blue", "", "*", 'team:"blue" OR (', "%' OR 1=1 --"])
def test_only_shared_terms_match_and_a_query_is_never_syntax(index, query):
    assert index.search(query).legs["lexical"] == []


def test_the_legs_never_drift_apart(index):
    assert index.delete(["a", "unknown"]) == 1
    index.upsert([Document("oil filter", id="b", metadata={"shelf": 2})])
    assert contents(index) == {
        "b": ("oil filter", {"shelf": 2}),
        "c": ("fan belt", {"team": "blue"}),
    }
    assert index.search("pump seal valve").legs["lexical"] == []
    assert index.search("oil filter").legs == {"lexical": ["b"], "semantic": ["b", "c"]}
    assert len(index) == 2


def test_delete_by_filter(index):
    assert index.delete(["a", "b"], filter={"team": "blue"}) == 1
    assert index.delete(filter={"team": {"$gt": "green"}}) == 1
    for arguments in ({}, {"filter": {}}):
        with pytest.raises(ValueError, match=r"all|every"):
            index.delete(**arguments)
    assert index.delete([]) == 0
    assert ids(index) == ["c"]


def test_replacing_a_source_embeds_only_new_text(open_index):
    def page(source, *texts):
        return [
            {"text": text, "metadata": {"source": source, "start_index": n}}
            for n, text in enumerate(texts)
        ]

    index = open_index(embedding := Counting())
    first = index.upsert(page("m", "one", "two") + page("n", "other"))
    assert index.upsert(iter(page("m", "one", "two"))) == first[:2]
    index.upsert(page("m", "two", "three"), replace_sources=True)
    assert embedding.calls == [["one", "two", "other"], ["three"]]
    assert sorted(chunk.text for chunk in index) == ["other", "three", "two"]
    index.upsert([], replace={"source": "m"})
    assert [chunk.text for chunk in index] == ["other"]


def test_given_vectors_empty_text_and_odd_ids(open_index):
    index, odd = open_index(embedding := Counting()), "é/#? " * 200
    index.upsert([{"id": odd, "text": "", "vector": word_vectors(["pump"])[0]}])
    assert embedding.calls == []
    assert [(hit.id, hit.text) for hit in index.search("pump")] == [(odd, "")]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"id": "x", "text": "t", "vector": [1, 2]}, "dimensions"),
        ({"id": "x", "text": "t", "vector": [float("nan")] * 32}, "NaN"),
        ({"id": "a", "text": "different"}, "Two different chunks"),
        ({"id": "x", "text": None}, "not a string"),
        ({"id": "x", "text": "t", "team": "red"}, "inside 'metadata'"),
        ({"id": "x", "text": "t", "metadata": {"seen": {1, 2}}}, "'seen' holds a set"),
    ],
)
def test_bad_input_changes_nothing(index, bad, message):
    before = contents(index)
    with pytest.raises(ValueError, match=message):
        index.upsert([{"id": "a", "text": "new"}, bad], replace={"team": "blue"})
    assert contents(index) == before


def test_vectors_of_another_size_are_refused(index):
    with pytest.raises(ValueError, match=r"2 dimensions.*32"):
        index.upsert([{"id": "a", "text": "new", "vector": [1, 2]}])
    assert index.get(["a"])[0].text == "pump seal"


def test_a_failing_embedder_changes_nothing(open_index):
    def flaky(texts):
        if "text 299" in texts:
            raise ConnectionError
        return word_vectors(texts)

    index = open_index(flaky)
    index.upsert(P)
    with pytest.raises(ConnectionError):
        index.upsert((f"text {n}" for n in range(300)), replace={"team": "red"})
    assert sorted(ids(index)) == ["a", "b", "c"]


def test_nodes_come_back_whole(open_index):
    links = {NodeRelationship.SOURCE: RelatedNodeInfo(node_id="manual")}
    node = TextNode(text="pump", metadata={"team": "red"}, relationships=links, start_char_idx=4)
    index = open_index(word_vectors)
    index.upsert([node])
    [found] = index.as_llama_index_retriever(filters={"ref_doc_id": "manual"}).retrieve("pump")
    assert (found.node_id, found.node.relationships, found.node.start_char_idx) == (
        node.node_id,
        links,
        4,
    )
    assert {key for key in found.metadata if not key.startswith("rrf_")} == {"team"}


def test_analysis_is_the_same_everywhere(open_index):
    index = open_index(word_vectors)
    index.upsert(
        {"id": text, "text": text} for text in ("更换水泵密封圈", "readFile", "C++", "насосы", "C")
    )
    for query, found in (
        ("水泵", "更换水泵密封圈"),
        ("files", "readFile"),
        ("c++", "C++"),
        ("насос", "насосы"),
    ):
        assert index.search(query).legs["lexical"] == [found]


def test_each_leg_works_in_a_wrapper_and_copies_keep_their_vectors(index):
    wrapper = HybridRRFRetriever(retrievers=[index.legs["semantic"]], min_score={"semantic": 0.9})
    assert (ids(wrapper.invoke("fan belt")), wrapper.invoke("zebra")) == (["c"], [])
    copy = HybridIndex(embedding=word_vectors)
    assert index.copy_to(copy) == 3
    assert copy.search("pump seal").legs == index.search("pump seal").legs


def test_dates_paths_and_uuids_are_stored_as_strings(open_index):
    when, key = datetime(2024, 1, 31, 9, tzinfo=UTC), UUID(int=7)
    given = {"at": when, "days": [when.date()], "hour": time(9), "path": Path("a.md"), "key": key}
    index = open_index(word_vectors)
    index.upsert([Document("pump", metadata=given)])
    [hit] = index.search("pump", filter={"at": {"$gte": when}, "path": Path("a.md"), "key": key})
    assert {name: hit.metadata[name] for name in given} == {
        "at": "2024-01-31T09:00:00+00:00",
        "days": ["2024-01-31"],
        "hour": "09:00:00",
        "path": "a.md",
        "key": str(key),
    }


def test_broken_characters_are_taken(open_index):
    index, names = open_index(word_vectors), ["caf\udce9", "caf\udce8"]
    unnamed = Document("valve \ud83d", metadata={"source": "a.pdf", "title\ud800": "\ud83d"})
    node = TextNode(id_="n", text="belt \ud83d", metadata={"title": "\ud83d"})
    for _ in range(2):
        index.upsert({"id": name, "text": "pump \ud800 \ud83d\ude00"} for name in names)
        index.upsert([unnamed, node])
    assert [index.search(word)[0].text for word in ("pump", "valve", "belt")] == [
        "pump \ufffd \U0001f600",
        "valve \ufffd",
        "belt \ufffd",
    ]
    assert (len(index), index.delete(names[:1]), len(index.get(names))) == (4, 1, 1)


def test_a_title_is_searched_and_embedded_but_not_returned(open_index):
    index = open_index(embedding := Counting(), search_metadata=["title"])
    titles, text = {"a": "Router AX-3000", "b": "Thermostat T-9"}, "Hold to reset."
    index.upsert(Document(text, id=i, metadata={"title": t, "n": "x"}) for i, t in titles.items())
    result = index.search("Thermostat T-9")
    assert (result.legs, result[0].text) == ({"lexical": ["b"], "semantic": ["b", "a"]}, text)
    index.upsert([Document(text, id="a", metadata={"title": "Boiler"})])
    assert embedding.calls[-1] == [f"Boiler\n{text}"]
    assert [index.search(word).legs["lexical"] for word in ("router", "boiler")] == [[], ["a"]]


def test_a_node_is_searched_with_what_llama_index_would_embed(open_index):
    nodes = [
        TextNode(
            id_=title,
            text="Hold to reset.",
            metadata={"title": title, "secret": "hidden"},
            excluded_embed_metadata_keys=["secret"],
            metadata_template="{key} = {value}",
        )
        for title in ("Router AX-3000", "Thermostat T-9")
    ]
    index = open_index(embedding := Counting())
    index.upsert(nodes)
    assert embedding.calls == [[node.get_content("embed") for node in nodes]]
    result = index.search("reset Thermostat T-9")
    assert [legs[0] for legs in result.legs.values()] == ["Thermostat T-9"] * 2
    assert (result[0].text, index.search("hidden").legs["lexical"]) == ("Hold to reset.", [])


def test_filters_mean_what_the_evaluator_says(open_index, store_kind):
    nested = [] if store_kind.startswith("chroma") else NESTED  # Chroma cannot hold them
    index, documents = open_index(word_vectors), varied_documents(SCALARS + LISTS + nested)
    index.upsert(documents)
    retriever = index.as_retriever(c=60, k=100)

    @settings(max_examples=120)
    @given(filters)
    def check(where):
        parsed = parse_filter(where)
        eligible = [d.id for d in documents if parsed is None or parsed.matches(d.metadata)]
        legs = retriever.search("pump", filter=where).legs
        assert sorted(legs["lexical"]) == sorted(legs["semantic"]) == eligible
        assert sorted(ids(index.get(filter=where))) == eligible

    check()
