import random

import bm25s
import pytest
import Stemmer
from support import ids

from hybrid_rrf import HybridIndex
from hybrid_rrf.lexical.analysis import VERSION, Analyzer, signature

CORPUS = [
    "Replace the Gasket.", "seal K-7", "seal K-9", "written in C++", "written in C",
    "written in C#", "release v2.3.1", "release v2.3.7", "release v1.3.2", "更换水泵密封圈",
    "ポンプのシールを交換する", "เปลี่ยนซีลปั๊มน้ำ", "펌프를 교체하세요", "Замените уплотнения насосов",
    "ёлка", "اسْتَبْدِلْ المِضَخَّةَ", "पंप की सील बदलें", "Café Müller", "STRASSE", "ＦＵＬＬ width",
    "fs.readFile(path)", "read the file", "ERR_CACHE_STALE", "the cache is stale, err",
    "parseHTTPResponse", "to be or not to be", "the WHO report", "a report", "hy\u00adphen",
    "the pump's motor", "std::vector", "安装iPhone驱动",
]  # fmt: skip


@pytest.fixture(scope="module")
def mixed():
    index = HybridIndex(embedding=None)
    index.upsert({"id": text, "text": text} for text in CORPUS)
    return index


@pytest.mark.parametrize(
    ("query", "first"),
    [
        ("gaskets", "Replace the Gasket."), ("k-7", "seal K-7"), ("K-9", "seal K-9"),
        ("C++", "written in C++"), ("c#", "written in C#"), ("C", "written in C"),
        ("v2.3.1", "release v2.3.1"), ("2.3.7", "release v2.3.7"), ("水泵", "更换水泵密封圈"),
        ("泵", "更换水泵密封圈"), ("シール", "ポンプのシールを交換する"), ("ปั๊ม", "เปลี่ยนซีลปั๊มน้ำ"),
        ("펌프", "펌프를 교체하세요"), ("насос", "Замените уплотнения насосов"), ("ЕЛКИ", "ёлка"),
        ("مضخة", "اسْتَبْدِلْ المِضَخَّةَ"), ("सील", "पंप की सील बदलें"), ("cafe muller", "Café Müller"),
        ("Straße", "STRASSE"), ("full", "ＦＵＬＬ width"), ("readfile", "fs.readFile(path)"),
        ("fs", "fs.readFile(path)"), ("err_cache_stale", "ERR_CACHE_STALE"),
        ("http response", "parseHTTPResponse"), ("to be or not", "to be or not to be"),
        ("WHO report", "the WHO report"), ("hyphen", "hy\u00adphen"),
        ("pump’s", "the pump's motor"), ("vector", "std::vector"),
        ("iphone", "安装iPhone驱动"),
    ],
)  # fmt: skip
def test_the_exact_chunk_comes_first(mixed, query, first):
    assert mixed.search(query)[0].id == first


@pytest.mark.parametrize(
    ("language", "text", "queries"),
    [
        ("spanish", "configuración", ["configuraciones", "configuracion"]),
        ("portuguese", "configuração", ["configurações", "configuracao"]),
        ("french", "installée", ["installer", "installee"]),
        ("english", "замо\u0301к", ["замок"]),
    ],
)
def test_accents_hide_neither_a_word_nor_its_ending(language, text, queries):
    index = HybridIndex(embedding=None, language=language)
    index.upsert([text])
    assert all(index.search(query) for query in queries)


def test_a_whole_code_outweighs_its_parts():
    index = HybridIndex(embedding=None)
    whole = "requires 0.5.4 " + " ".join(f"word{n}" for n in range(60))
    index.upsert([whole, "0 5 4 " * 3, *["pump seal " * 10] * 5])
    assert index.search("0.5.4")[0].text == whole


def test_terms_change_only_with_the_analysis_version():
    terms = Analyzer().document("fs.readFile opens the Café's 水泵 .env")
    assert (VERSION, " ".join(terms)) == (
        3,
        "fs.readfile fsreadfil fs readfil read file open ~the cafe 水泵 水 泵 "
        "env ^.env ^fs.readfile",
    )


def test_the_signature_follows_the_stems_and_not_only_the_stated_version(monkeypatch):
    before, stemmer = signature(), Stemmer.Stemmer
    monkeypatch.setattr(Stemmer, "Stemmer", lambda language: stemmer("german"))
    assert signature() != before


def test_stop_words_alone_do_not_make_a_hit(mixed):
    assert mixed.search("what is the zebra") == []


def test_the_chunk_that_defines_a_name_beats_those_that_mention_it():
    index = HybridIndex(embedding=None)
    index.upsert(
        [
            {"id": "mention", "text": "See ERR_NO_SEAL."},
            {"id": "opens", "text": "ERR_NO_SEAL means that the pump has lost its seal."},
            {"id": "heading", "text": "Errors\n\n## `ERR_NO_SEAL`\nThe pump has lost its seal."},
        ]
    )
    assert index.search("what is ERR_NO_SEAL?")[-1].id == "mention"


@pytest.mark.parametrize(("k1", "b"), [(1.2, 0.75), (0.9, 0.4), (2, 1)])
def test_scores_after_edits_equal_an_outside_implementations(k1, b):
    pick, texts = random.Random(0), {}
    words = ["pump", "pumps", "seal", "valve", "the", "fan", "belt", "oil", "hose", "gear"]
    index = HybridIndex(embedding=None, k1=k1, b=b)
    for _ in range(60):
        batch = {
            str(pick.randrange(80)): " ".join(pick.choices(words, k=pick.randrange(15)))
            for _ in range(9)
        }
        index.upsert({"id": id_, "text": text} for id_, text in batch.items())
        texts |= batch
        index.delete([gone := pick.choice(sorted(texts))])
        del texts[gone]

    analyse, outside = Analyzer(), bm25s.BM25(k1=k1, b=b, method="lucene", dtype="float64")
    outside.index([analyse(text) for text in texts.values()], show_progress=False)
    for query in ("pump", "the oil hose", "gear gear fan"):
        expected = {
            i: s for i, s in zip(texts, outside.get_scores(analyse(query)), strict=True) if s
        }
        hits = index.search(query, k=100)
        assert {h.id: h.metadata["rrf_legs"]["lexical"]["score"] for h in hits} == pytest.approx(
            expected
        )
        assert ids(index.as_retriever(depth=5, k=5).invoke(query)) == ids(hits[:5])


@pytest.mark.parametrize(
    ("setting", "message"),
    [({"language": "klingon"}, "german"), ({"b": 2}, "b must"), ({"k1": -1}, "k1")],
)
def test_bad_settings(setting, message):
    with pytest.raises(ValueError, match=message):
        HybridIndex(embedding=None, **setting)
