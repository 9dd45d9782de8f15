import math
import random

import numpy as np
import pytest
from support import P, ids, notes, word_vectors

from hybrid_rrf import HybridIndex, HybridRRFRetriever, llama_index
from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.core.legs import Leg, Ranking

ALPHABETS = {"Latin": "bcdfghjklmnpqrtvwxz", "Cyrillic": "бвгджзклнпрстфцчшщ"}


def topical_texts(script):
    """Texts in groups of six that share a vocabulary, as pages on one subject do."""
    pick, texts = random.Random(script), []
    for _ in range(20):
        words = ["".join(pick.choices(ALPHABETS[script], k=7)) for _ in range(60)]
        texts += [" ".join(pick.sample(words, 14)) for _ in range(6)]
    return texts


def reads_only_latin(texts):
    return word_vectors([text if text.isascii() else str(hash_of(text)) for text in texts])


def hash_of(text):
    return random.Random(text).random()


def weights(result):
    return result.fusion.weights


@pytest.mark.parametrize(("embedding", "blind"), [(reads_only_latin, True), (word_vectors, False)])
def test_a_model_is_distrusted_only_on_the_script_that_it_cannot_read(embedding, blind):
    index = HybridIndex(embedding=embedding)
    index.upsert(topical_texts("Latin") + topical_texts("Cyrillic"))
    for script, distrusted in (("Latin", False), ("Cyrillic", blind)):
        results = [index.search(" ".join(text.split()[:5])) for text in topical_texts(script)[:20]]
        noted = np.mean(["multilingual" in notes(result[0]) for result in results])
        assert noted > 0.8 if distrusted else noted < 0.2
        share = np.median([weights(r)["semantic"] / weights(r)["lexical"] for r in results])
        assert share == (0.1 if distrusted else 1)


def test_an_exact_code_outranks_the_nearest_vector():
    def blurs_codes(texts):
        return word_vectors(
            [text.replace("K-7", "K-9") if " " not in text else text for text in texts]
        )

    index = HybridIndex(embedding=blurs_codes)
    index.upsert({"id": f"K-{n}", "text": f"seal K-{n}"} for n in range(30))
    result = index.search("K-7")
    assert (result.legs["semantic"][0], result[0].id) == ("K-9", "K-7")


@pytest.mark.parametrize("code", ["1.6.3", "ENOENT", "404", "--save-exact"])
def test_a_near_miss_that_both_legs_like_does_not_pass_the_very_code(code):
    near = "mentions 1.3.6, enoent, 404 and exact save, among many other matters"

    def prefers_the_near_miss(texts):
        return word_vectors([near if text == code else text for text in texts])

    index = HybridIndex(embedding=prefers_the_near_miss)
    index.upsert([f"{code} is explained here", near, *topical_texts("Latin")])
    result = index.search(code)
    assert (result[0].text, result.notes) == (f"{code} is explained here", [])


def test_one_stray_word_does_not_outvote_the_meaning():
    query = "everything looks ancient whenever people open it"

    def understands(texts):
        return word_vectors(["outdated figures" if text == query else text for text in texts])

    index = HybridIndex(embedding=understands)
    index.upsert(["outdated figures", "open a ticket", *topical_texts("Latin")])
    assert index.search(query)[0].text == "outdated figures"


def test_a_rare_word_alone_does_not_make_the_semantic_leg_look_blind():
    query = "room left drive"

    def understands(texts):
        return word_vectors(["disk usage" if text == query else text for text in texts])

    index = HybridIndex(embedding=understands)
    index.upsert(["drive", "disk usage", *(f"left {text}" for text in topical_texts("Latin"))][:60])
    assert weights(index.search(query))["semantic"] == 1


@pytest.fixture(scope="module")
def index():
    index = HybridIndex(embedding=word_vectors)
    index.upsert(P)
    return index


def test_automatic_weights_are_shown_and_add_up(index):
    for hit in index.search("pump seal"):
        assert hit.metadata["rrf_rule"] == "sum(weight / (7 + rank)), auto weights"
        votes = hit.metadata["rrf_legs"].values()
        assert hit.score == math.fsum(vote["weight"] / (7 + vote["rank"]) for vote in votes)


def test_wrappers_and_indexes_share_one_default(index):
    defaults = [
        HybridRRFRetriever(retrievers=index.legs),
        HybridRRFRetriever(retrievers=index.legs, weights="auto"),
        llama_index.HybridRRFRetriever(index.legs),
        index.as_retriever(),
    ]
    assert all(retriever.search("pump seal") == index.search("pump seal") for retriever in defaults)
    assert weights(index.search("pump seal")) == {"lexical": 1, "semantic": 1}


def test_numbers_give_the_plain_formula(index):
    plain = [index.as_retriever(c=60), index.as_llama_index_retriever(weights=[1, 1])]
    assert [retriever.search("pump seal")[0].score for retriever in plain] == [2 / 61] * 2
    assert "(9 + rank)), auto" in index.as_retriever(weights="auto", c=9).search("pump").rule


class Listed(Leg):
    """Returns its texts for any query, and counts how many of them are read."""

    def __init__(self, texts, scores=None, kind=None):
        self.texts, self.scores, self.kind, self.read = texts, scores, kind, 0

    def search(self, request):
        return Ranking(self.texts, self.scores, self.kind, source=self.fetch, filtered=True)

    def fetch(self, ids):
        self.read += len(ids)
        return [Chunk(id_, id_, {}) for id_ in ids]


def search(query, first, second, **settings):
    return HybridRRFRetriever({"first": first, "second": second}, **settings).search(query)


@pytest.mark.parametrize(
    ("query", "exact", "near_miss", "weight"),
    [
        ("K-7", "seal k7", "seal K-70", 50),
        ("24 V", "a 24V supply", "12 V at 24 A", 50),
        ('is "oil pressure" low', "Oil pressure is low", "Oil the pressure cap", 50),
        ('my manual calls it "oil" and says little more', "Oil it", "Soil", 2),
        ("why does K-7 drip", "seal K-7", "seal K-9", 2),
        ("why does it drip", "seal K-7", "seal K-9", 1),
    ],
)
def test_a_leg_of_any_kind_gains_if_its_first_hit_is_exact(query, exact, near_miss, weight):
    result = search(query, Listed([near_miss, "other", exact]), Listed([exact, near_miss]))
    assert weights(result) == {"first": 1, "second": weight}
    assert result[0].text == (near_miss if weight == 1 else exact)


def test_a_reranker_does_not_overturn_an_exact_lookup():
    def prefers_longer(query, texts):
        return list(map(len, texts))

    others = [f"seal K-{n}" for n in range(70, 99)]
    legs = Listed(["K-7", *others]), Listed(others)
    result = search("K-7", *legs, rerank=prefers_longer)
    assert (result.fusion.lists["rerank"].ids[0], result[0].text) == ("seal K-70", "K-7")


def test_a_code_costs_one_more_hit_read_a_leg():
    def read(query):
        legs = [Listed([f"{name} {n}" for n in range(100)]) for name in "ab"]
        HybridRRFRetriever(legs).invoke(query)
        return sum(leg.read for leg in legs)

    assert read("seal K-7") - read("seal") == 2


def numbered(start, stop):
    return [f"chunk {n}" for n in range(start, stop)]


FLAT, STEEP = [2 - n / 100 for n in range(60)], [9] + [2 - n / 100 for n in range(59)]


@pytest.mark.parametrize(
    ("query", "bm25_scores", "semantic", "weight", "noted"),
    [
        ("pump", STEEP, numbered(5, 65), 0.1, False),
        ("pump", STEEP, numbered(0, 60), 1, False),
        ("pump", STEEP, numbered(100, 160), 1, False),  # another corpus
        ("pump", STEEP, numbered(4, 65), 1, False),  # BM25 likes its first hit too
        ("pump", FLAT, numbered(5, 65), 1, False),
        ("물이 샌다", FLAT, numbered(5, 65), 0.1, True),
        ("насос", FLAT, numbered(5, 65), 0.1, True),
        ("насос", FLAT, numbered(4, 65), 1, False),
        ("насос", [3, *FLAT[1:]], numbered(5, 64) + numbered(0, 1), 0.1, True),
        ("насос", [3, *FLAT[1:]], numbered(4, 64), 1, False),
        ("pump", [3, *FLAT[1:]], numbered(5, 64) + numbered(0, 1), 1, False),
        ("the α of a pump", FLAT, numbered(5, 65), 1, False),
    ],
)
def test_a_leg_that_misses_what_bm25_plainly_found(query, bm25_scores, semantic, weight, noted):
    result = search(query, Listed(numbered(0, 60), bm25_scores, "bm25"), Listed(semantic))
    assert weights(result) == {"first": 1, "second": weight}
    assert ("may not read" in notes(result[0])) == noted


def test_minmax(index):
    result = index.as_retriever(method="minmax", weights=[1, 3]).search("pump seal")
    cosines = [hit.metadata["rrf_legs"]["semantic"]["score"] for hit in result]
    middle = 3 * (cosines[1] - cosines[2]) / (cosines[0] - cosines[2])
    assert ids(result) == ["a", "b", "c"]
    assert [hit.score for hit in result] == pytest.approx([4, middle, 0])
    assert result[0].metadata["rrf_rule"].startswith("minmax")
