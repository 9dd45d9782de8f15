"""The lexical leg finds a chunk however its words were typed, on every kind of store."""

import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.documents import Document
from support import new_collection, word_vectors

from hybrid_rrf import HybridIndex, HybridRRFRetriever
from hybrid_rrf.core.spelling import Exact, codes_in, only_names, phrases_in
from hybrid_rrf.langchain import RankBM25Retriever
from hybrid_rrf.lexical.analysis import Analyzer

# A query, the chunk that must come first, and near misses.
CASES = [
    ("RT450B", "Fit valve RT-450-B here", "RT-450-C", "RT-451-B", "B 450 RT"),
    ("QX-310-D", "Fit valve QX310D here", "QX-310-E", "D-310-QX"),
    ("ZL 77 F", "Fit valve ZL77F here", "ZL-78-F", "F 77 ZL"),
    ("MK220C", "Fit valve MK 220 C here", "MK 221 C", "C 220 MK"),
    ("vuejs", "Pages are built with Vue.js", "Vue", "Node.js"),
    ("socket.io", "Rooms are built with socketio", "socket", "io"),
    ("maxretries", "Set max_retries to five", "max", "retries"),
    ("wifi", "Join the Wi-Fi first", "fi"),
    ("24V", "The supply gives 24 V at most", "12 V, 24 A", "V 24", "240 V"),
    ("48 V", "The supply gives 48V at most", "12 V, 48 A", "480V"),
    ("16mm bolt", "Use a 16 mm bolt for this", "bolt 16, 12 mm"),
    ("5550142", "Call 555-0142 today", "555-0143"),
    ("K-7", "Replace seal K\u20117 now", "seal K-9", "7 K", "K-70"),
    ("J\u20135", "Replace seal J-5 now", "5 J"),
    ("407", "त्रुटि ४०७ आई", "४०८", "704"),
    ("٥٠٣", "status 503 came back", "305"),
    ("sales@north.example", "Write to sales@north.example", "north@sales.example"),
    ("/teams/users", "Call GET /teams/users to list them", "/users/teams", "teams users"),
    ("/shops/carts", "Call /api/shops/carts/5 to see it", "/carts/shops"),
    ("C:\\Logs\\Temp", "Look in C:\\Logs\\Temp for it", "C:\\Temp\\Logs"),
    ("03/04/2026", "The audit is due on 03/04/2026", "04/03/2026", "2026/03/04"),
    ("10:45", "The train leaves at 10:45", "45:10"),
    ("12500", "The pump costs 12,500 in all", "125.00", "500 12", "1,250"),
    ("7,250,000", "It has 7250000 rows", "7,250"),
    ("31400", "Il coûte 31\u202f400 euros", "31 et 400"),
    ("condenser", "Clean the con-\ndenser coil", "denser", "con"),
    ("evaporator", "Clean the evapo\u00ad\r\n  rator coil", "rator"),
    ("Kuehler", "Der Kühler ist heiß", "Kohle"),
    ("Öffnung", "Die Oeffnung ist klein", "Hoffnung"),
    ("Aarhus", "Kontoret i Århus", "hus"),
    ("كيفيت", "کیفیت خوب", "كيف"),
    ("کتابی", "هذا كتابي", "باب"),
    ("می خواهم", "من می\u200cخواهم بروم", "می"),
    ("نمیدانم", "من نمی\u200cدانم", "دانم"),
    ("ねじ", "ネジを締める", "ねこ"),
    ("ﾎﾞﾙﾄ", "ぼるとを締める", "ボール"),
    ("मशीन", "मशीनों की सफाई", "मशाल"),
    ("இயந்திரம்", "இயந்திரங்கள் இங்கே", "இயல்"),
    ("물", "물이 샌다", "불이 난다", "건물"),
    ('"oil pressure"', "Watch the gauge for low oil pressure", "Oil the pressure cap."),
    ("“fan belt” noise", "Tighten the fan\nbelt of the engine", "belt fan noise", "fan. Belt"),
    ('"to be or not"', "to be or not to be, said he", "not to be or"),
    ('"gear unheard-of"', "gear"),
    ('"hose clamp', "hose clamp", "hose"),
]


def documents_of(texts):
    return [Document(text, id=f"{number:04}") for number, text in enumerate(texts)]


@pytest.fixture(params=["embedded", "chroma", "opensearch", "rank_bm25"])
def lexical_search(request):
    """Indexes texts, and gives a function from a query to the lexical leg's first text."""

    def build(texts):
        if request.param == "rank_bm25":
            retriever = RankBM25Retriever.from_documents(documents_of(texts), k=1)
            return lambda query: retriever.invoke(query)[0].page_content
        if request.param == "opensearch":
            cluster = map(request.getfixturevalue, ("opensearch", "cluster_name"))
            index = HybridIndex.from_opensearch(*cluster, None)
        elif request.param == "chroma":
            index = HybridIndex.from_chroma(new_collection(), word_vectors)
        else:
            index = HybridIndex(embedding=None)
        index.upsert(documents_of(texts))
        retriever = HybridRRFRetriever(retrievers=[index.legs["lexical"]], k=1, depth=1)
        return lambda query: retriever.invoke(query)[0].page_content

    return build


def test_the_chunk_comes_before_its_near_misses(lexical_search):
    near_misses = [text for _, _, *texts in CASES for text in texts]  # first, so they win ties
    search = lexical_search(near_misses + [case[1] for case in CASES])
    assert {query: search(query) for query, *_ in CASES} == {case[0]: case[1] for case in CASES}


def test_a_phrase_is_found_behind_hundreds_of_better_scores(lexical_search):
    wanted = "The gauge on the left of the panel shows low oil pressure"
    search = lexical_search([*(f"pressure oil {n}" for n in range(300)), wanted])
    assert search('"oil pressure"') == wanted


def test_a_code_in_a_searched_title_is_as_exact_as_one_in_the_text():
    index = HybridIndex(embedding=word_vectors, search_metadata=["title"])
    titled = Document(
        "Hold the button to reset it.", id="T-9", metadata={"title": "Thermostat T-9"}
    )
    index.upsert([titled, Document("The router does not pair with the T-9.", id="other")])
    assert index.search("reset Thermostat T-9").legs["lexical"] == ["T-9", "other"]


def test_a_term_in_most_chunks_still_counts_for_a_chunk():
    documents = documents_of(["pump fan", "pump pump", "pump belt"])
    hits = HybridRRFRetriever([RankBM25Retriever.from_documents(documents)]).search("pump")
    assert hits[0].text == "pump pump"
    assert all(vote["score"] > 0 for hit in hits for vote in hit.metadata["rrf_legs"].values())


@pytest.mark.parametrize(
    ("wanted", "text", "held"),
    [
        ("K-7", "seal k7.", True), ("K-7", "K-70", False), ("K-7", "AK-7", False),
        ("K-7", "K-7.1", False), ("2.3", "1.2.3", False), ("12500", "12,500", True),
        ("ERR_X", "errors.ERR_X:", True), ("ERR_X", "ERR_X_Y", False), ("C++", "C++17", False),
        ("fs.open", "fs open", False), ("/a/b", "/api/a/b/5", True), ("水泵", "更换水泵圈", True),
        ("cafe noir", "**Café** noir", True), ("a (b", "a (b", True), (".*x", "aax", False),
    ],
)  # fmt: skip
def test_what_counts_as_holding_a_code_or_phrase(wanted, text, held):
    assert Exact(wanted).is_in(text) == held


def test_ordinary_words_are_not_codes():
    assert codes_in("In the 1990s, the 3rd well-known and/or 12,500 km/h trains.") == []
    assert only_names("Pump") == []


@given(st.text(st.sampled_from("aZé7٣ _.-:/@\\+#',\"\n\u0301\u200c\xad水ネ물")) | st.text())
def test_any_text_gives_terms_that_every_store_can_hold(text):
    analyzer = Analyzer()
    for term in analyzer.document(text) + analyzer.query(text).terms:
        assert term.split() == [term]


@pytest.mark.parametrize("mark", ["\u0316\u0301", "\u0301\u200d\u0316", "\uff9e\u0334", "\u0f73"])
def test_stacked_marks_never_reach_the_quadratic_step(mark, monkeypatch):
    lengths, normalize = [], unicodedata.normalize

    def measured(form, text):
        lengths.append(len(text))
        return normalize(form, text)

    monkeypatch.setattr(unicodedata, "normalize", measured)
    index = HybridIndex(embedding=None)
    index.upsert(["K-7 a" + mark * 30_000])
    assert index.search("K-7 a" + mark * 30_000)
    assert max(lengths) < 100


NAMES = {
    "2.8.1": ("Fixed in v2.8.1: the pump stalls.", ["2.8.10 has 8.1 and 2.8 too", "See 1.2.8."]),
    "v2.8.1": (
        "Fixed in 2.8.1: the pump stalls.",
        ["v2.8.10 has 8.1 and v2.8 too", "v2.8.2, v1.8"],
    ),
    ".env": (
        "Keep your secrets in a .env file beside the code.",
        ["process.env is the env", "ENV"],
    ),
    ".NET": ("The client is written for .NET and runs anywhere.", ["net income", "the net"]),
    "vitamin A": (
        "Carrots and liver are rich in vitamin A, it is said.",
        ["Vitamin C is a vitamin."],
    ),
    "World War I": ("It was built in World War I for the navy.", ["World War II was a world war."]),
    "type I diabetes": ("Type I diabetes often begins in childhood.", ["Type II diabetes"]),
    "Vitamin A Deficiency": ("Vitamin A deficiency dims the sight.", ["Vitamin D deficiency"]),
    "R&D": ("Our spending on R&D rose by a tenth last year.", ["Press R, then D.", "Baker Rd"]),
    "AT&T": ("The line is leased from AT&T until next spring.", ["Meet at T junction", "att"]),
}


@pytest.mark.parametrize("query", NAMES)
@pytest.mark.parametrize("embedding", [None, "all-MiniLM-L6-v2"])
def test_a_name_with_a_mark_or_a_single_letter_comes_first(query, embedding):
    wanted, others = NAMES[query]
    texts = [
        wanted,
        *(f"{other} {'' if n else '.'}" + "z" * (n % 3) for other in others for n in range(120)),
    ]
    index = HybridIndex(None, embedding)
    index.upsert(texts)
    assert index.search(query)[0].text == wanted
    bm25 = RankBM25Retriever.from_documents(map(Document, texts))
    assert bm25.invoke(query)[0].page_content == wanted


@pytest.mark.parametrize(
    "query", ["can I pay", "What Is A Pump", "replace a pump", "it says I am late"]
)
def test_an_article_or_a_pronoun_is_no_name(query):
    assert not phrases_in(query)
