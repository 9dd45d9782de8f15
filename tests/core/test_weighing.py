import math
import random

import numpy as np
import pytest
from support import P, ids, notes, word_vectors

from hybrid_rrf import HybridIndex, HybridRRFRetriever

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
    index.upsert(topical_texts("Latin")[:5])
    index.search("слово")  # a verdict on no evidence must not outlive the corpus's growth
    index.upsert(topical_texts("Latin") + topical_texts("Cyrillic"))
    for script, distrusted in (("Latin", False), ("Cyrillic", blind)):
        results = [index.search(" ".join(text.split()[:5])) for text in topical_texts(script)[:20]]
        assert {"multilingual" in notes(result[0]) for result in results} == {distrusted}
        share = np.median([weights(r)["semantic"] / weights(r)["lexical"] for r in results])
        assert share < 0.05 if distrusted else share > 0.3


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


@pytest.fixture(scope="module")
def index():
    index = HybridIndex(embedding=word_vectors)
    index.upsert(P)
    return index


def test_automatic_weights_are_shown_and_add_up(index):
    for hit in index.search("pump seal"):
        assert hit.metadata["rrf_rule"] == "sum(weight / (3 + rank)), auto weights"
        votes = hit.metadata["rrf_legs"].values()
        assert hit.score == math.fsum(vote["weight"] / (3 + vote["rank"]) for vote in votes)


def test_only_an_index_with_nothing_given_is_automatic(index):
    plain = [
        index.as_retriever(c=60),
        index.as_llama_index_retriever(weights=[1, 1]),
        HybridRRFRetriever(retrievers=index.legs),
    ]
    assert [retriever.search("pump seal")[0].score for retriever in plain] == [2 / 61] * 3
    asked = HybridRRFRetriever(retrievers=index.legs, weights="auto")
    assert asked.search("pump") == index.as_retriever().search("pump") == index.search("pump")
    assert "(9 + rank)" in index.as_retriever(weights="auto", c=9).search("pump").rule


def test_minmax(index):
    result = index.as_retriever(method="minmax", weights=[1, 3]).search("pump seal")
    cosines = [hit.metadata["rrf_legs"]["semantic"]["score"] for hit in result]
    middle = 3 * (cosines[1] - cosines[2]) / (cosines[0] - cosines[2])
    assert ids(result) == ["a", "b", "c"]
    assert [hit.score for hit in result] == pytest.approx([4, middle, 0])
    assert result[0].metadata["rrf_rule"].startswith("minmax")
