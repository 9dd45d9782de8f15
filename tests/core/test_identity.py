import itertools
import uuid

import pytest
from langchain_core.documents import Document
from langchain_core.runnables import RunnableLambda
from llama_index.core import Document as SourceDocument
from llama_index.core.node_parser import SentenceSplitter
from llama_index.core.schema import NodeRelationship, NodeWithScore, RelatedNodeInfo, TextNode
from support import fixed, fused, notes

from hybrid_rrf import PlaceKeys, merge_adjacent

LOW, MIDDLE, HIGH = (str(uuid.UUID(int=n << 120, version=4)) for n in (1, 2, 3))


def chunk(id_=None, text="Keep dry.", **metadata):
    return Document(text, id=id_, metadata=metadata)


def votes(*legs, **settings):
    """The number of votes for each id, which must be the same for every order of the legs."""
    outcomes = [
        {
            hit.id: len(hit.metadata["rrf_legs"])
            for hit in fused(*(fixed(*leg) for leg in order), **settings)
        }
        for order in itertools.permutations(legs)
    ]
    assert all(outcome == outcomes[0] for outcome in outcomes)
    return outcomes[0]


def test_equal_text_is_not_identity():
    assert votes([chunk("a")], [chunk("b")]) == {"a": 1, "b": 1}


def test_one_id_is_one_chunk_with_the_longest_text():
    legs = [fixed(chunk("a", "manual.pdf pump seal")), fixed(chunk("a", "pump seal"))]
    for order in (legs, legs[::-1]):
        [hit] = fused(*order)
        assert (hit.text, len(hit.metadata["rrf_legs"])) == ("manual.pdf pump seal", 2)
        assert "different texts" in notes(hit)


def test_metadata_order_and_number_type_do_not_change_identity():
    [hit] = fused(fixed(chunk(x=1, y=2, page=3)), fixed(chunk(y=2.0, x=1, page_label="3")))
    assert len(hit.metadata["rrf_legs"]) == 2
    assert "fingerprint" in notes(hit)


@pytest.mark.parametrize("key", ["source", "version", "page", "start_index", "tenant"])
def test_fingerprints_differ_by_place_and_metadata(key):
    assert list(votes([chunk(**{key: 1})], [chunk(**{key: 2})]).values()) == [1, 1]


def test_pairs_keep_the_smaller_id():
    assert votes([chunk()], [chunk("a")]) == {"a": 2}
    assert votes([chunk(HIGH)], [chunk(LOW)]) == {LOW: 2}
    assert votes([chunk(HIGH)], [chunk(LOW)], [chunk()]) == {LOW: 3}


def test_a_stores_own_id_and_added_keys_do_not_keep_a_chunk_apart():
    stored = chunk(LOW, team="red", _id=LOW, price=9.989999771, score=0.3)
    assert votes([chunk("a", team="red", price=9.99, ratio=float("nan"), score=9)], [stored]) == {
        "a": 2
    }
    assert votes([chunk("a", team="blue")], [stored]) == {"a": 1, LOW: 1}


def test_two_spellings_of_a_uuid_are_one_id():
    chosen = uuid.uuid5(uuid.NAMESPACE_URL, "a")
    assert list(votes([chunk(chosen.hex)], [chunk(str(chosen))]).values()) == [2]


def test_twins_that_stay_apart_are_never_silent():
    assert [
        "looks like the same chunk" in notes(hit)
        for hit in fused(fixed(chunk("a")), fixed(chunk("b")))
    ] == [True, True]
    both = fixed(chunk("a"), chunk("b"))
    assert fused(both, both).all_notes() == []


def test_random_ids_that_a_leg_tells_apart_stay_apart():
    assert votes([chunk(LOW), chunk(HIGH)], [chunk(LOW), chunk(HIGH)]) == {LOW: 2, HIGH: 2}
    assert votes([chunk(LOW), chunk(HIGH)], [chunk(MIDDLE)]) == {LOW: 1, MIDDLE: 1, HIGH: 1}


def test_an_ambiguous_hit_votes_for_nothing():
    result = fused(fixed(chunk()), fixed(chunk("a"), chunk("b")))
    assert [len(hit.metadata["rrf_legs"]) for hit in result] == [1, 1]
    assert "fits several chunks" in notes(result[0])


@pytest.mark.parametrize("id_key", ["key", lambda hit: hit.metadata["key"]])
def test_id_key(id_key):
    assert votes([chunk("a", key=7)], [chunk("b", "other", key=7)], id_key=id_key) == {"7": 2}


def test_a_missing_id_key_is_an_error():
    with pytest.raises(ValueError, match=r"id_key 'key'.*'Fixed'.*team"):
        fused(fixed(chunk("a", team="red")), id_key="key")


def test_place_keys_can_be_set():
    keys = PlaceKeys(source=("url", "link"))
    assert list(votes([chunk(url="u")], [chunk(link="u")], place_keys=keys).values()) == [2]


def test_results_are_copies():
    original = chunk("a", tags=["x"])
    fused(fixed(original))[0].metadata["tags"].append("y")
    assert original.metadata == {"tags": ["x"]}


def split(text="Keep dry.", **metadata):
    source = SourceDocument(text=text, metadata=metadata)
    return SentenceSplitter().get_nodes_from_documents([source])


def test_a_document_made_from_a_node_pairs_with_it():
    [node] = split(source="m")
    [hit] = fused(RunnableLambda(lambda _: [node]), fixed(chunk(source="m")))
    assert (hit.id, len(hit.metadata["rrf_legs"])) == (node.node_id, 2)


TEXT = "Open the valve. Drain the pump. Change the seal."


def piece(id_, start, end, **place):
    return chunk(id_, TEXT[start:end], **{"source": "m", "start_index": start, **place})


def test_neighbours_stay_apart_in_fusion_and_join_afterwards():
    result = fused(fixed(piece("b", 16, 38), chunk("x"), piece("c", 32, 48), piece("a", 0, 15)))
    joined = merge_adjacent(result)
    assert [(hit.id, hit.text) for hit in joined] == [("b", TEXT), ("x", "Keep dry.")]
    assert (joined[0].metadata["start_index"], joined[0].score) == (0, result[0].score)
    assert "['a', 'b', 'c']" in notes(joined[0])
    assert result[0].text == TEXT[16:38]


@pytest.mark.parametrize(
    "second",
    [
        piece("b", 32, 48),
        piece("b", 16, 31, version=2),
        piece("b", 16, 31, page=2),
        piece("b", 16, 31, source="n"),
        piece("b", 16, 31, start_index=None),
        piece("b", 16, 31, start_index=5),
        piece("b", 16, 31, heading="another section"),
    ],
)
def test_what_is_not_a_neighbour(second):
    assert len(merge_adjacent([piece("a", 0, 15), second])) == 2


def test_chunks_join_across_a_blank_line_and_whatever_their_own_labels():
    second = piece("b", 16, 31, start_index=19, chunk_id="m-1")
    assert len(merge_adjacent([piece("a", 0, 15, chunk_id="m-0"), second])) == 1


def test_nodes_of_different_parents_stay_apart():
    first, second = (
        TextNode(text=TEXT[start:end], start_char_idx=start, metadata={"file_path": "m"})
        for start, end in ((0, 15), (16, 31))
    )
    second.relationships[NodeRelationship.PARENT] = RelatedNodeInfo(node_id="section")
    assert len(merge_adjacent([first, second])) == 2


def test_a_gap_that_could_be_a_word_is_not_bridged():
    assert len(merge_adjacent([piece("a", 0, 4), piece("b", 8, 15)])) == 2


def test_chunks_without_a_source_never_join():
    assert (
        len(merge_adjacent([piece("a", 0, 15, source=None), piece("b", 16, 31, source=None)])) == 2
    )


def test_nodes_join_by_their_own_offsets():
    nodes = [
        TextNode(text=TEXT[start:end], start_char_idx=start, metadata={"file_path": "m"})
        for start, end in ((16, 31), (0, 15))
    ]
    [joined] = merge_adjacent([NodeWithScore(node=node, score=0.5) for node in nodes])
    assert (joined.text, joined.node.start_char_idx, joined.node.end_char_idx) == (TEXT[:31], 0, 31)


def test_equal_texts_under_two_object_ids_are_two_chunks():
    first, second = "65f1c0ffee0ddba11ad0be01", "65f1c0ffee0ddba11ad0be02"
    assert len(fused(fixed(Document("t", id=first)), fixed(Document("t", id=second)))) == 2
    legs = (fixed(Document("t", metadata={"_id": id_})) for id_ in (first, second))
    assert len(fused(*legs)) == 2
