"""A model is known by what it outputs."""

from pathlib import Path

import numpy as np
import pytest
from langchain_classic.embeddings import CacheBackedEmbeddings
from langchain_core.embeddings import DeterministicFakeEmbedding
from langchain_core.stores import InMemoryByteStore
from llama_index.core.schema import TextNode
from support import Counting, P, WordEmbeddings, ids, word_vectors

from hybrid_rrf import HybridIndex, LegError, StoreError
from hybrid_rrf.langchain import LocalEmbeddings
from hybrid_rrf.llama_index import HybridRRFRetriever

REMEDIES = r"does not reproduce.*embedding=.*reembed=True.*check_model=False"
PAGES = sorted((Path(__file__).parents[2] / "examples" / "knowledge_base").glob("*.md"))

lasting_stores = pytest.mark.parametrize("store_kind", ["local", "chroma", "opensearch"])


def other_model(texts):
    return np.roll(word_vectors(texts), 1, axis=1)


def cached(model):
    return CacheBackedEmbeddings.from_bytes_store(model, InMemoryByteStore(), key_encoder="sha256")


def with_vectors(model):
    return [{"id": d.id, "text": d.page_content, "vector": model([d.page_content])[0]} for d in P]


@lasting_stores
def test_another_model_under_the_same_name_is_an_error(open_index):
    open_index(cached(WordEmbeddings())).upsert(P)
    index = open_index(cached(DeterministicFakeEmbedding(size=32)))
    with pytest.raises(LegError, match=REMEDIES):
        index.search("pump")
    with pytest.raises(LegError, match=REMEDIES):
        index.as_retriever().batch(["pump", "fan"])
    with pytest.raises(ValueError, match=REMEDIES):
        index.upsert(["oil"])
    assert len(index) == 3
    assert len(open_index(other_model, check_model=False).search("pump")) == 3


@lasting_stores
def test_the_same_model_under_another_name_is_checked_once(open_index):
    early = open_index(cached(WordEmbeddings()))
    assert early.search("pump") == []
    open_index(WordEmbeddings()).upsert(P)
    index = open_index(embedding := Counting())
    assert index.search("fan")[0].id == index.search("belt")[0].id == early.search("fan")[0].id
    index.upsert(["oil"])
    assert [len(call) for call in embedding.calls] == [1, 1, 1, 1]


def test_an_index_that_was_empty_is_checked_when_it_has_been_filled(tmp_path):
    reader = HybridIndex(tmp_path, lambda texts: other_model(texts))
    assert reader.search("pump") == []
    HybridIndex(tmp_path, lambda texts: word_vectors(texts)).upsert(P)
    with pytest.raises(LegError, match=REMEDIES):
        reader.search("pump")


def test_a_reader_notices_reembedding_by_a_model_of_the_same_name(tmp_path):
    reader = HybridIndex(tmp_path, lambda texts: word_vectors(texts))
    reader.upsert(P)
    HybridIndex(tmp_path, lambda texts: other_model(texts), reembed=True)
    with pytest.raises((LegError, StoreError), match="Open it again"):
        reader.search("pump")
    assert len(HybridIndex(tmp_path, lambda texts: other_model(texts)).search("pump")) == 3


def test_given_vectors_are_checked(open_index):
    index = open_index(word_vectors)
    with pytest.raises(ValueError, match=REMEDIES):
        index.upsert(with_vectors(other_model))
    assert len(index) == 0
    index.upsert(with_vectors(word_vectors))
    assert index.search("fan").legs["semantic"][0] == "c"


def test_nodes_with_another_models_vectors():
    nodes = [
        TextNode(text=r["text"], embedding=list(r["vector"])) for r in with_vectors(other_model)
    ]
    with pytest.raises(ValueError, match=REMEDIES):
        HybridRRFRetriever.from_nodes(nodes, word_vectors)
    assert HybridRRFRetriever.from_nodes(nodes, word_vectors, check_model=False).retrieve("pump")


FORMS = {
    "a title": lambda text, metadata: f"{metadata['title']}\n{text}",
    "every key": lambda text, metadata: f"{metadata} {text}",
    "keys as lines": lambda text, metadata: TextNode(text=text, metadata=metadata).get_content(
        "all"
    ),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("length", [25, 400])
def test_vectors_of_text_and_metadata_are_no_false_alarm(form, length):
    model, records = LocalEmbeddings(), []
    for path in PAGES[:5]:
        title, text = path.read_text().split("\n", 1)
        metadata = {"title": title, "source": f"/srv/help/{path.name}", "page": 3}
        [vector] = model.embed_documents([FORMS[form](text[-length:], metadata)])
        records.append({"text": text[-length:], "metadata": metadata, "vector": vector})
    assert len(HybridIndex().upsert(records)) == 5


@pytest.mark.parametrize("read", [300, 700, 1500])
def test_vectors_of_the_start_of_a_long_text_are_no_false_alarm(read):
    texts = [" ".join(f"w{n}x{word}" for word in range(2000)) for n in range(5)]
    records = [{"text": text, "vector": word_vectors([text[:read]])[0]} for text in texts]
    assert len(HybridIndex(embedding=word_vectors).upsert(records)) == 5
    with pytest.raises(ValueError, match=REMEDIES):
        HybridIndex(embedding=other_model).upsert(records)


def test_a_copy_keeps_vectors_only_if_the_model_made_them():
    source = HybridIndex(embedding=lambda texts: word_vectors(texts))
    source.upsert(P)
    source.copy_to(HybridIndex(embedding=(same := Counting())))
    assert max(map(len, same.calls)) == 1
    source.copy_to(target := HybridIndex(embedding=lambda texts: other_model(texts)))
    assert target.search("fan belt")[0].metadata["rrf_legs"]["semantic"]["score"] > 0.99


def test_a_failed_write_keeps_the_vectors_that_were_paid_for():
    paid, outage = [], ["text 999"]

    def flaky(texts):
        if outage and outage[0] in texts:
            raise ConnectionError(outage.pop())
        paid.extend(texts)
        return word_vectors(texts)

    index, texts = HybridIndex(embedding=flaky), [f"text {n}" for n in range(1000)]
    with pytest.raises(ConnectionError):
        index.upsert(texts)
    assert len(index) == 0
    written = index.upsert(texts[:500]) + index.upsert(texts[500:])
    assert paid == texts
    assert index.search("text 7").legs["semantic"][0] == written[7]


def test_search_metadata_is_stored_and_changes_with_the_vectors(tmp_path):
    HybridIndex(tmp_path, word_vectors).upsert(P)
    with pytest.raises(ValueError, match=r"search_metadata.*reembed=True"):
        HybridIndex(tmp_path, word_vectors, search_metadata=["team"])
    HybridIndex(tmp_path, word_vectors, search_metadata="team", reembed=True)
    result = HybridIndex(tmp_path, word_vectors).search("red")
    assert (result.legs["lexical"], result.legs["semantic"][0]) == (["a"], "a")


def test_search_metadata_changes_freely_without_vectors(tmp_path):
    records = (
        {"id": n, "text": "pump", "metadata": {"a": {"tags": [f"t{n}"]}}} for n in range(1100)
    )
    with HybridIndex(tmp_path, None) as index:  # enough for the terms to be cached on disk
        index.upsert(records)
    assert ids(HybridIndex(tmp_path, search_metadata=["a.tags"]).search("t7"))[0] == "7"
