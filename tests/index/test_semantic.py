from pathlib import Path

import numpy as np
import pytest
from langchain_core.callbacks import BaseCallbackHandler
from support import P, ids

from hybrid_rrf import HybridIndex, HybridRRFRetriever
from hybrid_rrf.index.stores.memory.vectors import Quantized
from hybrid_rrf.langchain import LocalEmbeddings
from hybrid_rrf.utils.arrays import unit

PAGES = sorted((Path(__file__).parents[2] / "examples" / "knowledge_base").glob("*.md"))


def test_the_default_model_finds_a_code_and_a_description():
    index = HybridIndex()
    index.upsert({"id": page.name, "text": page.read_text()} for page in PAGES)
    for query in ("ERR_CACHE_STALE", "the app keeps showing yesterday's data"):
        assert index.search(query)[0].id == "stale-cache.md"
    assert index.search("I paid two times")[0].id == "billing.md"
    retriever = index.as_retriever(min_score={"semantic": 0.3})
    assert retriever.invoke("migration of zebras across Tanzania") == []


def test_a_vector_does_not_depend_on_its_batch():
    model = LocalEmbeddings()
    assert model.embed_documents(["pump", "a much longer text " * 200])[0] == model.embed_query(
        "pump"
    )


@pytest.mark.parametrize(
    ("embedding", "message"),
    [
        (lambda texts: [0.1] * 8, "one vector for each"),
        (object(), "not an embedding"),
        ("no/such-model", "no/such-model"),
    ],
)
def test_bad_embeddings(embedding, message):
    with pytest.raises((ValueError, TypeError), match=message):
        HybridIndex(embedding=embedding).upsert(P)


def clustered(random, count, dimension):
    centres = random.normal(size=(40, dimension))
    return centres[random.integers(40, size=count)] + random.normal(size=(count, dimension)) / 2


SHAPES = {
    "clustered": lambda random, count: clustered(random, count, 96),
    "noise": lambda random, count: random.normal(size=(count, 33)),
    "narrow cone": lambda random, count: random.normal(size=(count, 64)) + 6,
    "wide": lambda random, count: np.sign(clustered(random, count, 1030)),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_recall_on_a_large_corpus(shape, tmp_path):
    count = 14_000
    vectors = SHAPES[shape](np.random.default_rng(0), count + 20).astype("f4")
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)

    def look_up(texts):
        return vectors[[int(text) for text in texts]]

    writer = HybridIndex(tmp_path, look_up)
    for start, end in ((0, count - 2500), (count - 2500, count - 500), (count - 500, count)):
        writer.upsert(
            {"id": str(n), "text": str(n), "metadata": {"n": n % 100}} for n in range(start, end)
        )
    writer.delete(filter={"n": 99})
    rows = np.arange(count)
    for index in (writer, HybridIndex(tmp_path, look_up)):
        retriever = HybridRRFRetriever(retrievers=[index.legs["semantic"]], k=100)
        for below in (100, 50, 10, 1):
            eligible, found = rows[rows % 100 < min(below, 99)], 0
            for query in range(count, count + 20):
                cosines = vectors[eligible] @ vectors[query]
                # Wide vectors tie for the last places, and any of those is right.
                exact = eligible[cosines >= np.sort(cosines)[-100] - 1e-6]
                hits = ids(retriever.search(str(query), filter={"n": {"$lt": below}}))
                assert set(map(int, hits)) <= set(eligible)
                found += len(set(map(int, hits)) & set(exact))
            assert found / 2000 >= 0.98


@pytest.mark.parametrize("height", [0, 1, 6])
def test_a_shortlist_is_as_good_in_a_narrow_cone(height):
    """e5 and its like give every pair of texts a high cosine."""
    vectors = unit(np.random.default_rng(0).normal(size=(5020, 128)).astype("f4") + height)
    rows, queries = vectors[:5000], vectors[5000:]
    nearest = np.argsort(queries @ rows.T)[:, -100:]
    quantized = Quantized(rows, None)
    shortlists = [quantized.shortlist(query, 300, None) for query in queries]
    assert np.mean(list(map(np.isin, nearest, shortlists))) > 0.93


@pytest.mark.parametrize("count", [300, 12_000])
def test_a_batch_answers_as_a_loop_does(count):
    vectors = clustered(np.random.default_rng(0), count + 80, 48)
    index = HybridIndex(None, lambda texts: vectors[[int(text or 0) for text in texts]])
    index.upsert({"id": str(n), "text": str(n), "metadata": {"n": n % 5}} for n in range(count))
    retriever, queries = index.as_retriever(), [str(n) for n in range(count, count + 80)]
    queries[3:5] = "", queries[0]
    for where in (None, {"n": 2}, {"n": {"$ne": 2}}):
        loop = [ids(retriever.invoke(query, filter=where)) for query in queries]
        assert list(map(ids, retriever.batch(queries, filter=where))) == loop

    # The second query was embedded with the first, before the delete.
    gone = retriever.invoke(queries[1])[0].id

    class Deleting(BaseCallbackHandler):
        def on_retriever_end(self, *_, **__):
            index.delete([gone])

    assert gone not in ids(retriever.batch(queries[:2], {"callbacks": [Deleting()]})[1])


def test_a_filter_that_passes_only_the_newest_rows(monkeypatch):
    """They have no codes yet, so the filter's own index of codes is empty."""
    monkeypatch.setattr("hybrid_rrf.index.stores.memory.vectors._UNCODED_ROWS", 2000)
    vectors = clustered(np.random.default_rng(0), 12_500, 48)
    index = HybridIndex(None, lambda texts: vectors[[int(text) for text in texts]])
    for new, numbers in enumerate([range(11_000), range(11_000, 12_500)]):
        index.upsert({"id": str(n), "text": str(n), "metadata": {"new": new}} for n in numbers)
    for query in map(str, range(12_000, 12_020)):
        nearest = index.search(query, filter={"new": 1}).legs["semantic"]
        assert (nearest[0], len(nearest)) == (query, 100)
