import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import fixed, fused, ids

from hybrid_rrf import HybridRRFRetriever, Settings, fuse

OUTSIDE_FIGURES = [
    pytest.param(["ab", "bc"], 2, None, {"b": 7 / 12, "a": 1 / 3, "c": 1 / 4}, id="by hand"),
    pytest.param(
        ["4321", "3215"], 1, None,
        {"3": 0.8333334, "2": 0.5833334, "4": 0.5, "1": 0.45, "5": 0.2},
        id="Elasticsearch",
    ),
    pytest.param(
        ["12", "234"], 60, None,
        {"2": 0.032522473, "1": 0.016393442, "3": 0.016129032, "4": 0.015873017},
        id="OpenSearch",
    ),
    pytest.param(
        ["12", "234"], 1, [0.3, 0.7],
        {"2": 0.45, "3": 0.23333333, "4": 0.175, "1": 0.15},
        id="OpenSearch, weighted",
    ),
]  # fmt: skip


@pytest.mark.parametrize(("legs", "c", "weights", "expected"), OUTSIDE_FIGURES)
def test_scores_match_outside_figures(legs, c, weights, expected):
    pure = fuse({"x": list(legs[0]), "y": list(legs[1])}, c=c, weights=weights)
    wrapped = fused(fixed(*legs[0]), fixed(*legs[1]), c=c, weights=weights)
    for result in (pure, wrapped):
        assert ids(result) == list(expected)
        assert [hit.score for hit in result] == pytest.approx(list(expected.values()), abs=1e-7)
        assert [hit.rank for hit in result] == list(range(1, len(expected) + 1))


@pytest.mark.parametrize(
    ("legs", "weights", "order"),
    [
        pytest.param(["abbb", "a"], None, "ab", id="repeats do not vote again"),
        pytest.param(["a", "b"], [1, 3], "ba", id="weights count"),
        pytest.param(["a", "b"], None, "ab", id="ties go by id"),
        pytest.param(["b", "a"], None, "ab", id="ties ignore the order of legs"),
        pytest.param(["a", "b"], [1, 0], "a", id="a leg of weight 0 adds nothing"),
    ],
)
def test_order(legs, weights, order):
    assert ids(fuse({"x": list(legs[0]), "y": list(legs[1])}, weights=weights)) == list(order)
    assert ids(fused(fixed(*legs[0]), fixed(*legs[1]), weights=weights)) == list(order)


def test_repeats_take_up_no_rank():
    assert fuse({"x": list("aab")})[1].legs["x"]["rank"] == 2
    assert fused(fixed(*"aab"))[1].metadata["rrf_legs"]["Fixed"]["rank"] == 2


@pytest.mark.parametrize("k", [1, 2])
def test_top_hit_does_not_change_with_k(k):
    assert fused(fixed(*"ab"), fixed(*"cb"), k=k)[0].id == "b"


@given(
    st.lists(
        st.tuples(st.lists(st.sampled_from("abcdefg")), st.floats(0.01, 9)), min_size=1, max_size=4
    ),
    st.floats(0.1, 100),
    st.randoms(),
)
def test_order_of_legs_never_matters_and_contributions_add_up(legs, c, random):
    def run():
        return fused(*(fixed(*listed) for listed, _ in legs), weights=[w for _, w in legs], c=c)

    first = run()
    random.shuffle(legs)
    assert [(hit.id, hit.score) for hit in run()] == [(hit.id, hit.score) for hit in first]
    for hit in first:
        votes = hit.metadata["rrf_legs"].values()
        assert hit.score == math.fsum(vote["weight"] / (c + vote["rank"]) for vote in votes)


def test_annotation():
    retriever = HybridRRFRetriever(retrievers={"x": fixed(*"ab"), "y": fixed("b")}, c=2, k=1)
    result = retriever.search("query")
    unscored = {"weight": 1, "score": None, "score_kind": None}
    assert result[0].metadata == {
        "rrf_notice": "ranking, not verification",
        "rrf_id": "b",
        "rrf_rank": 1,
        "rrf_score": pytest.approx(7 / 12),
        "rrf_rule": "sum(weight / (2 + rank))",
        "rrf_legs": {
            "x": {"rank": 2, "contribution": 1 / 4, **unscored},
            "y": {"rank": 1, "contribution": 1 / 3, **unscored},
        },
    }
    assert (ids(result), ids(result.pool)) == (["b"], ["b", "a"])
    assert result.legs == {"x": ["a", "b"], "y": ["b"]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"retrievers": []}, "at least one"),
        ({"retrievers": fixed("a")}, "must be a list"),
        ({"retrievers": [object()]}, "cannot be a leg"),
        ({"weights": [1, -1]}, "not negative"),
        ({"weights": [1, math.nan]}, "finite"),
        ({"weights": [0, 0]}, "all zero"),
        ({"weights": [1]}, "1 values for the 2 legs"),
        ({"weights": {"typo": 1}}, "typo"),
        ({"weights": "equal"}, "auto"),
        ({"c": 0}, "c must be a positive"),
        ({"k": 0}, "k must be"),
        ({"k": True}, "k must be"),
        ({"depth": [5, 0]}, "depth must be"),
        ({"method": "borda"}, "minmax"),
        ({"on_error": "ignore"}, "degrade"),
        ({"timeout": 0}, "timeout"),
        ({"min_score": 0.5}, "one value a leg"),
        ({"wieghts": [1, 1]}, "wieghts"),
        ({"filter": {"x": {"$like": 1}}}, r"\$like"),
    ],
)
@pytest.mark.parametrize("framework", ["langchain", "llama_index"])
def test_bad_arguments_name_the_cause(framework, arguments, message):
    kind = pytest.importorskip(f"hybrid_rrf.{framework}").HybridRRFRetriever
    with pytest.raises((ValueError, TypeError), match=message):
        kind(**{"retrievers": [fixed("a"), fixed("b")], **arguments})


@pytest.mark.parametrize("setting", [{"method": "minmax"}, {"min_score": [0.5]}])
def test_settings_that_need_scores_refuse_a_leg_without_them(setting):
    with pytest.raises(ValueError, match="needs raw scores"):
        fused(fixed("a"), **setting)


def test_settings_round_trip_and_reach_a_retriever(tmp_path):
    path = tmp_path / "settings.toml"
    settings = Settings(k=1, depth={"x": 5}, c=2, weights={"x": 1, "y": 3})
    settings.save(path)
    assert Settings.load(path) == settings
    legs = {"x": fixed("a"), "y": fixed("b")}
    assert [
        (h.id, h.score) for h in HybridRRFRetriever(retrievers=legs, settings=path).search("q")
    ] == [("b", 1)]
    assert len(HybridRRFRetriever(retrievers=legs, settings=path, k=2).search("q")) == 2
    path.write_text("dept = 5")
    with pytest.raises(ValueError, match=r"settings\.toml.*dept"):
        Settings.load(path)
