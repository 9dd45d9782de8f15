import asyncio
import json
import re
import threading
import zlib
from collections import Counter
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from uuid import UUID

import httpx
import pytest
from backends.filled import (
    UNEQUAL,
    Given,
    check_arguments,
    check_metric,
    check_pushdown,
    chunks_with,
    documents_of,
    index_of,
    node_of,
    numbered,
)
from hypothesis import given
from langchain_qdrant import QdrantVectorStore, RetrievalMode, SparseEmbeddings, SparseVector
from llama_index.core import VectorStoreIndex
from llama_index.core.vector_stores import MetadataFilter, MetadataFilters
from llama_index.vector_stores.qdrant import QdrantVectorStore as LlamaQdrant
from pydantic_core import to_json
from qdrant_client import AsyncQdrantClient, QdrantClient, models
from qdrant_client.http.exceptions import UnexpectedResponse
from store_suite import StoreSuite, nodes_of
from support import (
    LISTS,
    NESTED,
    SCALARS,
    WordEmbedding,
    WordEmbeddings,
    filters,
    varied_documents,
)
from words_suite import WordsSuite, check_forked_workers

from hybrid_rrf import HybridRRFRetriever
from hybrid_rrf.backends import backend_for
from hybrid_rrf.backends.contract import CHUNKS, DIMENSION, QUERY, BackendContract
from hybrid_rrf.core.concurrency import wait_for
from hybrid_rrf.filters.syntax import parse_filter
from hybrid_rrf.langchain import RankBM25Retriever

pytestmark = pytest.mark.filterwarnings("ignore:Payload indexes", "ignore:Local mode")
VARIED = chunks_with([d.metadata for d in varied_documents([*SCALARS, *LISTS, *NESTED, [], None])])


def langchain_store(chunks=CHUNKS, **options):
    documents, embeddings = documents_of(chunks), Given(chunks)
    return QdrantVectorStore.from_documents(documents, embeddings, location=":memory:", **options)


class Counts(SparseEmbeddings):
    """An encoder that counts words, and leaves their rarity to Qdrant, as its BM25 model does."""

    def embed_query(self, text):
        counts = Counter(zlib.crc32(word.encode()) for word in re.findall(r"[^\W_]+", text.lower()))
        return SparseVector(indices=list(counts), values=[n / (n + 1.2) for n in counts.values()])

    def embed_documents(self, texts):
        return list(map(self.embed_query, texts))

    def __call__(self, texts):
        vectors = self.embed_documents(texts)
        return [v.indices for v in vectors], [v.values for v in vectors]


IDF = {"modifier": models.Modifier.IDF}
HYBRID = {"sparse_embedding": Counts(), "retrieval_mode": RetrievalMode.HYBRID}


def langchain_hybrid():
    return langchain_store(sparse_vector_params=IDF, **HYBRID)


def llama_hybrid_store(client):
    encoders = {"sparse_doc_fn": Counts(), "sparse_query_fn": Counts()}
    config = models.SparseVectorParams(**IDF)
    return LlamaQdrant("chunks", client, enable_hybrid=True, sparse_config=config, **encoders)


def llama_hybrid():
    return index_of(llama_hybrid_store(QdrantClient(":memory:")), map(node_of, CHUNKS))


def with_own_names():
    return langchain_store(vector_name="v", content_payload_key="t", metadata_payload_key="m")


def llama_index(chunks=CHUNKS):
    return index_of(LlamaQdrant("chunks", QdrantClient(":memory:")), map(node_of, chunks))


def async_only():
    store = LlamaQdrant("chunks", aclient=AsyncQdrantClient(":memory:"))
    asyncio.run(store.async_add(list(map(node_of, CHUNKS))))
    return store


def match(key, value):
    test = models.MatchAny(any=value) if isinstance(value, list) else models.MatchValue(value=value)
    return models.FieldCondition(key=key, match=test)


def hybrid(leg, chunks=CHUNKS):
    lexical = RankBM25Retriever.from_documents(documents_of(chunks))
    return HybridRRFRetriever({"lexical": lexical, "semantic": leg})


class StrictServer(QdrantClient):
    """Stands in for a server in strict mode, on which only `team` has an index."""

    def __init__(self):
        super().__init__(":memory:")
        self.shards = []

    def query_points(self, collection_name, query_filter, **more):
        self.check(query_filter, more)
        return super().query_points(collection_name, query_filter=query_filter, **more)

    def scroll(self, collection_name, scroll_filter, **more):
        self.check(scroll_filter, more)
        return super().scroll(collection_name, scroll_filter, **more)

    def retrieve(self, collection_name, ids, **more):
        self.check(None, more)
        return super().retrieve(collection_name, ids, **more)

    def check(self, clause, more):
        self.shards.append(more.get("shard_key_selector"))
        if repr(clause).count("key=") > repr(clause).count("key='metadata.team'"):
            raise UnexpectedResponse(400, "Bad Request", b"Index required but not found", {})


def strict_store():
    client = StrictServer()
    client.create_collection("chunks", models.VectorParams(size=DIMENSION, distance="Cosine"))
    store = QdrantVectorStore(client, "chunks", Given(CHUNKS))
    store.add_documents(documents_of(CHUNKS))
    return store


@pytest.fixture(
    scope="module",
    params=[
        langchain_store,
        with_own_names,
        strict_store,
        llama_index,
        async_only,
        langchain_hybrid,
        llama_hybrid,
    ],
)
def backend(request):
    return backend_for(request.param())


class TestContract(BackendContract):
    pass


class TestLangChain(StoreSuite):
    def fill(self, documents):
        return QdrantVectorStore.from_documents(documents, WordEmbeddings(), location=":memory:")


class TestLlamaIndex(StoreSuite):
    def fill(self, documents):
        return index_of(LlamaQdrant("chunks", QdrantClient(":memory:")), nodes_of(documents))


class TestLlamaIndexAsyncOnly(StoreSuite):
    def fill(self, documents):
        store = LlamaQdrant("chunks", aclient=AsyncQdrantClient(":memory:"))
        index = VectorStoreIndex.from_vector_store(store, WordEmbedding())
        self.add(index, documents)
        return index

    def add(self, store, documents):
        wait_for(store.ainsert_nodes(nodes_of(documents)))

    def remove(self, store, id_):
        wait_for(store.adelete_nodes([id_]))


@pytest.fixture(scope="module", params=[langchain_store, llama_index])
def varied(request):
    return backend_for(request.param(VARIED))


@given(source=filters)
def test_no_filter_drops_an_eligible_chunk(varied, source):
    check_pushdown(varied, VARIED, source)


@pytest.mark.parametrize("test", [1, True, 2**60 + 1, {"$nin": ["red", 1.5]}, {"$gt": 1}])
def test_plain_filters_are_pushed_down(varied, test):
    assert check_pushdown(varied, VARIED, {"x": test})


@pytest.mark.parametrize("key", ["a b", "a[0]", 'a"b', "a\\", "é", "", "a..b", "a[]"])
def test_a_key_is_never_read_as_qdrants_path_syntax(key):
    chunks = chunks_with([{key: "red"}, {"a": ["red"]}])
    backend = backend_for(langchain_store(chunks))
    check_pushdown(backend, chunks, {key: "red"})
    check_pushdown(backend, chunks, {key: {"$ne": "red"}})


def test_a_scan_reads_every_page(monkeypatch):
    monkeypatch.setattr("hybrid_rrf.backends.qdrant._PAGE", 7)
    check_arguments(
        backend_for(langchain_store()),
        {"filter": models.Filter(must=match("metadata.team", "red"))},
        numbered(range(0, 120, 3)),
    )


@pytest.mark.parametrize("search_type", ["similarity", "mmr"])
def test_a_strict_server_answers_a_filter_on_a_key_without_an_index(search_type):
    own = {"filter": models.Filter(must=match("metadata.team", "red"))}
    leg = strict_store().as_retriever(search_type=search_type, search_kwargs=own)
    result = hybrid(leg).search("text", filter={"n": {"$lt": 9}})
    assert set(result.legs["lexical"]) == set(result.legs["semantic"]) == numbered([0, 3, 6])
    assert not any("_id" in hit.metadata for hit in result)


def test_a_refusal_never_lifts_the_legs_own_filter():
    own = {"filter": models.Filter(must=match("metadata.n", 3))}
    with pytest.raises(UnexpectedResponse):
        backend_for(strict_store()).restricted(own).nearest(QUERY, 5, parse_filter({"team": "red"}))


def test_a_shard_key_is_sent_with_every_read():
    store = strict_store()
    custom = {"sharding_method": "custom", "shard_key_selector_fn": str.upper, "shard_keys": ["EU"]}
    for view in (
        backend_for(store).restricted({"shard_key_selector": "EU"}),
        backend_for(LlamaQdrant("chunks", store.client, **custom)).restricted(
            {"shard_identifier": "eu"}
        ),
    ):
        assert view.written_filter() is None
        assert [*view.get([CHUNKS[0].id]), *view.scan(), view.nearest(QUERY, 1, None)]
    assert store.client.shards == ["EU"] * 6


@pytest.mark.parametrize("distance", list(models.Distance))
def test_scores_and_thresholds_follow_the_metric(distance):
    store = langchain_store(UNEQUAL, distance=distance)
    own = store.similarity_search_with_score("query", 120)
    order = [document.metadata["_id"] for document, _ in own]
    check_metric(backend_for(store), order)
    bounded = backend_for(store).restricted({"score_threshold": (own[4][1] + own[5][1]) / 2})
    assert bounded.nearest(QUERY, 50, None).ids == order[:5]
    assert bounded.nearest_among(QUERY, 50, order[1:]).ids == order[1:5]


@pytest.mark.parametrize(
    ("clauses", "is_written"),
    [
        ({"must": match("metadata.x", "red")}, True),
        ({"must": [match("metadata.x", ["1", "é"]), match("metadata.x", "red")]}, True),
        ({"must": [match("metadata.x", 1)]}, False),
        ({"must": [match("metadata.x", "2024-01-31T06:00:00Z")]}, False),
        ({"must": [match("metadata.x.y", "red")]}, False),
        ({"must": [match("page_content", "pump part3")]}, False),
        ({"must": [match("metadata.x", "red")], "must_not": [match("metadata.x", "1")]}, False),
        ({"must": [models.HasIdCondition(has_id=[VARIED[0].id])]}, False),
        ({"should": [match("metadata.x", True), match("metadata.x", "é")]}, False),
    ],
)
def test_langchains_filter_keeps_its_meaning_and_binds_bm25(clauses, is_written):
    store, own = langchain_store(VARIED), {"filter": models.Filter(**clauses)}
    allowed = {document.metadata["_id"] for document in store.similarity_search("pump", 99, **own)}
    assert check_arguments(backend_for(store), own, allowed) == is_written
    found = hybrid(store.as_retriever(search_kwargs=own), VARIED).search("pump").legs
    assert set(found["lexical"]) == set(found["semantic"]) == allowed


@pytest.mark.parametrize(
    ("options", "allowed"),
    [
        ({"qdrant_filters": models.Filter(must=[match("team", "red")])}, range(0, 120, 3)),
        ({"qdrant_filters": models.Filter(must=[match("n", [5, 70])])}, [5, 70]),
        ({"node_ids": [CHUNKS[3].id, CHUNKS[4].id]}, [3, 4]),
        ({"doc_ids": ["manual"], "search_params": {"hnsw_ef": 64}}, [8]),
    ],
)
def test_llama_indexs_arguments_bind_bm25(options, allowed):
    nodes = [node_of(chunk, "manual" if chunk == CHUNKS[8] else None) for chunk in CHUNKS]
    index = index_of(LlamaQdrant("chunks", QdrantClient(":memory:")), nodes)
    check_arguments(backend_for(index), options, numbered(allowed))
    leg = index.as_retriever(vector_store_kwargs=options)
    leg._node_ids, leg._doc_ids = options.get("node_ids"), options.get("doc_ids")
    found = hybrid(leg).search("text").legs
    assert set(found["lexical"]) == set(found["semantic"]) == numbered(allowed)


def test_ids_may_be_integers():
    store = langchain_store(CHUNKS[:1])
    store.add_texts(["seven"], ids=[7])
    assert [(c.id, c.text) for c in backend_for(store).get(["7", "07", "9" * 20])] == [
        ("7", "seven")
    ]


@pytest.mark.parametrize("fill", [langchain_store, llama_index])
def test_uuids_without_hyphens_pair_although_qdrant_respells_them(fill):
    chunks = [replace(chunk, id=UUID(chunk.id).hex) for chunk in CHUNKS[:3]]
    store = fill(chunks)
    found = hybrid(store.as_retriever(), chunks).search("text")
    assert [len(hit.metadata["rrf_legs"]) for hit in found] == [2, 2, 2]


def test_points_that_another_program_wrote_are_read():
    client = QdrantClient(":memory:")
    client.create_collection("chunks", models.VectorParams(size=DIMENSION, distance="Dot"))
    point = models.PointStruct(id=1, vector=QUERY.tolist(), payload={"text": "pump", "n": 1})
    client.upsert("chunks", [point])
    [chunk] = backend_for(LlamaQdrant("chunks", client)).scan()
    assert (chunk.id, chunk.text, chunk.metadata["n"]) == ("1", "pump", 1)


def test_a_collection_may_be_attached_before_it_is_made():
    index = llama_index([])
    retriever = HybridRRFRetriever.from_vector_store(index, max_staleness=0)
    index.insert_nodes(nodes_of(documents_of(CHUNKS[:2])))
    assert set(retriever.search("text").legs["lexical"]) == numbered([0, 1])


@pytest.fixture
def server():
    """The URL of a stand-in that answers Qdrant's REST reads from a collection in process."""
    local = llama_index().vector_store.client

    def answer(last_step, body):
        if last_step == "query":
            asked = models.QueryRequest(**body)
            return local.query_points(
                "chunks", asked.query, query_filter=asked.filter, limit=asked.limit
            )
        if last_step == "scroll":
            asked = models.ScrollRequest(**body)
            points, _ = local.scroll("chunks", asked.filter, 999, with_vectors=asked.with_vector)
            return {"points": points}
        if last_step == "count":
            return local.count("chunks")
        if last_step == "points":
            return local.retrieve("chunks", body["ids"], with_vectors=body["with_vector"])
        return {"exists": True} if last_step == "exists" else local.get_collection("chunks")

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"  # so that the client keeps its connections

        def do_GET(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
            result = to_json({"result": answer(self.path.split("?")[0].split("/")[-1], body)})
            self.send_response(200)
            self.send_header("Content-Length", str(len(result)))
            self.end_headers()
            self.wfile.write(result)

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{http.server_port}"
        http.shutdown()


async def test_an_async_client_that_is_bound_to_the_users_loop_serves_sync_calls_too(server):
    # Without limits of our own, the client keeps no connection to this machine open.
    client = AsyncQdrantClient(
        url=server, timeout=2, limits=httpx.Limits(), check_compatibility=False
    )
    assert await client.collection_exists("chunks")
    index = VectorStoreIndex.from_vector_store(
        LlamaQdrant("chunks", aclient=client), WordEmbedding()
    )
    where = {"team": {"$ne": "red"}, "n": {"$in": [0, 1, 2]}}
    attached = HybridRRFRetriever.from_vector_store(index, check_model=False)
    for retriever in (hybrid(index.as_retriever()), attached):
        for result in (
            retriever.search("text", 9, where),
            await retriever.asearch("text", 9, where),
        ):
            assert set(result.legs["lexical"]) == set(result.legs["semantic"]) == numbered([1, 2])
    assert await client.collection_exists("chunks")


def test_our_filter_does_not_replace_metadata_filters_that_only_the_store_can_read():
    own = MetadataFilters(filters=[MetadataFilter(key="team", value="red,green", operator="in")])
    retriever = HybridRRFRetriever([llama_index().as_retriever(filters=own)])
    assert {hit.id for hit in retriever.search("text", filter={"n": {"$lt": 5}})} == numbered(
        [0, 3]
    )


class TestLangChainWords(WordsSuite):
    searches_both = True

    def fill(self, documents):
        options = {"location": ":memory:", "sparse_vector_params": IDF, **HYBRID}
        return QdrantVectorStore.from_documents(documents, WordEmbeddings(), **options)

    def reopened(self, store):
        return QdrantVectorStore(store.client, store.collection_name, WordEmbeddings(), **HYBRID)


class TestLlamaIndexWords(WordsSuite):
    def fill(self, documents):
        return index_of(llama_hybrid_store(QdrantClient(":memory:")), nodes_of(documents))

    def reopened(self, store):
        return index_of(llama_hybrid_store(store.vector_store.client), [])


def test_a_store_of_sparse_vectors_alone_is_a_lexical_leg():
    options = HYBRID | {"retrieval_mode": RetrievalMode.SPARSE, "sparse_vector_params": IDF}
    store = QdrantVectorStore.from_documents(
        documents_of(CHUNKS), None, location=":memory:", **options
    )
    wrapper = HybridRRFRetriever([store.as_retriever()])
    for retriever in (wrapper, HybridRRFRetriever.from_vector_store(store, None)):
        found = retriever.search("number 17", 200, {"n": {"$lt": 110, "$gt": 10}})
        assert (found[0].id, len(found)) == (CHUNKS[17].id, 99)


def test_a_strict_server_is_still_sent_the_conditions_that_it_takes():
    backend, where = backend_for(strict_store()), parse_filter({"team": "red", "n": {"$lt": 9}})
    ranking = backend.nearest(QUERY, 200, where)
    assert (set(ranking.ids), ranking.filtered) == (numbered(range(0, 120, 3)), False)
    assert {chunk.id for chunk in backend.scan(where)} == set(ranking.ids)


def test_a_server_says_which_ids_it_has_and_serves_forked_workers(server):
    client = QdrantClient(url=server, timeout=5, limits=httpx.Limits(), check_compatibility=False)
    index = VectorStoreIndex.from_vector_store(LlamaQdrant("chunks", client), WordEmbedding())
    backend = backend_for(index).within(parse_filter({"team": "red"}))
    assert (backend.version(), set(backend.stamps())) == (120, numbered(range(0, 120, 3)))
    retriever = HybridRRFRetriever.from_vector_store(index, check_model=False)
    check_forked_workers(retriever, {f"number {n}": CHUNKS[n].text for n in range(20, 24)})
