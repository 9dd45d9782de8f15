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
from opensearchpy import OpenSearch
from support import Counting, P, ids, notes, word_vectors

from hybrid_rrf import HybridIndex, LegError, StoreError
from hybrid_rrf.cli.main import main

ROWS = [{"id": f"d{n}", "text": f"pump part{n % 7} " + "seal " * (n % 5)} for n in range(100)]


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
    with pytest.raises(ValueError, match=r"word_vectors.*Counting"):
        HybridIndex.from_opensearch(opensearch, cluster_name, Counting())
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
    assert embedding.calls == [["fan belt"]]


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
        return 200, {**SHARDS, "hits": hits, "docs": [{"_source": self.source()}]}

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
        index = HybridIndex.from_opensearch(client, "kb", word_vectors)
        with pytest.raises(StoreError, match="'c': mapper_parsing_exception") as raised:
            index.upsert(records)
        [hit] = index.as_retriever(weights=[0, 1]).search("pump", filter={"team": "red"})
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
    [knn] = (lines[0]["query"]["knn"]["vector"] for _, path, lines in requests if "_search" in path)
    assert (knn["k"], len(knn["vector"]), "filter" in knn) == (100, 32, True)
    assert (ids([hit]), hit.metadata["rrf_legs"]["semantic"]["score"]) == (["a"], 0.5)


def test_credentials_appear_in_no_error_or_log(caplog):
    with stand_in(lambda *_: (401, {"error": "Unauthorized"})) as (client, _):
        with pytest.raises(StoreError, match="access denied") as raised:
            HybridIndex.from_opensearch(client, "kb", None)
        assert SECRET not in "".join(traceback.format_exception(raised.value)) + caplog.text
