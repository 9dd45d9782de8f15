"""The three Postgres stores, on a real server."""

import asyncio
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest
import sqlalchemy as sa
from backends.filled import (
    check_arguments,
    check_pushdown,
    chunks_with,
    for_langchain,
    nearest_ids,
    node_of,
)
from backends.postgres_server import KINDS, needs_postgres
from hypothesis import given, settings
from langchain_core.documents import Document
from langchain_core.indexing import InMemoryRecordManager, index
from langchain_postgres import Column, PGEngine, PGVector, PGVectorStore
from langchain_postgres.v2.indexes import DistanceStrategy, HNSWQueryOptions
from llama_index.core import StorageContext, VectorStoreIndex
from llama_index.core.vector_stores import MetadataFilter, MetadataFilters
from llama_index.vector_stores.postgres import PGVectorStore as LlamaIndexStore
from sqlalchemy.ext.asyncio import create_async_engine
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

from hybrid_rrf import HybridRRFRetriever, assign_ids
from hybrid_rrf.backends.contract import CHUNKS, DIMENSION, QUERY, BackendContract
from hybrid_rrf.backends.postgres import backend as postgres
from hybrid_rrf.backends.registry import backend_for
from hybrid_rrf.core.concurrency import off_loop
from hybrid_rrf.filters.syntax import parse_filter
from hybrid_rrf.langchain import RankBM25Retriever

pytestmark = needs_postgres
TEAM_AND_N = [Column("team", "TEXT"), Column("n", "INTEGER")]
INDEXED = {("team", "text"), ("n", "integer")}
SET_UPS = {
    "PGVector": ("pgvector", {}),
    "PGVector, l2": ("pgvector", {"distance_strategy": "l2"}),
    "PGVector, inner product": ("pgvector", {"distance_strategy": "inner"}),
    "PGVectorStore": ("pgvector_store", {}),
    "PGVectorStore, columns": (
        "pgvector_store",
        {"columns": TEAM_AND_N, "distance_strategy": DistanceStrategy.EUCLIDEAN},
    ),
    "PGVectorStore, text ids": ("pgvector_store", {"id_column": Column("langchain_id", "TEXT")}),
    "LlamaIndex": ("llama_index", {}),
    "PGVector, indexed": ("pgvector", {"indexed": True}),
    "PGVectorStore, indexed": ("pgvector_store", {"indexed": True, "columns": TEAM_AND_N}),
    "PGVectorStore, hybrid": ("pgvector_store", {"hybrid": True}),
    "LlamaIndex, indexed": ("llama_index", {"indexed": True, "indexed_metadata_keys": INDEXED}),
    "LlamaIndex, jsonb": ("llama_index", {"use_jsonb": True, "hybrid_search": True}),
}


class TestContract(BackendContract):
    @pytest.fixture(scope="class", params=SET_UPS)
    @classmethod
    def backend(cls, request, database):
        kind, options = SET_UPS[request.param]
        database.pgvector(chunks_with([{"team": "red"}]))  # another collection in PGVector's table
        yield database.backend(kind, CHUNKS, **options)
        database.run("DROP TABLE langchain_pg_embedding")  # whose ids are global


ODD = ["Z", "a", "B b", "50%_\\", "it's", "true", "[1]", ":name", "\U0001f600", "\uffff", 1e22]
ODD += [None, [], [[1]], [None, "red"], {"red": 1}, 2.0**60, "2024-01-30T23:00:00-12:00"]
VARIED = [document.metadata for document in varied_documents(SCALARS + LISTS + NESTED + ODD)]


@pytest.fixture(scope="module", params=KINDS)
def varied(request, database):
    backend = database.backend(request.param, chunks_with(VARIED))
    return backend, list(backend.scan())


@settings(max_examples=60)
@given(filters)
def test_pushdown_never_drops_an_eligible_chunk(varied, source):
    check_pushdown(*varied, source)


def test_most_conditions_and_their_opposites_are_pushed_down_exactly(varied):
    tests = [{"$in": [value]} for value in ODD if isinstance(value, str) and "T" not in value]
    tests += [{op: value} for op in ("$gt", "$lte") for value in ("a", "\uffff", 1, 1.5)]
    tests += [{"$in": [*range(1, 40), "red", True]}, 1.0]
    sources = [{"x": test} for test in tests]
    for source in sources:
        assert check_pushdown(*varied, source), source
        assert check_pushdown(*varied, {"$not": source}), source
        assert varied[0].nearest(QUERY, 1, parse_filter(source)).filtered


def test_a_range_of_instants_is_pushed_down_by_the_day(varied):
    where = parse_filter({"x": {"$lt": datetime(2024, 1, 20, tzinfo=UTC)}})
    assert not any(str(c.metadata["x"]).startswith("2024") for c in varied[0].scan(where))


def test_text_that_postgres_cannot_take_is_no_error(varied):
    for text in ("a\0b", "\ud800"):
        check_pushdown(*varied, {"$or": [{"x": text}, {text: 1}]})
        assert not list(varied[0].get([text]))


OWNER = uuid.UUID(int=0xABC)
COLUMNS = {
    "TEXT": ["red", "Z", "a", "1", ""],
    "BIGINT": [0, 1, 2, 2**60 + 1],
    "FLOAT": [1.0, 1.5, -1.5, float("inf"), float("nan")],
    "NUMERIC": [Decimal("1.50"), Decimal(2)],
    "BOOLEAN": [True, False],
    "DATE": [date(2024, 1, 31), date(2020, 1, 1)],
    "TIMESTAMPTZ": [datetime(2024, 1, 31, 6, tzinfo=UTC)],
    "UUID": [OWNER, uuid.UUID(int=1)],
    "TEXT[]": [["red", "1"], []],
    "JSONB": NESTED,
}


@pytest.mark.parametrize("type_", COLUMNS)
def test_pushdown_to_a_metadata_column(database, type_):
    rows = [{"other": 1}, *({"x": value} for value in COLUMNS[type_])]
    backend = database.backend("pgvector_store", chunks_with(rows), columns=[Column("x", type_)])
    stored = list(backend.scan())
    assert {"other": 1} in [chunk.metadata for chunk in stored]
    values = ["red", "a", 1, 1.5, 2**60 + 1, date(2024, 1, 31), OWNER, "2024-01-31T06:00:00Z"]
    tests = [{op: value} for op in ("$eq", "$gt", "$lte") for value in values]
    for test in [*tests, True, {"$exists": True}, {"$contains": "red"}]:
        check_pushdown(backend, stored, {"x": test})
        check_pushdown(backend, stored, {"$not": {"x": test}})
    check_pushdown(backend, stored, {"x.y": "red"})


NATIVE_ROWS = [{"team": team, "n": n} for n, team in enumerate(["red", "rose", "blue", "1", 1])]
NATIVE_ROWS += [{"team": ["red", "blue"], "n": 7}, {"n": 8}]
NATIVE = [
    {"team": "red"},
    {"team": {"$in": ["red", "blue"]}},
    {"$or": [{"team": "rose"}, {"team": {"$eq": "red"}}]},
    {"team": "red", "n": {"$lt": 5}},
    {"team": "1"},
    {"team": {"$in": ["1"]}},
    {"team": {"$ne": "red"}},
    {"team": {"$like": "r%"}},
    {"n": {"$between": [1, 3]}},
    {"$not": [{"team": "red"}]},
]


@pytest.mark.parametrize("source", NATIVE, ids=str)
@pytest.mark.parametrize("kind", ["pgvector", "pgvector_store"])
def test_a_native_filter_means_what_the_store_makes_of_it(database, kind, source):
    store = getattr(database, kind)(chunks_with(NATIVE_ROWS))
    allowed = {hit.id for hit in store.similarity_search("pump", 20, filter=source)}
    written = check_arguments(backend_for(store), {"filter": source}, allowed)
    assert written == (source == {"team": "red"})


def test_a_native_filter_on_metadata_columns(database):
    store = database.pgvector_store(CHUNKS, columns=TEAM_AND_N)
    source = {"team": "o'blue", "n": {"$gte": 100}}
    allowed = {hit.id for hit in store.similarity_search("pump", 200, filter=source)}
    check_arguments(backend_for(store), {"filter": source}, allowed)
    by_text = {"filter": {"content": CHUNKS[3].text}}
    assert not check_arguments(backend_for(store), by_text, {CHUNKS[3].id})


def test_nodes_and_their_source_documents(database):
    chunks, store = chunks_with([{}, {"doc_id": "mine"}, {}]), database.llama_store()
    store.add([node_of(chunk, source) for chunk, source in zip(chunks, "aab", strict=True)])
    backend = backend_for(store)
    stored = list(backend.scan())
    assert sorted(stored, key=lambda chunk: chunk.text) == chunks
    assert check_pushdown(backend, stored, {"ref_doc_id": "b"})
    assert check_pushdown(backend, stored, {"doc_id": "mine"})
    check_pushdown(backend, stored, {"doc_id": {"$ne": "a"}})
    check_arguments(backend, {"doc_ids": ["a"]}, {chunks[0].id, chunks[1].id})
    check_arguments(backend, {"node_ids": [chunks[2].id], "hnsw_ef_search": 9}, {chunks[2].id})


def test_a_node_that_was_stored_twice_is_one_chunk(database, monkeypatch):
    monkeypatch.setattr(postgres, "_PAGE", 7)
    edited = [replace(chunk, text="edited") for chunk in CHUNKS[:30]]
    backend = database.backend("llama_index", CHUNKS[:30] + edited)
    retriever = HybridRRFRetriever.from_vector_store(
        backend, embedding=WordEmbeddings(), check_model=False
    )
    assert sorted(ids(retriever.search("edited", 99))) == ids(edited)
    assert {hit.text for hit in retriever.search("edited", 99)} == {"edited"}


@pytest.mark.parametrize("kind", KINDS)
def test_a_scan_goes_on_past_a_page(database, kind, monkeypatch):
    monkeypatch.setattr(postgres, "_PAGE", 5)
    chunks = chunks_with([{"n": n} for n in range(20)])
    found = database.backend(kind, chunks).scan(parse_filter({"n": {"$gte": 5}}))
    assert sorted(found, key=lambda chunk: chunk.metadata["n"]) == chunks[5:]


def test_integer_ids_and_half_precision(database):
    store = database.pgvector_store([], id_column=Column("langchain_id", "INTEGER"))
    store.add_embeddings(**for_langchain(CHUNKS[:2]) | {"ids": [7, 8]})
    assert [c.id for c in backend_for(store).get(["7", "07", "x", "9" * 19, str(2**40)])] == ["7"]
    backend = database.backend("llama_index", CHUNKS, use_halfvec=True)
    assert backend.nearest(QUERY, 3, None).ids == nearest_ids(CHUNKS, 3)
    [found] = backend.get([CHUNKS[0].id], vectors=True)
    assert found.vector == pytest.approx(CHUNKS[0].vector, abs=1e-3)


def add_index(database, method):
    """An index that the planner takes even for a table this small."""
    table = database.table
    database.run(f"CREATE INDEX near ON {table} USING {method} (embedding vector_cosine_ops)")
    database.run(f"ALTER DATABASE {database.url.database} SET enable_sort = off")
    reconnect(database)


def reconnect(database):
    database.engine.dispose()
    database.llama_engine.dispose()
    database.host._run_as_sync(database.host._pool.dispose())


@pytest.fixture
def without_index_afterwards(database):
    yield
    database.run(f"DROP INDEX near; ALTER DATABASE {database.url.database} RESET enable_sort")
    reconnect(database)


TENANTS = [{"tenant": "rare" if n % 20 == 0 else "usual"} for n in range(300)]


@pytest.mark.parametrize("method", ["hnsw", "ivfflat"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_count_is_reached_under_an_index(database, kind, method, without_index_afterwards):
    chunks = chunks_with(TENANTS)
    backend = database.backend(kind, chunks)
    add_index(database, method)
    before_0_8 = replace(backend._facts(), goes_on=False)
    assert before_0_8.vector_index and backend._facts().goes_on
    for _ in range(2):
        rare = backend.nearest(QUERY, 20, parse_filter({"tenant": "rare"}))
        assert rare.ids == nearest_ids(chunks[::20], 20)
        assert len(backend.nearest(QUERY, 100, None).ids) == 100
        assert len(backend.nearest(QUERY, 2000, None).ids) == 300
        backend._facts = lambda: before_0_8
    settings = "SELECT current_setting('hnsw.ef_search'), current_setting('hnsw.iterative_scan')"
    assert backend.table.run(sa.text(settings)) == [("40", "off")]


@pytest.mark.parametrize("kind", KINDS)
def test_one_scan_of_the_index_serves_a_common_tenant(database, kind, without_index_afterwards):
    backend = database.backend(kind, chunks_with(TENANTS))
    add_index(database, "hnsw")
    run, sent = backend.table.run, []
    backend.table.run = lambda *sql, **values: sent.append((sql, values)) or run(*sql, **values)
    assert len(backend.nearest(QUERY, 100, parse_filter({"tenant": "usual"})).ids) == 100
    [(search, values)] = sent
    scans = sa.text("SELECT pg_stat_get_xact_numscans(CAST('near' AS regclass))")
    assert run(*search, scans, **values)[0][0] > 0


def test_the_stores_own_index_options_are_kept(database):
    options = HNSWQueryOptions(ef_search=300)
    backend = database.backend("pgvector_store", CHUNKS[:1], index_query_options=options)
    statements = [backend._settings(10, backend._facts()), sa.text("SHOW hnsw.ef_search")]
    assert backend.table.run(*statements) == [("300",)]


@pytest.mark.parametrize("kind", KINDS)
def test_version_and_stamps_follow_writes(database, kind):
    chunks = chunks_with([{}, {}, {}])
    backend = database.backend(kind, chunks)
    table, id_, text = database.table, backend.table.id.name, backend.table.text.name
    version, stamps = backend.version(), backend.stamps()
    database.pgvector(chunks_with([{}]))
    assert backend.version() == version
    database.run(f"UPDATE {table} SET {text} = 'edited' WHERE {id_} = '{chunks[0].id}'")
    edited = backend.version()
    database.run(f"DELETE FROM {table} WHERE {id_} = '{chunks[1].id}'")
    assert len({version, edited, backend.version()}) == 3
    assert backend.stamps().keys() == {chunks[0].id, chunks[2].id}
    assert dict(backend.stamps().items() & stamps.items()).keys() == {chunks[2].id}


def test_a_view_is_read_without_stamps(database):
    database.pgvector_store(CHUNKS[:3])
    database.run(f"CREATE VIEW visible AS SELECT * FROM {database.table}")
    backend = backend_for(PGVectorStore.create_sync(database.host, WordEmbeddings(), "visible"))
    assert (backend.version(), backend.stamps(), len(list(backend.scan()))) == (None, None, 3)


def test_reading_creates_no_table(database):
    store = LlamaIndexStore.from_params(
        connection_string=database.with_driver("psycopg2"),
        async_connection_string=database.with_driver("asyncpg"),
        table_name="later",
        embed_dim=DIMENSION,
    )
    backend = backend_for(store)
    assert not (backend.nearest(QUERY, 5, None).ids or list(backend.scan()))
    assert database.run("SELECT to_regclass('data_later')") == [(None,)]
    store.add([node_of(CHUNKS[0])])
    assert list(backend.scan()) == CHUNKS[:1]


def test_set_ups_that_we_cannot_serve_have_no_backend(database):
    assert backend_for(database.llama_store(customize_query_fn=lambda query, *_: query)) is None


async def async_only_store(database, kind, chunks):
    engine = create_async_engine(database.with_driver("asyncpg" if "store" in kind else "psycopg"))
    if kind == "pgvector":
        name = database.pgvector(chunks).collection_name
        return PGVector(WordEmbeddings(), connection=engine, collection_name=name), engine
    database.pgvector_store(chunks)
    loop = asyncio.get_running_loop() if "loop" in kind else None
    host = PGEngine.from_engine(engine, loop)
    return await PGVectorStore.create(host, WordEmbeddings(), database.table), engine


@pytest.mark.parametrize("kind", ["pgvector", "pgvector_store", "pgvector_store on this loop"])
async def test_an_async_store_takes_sync_and_async_calls(database, kind):
    chunks = chunks_with(NATIVE_ROWS)
    store, engine = await async_only_store(database, kind, chunks)
    backend = backend_for(store).restricted({"filter": {"team": "rose"}})

    def search(_=None):
        return backend.nearest(QUERY, 5, None).ids

    for _ in range(2):
        assert search() == [chunks[1].id]
        assert await asyncio.gather(*(off_loop(search) for _ in range(20))) == [search()] * 20
    with ThreadPoolExecutor(20) as threads:
        assert list(threads.map(search, range(20))) == [search()] * 20
    assert len(await store.asimilarity_search("pump")) == 4
    await engine.dispose()


class PostgresSuite(StoreSuite):
    @pytest.fixture(autouse=True)
    def _use(self, database):
        self.database = database
        database.run("DROP TABLE IF EXISTS langchain_pg_embedding")  # whose ids are global

    def test_a_rare_tenant_is_found_whole_under_hnsw(self, without_index_afterwards):
        documents = named(teams({f"pump part{n}": "blue" if n % 20 else "red" for n in range(300)}))
        store = self.fill(documents)
        add_index(self.database, "hnsw")
        for retriever in self.both_ways(store, documents, depth=60):
            assert len(retriever.search("pump", filter={"team": "red"}).legs["semantic"]) == 15
            assert len(retriever.search("pump").legs["semantic"]) == 60


class LangChainSuite(PostgresSuite):
    @pytest.mark.parametrize("search_type", ["similarity", "mmr"])
    def test_a_filter_on_the_leg_binds_bm25(self, search_type):
        documents = named(
            Document(f"pump part{n}", metadata=row) for n, row in enumerate(NATIVE_ROWS)
        )
        store, bm25 = self.fill(documents), RankBM25Retriever.from_documents(documents)
        for source in NATIVE:
            leg = store.as_retriever(search_type=search_type, search_kwargs={"filter": source})
            allowed = set(ids(store.similarity_search("pump", 20, filter=source)))
            found = HybridRRFRetriever([bm25, leg]).search("pump").legs
            assert [set(hits) for hits in found.values()] == [allowed, allowed], source

    def test_hits_pair_after_langchains_index(self):
        documents, store = assign_ids(teams()), self.fill([])
        index(
            [d.model_copy(update={"id": None}) for d in documents], InMemoryRecordManager(""), store
        )
        for retriever in self.both_ways(store, documents):
            assert [len(hit.metadata["rrf_legs"]) for hit in retriever.search("pump seal")] == [
                2,
                2,
                1,
            ]


class TestPGVector(LangChainSuite):
    def fill(self, documents):
        store = self.database.pgvector([])
        if documents:
            store.add_documents(documents)
        return store

    def test_hits_pair_although_from_documents_replaces_the_ids(self):
        documents = assign_ids(teams())
        store = PGVector.from_documents(
            documents, WordEmbeddings(), connection=self.database.engine
        )
        for retriever in self.both_ways(store, documents):
            assert len(retriever.search("pump seal")) == 3

    async def test_an_async_only_store(self):
        documents, url = named(teams()), self.database.with_driver("psycopg")
        store = PGVector(WordEmbeddings(), connection=url, async_mode=True)
        await store.aadd_documents(documents)
        for retriever in self.both_ways(store, documents, filter={"team": "red"}):
            for _ in range(2):
                assert ids(retriever.invoke("pump")) == [documents[0].id]
                assert ids(await retriever.ainvoke("pump")) == [documents[0].id]
        await store._async_engine.dispose()


class TestPGVectorStore(LangChainSuite):
    def fill(self, documents):
        store = self.database.pgvector_store([])
        store.add_documents(documents)
        return store


class TestLlamaIndex(PostgresSuite):
    def fill(self, documents):
        storage = StorageContext.from_defaults(vector_store=self.database.llama_store())
        return VectorStoreIndex(
            nodes_of(documents), storage_context=storage, embed_model=WordEmbedding()
        )

    def test_metadata_filters_on_the_leg_bind_bm25(self):
        documents = named(teams())
        red = MetadataFilters(filters=[MetadataFilter(key="team", value="red")])
        legs = [
            RankBM25Retriever.from_documents(documents),
            self.fill(documents).as_retriever(filters=red),
        ]
        assert ids(HybridRRFRetriever(legs).invoke("pump")) == [documents[0].id]
