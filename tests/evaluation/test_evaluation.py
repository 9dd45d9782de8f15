import json
import math
import random
from collections import Counter

import ir_measures
import pytest
from langchain_core.documents import Document
from langchain_core.runnables import RunnableLambda
from support import P, fixed, word_vectors

from hybrid_rrf import (
    HybridIndex,
    HybridRRFRetriever,
    evaluate,
    identifier_queries,
    llama_index,
    tune,
)
from hybrid_rrf.evaluation.queries import load_queries
from hybrid_rrf.evaluation.tuning import _ndcg, _options


def scripted(calls=None, **legs):
    """Each leg is a function from a query to ids."""

    def leg(name):
        def run(query):
            if calls is not None:
                calls[name, query] += 1
            return [Document(id_, id=id_) for id_ in legs[name](query)]

        return RunnableLambda(run)

    return {name: leg(name) for name in legs}


def labelled(kind, count, **more):
    return [
        {"query": f"{kind} {n}", "relevant": ["good"], "type": kind, **more} for n in range(count)
    ]


def hybrid(legs, **settings):
    return HybridRRFRetriever(retrievers=legs, **settings)


@pytest.mark.parametrize("kind", [HybridRRFRetriever, llama_index.HybridRRFRetriever])
def test_figures_by_hand(kind):
    calls = Counter()
    legs = scripted(
        calls,
        x=lambda q: ["a", "a", "a"] if q == "p" else [],
        y=lambda q: ["z", "b", "a"] if q == "p" else [],
    )
    queries = [
        {"query": "p", "relevant": {"a": 1, "b": 2}, "type": "t"},
        {"query": "q", "relevant": ["a"], "type": "u"},
    ]
    scores = evaluate(kind(retrievers=legs), queries, k=2).to_dict()["scores"]
    ideal = 2 + 1 / math.log2(3)
    assert scores["t"] == {
        "x": {"candidate_recall": 0.5, "recall": 0.5, "ndcg": pytest.approx(1 / ideal), "mrr": 1},
        "y": {
            "candidate_recall": 1,
            "recall": 0.5,
            "ndcg": pytest.approx(2 / math.log2(3) / ideal),
            "mrr": 0.5,
        },
        "fused": {"candidate_recall": 1, "recall": 0.5, "ndcg": pytest.approx(1 / ideal), "mrr": 1},
    }
    assert scores["all"]["fused"]["mrr"] == 0.5
    assert set(calls.values()) == {1}


def test_a_repeated_id_counts_once():
    assert (
        evaluate(hybrid([fixed(*"aaa")]), [{"query": "q", "relevant": ["a"]}]).scores["all"][
            "fused"
        ]["ndcg"]
        == 1
    )


def test_labels_may_name_sources():
    chunks = [
        Document("x", id=id_, metadata={"source": source})
        for id_, source in zip("abc", "mmn", strict=True)
    ]
    scores = evaluate(
        hybrid([fixed(*chunks)]), [{"query": "q", "relevant": ["m", "n"]}], k=2
    ).scores["all"]["fused"]
    assert (scores["recall"], scores["candidate_recall"]) == (0.5, 1)


def opposed():
    """Each leg is right on one type, and on the other puts the right leg's runner-up first."""
    right, wrong = ["good", "bad"], ["bad", "worse"]
    return scripted(
        lexical=lambda q: right if q.startswith("identifier") else ["junk"],
        semantic=lambda q: wrong if q.startswith("identifier") else right,
    )


def test_a_loss_that_the_mean_hides():
    report = evaluate(hybrid(opposed()), labelled("identifier", 12) + labelled("conceptual", 40))
    assert report.scores["all"]["fused"]["ndcg"] > report.scores["all"]["lexical"]["ndcg"]
    assert [(r["type"], r["leg"]) for r in report.to_dict()["regressions"]] == [
        ("identifier", "lexical")
    ]
    for finding in (
        "On identifier queries, fusion is worse",
        "Adding 'semantic' to 'lexical' costs",
        "too few queries",
        "identifier (12)",
    ):
        assert finding in str(report)
    assert evaluate(hybrid(opposed()), labelled("identifier", 2)).regressions == []


def test_a_leg_that_beats_the_fusion_is_named_even_if_that_may_be_chance():
    def semantic(query):
        return ["good"] if int(query.split()[1]) > 3 else ["bad"]

    def lexical(query):
        return ["good"] if int(query.split()[1]) not in (0, 1, 2, 3, 4, 5) else ["a"]

    report = evaluate(hybrid(scripted(lexical=lexical, semantic=semantic)), labelled("t", 20), k=1)
    best, too_few, worth = report.findings[:3]
    assert best.startswith("The leg 'semantic' alone is best") and "may be chance" in best
    assert "0.800 for semantic" in best
    assert too_few.startswith("20 queries are too few")
    assert "earn" not in worth


def test_broken_legs_are_named():
    text = str(evaluate(hybrid({"x": fixed("a"), "y": fixed("b"), "z": fixed()}), labelled("t", 3)))
    assert "'z' returned nothing" in text and "'x' and 'y' never share an id" in text


def test_each_miss_has_its_reason():
    index = HybridIndex(embedding=None)
    index.upsert([*P, Document("pump hose clamp", id="d", metadata={"team": "blue"})])
    report = evaluate(
        index, [{"query": "pump", "relevant": list("abcdz"), "filter": {"team": "blue"}}], k=1
    )
    assert {miss.id: miss.reason for miss in report.misses} == {
        "a": "filtered", "c": "not_returned", "d": "below_k", "z": "not_in_corpus",
    }  # fmt: skip
    assert evaluate(hybrid([fixed("a")]), labelled("t", 1)).misses[0].reason == "not_returned"


def test_inferred_and_generated_queries_are_marked():
    queries = [
        {"query": q, "relevant": ["a"]}
        for q in ("ERR_STALE", "why ERR_STALE?", "it is well-known, e.g. slow")
    ]
    assert [query.type for query in load_queries(queries)] == ["identifier", "mixed", "conceptual"]
    index = HybridIndex(embedding=word_vectors)
    index.upsert({"id": str(n), "text": f"COMMON_CODE and E_{n}0 too"} for n in range(9))
    generated = identifier_queries(index)
    assert sorted((q["query"], q["relevant"]) for q in generated) == [
        (f"E_{n}0", [str(n)]) for n in range(9)
    ]
    everything = evaluate(index, queries + generated).to_dict()["types"]["all"]
    assert (everything["inferred"], everything["generated"]) == (3, 9)


def test_exported_runs_score_the_same_in_an_outside_tool(tmp_path):
    legs = scripted(x=lambda q: ["a", "z z"], y=lambda q: ["z z", "a", "m"] if q == "p" else [])
    report = evaluate(hybrid(legs), [{"query": q, "relevant": {"z z": 2, "m": 1}} for q in "pq"])
    report.save_trec(tmp_path)
    qrels = list(ir_measures.read_trec_qrels(str(tmp_path / "qrels.txt")))
    for name, scores in report.scores["all"].items():
        run = ir_measures.read_trec_run(str(tmp_path / f"{name}.run"))
        [outside] = ir_measures.calc_aggregate([ir_measures.nDCG @ 10], qrels, run).values()
        assert outside == pytest.approx(scores["ndcg"])


def test_users_text_stays_text(tmp_path):
    attack = "<script>alert(1)</script>\x1b[2J"
    retriever = hybrid({attack: fixed(attack)})
    report = evaluate(retriever, [{"query": attack, "relevant": [attack + "2"], "type": attack}])
    report.save_html(tmp_path / "report.html")
    for page in (
        (tmp_path / "report.html").read_text(),
        report._repr_html_(),
        retriever.search("q")._repr_html_(),
    ):
        assert "<script" not in page and "&lt;script&gt;" in page
    assert "\x1b" not in str(report)
    report.save_json(tmp_path / "report.json")
    assert json.loads((tmp_path / "report.json").read_text()) == report.to_dict()


def test_tune_adopts_a_real_gain_without_querying_again(tmp_path):
    calls = Counter()
    legs = scripted(
        calls, lexical=lambda q: ["good", *"uvwxyz", "bad"], semantic=lambda q: ["bad", "worse"]
    )
    queries = labelled("identifier", 20)
    tuning = tune(hybrid(legs), queries)
    assert tuning.changed and set(calls.values()) == {1}
    assert tuning.to_dict()["ndcg"]["all"]["cross_validated"] == pytest.approx(1)
    tuning.save(tmp_path / "tuned.toml")
    assert (
        evaluate(hybrid(legs, settings=tmp_path / "tuned.toml"), queries).scores["all"]["fused"][
            "ndcg"
        ]
        == 1
    )


def test_tune_refuses_to_sacrifice_a_type():
    legs = scripted(
        lexical=lambda q: ["good"] if q.startswith("few") else ["bad"],
        semantic=lambda q: ["worse"] if q.startswith("few") else ["good"],
    )
    assert tune(hybrid(legs), labelled("many", 60)).changed
    assert not tune(hybrid(legs), labelled("many", 60) + labelled("few", 10)).changed


def test_tune_reports_no_in_sample_gain():
    legs = scripted(x=lambda q: ["bad"] if q == "t 0" else ["good"], y=lambda q: ["good"])
    tuning = tune(evaluate(hybrid(legs), labelled("t", 20)))
    assert (tuning.changed, tuning.gains["all"].mean) == (False, 0)
    assert "Settings kept" in str(tuning)


CLEAN = "query,relevant,type\npump seal,a;b,mixed\nfan,c,\n"


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        (
            "q.csv",
            "Labels, May\r\n\r\n Query ;RELEVANT;Type\r\npump seal;a|b;Mixed\r\n;;\r\nfan;c;\r\n",
            "utf-16",
        ),
        (
            "q.TSV",
            "type\tquery\trelevant\nmixed\tpump seal\ta\nmixed\tpump seal\tb\n\tfan\tc",
            "utf-8-sig",
        ),
        (
            "q.jsonl",
            '{"query":"pump seal","relevant":["a","b"],"type":"mixed"}\n\n'
            '{"query":"fan","relevant":"c"}',
            "utf-8",
        ),
    ],
)
def test_query_files_as_people_save_them(tmp_path, name, text, encoding):
    (tmp_path / "clean.csv").write_text(CLEAN)
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert load_queries(tmp_path / name) == load_queries(tmp_path / "clean.csv")
    assert load_queries(tmp_path / name)[0].relevant == {"a": 1, "b": 1}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("q.csv", CLEAN + "belt,,\n", "line 4: there are no labels"),
        ("q.csv", CLEAN + "belt, worn,c,t\n", "line 4: more cells"),
        ("q.csv", CLEAN + '"belt,c\n', "line 4.*quotation"),
        ("q.jsonl", '\n{"query": "x"', "line 2: not JSON"),
        ("q.jsonl", '{"query": "x", "relevant": {"a": 0.5}}', "line 1.*whole number"),
        ("q.jsonl", '{"id": 1, "query": "x", "relevant": "a"}\n' * 2, "line 2.*earlier query"),
        ("q.jsonl", "", "no labelled queries"),
    ],
)
def test_bad_rows_are_reported_by_file_and_line(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=message) as raised:
        load_queries(tmp_path / name)
    assert name in str(raised.value)


def test_a_relevant_column_beside_an_id_column_is_the_grade(tmp_path):
    (tmp_path / "q.csv").write_text("query,doc_id,relevant\npump,a,1\npump,b,0\n")
    assert [query.relevant for query in load_queries(tmp_path / "q.csv")] == [{"a": 1}]


def test_capitals_numbers_and_flags_are_identifiers():
    texts = ["ENOENT", "404", "--save-exact", "ENOENT when I save", "a well-known fault"]
    queries = load_queries({"query": text, "relevant": ["a"]} for text in texts)
    assert [query.type for query in queries] == [*["identifier"] * 3, "mixed", "conceptual"]


def reranked(favourite, **settings):
    legs = scripted(x=lambda q: ["bad", "good"], y=lambda q: ["bad", "good"])
    return hybrid(legs, rerank=lambda q, texts: [text == favourite for text in texts], **settings)


def test_what_a_reranker_adds_and_costs(tmp_path):
    report = evaluate(reranked("good", rerank_weight=5), labelled("t", 10))
    mrr = {name: scores["mrr"] for name, scores in report.scores["all"].items()}
    assert mrr == {"x": 0.5, "y": 0.5, "before_rerank": 0.5, "rerank": 1, "fused": 1}
    assert report.latency["rerank"]["median_ms"] > 0
    [finding] = [finding for finding in report.findings if "reranker" in finding]
    assert "voted on 10 of 10" in finding and "by +0.369" in finding
    evaluate(reranked("bad"), labelled("t", 2)).save_html(tmp_path / "report.html")
    assert "before_rerank" in (tmp_path / "report.html").read_text("utf-8")


def test_tune_weighs_the_reranker(tmp_path):
    tuning = tune(reranked("good"), labelled("t", 10))
    assert tuning.changed and tuning.settings.rerank_weight > 2
    tuning.save(tmp_path / "tuned.toml")
    report = evaluate(reranked("good", settings=tmp_path / "tuned.toml"), labelled("t", 10))
    assert report.scores["all"]["fused"]["ndcg"] == 1


@pytest.mark.parametrize(
    "given", [{}, {"c": 60}, {"rerank": lambda q, texts: list(map(len, texts)), "rerank_depth": 8}]
)
def test_every_setting_that_tune_tries_scores_the_same_once_saved(given, tmp_path):
    pick = random.Random(0)
    words = [f"word{chr(97 + n)}" for n in range(25)]
    texts = [" ".join([*pick.sample(words, pick.randint(3, 9)), f"E_{n}00"]) for n in range(120)]
    index = HybridIndex(embedding=word_vectors)
    index.upsert({"id": str(n), "text": text} for n, text in enumerate(texts))
    queries = [
        {"query": " ".join(texts[n].split()[n % 2 * -2 :][:2]), "relevant": [n, n + 1]}
        for n in range(6)
    ]
    report = evaluate(index.as_retriever(**given), queries)
    options = list(_options(report, report.plan.settings))
    for option in options if report.reranked else options[::9] + options[7::8]:
        option.save(tmp_path / "option.toml")
        retriever = index.as_retriever(
            settings=tmp_path / "option.toml", rerank=given.get("rerank")
        )
        again = evaluate(retriever, queries).per_query["fused"]["ndcg"]
        assert list(again) == list(_ndcg(report, option)), option
