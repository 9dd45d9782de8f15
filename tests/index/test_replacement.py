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


def faq(text="Refunds take five days.", **metadata):
    return {"text": text, "metadata": {"source": "faq.md", **metadata}}


@pytest.mark.parametrize(
    "key", ["client_id", "projectId", "Shop ID", "team_uuid", "clientid", "id_shop"]
)
@pytest.mark.parametrize("text", ["Refunds take five days.", "Refunds take a week."])
def test_replace_sources_does_not_cross_an_identifier(index, key, text):
    index.upsert([faq(**{key: "a"})])
    second = [faq(text, **{key: "b"})]
    with pytest.raises(ValueError, match=rf"PlaceKeys\(owner=\['{key}'\]\).*edit, add replace="):
        index.upsert(second, replace_sources=True)
    assert [chunk.metadata[key] for chunk in index] == ["a"]
    index.upsert(second, replace_sources=True, replace={key: {"$exists": True}})
    assert [chunk.metadata[key] for chunk in index] == ["b"]


def test_a_reload_does_not_remove_another_owners_file_beside_it():
    index = HybridIndex(None, None)
    index.upsert([faq("one", client={"id": 1}), faq("two", client={"id": 2})])
    with pytest.raises(ValueError, match=r"'client\.id' is 1"):
        index.upsert([faq("three", client={"id": 2})], replace_sources=True)
    assert len(index) == 2


@pytest.mark.parametrize(
    "key",
    [
        "id",
        "_id",
        "doc_id",
        "ref_doc_id",
        "element_id",
        "chunkId",
        "run_id",
        "revision_id",
        "grid",
        "chunkid",
        "slide_id",
    ],
)
def test_the_ids_of_loaders_chunks_runs_and_revisions_may_change(index, key):
    for value in "ab":
        index.upsert([faq(value, **{key: value})], replace_sources=True)
    assert [chunk.text for chunk in index] == ["b"]


def test_an_identifier_that_each_chunk_has_for_itself_may_change(index):
    for values in ("abc", "cd"):
        index.upsert([faq(value, product_id=value) for value in values], replace_sources=True)
    assert sorted(chunk.text for chunk in index) == ["c", "d"]


@pytest.mark.parametrize("key", ["republic", "publication", "oracle", "accessory", "newsgroup"])
def test_a_key_that_merely_contains_a_permission_word_tells_chunks_apart(index, key):
    for value in "ab":
        index.upsert([{"text": "The capital.", "metadata": {key: value}}])
    assert len(index) == 2


@pytest.mark.parametrize(
    "key", ["groups", "ACLs", "isPublic", "allowed_users", "ldapgroups", "accesspolicy", "aclread"]
)
def test_narrowing_a_permission_keeps_the_id(key):
    first, second = (assign_ids([{"text": "t", "metadata": {key: v}}])[0] for v in ("all", "me"))
    assert first["id"] == second["id"]


def test_chunks_that_release_0_2_numbered_take_their_new_ids_without_duplicates(open_index):
    def capital(republic, **more):
        return {"text": "The capital.", "metadata": {"republic": republic}, **more}

    old_ids = [
        "b4d08cc0-93c8-8bf5-a0e2-cb462b9ef015",
        "b4d08cc0-93c8-8bf5-a0e2-269d1f263d7b",
        "b4d08cc0-93c8-8bf5-a0e2-eb54dfe9771d",
    ]

    open_index(word_vectors).upsert(
        capital(name, id=id_) for name, id_ in zip("abc", old_ids, strict=True)
    )
    index = open_index(word_vectors)
    index.upsert([capital("b"), capital("d")])
    index.upsert(map(capital, "cab"))
    assert sorted(chunk.metadata["republic"] for chunk in index) == list("abcd")
    assert not index.get(old_ids)
