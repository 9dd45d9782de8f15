import os
import re
import subprocess
import sys

import numpy as np
import pytest
from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType

from hybrid_rrf import HybridIndex
from hybrid_rrf.index.embedding import local_model
from hybrid_rrf.index.embedding.local_model import LocalModel, prefixes_of
from hybrid_rrf.langchain import LocalEmbeddings
from hybrid_rrf.llama_index import LocalEmbedding

OPENING = "The committee met on Monday to review the budget for the coming year. " * 20
PUMPS = OPENING + "A leaking pump needs a new shaft seal. " * 25
BREAD = OPENING + "Knead the dough and let the loaf rise overnight. " * 25


class FirstWindow(LocalModel):
    def windows(self, text, prefix):
        return [text]


@pytest.fixture(scope="module")
def e5():
    """The small model under the name of one that needs prefixes, since that one is 2 GB."""
    name = "tests/e5-small"
    TextEmbedding.add_custom_model(
        name,
        pooling=PoolingType.MEAN,
        normalization=True,
        sources=ModelSource(hf="Xenova/all-MiniLM-L6-v2"),
        dim=384,
        model_file="onnx/model_quantized.onnx",
    )
    return name


@pytest.mark.parametrize(
    "embed",
    [
        LocalModel().documents,
        LocalEmbeddings().embed_documents,
        LocalEmbedding().get_text_embedding_batch,
    ],
)
def test_the_end_of_a_long_text_counts(embed):
    pumps, bread, query = np.array(embed([PUMPS, BREAD, "water drips from the pump"]))
    assert pumps @ query > bread @ query + 0.1
    assert np.linalg.norm(pumps) == pytest.approx(1)


def test_only_long_texts_differ_from_their_first_window():
    texts = ["", "pump", "word " * 254, PUMPS, BREAD]  # the third fills the window exactly
    whole, first = LocalModel().documents(texts), FirstWindow().documents(texts)
    assert list(map(np.array_equal, whole, first)) == [True, True, True, False, False]
    assert np.array_equal(first[-1], first[-2])


@pytest.mark.parametrize("text", [PUMPS, "更换水泵密封圈" * 200, "a,b;" * 500, "x\n\n \t" * 900])
def test_windows_hold_all_of_a_text_and_fit_the_model(text):
    tokenizer = local_model._load(local_model.DEFAULT_MODEL).model.tokenizer
    windows = LocalModel().windows(text, "passage: ")
    assert "".join(windows) == text
    assert len(windows) > 1
    for window in windows:
        sizes = [len(tokenizer.encode(part).ids) - 2 for part in ("passage:", window)]
        assert sum(sizes) + 2 <= 256


def test_a_text_past_the_limit_is_cut_with_a_warning(monkeypatch):
    monkeypatch.setattr(local_model, "MAX_CHARACTERS", len(OPENING))
    with pytest.warns(UserWarning, match="Split it"):
        [cut] = LocalModel().documents([PUMPS])
    assert np.array_equal(cut, LocalModel().documents([OPENING])[0])


def test_half_a_surrogate_pair_is_embedded():
    assert len(LocalEmbeddings().embed_query("pump \ud83d")) == 384


def test_a_model_gets_its_prefixes_unless_they_are_turned_off(e5):
    bare = LocalModel(e5, prefixes=False)
    query, passage, plain = bare.documents(["query: pump", "passage: pump", "pump"])
    assert np.array_equal(LocalEmbeddings(e5).embed_query("pump"), query)
    assert np.array_equal(LocalEmbedding(model_name=e5).get_text_embedding("pump"), passage)
    assert np.array_equal(bare.queries(["pump"])[0], plain)
    assert not np.array_equal(query, plain)


@pytest.mark.parametrize("check_model", [True, False])
@pytest.mark.parametrize("prefixes", [True, False])
def test_an_index_goes_on_with_the_prefixes_that_it_has(e5, tmp_path, prefixes, check_model):
    model = LocalModel(e5, prefixes=prefixes)
    HybridIndex(tmp_path, model.documents).upsert(["Change the pump's seal."])
    index = HybridIndex(tmp_path, e5, check_model=check_model)
    index.upsert(["fan belt"])
    [query], [passage] = model.queries(["fan"]), model.documents(["fan belt"])
    vote = index.search("fan")[0].metadata["rrf_legs"]["semantic"]
    assert vote["score"] == pytest.approx(query @ passage, abs=1e-5)


def test_vectors_of_the_first_window_are_the_same_models():
    texts = [PUMPS * 2, BREAD * 2]
    vectors = FirstWindow().documents(texts)
    records = [{"text": t, "vector": vector} for t, vector in zip(texts, vectors, strict=True)]
    assert len(HybridIndex().upsert(records)) == 2


def test_the_models_with_prefixes_are_those_that_fastembed_says_need_them():
    checked = 0
    for model in TextEmbedding.list_supported_models():
        if said := re.search(r"Prefixes for queries/documents: (\S+)", model["description"]):
            assert any(prefixes_of(model["model"])) == (said[1] != "not"), model["model"]
            checked += 1
    assert checked > 20


def test_offline_the_error_says_how_to_supply_the_model(tmp_path):
    code = f"from {local_model.__name__} import LocalModel; LocalModel().queries(['pump'])"
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "FASTEMBED_CACHE_PATH": str(tmp_path)}
    run = subprocess.run([sys.executable, "-c", code], env=offline, capture_output=True, text=True)
    message = run.stderr.splitlines()[-1]
    assert "FASTEMBED_CACHE_PATH" in message
    assert str(tmp_path) in message
