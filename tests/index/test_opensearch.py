"""What is particular to a cluster. The contract suite covers the rest."""

import json
import os
import signal
import subprocess
import threading
import traceback
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from llama_index.core import QueryBundle
from llama_index.core.vector_stores import MetadataFilter, MetadataFilters
from opensearchpy import OpenSearch, Transport
from support import (
    KEYS,
    LISTS,
    NESTED,
    SCALARS,
    Counting,
    P,
    filters,
    ids,
    new_name,
    notes,
    varied_documents,
    word_vectors,
)

from hybrid_rrf import HybridIndex, LegError, StoreError
from hybrid_rrf.backends import opensearch_cluster
from hybrid_rrf.cli.main import main
from hybrid_rrf.filters.syntax import parse_filter
from hybrid_rrf.filters.tree import COMPARISONS, WHOLE_VALUE_TESTS, Condition, Not, group, typed
from hybrid_rrf.index.stores.opensearch import filter_terms
from hybrid_rrf.lexical import analysis

ROWS = [{"id": f"d{n}", "text": f"pump part{n % 7} " + "seal " * (n % 5)} for n in range(100)]


@pytest.fixture
def open_index(opensearch, cluster_name):
    def open_index(client=opensearch, **options):
        return HybridIndex.from_opensearch(client, cluster_name, word_vectors, **options)

    return open_index


def interrupted(path, nth, interruption):
    """A client that calls `interruption` just before its nth request to a path."""
    seen = []

    class Interrupting(Transport):
        def perform_request(self, method, url, *arguments, **options):
            if url.endswith(path):
                seen.append(url)
                if len(seen) == nth:
                    interruption()
            return super().perform_request(method, url, *arguments, **options)

    url = os.environ["HYBRID_RRF_OPENSEARCH_URL"]
    return OpenSearch(url, transport_class=Interrupting, timeout=90)


def found(index, where=None):
    """The chunks that pass a filter, on which both legs and `get` must agree."""
    legs = index.as_retriever(c=60, k=1000, depth=1000).search("pump", filter=where).legs
    passing = sorted(ids(index.get(filter=where)))
    assert sorted(legs["lexical"]) == sorted(legs["semantic"]) == passing
    return passing


def test_idf_is_global_and_scores_are_the_embedded_indexs(opensearch, cluster_name):
    remote = HybridIndex.from_opensearch(
        opensearch, cluster_name, word_vectors, shards=4, k1=0.9, b=0.4
    )
    local = HybridIndex(embedding=word_vectors, k1=0.9, b=0.4)
    rankings = []
    for index in (remote, local):
        index.upsert(ROWS)
        rankings.append(index.search("part3 seal").fusion.lists)
    assert rankings[0]["lexical"].ids == rankings[1]["lexical"].ids
    for leg in ("lexical", "semantic"):
        assert rankings[0][leg].scores == pytest.approx(rankings[1][leg].scores, abs=1e-5)


def test_reopening(opensearch, cluster_name):
    HybridIndex.from_opensearch(opensearch, cluster_name, word_vectors, language="german").upsert(
        ["Häuser"]
    )
    assert len(HybridIndex.from_opensearch(opensearch, cluster_name, None).search("Haus")) == 1
    assert HybridIndex.from_opensearch(opensearch, cluster_name, Counting()).search("Haus")
    with pytest.raises(ValueError, match="does not reproduce"):
        HybridIndex.from_opensearch(
            opensearch, cluster_name, lambda texts: word_vectors(["x" for _ in texts])
        )
    with pytest.raises(StoreError, match="copy_to"):
        HybridIndex.from_opensearch(opensearch, cluster_name, word_vectors, language="french")


def test_another_programs_index_is_left_alone(opensearch, cluster_name):
    opensearch.indices.create(index=cluster_name)
    with pytest.raises(StoreError, match="not a hybrid-rrf index"):
        HybridIndex.from_opensearch(opensearch, cluster_name, None)


def test_the_command_copies_an_index_without_its_model(opensearch, cluster_name, tmp_path):
    HybridIndex(tmp_path, Counting()).upsert(P)
    assert main(["copy", str(tmp_path), os.environ["HYBRID_RRF_OPENSEARCH_URL"], cluster_name]) == 0
    copied = HybridIndex.from_opensearch(opensearch, cluster_name, embedding := Counting())
    assert copied.search("fan belt").legs["semantic"][0] == "c"
    assert embedding.calls[1:] == [["fan belt"]]  # after one text that checks the model


LONG = "x" * 300
ODD = [
    *(LONG + "a", LONG + "b", "RED wine", "KÜHLER", "\u212a", "a*b?\\", "😀", "2024-01-31T07"),
    *(-1.2, -1.25, -12, 10**400, 1e-300, -1e-300, float("inf"), float("-inf")),
]
MIXED = [[], [["red"]], [None], ["2024-01-31T11:00:00+05:00", "2024-01-31T07"], [LONG + "c", 2]]
PARTS = ["", "e", "RED", "ü", "k", "*", "\\", "b?", "T09", "xa", LONG, "\ud800"]
_keys, _values = st.sampled_from([*KEYS, "x.y.z"]), st.sampled_from(SCALARS + ODD).map(typed)
_ordered = _values.filter(lambda value: value[0] != "boolean")
_conditions = st.one_of(
    filters.map(parse_filter).filter(bool),
    st.builds(Condition, _keys, st.sampled_from(list(COMPARISONS)), _ordered),
    st.builds(Condition, _keys, st.just("$in"), st.frozensets(_values, min_size=1, max_size=3)),
    st.builds(Condition, _keys, st.just("$contains"), _values),
    st.builds(
        Condition,
        _keys,
        st.sampled_from(list(WHOLE_VALUE_TESTS)),
        st.sampled_from(PARTS).map(typed),
    ),
)
every_filter = st.recursive(
    _conditions,
    lambda inner: (
        st.builds(Not, inner) | st.builds(group, st.booleans(), st.lists(inner, max_size=3))
    ),
    max_leaves=3,
)


@pytest.mark.parametrize(("max_clauses", "examples"), [(filter_terms.MAX_CLAUSES, 100), (3, 25)])
def test_every_filter_means_what_the_evaluator_says(open_index, monkeypatch, max_clauses, examples):
    monkeypatch.setattr(filter_terms, "MAX_CLAUSES", max_clauses)
    documents = varied_documents([*SCALARS, *LISTS, *NESTED, *ODD, *MIXED, None, float("nan")])
    index = open_index()
    index.upsert(documents)
    retriever = index.as_retriever(weights=[0, 1], k=1000, depth=1000)

    @settings(max_examples=examples)
    @given(every_filter)
    @example(Condition("x", "$gt", typed(LONG + "a")))
    @example(Condition("x", "$lt", typed(-1.2)))
    @example(Condition("x", "$lt", typed("2024-01-31T08:00:00Z")))
    @example(Not(Condition("x", "$substring", typed("xa"))))
    @example(Condition("x", "$substring", typed("*")))
    @example(Condition("x", "$substring_any_case", typed("k")))
    def check(where):
        eligible = sorted(d.id for d in documents if where.matches(d.metadata))
        assert sorted(retriever.search("pump", filter=where).legs["semantic"]) == eligible
        assert sorted(ids(index.get(filter=where))) == eligible

    check()


def test_filters_beyond_the_clusters_limit_on_clauses(open_index):
    mine = [f"g{n}." for n in range(1100)]
    values = {"list": ["hr", "g7."], "other": ["hr"], "text": "hr,g9."}
    index = open_index()
    index.upsert({"id": k, "text": "pump", "metadata": {"g": v}} for k, v in values.items())

    def llama(operator, values=mine):
        return MetadataFilters(filters=[MetadataFilter(key="g", value=values, operator=operator)])

    assert found(index, {"g": {"$in": mine}}) == ["list"]
    assert found(index, {"$or": [{"g": {"$contains": g}} for g in mine]}) == ["list"]
    assert found(index, {"$or": [{"g": {"$eq": g, "$gt": "h"}} for g in mine[:400]]}) == ["list"]
    assert found(index, {"$and": [{"g": {"$ne": g}} for g in mine]}) == ["other", "text"]
    assert found(index, llama("any")) == ["list", "text"]
    index.upsert([{"id": "all", "text": "pump", "metadata": {"g": mine[:200]}}])
    assert found(index, llama("all", mine[:200])) == ["all"]
    [hit, *_] = index.search(
        "pump " + " ".join(f"w{n}" for n in range(2000)), filter=llama("all", mine[:200])
    )
    assert (hit.id, "of the query's terms" in notes(hit)) == ("all", True)


def test_it_survives_update_by_query_and_reindex(opensearch, cluster_name, open_index):
    index = open_index()
    index.upsert(P)
    before = index.search("pump seal", filter={"team": {"$ne": "blue"}})
    opensearch.update_by_query(index=cluster_name, refresh=True)
    copy = HybridIndex.from_opensearch(opensearch, target := new_name(), word_vectors)
    try:
        body = {"source": {"index": cluster_name}, "dest": {"index": target}}
        opensearch.reindex(body=body, refresh=True)
        for name, survivor in ((cluster_name, index), (target, copy)):
            opensearch.indices.put_settings(index=name, body={"blocks.write": True})  # no repairs
            assert (
                survivor.search("pump seal", filter={"team": {"$ne": "blue"}}).legs == before.legs
            )
            opensearch.indices.put_settings(index=name, body={"blocks.write": False})
            assert survivor.delete(filter={"team": {"$ne": "red"}}) == 2
            assert ids(survivor) == ["a"]
    finally:
        opensearch.indices.delete(index=target)


def test_delete_judges_by_the_metadata_as_it_is_when_deleting(opensearch, cluster_name, open_index):
    other = open_index()
    other.upsert([*P, {"id": "d", "text": "hose", "metadata": {"team": "blue"}}])
    edit = {"doc": {"metadata": '{"team": "red"}'}}  # its filter terms still say blue
    opensearch.update(index=cluster_name, id="d", body=edit, refresh=True)
    meanwhile = [{"id": "b", "text": "moved", "metadata": {"team": "red"}}, P[2]]
    index = open_index(interrupted("_bulk", 1, lambda: other.upsert(meanwhile)))
    assert index.delete(filter={"team": "blue"}) == 1
    assert ids(index) == ["a", "b", "d"]


def test_replacing_spares_a_chunk_that_changes_hands_meanwhile(open_index):
    other = open_index()
    other.upsert(P)
    meanwhile = [{"id": "b", "text": "moved", "metadata": {"team": "red"}}]
    index = open_index(interrupted("_bulk", 1, lambda: other.upsert(meanwhile)))
    index.upsert([{"id": "e", "text": "hose"}], replace={"team": "blue"})
    assert ids(index) == ["a", "b", "e"]


FORMAT_1, FORMAT_2 = "95ec2b6", "242b568"


@pytest.fixture
def replay(request, opensearch, cluster_name):
    """Writes an index as a released commit did. Calling it writes that release's chunks again."""
    commit = getattr(request, "param", FORMAT_1)
    recording = Path(__file__).with_name("released_opensearch") / f"{commit}.json"
    requests = json.loads(recording.read_text())

    def replay(requests=requests[-1:]):
        for method, path, body in requests:
            opensearch.transport.perform_request(method, f"/{cluster_name}{path}", body=body)
        opensearch.indices.refresh(index=cluster_name)

    replay(requests)
    return replay


RELEASED_IDS = ["a", "b", "c", "d", "long" * 130, "node"]


def assert_whole(index):
    assert found(index) == RELEASED_IDS
    assert found(index, {"tags": {"$nin": ["draft"]}}) == RELEASED_IDS[1:]
    assert found(index, {"site.hall": 2}) == ["b"]
    assert found(index, {"at": {"$gte": "2024-01-31T08:00:00Z"}}) == ["d"]
    assert found(index, {"ref_doc_id": "manual"}) == ["node"]
    embedded = HybridIndex(embedding=word_vectors)
    index.copy_to(embedded)
    for query in ("universities", "RT450B", "12500", "Kuehler", "fan belt"):
        assert index.search(query).legs == embedded.search(query).legs


@pytest.mark.parametrize("replay", [FORMAT_1, FORMAT_2], indirect=True)
def test_a_released_index_opens_whole(replay, open_index):
    index = open_index()
    assert_whole(index)
    replay()  # a program of that release is still writing
    assert_whole(index)


@pytest.mark.parametrize("replay", [FORMAT_1, FORMAT_2], indirect=True)
def test_a_released_index_can_be_reindexed_into_a_new_one(replay, opensearch, cluster_name):
    target = f"{cluster_name}-copy"
    try:
        copy = HybridIndex.from_opensearch(opensearch, target, word_vectors)
        body = {"source": {"index": cluster_name}, "dest": {"index": target}}
        assert not opensearch.reindex(body=body, refresh=True)["failures"]
        assert_whole(copy)
    finally:
        opensearch.indices.delete(index=target)


def test_an_index_of_format_1_that_lost_its_terms(replay, open_index, opensearch, cluster_name):
    opensearch.update_by_query(index=cluster_name, refresh=True)
    assert_whole(open_index())


def test_an_interrupted_upgrade_resumes(replay, open_index, monkeypatch):
    def stop():
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(opensearch_cluster, "_PAGE", 2)
        open_index(interrupted("_bulk", 2, stop))
    assert_whole(open_index())


def test_an_upgrade_keeps_what_another_program_writes_meanwhile(replay, open_index):
    def meanwhile():
        other = open_index()
        other.upsert([{"id": "a", "text": "new pump", "metadata": {"tenant": "globex"}}])
        other.delete(["b"])

    index = open_index(interrupted("_bulk", 1, meanwhile))
    assert found(index, {"tenant": "acme"}) == ["node"]
    assert (index.search("new").legs["lexical"], len(index)) == (["a"], 5)


@pytest.mark.parametrize("replay", [FORMAT_1, FORMAT_2], indirect=True)
def test_a_reader_never_answers_from_stale_terms(replay, open_index, opensearch, cluster_name):
    opensearch.indices.put_settings(index=cluster_name, body={"blocks.write": True})
    reader = open_index()
    assert ids(reader.get(filter={"tags": "pumps"})) == ["a"]
    with pytest.raises(LegError, match=r"a client that may write.*FORBIDDEN"):
        reader.search("pump")

    opensearch.indices.put_settings(index=cluster_name, body={"blocks.write": False})
    open_index()
    opensearch.indices.put_settings(index=cluster_name, body={"blocks.write": True})
    assert found(reader) == RELEASED_IDS


def test_another_stemmer_version_is_refused_until_asked_to_reanalyze(open_index, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(analysis, "signature", lambda: "an older stemmer")
        patch.setattr(analysis.Analyzer, "document", lambda *_: ["univers"])
        older = open_index()
        older.upsert([{"id": "u", "text": "university"}])

    index = open_index()
    with pytest.raises(LegError, match=r"an older stemmer.*reanalyze=True"):
        index.search("university")
    with pytest.raises(StoreError, match="reanalyze=True"):
        index.upsert(P)
    open_index(reanalyze=True)
    assert index.search("university").legs["lexical"] == ["u"]
    with pytest.raises(LegError, match="another stemmer"):
        older.search("university")


def test_a_later_analysis_upgrades_the_index_for_good(open_index, monkeypatch):
    index = open_index()
    index.upsert(P)
    with monkeypatch.context() as patch:
        patch.setattr(analysis, "VERSION", analysis.VERSION + 1)
        assert found(open_index(), {"team": "red"}) == ["a"]
    with pytest.raises(LegError, match="Upgrade hybrid-rrf"):
        index.search("pump")


def test_losing_a_node(opensearch, cluster_name):
    [second] = [n for n in opensearch.nodes.info()["nodes"].values() if n["name"] == "node2"] or [
        None
    ]
    if second is None or opensearch.info()["cluster_name"] != "hybrid-rrf-tests":
        pytest.skip("only the cluster of .ci/opensearch may be harmed")
    names = cluster_name, f"{cluster_name}-bare"
    safe, bare = (
        HybridIndex.from_opensearch(opensearch, name, word_vectors, shards=4, replicas=replicas)
        for name, replicas in zip(names, (1, 0), strict=True)
    )
    try:
        for index in (safe, bare):
            index.upsert(ROWS)
        opensearch.cluster.health(index=",".join(names), wait_for_status="green")
        before = safe.search("pump seal", k=100)
        os.kill(second["process"]["id"], signal.SIGKILL)
        opensearch.cluster.health(wait_for_nodes="1")

        assert safe.search("pump seal", k=100) == before
        with pytest.raises(LegError, match="shard"):
            bare.search("pump seal")
        with pytest.raises(StoreError):
            len(bare)
        degraded = bare.as_retriever(on_error="degrade", k=100).invoke("pump seal")
        assert 0 < len(degraded) < 100
        assert all("degraded" in notes(hit) for hit in degraded)
    finally:
        opensearch.indices.delete(index=names[1])
        subprocess.run([Path(__file__).parents[2] / ".ci" / "opensearch", "start"], check=True)


@contextmanager
def stand_in(answer):
    """A client of a local server that records requests, for what the test cluster cannot do."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            lines = [json.loads(line) for line in body.splitlines()]
            requests.append((self.command, self.path.split("?")[0], lines))
            status, reply = answer(*requests[-1])
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        do_POST = do_PUT = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield (
            OpenSearch(f"http://127.0.0.1:{server.server_port}", http_auth=("user", SECRET)),
            requests,
        )
        server.shutdown()


SECRET = "hush-hush"
SHARDS = {"_shards": {"total": 1, "successful": 1, "failed": 0}, "timed_out": False}


class WithPlugin:
    """Accepts the k-NN settings, rejects the first write of "b", and never takes "c"."""

    def __init__(self):
        self.mappings, self.rejected = None, False

    def __call__(self, method, path, lines):
        if method == "PUT" and not path.endswith("_bulk"):
            self.mappings = lines[0].get("mappings", lines[0])
        if path.endswith("_mapping") and method == "GET":
            return (200, {"kb": {"mappings": self.mappings}}) if self.mappings else (404, {})
        if path.endswith("_bulk"):
            items = [{"index": self.outcome(line["index"]["_id"])} for line in lines[::2]]
            return 200, {"items": items}
        hits = {"hits": [{"sort": [0.75, "a"]}], "total": {"value": 1}}
        if not self.rejected or lines[0].get("size") == 0:  # nothing is stored yet, or stale
            hits = {"hits": [], "total": {"value": 0}}
        docs = [{"_source": self.source()}] if self.rejected else []
        return 200, {**SHARDS, "hits": hits, "docs": docs}

    def outcome(self, id_):
        if id_ == "b" and not self.rejected:
            self.rejected = True
            return {"_id": id_, "status": 429}
        failure = {"status": 400, "error": {"type": "mapper_parsing_exception", "reason": "no"}}
        return {"_id": id_, **(failure if id_ == "c" else {"status": 201})}

    def source(self):
        return {"id": "a", "text": "pump", "metadata": '{"team": "red"}'}


def test_bulk_failures_are_named_and_the_knn_plugin_is_used_where_it_exists():
    records = [{"id": id_, "text": "pump", "vector": word_vectors([id_])[0]} for id_ in "abc"]
    with stand_in(WithPlugin()) as (client, requests):
        index = HybridIndex.from_opensearch(client, "kb", word_vectors, check_model=False)
        with pytest.raises(StoreError, match="'c': mapper_parsing_exception") as raised:
            index.upsert(records)
        [hit] = index.as_retriever(weights=[0, 1]).search("pump", filter={"team": "red"})
        index.as_llama_index_retriever(weights=[0, 1]).retrieve(
            QueryBundle("q", embedding=[0] * 32)
        )
    assert list(raised.value.failures) == ["c"]
    bulks = [
        [line["index"]["_id"] for line in lines[::2]]
        for _, path, lines in requests
        if "_bulk" in path
    ]
    assert bulks == [["a", "b", "c"], ["b"]]

    created, mapped = (
        lines[0] for method, path, lines in requests if method == "PUT" and "_bulk" not in path
    )
    assert created["settings"]["index.knn"] is True
    assert mapped["properties"]["vector"]["dimension"] == 32
    queries = [lines[0].get("query", {}) for _, path, lines in requests if "_search" in path]
    [knn] = (query["knn"]["vector"] for query in queries if "knn" in query)  # not the zero vector
    assert (knn["k"], len(knn["vector"]), "filter" in knn) == (200, 32, True)
    assert (ids([hit]), hit.metadata["rrf_legs"]["semantic"]["score"]) == (["a"], 0.5)


@pytest.mark.parametrize(
    ("status", "reply", "reason"),
    [
        (401, {"error": "Unauthorized"}, "Unauthorized"),
        (
            403,
            {
                "error": {
                    "type": "security_exception",
                    "reason": "no permissions for [mappings/get]",
                }
            },
            r"security_exception: no permissions for \[mappings/get\]",
        ),
        (403, {"Message": "User: x is not authorized to perform: es:ESHttpGet"}, "es:ESHttpGet"),
        (403, {"message": f"The signature does not match.\n\ntoken:{SECRET}"}, "does not match"),
    ],
)
def test_a_refusal_gives_the_servers_reason_and_no_credentials(caplog, status, reply, reason):
    with stand_in(lambda *_: (status, reply)) as (client, _):
        with pytest.raises(StoreError, match=reason) as raised:
            HybridIndex.from_opensearch(client, "kb", None)
        assert SECRET not in "".join(traceback.format_exception(raised.value)) + caplog.text
