from contextlib import nullcontext
from datetime import UTC, date, datetime
from pathlib import Path

import pytest
from langchain_core.documents import Document
from llama_index.core.vector_stores import MetadataFilter, MetadataFilters
from llama_index.core.vector_stores.utils import build_metadata_filter_fn
from support import P, fixed, fused, ids, notes

from hybrid_rrf import FilterError, HybridIndex, HybridRRFRetriever
from hybrid_rrf.filters.syntax import parse_filter

ROW = {
    "n": 1,
    "flag": True,
    "day": "2024-03-01",
    "tags": ["x", 1],
    "a.b": 2,
    "a": {"b": 3},
    "none": None,
    "site": {"hall": 2},
    "early": "2024-03-01T11:00+05:00",
    "late": datetime(2024, 3, 1, 9, tzinfo=UTC),
    "path": Path("a.md"),
}


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ({"n": 1.0}, True),
        ({"n": True}, False),
        ({"flag": 1}, False),
        ({"n": "1"}, False),
        ({"n": 1, "flag": False}, False),
        ({"n": {"$gte": 1, "$lt": 1.5}}, True),
        ({"n": {"$gt": 1}}, False),
        ({"n": {"$lte": "9"}}, False),
        ({"flag": {"$gt": 0}}, False),
        ({"day": {"$gt": "2024-02-29"}}, True),
        ({"n": {"$in": []}}, False),
        ({"n": {"$nin": []}}, True),
        ({"gone": {"$ne": 1}}, True),
        ({"gone": {"$nin": [1]}}, True),
        ({"gone": {"$lt": 1}}, False),
        ({"none": {"$exists": False}}, True),
        ({"tags": {"$contains": 1.0}}, True),
        ({"tags": {"$contains": True}}, False),
        ({"day": {"$contains": "2024"}}, False),
        ({"tags": "x"}, True),
        ({"tags": {"$ne": "x"}}, False),
        ({"tags": {"$in": ["y", "x"]}}, True),
        ({"tags": {"$nin": ["y", "x"]}}, False),
        ({"tags": {"$nin": ["y"]}}, True),
        ({"tags": {"$gte": 1}}, True),
        ({"$or": [{"day": {"$contains": "2024-03-01"}}, {"day": {"$contains": 1}}]}, False),
        ({"$or": [{"tags": {"$contains": "y"}}, {"tags": {"$contains": 1}}]}, True),
        ({"site.hall": 2}, True),
        ({"site.hall.door": {"$exists": True}}, False),
        ({"early": {"$gte": "2024-03-01T08:00Z"}}, False),
        ({"late": {"$gte": "2024-03-01T08:00Z"}}, True),
        ({"early": datetime(2024, 3, 1, 6, tzinfo=UTC)}, True),
        ({"early": {"$gte": date(2024, 3, 1)}}, True),
        ({"day": date(2024, 3, 1)}, True),
        ({"path": "a.md"}, True),
        ({"a.b": 2}, True),
        ({"a.b": 3}, False),
        ({"$or": [{"n": 2}, {"$not": {"n": 2}}]}, True),
        ({"$or": []}, False),
        ({"$not": {}}, False),
    ],
)
def test_meaning(where, expected):
    assert parse_filter(where).matches(ROW) is expected


def nested(depth):
    return {"$not": nested(depth - 1)} if depth else {"n": 1}


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"tenant": None}, "None"),
        ({"tenant": {"$in": ["a", None]}}, "None"),
        ({"tenant": {}}, "empty"),
        ({"tenant": ["a", "b"]}, r"\$in"),
        ({"tenant": {"$in": "ab"}}, "takes a list"),
        ({"n": {"$regex": "x"}}, r"\$regex"),
        ({"$nor": []}, r"\$nor"),
        ({"n": float("nan")}, "nan"),
        ({"n": {"$exists": 1}}, "True or False"),
        ("n = 1", "dictionary"),
        (nested(40), "levels deep"),
        ({"$or": [{"n": n} for n in range(20_000)]}, "too large"),
        (
            MetadataFilters(filters=[MetadataFilter(key="n", value=1, operator="text_match")]),
            "text_match",
        ),
    ],
)
def test_errors(where, message):
    with pytest.raises(FilterError, match=message):
        parse_filter(where)


@pytest.mark.parametrize("stored", [None, "", "red,blue", "Red", ["red", "blue"], ["reddish"]])
@pytest.mark.parametrize("condition", ["and", "not"])
@pytest.mark.parametrize(
    ("operator", "value"),
    [
        ("contains", "red"),
        ("any", ["green", "blue"]),
        ("any", []),
        ("all", ["red", "blue"]),
        ("all", []),
        ("text_match", "red"),
        ("text_match_insensitive", "RED"),
        ("is_empty", None),
    ],
)
def test_llama_indexs_own_operators_have_its_meaning(stored, condition, operator, value):
    test = MetadataFilter(key="tags", value=value, operator=operator)
    source, row = MetadataFilters(filters=[test], condition=condition), {"tags": stored}
    if "text_match" in operator and isinstance(stored, list):
        expected = condition == "not"  # LlamaIndex raises
    else:
        expected = build_metadata_filter_fn(lambda _: row, source)("id")
    assert parse_filter(source).matches(row) is expected


def test_an_empty_or_matches_nothing():
    assert not parse_filter(MetadataFilters(filters=[], condition="or")).matches(ROW)
    assert parse_filter(MetadataFilters(filters=[])) is None


def test_a_call_can_only_narrow():
    retriever = HybridRRFRetriever(retrievers=[fixed(*P)], filter={"team": "blue"})
    assert ids(retriever.invoke("q", filter={})) == ["b", "c"]
    assert retriever.invoke("q", filter={"team": "red"}) == []


def test_a_changed_filter_holds_at_once():
    retriever = HybridRRFRetriever(retrievers=[fixed(*P)], filter={"team": {"$in": ["blue"]}})
    retriever.filter["team"]["$in"][0] = "red"
    assert ids(retriever.invoke("q")) == ["a"]
    retriever.filter = {"team": "blue"}
    assert ids(retriever.invoke("q")) == ["b", "c"]


def test_a_leg_that_is_filtered_afterwards_says_so():
    [hit] = fused(fixed(*P[::-1]), filter={"team": "red"})
    assert hit.metadata["rrf_legs"]["Fixed"]["rank"] == 1
    assert "Fixed: this leg could only be filtered afterwards" in notes(hit)


def test_a_copy_with_a_failing_value_rules_the_id_out_everywhere():
    moved = Document("pump seal", id="a", metadata={"team": "blue"})
    assert ids(fused(fixed(P[0]), fixed(moved), filter={"team": "red"})) == []


def test_a_copy_that_lacks_the_key_loses_only_its_own_vote():
    [hit] = fused(fixed(P[0]), fixed(Document("pump seal", id="a")), filter={"team": "red"})
    assert list(hit.metadata["rrf_legs"]) == ["Fixed_1"]


@pytest.mark.parametrize(
    ("where", "allowed"),
    [
        (None, False),
        ({"n": 1}, False),
        ({"team": {"$ne": "red"}}, False),
        ({"team": {"$gte": ""}}, False),
        ({"$or": [{"team": "red"}, {"n": 1}]}, False),
        ({"$not": {"team": "red"}}, False),
        ({"team": "red", "n": {"$ne": 1}}, True),
        ({"team": {"$in": []}}, True),
        ({"$or": [{"team": "red", "n": 1}, {"team": "blue"}]}, True),
    ],
)
def test_a_required_filter(where, allowed):
    retriever = HybridRRFRetriever([fixed(*P)], require_filter=["team"])
    with nullcontext() if allowed else pytest.raises(FilterError, match="requires a filter on"):
        retriever.invoke("q", filter=where)


@pytest.mark.parametrize(
    ("stored", "test", "expected"),
    [
        ("2026-02-01 22:00:00", {"$lt": "2026-02-01T08:00:00"}, False),
        ("2026-02-01T06:00:00", {"$gt": "2026-02-01 08:00"}, False),
        ("2026-02-01 08:00:00.000", "2026-02-01T08:00", True),
        ("2026-02-01 08:00:00", "2026-02-01 09:00:00 +01:00", True),
        ("2026-02-01 08:00:00", {"$between": ["2026-02-01", "2026-02-01T08:00:00Z"]}, True),
        ("2026-02-01 22:00:00 UTC", {"$lt": "2026-02-01T08:00:00"}, False),
        (5, {"$between": [1, 4]}, False),
        ("a[b]*?\nc", {"$like": "a[b]*?_c"}, True),
        ("abc", {"$like": "a*"}, False),
        ("100%", {"$like": r"100\%"}, True),
        ("1000", {"$like": r"100\%"}, False),
        (["x", "Ärger"], {"$ilike": "är%"}, True),
        ("Ärger", {"$like": "är%"}, False),
        (12, {"$like": "1%"}, False),
        ("a" * 5000, {"$like": "%a" * 50 + "b"}, False),
    ],
    ids=lambda value: str(value)[:40],
)
def test_timestamps_ranges_and_patterns(stored, test, expected):
    assert parse_filter({"x": test}).matches({"x": stored}) is expected
    index = HybridIndex(None, None)
    index.upsert([{"text": "t", "metadata": {"x": stored}}])
    assert len(index.search("t", filter={"x": test})) == expected


@pytest.mark.parametrize("test", [{"$between": [1]}, {"$between": "ab"}, {"$like": 1}])
def test_a_bad_range_or_pattern_is_refused(test):
    with pytest.raises(FilterError, match="takes"):
        parse_filter({"x": test})
