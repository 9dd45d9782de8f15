"""Derived ids."""

import uuid
from pathlib import Path

import pytest
from langchain_core.documents import Document
from langchain_qdrant import QdrantVectorStore
from llama_index.core import Document as SourceDocument
from llama_index.core.node_parser import SentenceSplitter
from llama_index.core.schema import IndexNode, TextNode
from support import WordEmbeddings, ids

from hybrid_rrf import HybridIndex, PlaceKeys, assign_ids, merge_adjacent
from hybrid_rrf.core.identity import is_derived, is_random, is_volatile

RANDOM = str(uuid.UUID(int=1, version=4))


def chunk(id_=None, text="Keep dry.", **metadata):
    return Document(text, id=id_, metadata=metadata)


def id_of(keys=None, **metadata):
    return assign_ids([chunk(**metadata)], keys or PlaceKeys())[0].id


def test_assign_ids():
    chunks = [chunk(source="m"), chunk(RANDOM, source="m"), chunk(source="n"), chunk("mine")]
    *derived, mine = ids(assign_ids(chunks))
    assert (len(set(derived)), mine) == (3, "mine")
    assert ids(chunks) == [None, RANDOM, None, "mine"]
    for id_ in derived:
        assert (str(uuid.UUID(id_)), uuid.UUID(id_).version) == (id_, 8)
        assert is_derived(id_)
        assert not is_random(id_)
    assert ids(assign_ids([TextNode(text="Keep dry.", metadata={"file_path": "m"})])) == derived[:1]
    assert HybridIndex(embedding=None).upsert([chunk(source=Path("m"))] * 2) == derived[:2]


def test_derived_ids_never_change():
    """Stored indexes hold them."""
    chunks = [chunk(source="m"), chunk(source="m"), chunk(source="m", tenant="a"), chunk(tag="x")]
    assert ids(assign_ids(chunks)) == [
        "d1eb41a5-376c-8bf5-a299-96cd846d15d3",
        "d1eb41a5-376c-8bf5-a299-370d6c488e55",
        "d1eb41a5-3960-8bf5-a388-bf9dbca6c270",
        "5901dfaf-8aa9-8bf5-a5fd-8dd92b58c441",
    ]


def test_which_ids_look_derived():
    assert not is_derived("507f1f77bcf86cd799439011")  # as MongoDB makes them
    others = [RANDOM, str(uuid.uuid5(uuid.NAMESPACE_URL, "m")), uuid.uuid4().hex, "faq.md#1"]
    assert not any(map(is_derived, others))


@pytest.mark.parametrize("key", ["tenant", "tenant_id", "user_id", "orgId", "namespace"])
def test_an_id_knows_its_owner(key):
    assert len({id_of(source="m", **owner) for owner in ({}, {key: "a"}, {key: "b"})}) == 3


def test_every_key_of_an_owner_counts_and_others_can_be_named():
    assert id_of(source="m", tenant="a", user_id=1) != id_of(source="m", tenant="a", user_id=2)
    assert id_of(source="m", shop="a") == id_of(source="m", shop="b")
    for keys, first, second in (
        (PlaceKeys(owner="shop"), {"shop": "a"}, {"shop": "b"}),
        (PlaceKeys(owner="acl.shop"), {"acl": {"shop": "a"}}, {"acl": {"shop": "b"}}),
    ):
        assert id_of(keys, source="m", **first) != id_of(keys, source="m", **second)
        assert id_of(keys, **first) != id_of(keys, **second)


def test_with_no_source_metadata_counts_unless_it_is_volatile_or_a_permission():
    assert id_of(product=1) != id_of(product=2)
    assert id_of(groups=["all"], file_size=1) == id_of(groups=["hr"], file_size=2)


def test_which_keys_are_volatile():
    loaders = "file_size creation_date last_modified_date last_accessed_date moddate modifiedTime"
    assert all(map(is_volatile, loaders.split()))
    assert not any(map(is_volatile, ["groups", "size", "expires_at", "modified_by", "date", 3]))


def test_stores_take_derived_ids():
    chunks = assign_ids([chunk(source="m"), chunk(source="m")])
    store = QdrantVectorStore.from_documents(chunks, WordEmbeddings(), location=":memory:")
    assert {d.metadata["_id"] for d in store.similarity_search("dry")} == set(ids(chunks))
    assert {type(id_) for id_ in ids(chunks)} == {str}  # asyncpg refuses a subclass


def test_two_owners_chunks_are_never_neighbours():
    first = chunk("a", "Stop.", source="m", start_index=0, tenant="acme")
    second = chunk("b", "Go.", source="m", start_index=6, tenant="globex")
    assert len(merge_adjacent([first, second])) == 2
    first.metadata["tenant"], second.metadata["tenant"] = 1, 2
    assert len(merge_adjacent([first, second])) == 2


def test_a_long_run_of_overlapping_and_contained_chunks_is_joined_whole():
    text = " ".join(map(str, range(6000)))
    spans = [(start, size) for start in range(0, len(text), 20) for size in (30, 5)]
    run = [chunk(str(s), text[s[0] : sum(s)], source="m", start_index=s[0]) for s in spans]
    assert [passage.page_content for passage in merge_adjacent(run[::-1])] == [text]


def test_a_random_source_document_id_is_no_part_of_identity():
    first, second = (SentenceSplitter()([SourceDocument(text="Keep dry.")]) for _ in range(2))
    assert ids(assign_ids(first)) == ids(assign_ids(second))


def test_assign_ids_keeps_nodes_linked():
    text = " ".join(f"Sentence number {n} is about pumps." for n in range(30))
    splitter = SentenceSplitter(chunk_size=60, chunk_overlap=0)
    nodes = splitter.get_nodes_from_documents([SourceDocument(text=text, id_="manual")])
    named = assign_ids(nodes)
    assert named[0].next_node.node_id == named[1].node_id != nodes[1].node_id
    assert nodes[0].next_node.node_id == nodes[1].node_id


def test_an_index_node_follows_its_parent():
    parent = TextNode(text="The whole manual.")
    pointers = [IndexNode(text="A summary.", index_id=i) for i in (parent.node_id, "elsewhere")]
    *named, named_parent = assign_ids([*pointers, parent])
    assert [node.index_id for node in named] == [named_parent.node_id, "elsewhere"]
    assert pointers[0].index_id == parent.node_id != named_parent.node_id
