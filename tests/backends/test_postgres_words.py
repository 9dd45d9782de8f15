"""Searching words inside Postgres, and using what a table has, on a real server."""

import asyncio
import random
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace

import numpy as np
import pytest
import sqlalchemy as sa
from backends.filled import UNEQUAL, check_pushdown, chunks_with, index_of, nearest_ids, node_of
from backends.postgres_server import KINDS, needs_postgres
from hypothesis import given, settings
from langchain_postgres import Column, PGEngine, PGVector, PGVectorStore
from llama_index.vector_stores.postgres import PGVectorStore as LlamaIndexStore
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import Session
from store_suite import named, nodes_of, teams, texts_of
from support import LISTS, SCALARS, WordEmbeddings, filters, ids, varied_documents
from words_suite import WordsSuite, check_forked_workers

from hybrid_rrf import HybridIndex, HybridRRFRetriever, LegError, StoreError, create_text_index
from hybrid_rrf.backends import backend_for
from hybrid_rrf.backends.contract import CHUNKS, DIMENSION, QUERY
from hybrid_rrf.backends.postgres import words

pytestmark = needs_postgres
SET_UPS = {
    "PGVector": ("pgvector", {"indexed": True}),
    "PGVectorStore": ("pgvector_store", {"indexed": True}),
    "PGVectorStore, its column": ("pgvector_store", {"hybrid": True}),
    "PGVectorStore, its column indexed": ("pgvector_store", {"hybrid": True, "indexed": True}),
    "LlamaIndex": ("llama_index", {"indexed": True}),
    "LlamaIndex, its column": ("llama_index", {"hybrid_search": True}),
}


@pytest.fixture(autouse=True)
def _no_shared_table(database):
    database.run("DROP TABLE IF EXISTS langchain_pg_embedding")  # whose ids are global


def with_texts(texts, rows=None):
    chunks = chunks_with(rows or [{}] * len(texts))
    return [replace(chunk, text=text) for chunk, text in zip(chunks, texts, strict=True)]


def lexical(store, **options):
    return HybridIndex.from_vector_store(store, None, **options)


@contextmanager
def plans(database):
    """The plans of the statements that are sent meanwhile, under their transaction's settings."""
    found = []

    def explain(connection, cursor, statement, parameters, *_):
        if "pg_class" not in statement and "TABLESAMPLE" not in statement:
            cursor.execute(f"EXPLAIN {statement}", parameters)
            found.append("\n".join(line for [line] in cursor.fetchall()))

    sa.event.listen(sa.Engine, "before_cursor_execute", explain)
    try:
        yield found
    finally:
        sa.event.remove(sa.Engine, "before_cursor_execute", explain)


class TestWords(WordsSuite):
    @pytest.fixture(autouse=True, params=SET_UPS)
    def _use(self, request, database):
        self.database, (self.kind, self.options) = database, SET_UPS[request.param]
        self.searches_both = "hybrid" in self.options

    def fill(self, documents):
        store = self.database.store(self.kind, [], **self.options)
        if self.kind == "llama_index":
            store.insert_nodes(nodes_of(documents))
        elif documents:
            store.add_documents(documents)
        return store

    def reopened(self, store):
        return store  # whose own writes take another connection, or the same between transactions

    def test_forked_workers_get_their_own_answers(self):
        texts = [f"pump {word}" for word in ("seal", "valve", "shaft", "motor")]
        store = self.fill(teams(dict.fromkeys(texts, "red")))
        for place in ("store", "memory"):
            retriever = HybridRRFRetriever.from_vector_store(store, lexical=place)
            check_forked_workers(retriever, {text: text for text in texts})

    def test_it_ranks_as_bm25_does_although_it_reads_few_rows(self, monkeypatch):
        monkeypatch.setattr(words, "_ROWS_A_HIT", 2)
        chance = random.Random(0)
        vocabulary = [a + b + c for a in "bdfgk" for b in "aou" for c in ("bb", "ck", "mp", "nt")]
        shares = [1 / rank for rank in range(1, len(vocabulary) + 1)]
        texts = [
            " ".join(chance.choices(vocabulary, shares, k=chance.randint(4, 12)))
            for _ in range(900)
        ]
        store = self.database.store(self.kind, with_texts(texts), **self.options)
        ours, copy = lexical(store), lexical(store, lexical="memory")
        for size in (1, 2, 3, 5, 9):
            query = " ".join(chance.sample(vocabulary, size))
            found, expected = (i.search(query).fusion.lists["lexical"].scores for i in (ours, copy))
            assert found[:10] == pytest.approx(expected[:10], rel=0.03), query

    def test_a_code_is_found_among_many_rows_that_hold_its_parts(self):
        texts = [f"err err cache cache stale stale {n}" for n in range(400)]
        texts.append("After a long night the program may stop, and print ERR_CACHE_STALE as well.")
        store = self.database.store(self.kind, with_texts(texts), **self.options)
        assert lexical(store).search("ERR_CACHE_STALE")[0].text == texts[-1]

    def test_attaching_and_searching_change_no_schema(self):
        store, schema = self.fill(named(teams())), "SELECT oid, relname, relnatts FROM pg_class"
        before = sorted(self.database.run(schema))
        assert len(HybridRRFRetriever.from_vector_store(store).invoke("pump")) == 3
        assert sorted(self.database.run(schema)) == before


@pytest.mark.parametrize(
    ("text", "query"),
    [
        ("Call fs.readFile first.", "readFile"),
        ("Open /api/users/list now.", "users"),
        ("Use seal K-7.", "K7"),
        ("Use seal K7.", "K-7"),
        ("Der Kühler ist heiß.", "kuhler"),
        ("A new ﬁlter “gasket”.", "filter"),
        ("A new “gasket”.", "gasket"),
        ("<script>gasket</b>", "gasket"),
        ("请每年更换水泵的密封圈", "密封圈怎么换"),
        ("我的猫很好", "猫"),
        ("กรุณาเปลี่ยนซีลปั๊มทุกปี", "ซีลปั๊ม"),
        ("Замените Уплотнения насоса", "уплотнения"),
        ("The fan is dying.", "dying"),
        ("Several studies agree.", "study"),
    ],
)
def test_our_index_reads_text_as_people_write_it(database, text, query):
    store = database.store("pgvector_store", with_texts([text, "fan belt", ""]), indexed=True)
    assert texts_of(lexical(store).search(query)) == [text]


@pytest.mark.parametrize(
    ("language", "text", "query"),
    [
        ("German", "Pumpen", "Pumpe"),
        ("german", "Straße", "Straße"),
        ("french", "journaux", "journaux"),
    ],
)
def test_our_index_stems_the_language_that_it_is_given(database, language, text, query):
    store = database.pgvector_store(with_texts([text, "Riemen"]))
    create_text_index(store, language)
    create_text_index(store)
    with pytest.raises(StoreError, match=language.lower()):
        create_text_index(store, "dutch")
    assert texts_of(lexical(store).search(query)) == [text]
    assert texts_of(lexical(under_a_policy(database)).search(query)) == [text]


def under_a_policy(database):
    """The last table, for a role to which a policy shows every row."""
    table = database.table
    database.run(
        f"ALTER TABLE {table} ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON {table} USING (true)"
    )
    role = {"server_settings": {"role": "pg_read_all_data"}}
    host = PGEngine.from_connection_string(database.with_driver("asyncpg"), connect_args=role)
    return PGVectorStore.create_sync(host, WordEmbeddings(), table)


def test_under_a_policy_a_word_is_not_lost_among_others_that_hold_its_letters(database):
    texts = [*(f"start the party {n}" for n in range(400)), "A long note on some modern\nart, too."]
    database.store("pgvector_store", with_texts(texts), indexed=True)
    assert texts_of(lexical(under_a_policy(database)).search("art")) == texts[-1:]


def test_only_the_tables_owner_can_make_its_index(database):
    database.pgvector_store(CHUNKS[:3])
    with pytest.raises(StoreError, match="owner"):
        create_text_index(under_a_policy(database))


def test_a_table_of_the_same_name_in_another_schema_is_left_alone(database):
    name = database.llama_index(CHUNKS[:3]).vector_store.table_name
    store = database.llama_store(table_name=name, schema_name="other")
    assert lexical(store).search("text") == []
    with pytest.raises(StoreError, match="no table yet"):
        create_text_index(store)


def test_a_table_that_has_grown_is_sampled_anew(database):
    index = database.llama_index(with_texts(["pump"]), hybrid_search=True)
    early = lexical(index)
    early.search("pump")
    index.insert_nodes(list(map(node_of, with_texts([f"pump seal {n % 3}" for n in range(400)]))))
    scores = [
        one.search("seal 2").fusion.lists["lexical"].scores for one in (early, lexical(index))
    ]
    assert scores[0] == scores[1]


def test_our_settings_hold_on_an_engine_that_commits_each_statement(database):
    engine = sa.create_engine(database.with_driver("psycopg"), isolation_level="AUTOCOMMIT")
    create_text_index(store := PGVector(WordEmbeddings(), connection=engine))
    backend = backend_for(store)
    statements = backend._settings(500, backend._facts()), sa.text("SHOW hnsw.ef_search")
    assert backend.table.run(*statements) == [("500",)]
    with engine.connect() as connection:
        assert connection.connection.dbapi_connection.autocommit


def test_async_calls_may_each_bring_a_new_loop(database):
    name = database.llama_index(CHUNKS[:3], hybrid_search=True).vector_store.table_name
    store = LlamaIndexStore(
        *map(database.with_driver, ["psycopg2", "asyncpg"]), name, hybrid_search=True
    )
    retriever = lexical(store).as_retriever()
    assert [len(asyncio.run(retriever.ainvoke("text"))) for _ in range(3)] == [3] * 3


@pytest.mark.parametrize("kind", ["pgvector", "llama_index"])
async def test_a_hook_on_the_stores_async_sessions_applies(database, kind):
    class Hooked(Session):
        pass

    owners, _ = guarded(database, kind)
    create_text_index(owners)
    if kind == "pgvector":
        options = {"connection": database.with_driver("psycopg"), "async_mode": True}
        store = PGVector(WordEmbeddings(), collection_name=owners.collection_name, **options)
    retriever = lexical(store if kind == "pgvector" else owners).as_retriever()
    maker = store.session_maker if kind == "pgvector" else owners.vector_store._async_session
    maker.configure(sync_session_class=Hooked)
    sa.event.listen(Hooked, "after_begin", lambda _, __, connection: as_tenant(connection))
    TENANT.set("red")
    assert texts_of(await retriever.asearch("pump")) == ["pump seal"]


def test_a_script_that_the_users_column_cannot_cut_gets_a_note(database):
    store = database.llama_index(with_texts(["请每年更换水泵的密封圈"]), hybrid_search=True)
    assert 'lexical="memory"' in lexical(store).search("密封圈").notes[0]


def test_a_column_counts_with_its_language_and_all_that_it_covers(database):
    chunks = with_texts(["Die Pumpen laufen", "Ein Riemen"], [{"title": "a"}, {"title": "Gebläse"}])
    store = database.pgvector_store(chunks, columns=[Column("title", "TEXT")])
    words = "to_tsvector('german', title || ' ' || content)"
    database.run(
        f"ALTER TABLE {database.table} ADD w tsvector GENERATED ALWAYS AS ({words}) STORED"
    )
    assert texts_of(lexical(store).search("Pumpe")) == ["Die Pumpen laufen"]
    assert texts_of(lexical(store).search("Gebläse")) == ["Ein Riemen"]


@pytest.mark.parametrize(
    ("statement", "place"),
    [
        ("CREATE INDEX ON {} USING gin (to_tsvector('english', content))", "store"),
        ("CREATE INDEX ON {} USING gin (to_tsvector('english', content)) WHERE n = 1", "memory"),
        ("CREATE INDEX ON {} USING gin (to_tsvector('english', team))", "memory"),
        ("ALTER TABLE {} ADD content_tsv tsvector", "memory"),  # which nothing fills
    ],
)
def test_only_an_index_of_all_the_text_is_used(database, statement, place):
    store = database.pgvector_store(
        CHUNKS[:20], columns=[Column("team", "TEXT"), Column("n", "INT")]
    )
    database.run(statement.format(database.table))
    result = lexical(store).search("number 17")
    assert (result.lexical, result[0].id) == (place, CHUNKS[17].id)


@pytest.mark.parametrize("kind", KINDS)
def test_create_text_index_is_safe_to_repeat_and_beside_writers(database, kind):
    store = database.store(kind, CHUNKS[:9])
    with pytest.raises(StoreError, match="create_text_index"):
        lexical(store, lexical="store")
    with pytest.raises(ValueError, match=r"klingon.*german"):
        create_text_index(store, "klingon")
    text = backend_for(store).table.text.name
    edit = sa.text(f"UPDATE {database.table} SET {text} = 'edited' WHERE {text} = :text")
    waiting = "SELECT FROM pg_stat_progress_create_index WHERE phase LIKE 'waiting%'"
    with ThreadPoolExecutor(3) as threads, database.engine.begin() as slow_writer:
        slow_writer.execute(edit, {"text": CHUNKS[0].text})
        builds = [threads.submit(create_text_index, store) for _ in range(3)]
        while not (database.run(waiting) or any(build.done() for build in builds)):
            pass
        with database.engine.begin() as writer:
            writer.execute(sa.text("SET LOCAL lock_timeout = '5s'"))
            writer.execute(edit, {"text": CHUNKS[1].text})
    assert [build.result() for build in builds] == [None] * 3
    ours = f"FROM pg_indexes WHERE tablename = '{database.table}' AND indexdef LIKE '%to_tsvector%'"
    [[name]] = database.run(f"SELECT indexname {ours}")
    database.run(f"UPDATE pg_index SET indisvalid = false WHERE indexrelid = '{name}'::regclass")
    create_text_index(store)  # as after a build that was interrupted
    assert len(lexical(store, lexical="store").search("edited")) == 2


def test_the_index_never_makes_a_write_fail(database):
    store = database.store("pgvector_store", [], indexed=True)
    store.add_texts([" ".join(uuid.uuid4().hex for _ in range(40_000)), "gasket"])
    assert texts_of(lexical(store).search("gasket")) == ["gasket"]


def test_a_partitioned_table_under_a_view_with_odd_names(database):
    database.run(f"""
        CREATE TABLE "My: %s" (langchain_id uuid, "the text" text, embedding vector({DIMENSION}))
            PARTITION BY HASH (langchain_id);
        CREATE TABLE half0 PARTITION OF "My: %s" FOR VALUES WITH (MODULUS 2, REMAINDER 0);
        CREATE TABLE half1 PARTITION OF "My: %s" FOR VALUES WITH (MODULUS 2, REMAINDER 1);
        CREATE INDEX ON half0 USING ivfflat (embedding);
        CREATE VIEW shown AS SELECT * FROM "My: %s"
    """)
    for chunk in CHUNKS[:30]:
        database.run(
            f"INSERT INTO shown VALUES ('{chunk.id}', '{chunk.text}', '{chunk.vector.tolist()}')"
        )
    for name in ("My: %s", "shown"):
        store = PGVectorStore.create_sync(
            database.host, WordEmbeddings(), name, content_column="the text"
        )
        create_text_index(store)
        assert lexical(store, lexical="store").search("number 17")[0].id == CHUNKS[17].id
        assert backend_for(store)._facts().vector_index
        assert backend_for(store).nearest(QUERY, 30, None).ids == nearest_ids(CHUNKS[:30], 30)


TENANT = ContextVar("tenant", default="")


def as_tenant(connection):
    connection.execute(sa.text("SET LOCAL ROLE pg_read_all_data"))  # which obeys policies
    connection.execute(sa.select(sa.func.set_config("app.team", TENANT.get(), True)))


def guarded(database, kind, **options):
    """A store for the table's owner, and one whose engines take each request's tenant."""
    chunks = with_texts(
        ["pump seal", "pump valve", "fan"], [{"team": t} for t in ("red", "blue", "blue")]
    )
    owners = database.store(kind, chunks, **options)
    document = backend_for(owners).table.document.name
    database.run(f"""
        ALTER TABLE {database.table} ENABLE ROW LEVEL SECURITY;
        CREATE POLICY own ON {database.table}
            USING ({document}->>'team' = current_setting('app.team'))
    """)
    sync = sa.create_engine(database.with_driver("psycopg"))
    async_ = create_async_engine(database.with_driver("asyncpg"), poolclass=sa.NullPool)
    if kind == "pgvector":
        store = PGVector(WordEmbeddings(), connection=sync, collection_name=owners.collection_name)
    elif kind == "pgvector_store":
        host = PGEngine.from_connection_string(database.with_driver("asyncpg"))
        store, async_ = (
            PGVectorStore.create_sync(host, WordEmbeddings(), database.table),
            host._pool,
        )
    else:
        name, engines = owners.vector_store.table_name, {"engine": sync, "async_engine": async_}
        store = index_of(LlamaIndexStore(table_name=name, **engines, **options), [])
    for engine in (sync, async_.sync_engine):
        sa.event.listen(engine, "begin", as_tenant)
    return owners, store


@pytest.mark.parametrize(
    ("kind", "options"), [*((kind, {}) for kind in KINDS), ("llama_index", {"hybrid_search": True})]
)
async def test_row_level_security_holds_for_each_request(database, kind, options):
    owners, store = guarded(database, kind, **options)
    with pytest.raises(StoreError, match="create_text_index"):
        HybridRRFRetriever.from_vector_store(store, lexical="auto" if not options else "memory")
    assert len(lexical(owners, lexical="memory")) == 3  # the policy does not apply to the owner
    create_text_index(owners)
    retriever = HybridRRFRetriever.from_vector_store(store, check_model=False)

    async def request(team):
        TENANT.set(team)
        results = [await retriever.asearch("pump"), retriever.search("pump")]
        assert [len(result.legs["lexical"]) for result in results] == [bool(team)] * 2
        assert {hit.metadata["team"] for hit in results[0] + results[1]} == {team} - {""}
        assert [len(hits) for hits in retriever.batch(["pump", "fan"])] == [len(results[0])] * 2

    await asyncio.gather(*map(request, ["red", "blue", ""] * 3))


async def test_an_async_call_takes_the_async_engine_if_only_that_has_the_hook(database):
    _, index = guarded(database, "llama_index", hybrid_search=True)
    sa.event.remove(index.vector_store._engine, "begin", as_tenant)
    retriever = HybridRRFRetriever.from_vector_store(index, check_model=False)
    TENANT.set("red")
    assert texts_of(await retriever.asearch("pump")) == ["pump seal"]


def test_a_copy_stops_serving_once_a_request_is_under_a_policy(database):
    _, store = guarded(database, "pgvector")
    sa.event.remove(store._engine, "begin", as_tenant)
    retriever = HybridRRFRetriever.from_vector_store(store, check_model=False)
    sa.event.listen(store._engine, "begin", as_tenant)
    with pytest.raises(LegError, match="create_text_index"):
        retriever.invoke("pump")


def test_a_role_that_may_read_only_some_columns_gets_a_copy(database):
    database.llama_index(CHUNKS[:3])
    columns = "id, node_id, text, metadata_, embedding"
    database.run(f"GRANT SELECT ({columns}) ON {database.table} TO pg_monitor")
    engine = sa.create_engine(
        database.with_driver("psycopg2"), connect_args={"options": "-c role=pg_monitor"}
    )
    unused = create_async_engine(database.with_driver("asyncpg"))
    store = LlamaIndexStore(table_name=database.table[5:], engine=engine, async_engine=unused)
    assert len(lexical(store).search("text")) == 3


MANY = [{"team": f"t{n % 300}", "n": n, "groups": [f"g{n % 300}"]} for n in range(3000)]


@pytest.fixture(scope="module")
def large(database):
    keys = {("team", "text"), ("n", "integer"), ("groups", "text[]")}
    index = database.llama_index(chunks_with(MANY), indexed_metadata_keys=keys, hybrid_search=True)
    columns = [Column("team", "TEXT"), Column("n", "INTEGER"), Column("groups", "TEXT[]")]
    store = database.pgvector_store(chunks_with(MANY), columns=columns)
    for key in ("(team)", "(n)", "USING gin (groups)"):
        database.run(f"CREATE INDEX ON {database.table} {key}")
    create_text_index(store)
    database.run("ANALYZE")
    return index, store


@pytest.mark.parametrize(
    "where",
    [{"team": "t7"}, {"team": {"$in": ["t7", "o'x"]}}, {"n": {"$lt": 10}}, {"groups": "g7"}],
    ids=str,
)
def test_an_index_on_the_metadata_is_used(database, large, where):
    for store in large:
        retriever = HybridRRFRetriever.from_vector_store(store, check_model=False)
        retriever.search("pump")
        with plans(database) as found:
            assert list(map(len, retriever.search("pump", filter=where).legs.values())) == [10, 10]
        assert found
        assert "Seq Scan" not in "".join(found)


def test_hits_of_a_copy_are_fetched_by_the_primary_key(database, large):
    index = lexical(large[0], lexical="memory", max_staleness=float("inf"))
    with plans(database) as found:
        assert index.search("part77")[0].metadata["n"] == 77
    assert found
    assert "Seq Scan" not in "".join(found)


def test_a_node_that_is_stored_again_is_still_fetched(database):
    index = database.llama_index(CHUNKS[:3])
    backend, wanted = backend_for(index), [CHUNKS[0].id]
    assert list(backend.get(wanted)) == CHUNKS[:1]
    index.delete_nodes(wanted)
    assert list(backend.get(wanted)) == []
    index.insert_nodes([node_of(CHUNKS[0])])
    assert list(backend.get(wanted)) == CHUNKS[:1]


@pytest.fixture(scope="module")
def varied(database):
    rows = [document.metadata for document in varied_documents([*SCALARS, *LISTS, "[red", "]", []])]
    backend = database.backend(
        "llama_index", chunks_with(rows), indexed_metadata_keys={("x", "text")}
    )
    assert backend._facts().indexed_keys["x"]
    return backend, list(backend.scan())


@settings(max_examples=60)
@given(filters)
def test_an_index_on_a_key_changes_no_answer(varied, source):
    check_pushdown(*varied, source)


@pytest.mark.parametrize(
    "index",
    [
        "hnsw (embedding vector_cosine_ops)",
        "hnsw (embedding vector_ip_ops)",
        "ivfflat (embedding) WITH (lists = 1)",  # whose distance, L2, goes without saying
        f"hnsw ((embedding::halfvec({DIMENSION})) halfvec_l2_ops)",
    ],
)
def test_any_index_on_the_vectors_is_used_where_it_gives_the_stores_order(database, large, index):
    store = large[0]
    table = f"data_{store.vector_store.table_name}"
    exact = backend_for(store).nearest(QUERY, 10, None)
    database.run(f"CREATE INDEX near ON {table} USING {index}")
    try:
        with plans(database) as found:
            ranking = backend_for(store).nearest(QUERY, 10, None)
    finally:
        database.run("DROP INDEX near")
    assert "Index Scan using near" in found[-1]
    shared = [id_ for id_ in ranking.ids if id_ in exact.ids]
    assert len(shared) >= 5
    assert np.isclose(
        ranking.scores[ranking.ids.index(shared[0])], exact.scores[exact.ids.index(shared[0])]
    )


def test_an_index_of_another_distance_is_not_trusted_with_vectors_of_other_lengths(database):
    store = database.llama_index(UNEQUAL)
    database.run(f"CREATE INDEX ON {database.table} USING hnsw (embedding vector_l2_ops)")
    assert backend_for(store).nearest(QUERY, 10, None).ids == nearest_ids(CHUNKS, 10)


def test_the_servers_ef_search_is_never_lowered(database):
    engine = sa.create_engine(
        database.with_driver("psycopg"), connect_args={"options": "-c hnsw.ef_search=400"}
    )
    backend = backend_for(PGVector(WordEmbeddings(), connection=engine))
    for count, expected in ((10, "400"), (500, "500")):
        statements = backend._settings(count, backend._facts()), sa.text("SHOW hnsw.ef_search")
        assert backend.table.run(*statements) == [(expected,)]


@pytest.mark.parametrize("kind", KINDS)
def test_an_insert_costs_a_copy_one_pass_that_returns_one_row(database, kind, monkeypatch):
    store = database.store(kind, CHUNKS[:50])
    index = lexical(store, max_staleness=float("inf"))
    stamps, passes = index._store.backend._stamps(), []
    written = stamps._written
    monkeypatch.setattr(
        stamps, "_written", lambda since: passes.append(written(since)) or passes[-1]
    )
    monkeypatch.setattr(type(index._store.backend), "scan", None)
    WordsSuite().add(store, new := named(teams({f"hose {n}": "red" for n in range(200)}))[-1:])
    index.refresh()
    assert ids(index.search("hose")) == ids(new)
    assert [len(rows) for rows, _ in passes] == [1]


def test_a_row_that_commits_late_is_not_missed(database):
    store = database.pgvector_store(CHUNKS[:3])
    index, edit = (
        lexical(store),
        f"UPDATE {database.table} SET content = '{{}}' WHERE content LIKE '%{{}}'",
    )
    with database.engine.begin() as late:
        late.execute(sa.text(edit.format("gasket", 0)))
        database.run(edit.format("hose", 1))
        index.refresh()
        assert texts_of(index.search("gasket hose")) == ["hose"]
    index.refresh()
    assert texts_of(index.search("gasket hose")) == ["gasket", "hose"]
