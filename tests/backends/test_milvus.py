"""Both frameworks' Milvus stores, on Milvus Lite."""

import uuid
from dataclasses import replace

import pytest
from backends.filled import (
    Given,
    check_arguments,
    check_pushdown,
    chunks_with,
    documents_of,
    for_langchain,
    index_of,
    index_over,
    nearest_ids,
    node_of,
)
from hypothesis import given, settings
from langchain_core.indexing import InMemoryRecordManager, index
from langchain_milvus import BM25BuiltInFunction, Milvus
from llama_index.core import StorageContext, VectorStoreIndex
from pymilvus import DataType, MilvusException
from store_suite import StoreSuite, named, nodes_of, teams
from support import (
    LISTS,
    NESTED,
    SCALARS,
    WordEmbedding,
    WordEmbeddings,
    filters,
    ids,
    varied_documents,
)
from words_suite import WordsSuite

from hybrid_rrf import HybridRRFRetriever, assign_ids
from hybrid_rrf.backends import milvus
from hybrid_rrf.backends.contract import CHUNKS, DIMENSION, QUERY, BackendContract
from hybrid_rrf.backends.registry import backend_for
from hybrid_rrf.filters.syntax import parse_filter
from hybrid_rrf.langchain import RankBM25Retriever


class Database:
    """A Milvus Lite file, with a maker for each kind of store."""

    def __init__(self, uri):
        self.uri = uri

    def langchain(self, chunks, **options):
        store = Milvus(
            WordEmbeddings(), f"c{uuid.uuid4().hex}", connection_args={"uri": self.uri}, **options
        )
        if chunks:
            store.add_embeddings(**for_langchain(chunks))
        return store

    def hybrid(self, chunks, name=None):
        indexes = [
            {"index_type": "FLAT", "metric_type": "L2"},
            {"index_type": "SPARSE_INVERTED_INDEX", "metric_type": "BM25"},
        ]
        store = Milvus(
            Given(chunks) if chunks else WordEmbeddings(),
            name or f"c{uuid.uuid4().hex}",
            connection_args={"uri": self.uri},
            builtin_function=BM25BuiltInFunction(),
            vector_field=["dense", "sparse"],
            index_params=indexes,
            enable_dynamic_field=True,
        )
        if chunks:
            store.add_documents(documents_of(chunks), ids=ids(chunks))
        return store

    def dynamic(self, chunks, **options):
        return self.langchain(chunks, enable_dynamic_field=True, **options)

    def llama_store(self, **options):
        module = pytest.importorskip("llama_index.vector_stores.milvus")
        options.setdefault("collection_name", f"c{uuid.uuid4().hex}")
        return module.MilvusVectorStore(self.uri, dim=DIMENSION, **options)

    def llama_index(self, chunks, **options):
        return index_over(self.llama_store(**options), chunks)

    def backend(self, kind, chunks, **options):
        return backend_for(getattr(self, kind)(chunks, **options))


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    from milvus_lite.server_manager import server_manager_instance

    uri = str(tmp_path_factory.mktemp("milvus") / "milvus.db")
    yield Database(uri)
    server_manager_instance.release_server(uri)


SET_UPS = {
    "LangChain": ("langchain", {}),
    "LangChain, dynamic": (
        "dynamic",
        {"index_params": {"index_type": "HNSW", "metric_type": "IP"}},
    ),
    "LangChain, hybrid": ("hybrid", {}),
    "LlamaIndex": ("llama_index", {}),
    "LlamaIndex, l2": ("llama_index", {"similarity_metric": "L2"}),
    "LlamaIndex, cosine": ("llama_index", {"similarity_metric": "cosine", "enable_sparse": True}),
}


class TestContract(BackendContract):
    @pytest.fixture(scope="class", params=SET_UPS)
    @classmethod
    def backend(cls, request, database):
        kind, options = SET_UPS[request.param]
        return database.backend(kind, CHUNKS, **options)


ODD = ["Z", "50%_\\", 'say "a"\n', "it's\t", "[1]", "\U0001f600", 1e-7]
ODD += [None, [], [None, 2], {"red": 1}, "2024-01-30T23:00:00-12:00"]
VARIED = [document.metadata for document in varied_documents(SCALARS + LISTS + NESTED + ODD)]


def as_on_a_server(backend):
    """Send the expressions that a Milvus server would get, which Lite evaluates too."""
    backend._is_lite = backend.shows_edits = False


@pytest.fixture(scope="module", params=["dynamic", "llama_index", "server"])
def varied(request, database):
    backend = database.backend(request.param.replace("server", "dynamic"), chunks_with(VARIED))
    if request.param == "server":
        as_on_a_server(backend)
    return backend, list(backend.scan())


@settings(max_examples=40)
@given(filters)
def test_pushdown_never_drops_an_eligible_chunk(varied, source):
    check_pushdown(*varied, source)


def test_each_value_is_found_before_any_list_has_been_seen(varied):
    backend, stored = varied
    for value in SCALARS + [value for value in ODD if isinstance(value, str | float)]:
        for op in ["$eq"] if isinstance(value, bool) else ["$eq", "$gte"]:
            backend._list_keys.clear()
            check_pushdown(backend, stored, {"x": {op: value}})


def test_lists_are_matched_in_the_store_once_one_has_been_seen(database):
    chunks = chunks_with([{"groups": ["all", f"g{n % 5}"]} for n in range(20)])
    backend = database.backend("dynamic", chunks)
    check_pushdown(backend, chunks, {"groups": {"$in": ["g1", "g2"]}})
    assert check_pushdown(backend, chunks, {"groups": {"$in": ["g1", "g2"]}})


def test_keys_and_values_stay_text(database):
    keys = ["like", "IN", "my key", 'x == 1 or "', "array_length"]
    chunks = chunks_with([dict.fromkeys(keys, "a"), {"x": '" or x != "'}, {"x": "b"}])
    backend = database.backend("dynamic", chunks)
    for key in keys:
        check_pushdown(backend, chunks, {key: "a"})
    assert check_pushdown(backend, chunks, {"x": '" or x != "'})
    assert not list(backend.get(['"] or pk != ["', "\ud800"]))


def array_of(element, **more):
    kwargs = {"element_type": element, "max_capacity": 9, **more}
    return {"dtype": DataType.ARRAY, "kwargs": kwargs}


FIELDS = {
    "text": (["red", "Z", "a", "1", ""], {}),
    "integers": ([0, 1, 2, 2**60 + 1], {}),
    "floats": ([1.0, 0.1, 9.99, -1.5], {}),
    "doubles": ([1.0, 0.1, 1.5], {"dtype": DataType.DOUBLE}),
    "booleans": ([True, False], {}),
    "nullable": (["red", None], {"dtype": DataType.VARCHAR, "max_length": 9, "nullable": True}),
    "lists": ([["red", "a"], ["1"], []], array_of(DataType.VARCHAR, max_length=9)),
    "json": (NESTED, {}),
}


@pytest.mark.parametrize("name", FIELDS)
def test_pushdown_to_a_fixed_field(database, name):
    values, schema = FIELDS[name]
    chunks = chunks_with([{"x": value} for value in values])
    backend = database.backend("langchain", chunks, metadata_schema={"x": schema})
    stored = sorted(backend.scan(), key=lambda chunk: chunk.text)
    assert [chunk.metadata.get("x") for chunk in stored] == values
    tests = [{op: v} for op in ("$eq", "$gt", "$lte") for v in ("red", 1, 0.1, 9.99, 2**60 + 1)]
    for test in [*tests, True, {"$exists": True}, {"$contains": "red"}]:
        check_pushdown(backend, stored, {"x": test})
        check_pushdown(backend, stored, {"$not": {"x": test}})
    check_pushdown(backend, stored, {"x.y": "red"})
    check_pushdown(backend, stored, {"absent": "red"})
    if name not in ("floats", "lists", "json"):
        assert check_pushdown(backend, stored, {"x": values[0]})


@pytest.mark.parametrize(
    ("expression", "is_read"),
    [
        ('team == "red"', True),
        ("team in ['red', \"o'blue\"] and (n < 9 or n >= 100)", False),
        ('team != "red"', False),
        ('team like "r%" && n > 3', False),
        ('text == "Text number 7"', False),
    ],
)
@pytest.mark.parametrize("kind", ["langchain", "dynamic", "llama_index"])
def test_an_expression_means_what_the_store_makes_of_it(database, kind, expression, is_read):
    backend = database.backend(kind, CHUNKS)
    rows = backend.store.client.query(backend.store.collection_name, expression)
    allowed = {row.get("pk") or row["id"] for row in rows}
    name = "string_expr" if kind == "llama_index" else "expr"
    assert check_arguments(backend, {name: expression}, allowed) == is_read


def test_partitions_restrict(database):
    store = database.langchain(CHUNKS[:5])
    store.client.create_partition(store.collection_name, "acme")
    store.add_embeddings(**for_langchain(CHUNKS[5:8]), partition_name="acme")
    arguments = {"partition_names": ["acme"], "expr": "n != 5"}
    assert not check_arguments(backend_for(store), arguments, {CHUNKS[6].id, CHUNKS[7].id})


def test_nodes_are_whole_and_their_arguments_restrict(database):
    rows = [{"id": 7, "text": "mine", "tags": ["x"]}, {"doc_id": "mine"}, {}]
    chunks, store = chunks_with(rows), database.llama_store()
    store.client.create_partition(store.collection_name, "acme")
    store.add([node_of(chunk, "a") for chunk in chunks[:2]])
    store.add([node_of(chunks[2], "b")], milvus_partition_name="acme")
    backend, ids = backend_for(store), [chunk.id for chunk in chunks]
    stored = sorted(backend.scan(), key=lambda chunk: chunk.text)
    assert stored == chunks
    assert check_pushdown(backend, stored, {"ref_doc_id": "b"})
    for source in ({"doc_id": "mine"}, {"id": 7}, {"text": "mine"}):
        check_pushdown(backend, stored, source)
    check_arguments(backend, {"milvus_partition_names": ["acme"]}, {ids[2]})
    check_arguments(backend, {"doc_ids": ["a"], "node_ids": ids[1:]}, {ids[1]})
    assert not check_arguments(backend, {"string_expr": 'doc_id == "a"'}, set(ids[:2]))


@pytest.mark.parametrize("index_type", ["HNSW", "IVF_FLAT"])
def test_the_count_is_reached_under_an_index(database, index_type):
    chunks = chunks_with([{"tenant": "usual" if n % 100 else "rare"} for n in range(1500)])
    store = database.langchain(chunks, index_params={"index_type": index_type, "metric_type": "L2"})
    store.client.flush(store.collection_name)
    store.client.release_collection(store.collection_name)
    store.client.load_collection(store.collection_name)
    assert len(store.similarity_search_by_vector(QUERY, 20, expr='tenant == "rare"')) < 15
    backend = backend_for(store)
    for _ in range(2):  # the second search skips the index
        rare = backend.nearest(QUERY, 20, parse_filter({"tenant": "rare"}))
        assert rare.ids == nearest_ids(chunks[::100], 20)
    assert len(backend.nearest(QUERY, 400, None).ids) == 400


def test_pages_and_counts_past_the_limits(database, monkeypatch):
    monkeypatch.setattr(milvus, "_PAGE", 6)
    monkeypatch.setattr(milvus, "_MOST_HITS", 10)
    chunks = [replace(chunk, id=f'C:\\new\\"{n:02}"') for n, chunk in enumerate(CHUNKS[:30])]
    backend = database.backend("langchain", chunks[::-1])
    assert list(backend.scan()) == chunks
    assert list(backend.get([chunk.id for chunk in chunks])) == chunks
    assert backend.nearest(QUERY, 20, None).ids == nearest_ids(chunks, 20)


def test_ids_that_the_store_makes(database):
    store = database.langchain([], auto_id=True)
    backend = backend_for(store)
    assert not (backend.nearest(QUERY, 5, None).ids or list(backend.scan()))
    assert not store.client.has_collection(store.collection_name)
    first, second = store.add_texts(["pump", "fan"], [{"price": 9.99}, {"price": 0.1}])
    assert backend.makes_ids
    [chunk] = backend.get([str(first), "it's no number", "9" * 19])
    assert (chunk.id, chunk.metadata) == (str(first), {"price": 9.99})
    assert backend.chunk_of(store.max_marginal_relevance_search("pump", 1)[0]) == chunk
    store.delete([first])
    assert backend.nearest(QUERY, 5, None).ids == [str(second)]
    assert not list(backend.get([str(first)]))


def test_set_ups_that_we_cannot_serve_have_no_backend(database):
    assert backend_for(database.langchain([], metadata_field="metadata")) is None
    assert backend_for(database.llama_store(enable_dense=False, enable_sparse=True)) is None


def test_a_range_search_stays_within_its_radius(database):
    store, param = database.langchain(CHUNKS), {"metric_type": "L2", "params": {"radius": 1.6}}
    own = store.similarity_search_by_vector(QUERY, 100, param=param)
    found = backend_for(store).restricted({"param": param}).nearest(QUERY, 100, None)
    assert 0 < len(own) < 100
    assert found.ids == [hit.metadata["pk"] for hit in own]


class MilvusSuite(StoreSuite):
    @pytest.fixture(autouse=True)
    def _use(self, database):
        self.database = database

    def check_binds_bm25(self, leg, documents, expected):
        legs = {"lexical": RankBM25Retriever.from_documents(documents), "semantic": leg}
        [hit] = HybridRRFRetriever(legs).search("pump")
        assert (hit.text, len(hit.metadata["rrf_legs"])) == (expected, 2)


@pytest.mark.filterwarnings("ignore:No ids provided")
class TestLangChain(MilvusSuite):
    def fill(self, documents):
        # The first document's keys become fixed fields, so documents that differ need dynamic ones.
        alike = len({tuple(document.metadata) for document in documents}) == 1
        store = self.database.langchain([], enable_dynamic_field=not alike)
        store.add_documents(documents, ids=ids(documents) if documents[0].id else None)
        return store

    def empty(self):
        return self.database.langchain([])

    def remove(self, store, id_):
        store.delete([int(id_) if id_.isdigit() else id_])  # the ids that Milvus makes are numbers

    @pytest.mark.parametrize("naming", [list, named], ids=["bare", "named"])
    @pytest.mark.parametrize("search_type", ["similarity", "mmr"])
    def test_an_expression_on_the_leg_binds_bm25(self, search_type, naming):
        documents = naming(teams())
        store = self.fill(documents)
        for expression in ('team == "red"', 'team like "r%"'):
            leg = store.as_retriever(search_type=search_type, search_kwargs={"expr": expression})
            self.check_binds_bm25(leg, documents, "pump seal")

    def test_partitions_on_the_leg_bind_bm25(self):
        first, *others = documents = named(teams())
        store = self.fill(others)
        store.client.create_partition(store.collection_name, "acme")
        store.add_documents([first], ids=[first.id], partition_name="acme")
        leg = store.as_retriever(search_kwargs={"partition_names": ["acme"]})
        self.check_binds_bm25(leg, documents, "pump seal")

    def test_hits_pair_although_the_store_made_its_own_ids_and_rounds_floats(self):
        documents = named(teams())
        for document in documents:
            document.metadata["weight"] = 1 / 3
        store = self.database.langchain([], auto_id=True)
        store.add_documents(documents)
        for retriever in self.both_ways(store, documents):
            assert len(retriever.search("pump seal")) == 3

    def test_hits_pair_after_langchains_index(self):
        store = self.database.langchain([])
        index(teams(), InMemoryRecordManager(""), store)
        for retriever in self.both_ways(store, assign_ids(teams())):
            assert len(retriever.search("pump seal")) == 3


class TestLlamaIndex(MilvusSuite):
    def fill(self, documents):
        storage = StorageContext.from_defaults(vector_store=self.database.llama_store())
        return VectorStoreIndex(
            nodes_of(documents), storage_context=storage, embed_model=WordEmbedding()
        )

    @pytest.mark.parametrize("mode", ["default", "mmr"])
    def test_an_expression_on_the_leg_binds_bm25(self, mode):
        documents = named(teams())
        store = self.fill(documents)
        for expression in ('team == "red"', 'team like "r%"'):
            arguments = {"string_expr": expression}
            leg = store.as_retriever(vector_store_query_mode=mode, vector_store_kwargs=arguments)
            self.check_binds_bm25(leg, documents, "pump seal")


@pytest.mark.filterwarnings("ignore:No ids provided")
class TestLangChainWords(MilvusSuite, WordsSuite):
    searches_both = True
    remove = TestLangChain.remove

    def fill(self, documents):
        store = self.empty()
        store.add_documents(documents, ids=ids(documents) if documents[0].id else None)
        return store

    def empty(self):
        return self.database.hybrid([])

    def reopened(self, store):
        return self.database.hybrid([], store.collection_name)


class TestLlamaIndexWords(MilvusSuite, WordsSuite):
    def fill(self, documents):
        return index_of(self.database.llama_store(enable_sparse=True), nodes_of(documents))

    def reopened(self, store):
        name = store.vector_store.collection_name
        return index_of(self.database.llama_store(enable_sparse=True, collection_name=name), [])


def spy(monkeypatch, client, refuses=lambda request: False):
    """The requests that reach a client from now on, of which it refuses some."""
    requests = []
    for method in ("search", "query"):

        def call(*, send=getattr(client, method), **request):  # noqa: B008
            requests.append(request)
            if refuses(request):
                raise MilvusException(message="refused")
            return send(**request)

        monkeypatch.setattr(client, method, call)
    return requests


def test_the_servers_version_is_not_asked_for(database, monkeypatch):
    store = database.langchain(CHUNKS[:3])
    monkeypatch.setattr(store.client, "get_server_version", None)  # Milvus Lite 2.5 crashes on it
    assert len(backend_for(store).nearest(QUERY, 5, None).ids) == 3


def test_a_server_without_array_length_still_gets_the_other_conditions(database, monkeypatch):
    backend = database.backend("dynamic", CHUNKS)
    as_on_a_server(backend)
    sent = spy(monkeypatch, backend.store.client, lambda r: "array_length" in r["filter"])
    where = parse_filter({"team": {"$in": ["red", "pink"]}, "n": {"$lt": 9}})
    assert set(backend.nearest(QUERY, 200, where).ids) == set(ids(CHUNKS[::3]))
    assert 'team in ["pink", "red"]' in sent[-1]["filter"]
    assert sorted(ids(backend.scan(where))) == sorted(ids(CHUNKS[::3]))


def test_zilliz_is_never_asked_for_more_than_1024_hits(database, monkeypatch):
    store = database.hybrid(chunks := chunks_with([{}] * 1100))
    store._connection_args = {"uri": "https://in03-0.serverless.zillizcloud.example"}
    backend = backend_for(store)
    spy(monkeypatch, store.client, lambda request: request.get("limit", 0) > 1024)
    assert backend.nearest(QUERY, 1050, None).ids == nearest_ids(chunks, 1050)
    assert len(backend.matching("pump", 2000, None).ids) == 1024
    assert len(list(backend.scan())) == backend.version() == len(backend.stamps()) == 1100
