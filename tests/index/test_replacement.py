"""An upsert never loses another owner's chunk, and never leaves a second copy behind."""

from datetime import date

import pytest
from langchain_core.documents import Document
from llama_index.core.schema import TextNode
from support import Counting, word_vectors

from hybrid_rrf import HybridIndex, PlaceKeys, assign_ids

SENTENCE = "Refunds take five days."
# What release 0.1 derived for the sentence: from faq.md, and with topic="money" and no source.
RELEASED, RELEASED_WITHOUT_SOURCE = "60f6e833831bf92bff3776ba", "a38e1998abdcdca1584d6882"
BOTH_REMEDIES = r"replace_sources=True.*PlaceKeys\(owner="

lasting_stores = pytest.mark.parametrize("store_kind", ["local", "chroma", "opensearch"])


def page(text=SENTENCE, id=None, **metadata):
    return {"id": id, "text": text, "metadata": {"source": "faq.md", **metadata}}


def assigned_documents(records):
    return assign_ids(Document(record["text"], metadata=record["metadata"]) for record in records)


def assigned_nodes(records):
    return assign_ids(TextNode(text=r["text"], metadata=r["metadata"]) for r in records)


def stored(index, key):
    return sorted((str(chunk.metadata.get(key)), chunk.text) for chunk in index)


@pytest.fixture
def index():
    return HybridIndex(embedding=None)


@lasting_stores
def test_each_owner_keeps_its_own_pages(open_index):
    index = open_index(word_vectors)
    index.upsert([page(tenant="acme"), page()])
    index.upsert([page(tenant="globex"), page("Other.", tenant="globex", source="other.md")])
    assert len(index) == 4
    for number, narrowed in enumerate((None, {"tenant": "globex"})):
        new = page(f"Edition {number}.", tenant="globex")
        index.upsert([new], replace_sources=True, replace=narrowed)
        assert stored(index, "tenant") == [
            ("None", SENTENCE),
            ("acme", SENTENCE),
            ("globex", new["text"]),
            ("globex", "Other."),
        ]


@pytest.mark.parametrize(
    "other", [{}, {"tenant": ["a", "b"]}, {"tenant": "a", "user_id": 1}, {"tenant_id": "a"}]
)
def test_replacing_sources_needs_exactly_the_same_owner(index, other):
    for first, second in ((other, {"tenant": "a"}), ({"tenant": "a"}, other)):
        index.upsert([page("Old.", **first), page("Old.", **second)])
        [new] = index.upsert([page("New.", **second)], replace_sources=True)
        assert [c.metadata for c in index if c.text == "Old."] == [page(**first)["metadata"]]
        index.delete([new])


def test_a_batch_replaces_each_source_for_its_own_owner_alone(index):
    index.upsert(page("Old.", tenant=t, source=s) for t in "ab" for s in "xy")
    index.upsert([page(tenant="a", source="x"), page(tenant="b", source="y")], replace_sources=True)
    kept = {(c.metadata["tenant"], c.metadata["source"]) for c in index if c.text == "Old."}
    assert kept == {("a", "y"), ("b", "x")}


@lasting_stores
def test_an_ambiguous_overwrite_is_refused_and_both_remedies_work(open_index):
    index = open_index(embedding := Counting())
    index.upsert([page(shop="acme", groups=["all"])])
    for other in (page(shop="globex", groups=["all"]), page(shop="acme", groups=["hr"])):
        with pytest.raises(ValueError, match=BOTH_REMEDIES):
            index.upsert([page("Innocent."), other])
    index.upsert([page(shop="acme", groups=["hr"])], replace_sources=True)
    assert stored(index, "groups") == [("['hr']", SENTENCE)]
    assert embedding.calls == [[SENTENCE]]

    index = open_index(embedding, place_keys=PlaceKeys(owner="shop"))
    for shop in ("globex", "acme"):
        index.upsert([page(shop=shop, groups=["hr"])])
    assert stored(index, "shop") == [("acme", SENTENCE), ("globex", SENTENCE)]


@pytest.mark.parametrize("source", ["faq.md", None])
@pytest.mark.parametrize("prepare", [list, assigned_documents, assigned_nodes])
@pytest.mark.parametrize(("before", "after"), [("all", "hr"), ("hr", None), (None, "hr")])
def test_a_changed_permission_is_never_a_second_copy(index, source, prepare, before, after):
    index.upsert(prepare([page(source=source, groups=before)]))
    edited = prepare([page(source=source, groups=after)])
    with pytest.raises(ValueError, match=r"differs in \['groups'\]"):
        index.upsert(edited)
    index.upsert(edited, replace_sources=True)
    assert stored(index, "groups") == [(str(after), SENTENCE)]


def test_a_replace_filter_allows_only_the_overwrites_that_it_covers(index):
    index.upsert([page(shop="acme", groups="all")])
    with pytest.raises(ValueError, match=BOTH_REMEDIES):
        index.upsert([page(shop="globex")], replace={"shop": "globex"}, replace_sources=True)
    index.upsert([page(shop="acme", groups="hr")], replace={"shop": "acme"})
    assert stored(index, "groups") == [("hr", SENTENCE)]


def test_passing_an_id_back_is_an_edit(index):
    [id_] = index.upsert(assigned_documents([page(groups="all")]))
    index.upsert([page(id=id_, groups="hr")])
    [chunk] = index.get([id_])
    chunk.metadata["groups"] = "board"
    index.upsert([chunk])
    assert stored(index, "groups") == [("board", SENTENCE)]


def test_volatile_keys_and_the_form_of_a_value_are_no_difference(index):
    index.upsert([page(file_size=1, last_accessed_date=date(2024, 1, 1), n=1, x=float("nan"))])
    index.upsert([page(file_size=2, n=1.0, x=float("nan"), empty=None)])
    assert stored(index, "file_size") == [("2", SENTENCE)]


def test_the_owners_key_is_stored(tmp_path):
    HybridIndex(tmp_path, None, place_keys=PlaceKeys(owner="shop")).upsert([page(shop="acme")])
    index = HybridIndex(tmp_path)
    index.upsert([page("New.", shop="globex")], replace_sources=True)
    assert stored(index, "shop") == [("acme", SENTENCE), ("globex", "New.")]


@lasting_stores
def test_chunks_with_released_ids_are_replaced_when_they_are_loaded_again(open_index):
    tenants = [page(tenant=name) for name in ("acme", "globex", "initech")]
    sourceless = [{"text": SENTENCE, "metadata": {"topic": "money"}}] * 2
    old_ids = [RELEASED, f"{RELEASED}-2", f"{RELEASED}-3"]
    old_ids += [RELEASED_WITHOUT_SOURCE, f"{RELEASED_WITHOUT_SOURCE}-2"]
    records = zip(tenants + sourceless, old_ids, strict=True)
    open_index(embedding := Counting()).upsert(record | {"id": id_} for record, id_ in records)

    new_ids = []
    for batch in (tenants[:1], assign_ids(tenants[1:2]), tenants[2:] + sourceless):
        index = open_index(embedding)
        new_ids += index.upsert(batch)
        assert len(index) == 5
    assert sorted(chunk.id for chunk in index) == sorted(new_ids)
    assert len(embedding.calls) == 1 + 3  # the first load, and each opening's check of the model


def test_a_released_chunk_is_guarded_like_any_other(index):
    index.upsert([page(id=RELEASED, shop="a"), page(id=f"{RELEASED}-2", shop="b")])
    with pytest.raises(ValueError, match=BOTH_REMEDIES):
        index.upsert([page(shop="c")])
    index.upsert([page(shop="c"), page(shop="b"), page(shop="a")])
    assert [shop for shop, _ in stored(index, "shop")] == ["a", "b", "c"]


def test_a_chosen_id_of_24_hex_digits_is_left_alone(index):
    index.upsert([page(id="507f1f77bcf86cd799439011")])
    index.upsert([page()])
    assert len(index.get(["507f1f77bcf86cd799439011"])) == 1
