"""Where each Postgres store keeps its chunks, and how to run work there under the user's role."""

import asyncio
import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import JSONB
from sqlalchemy.orm import Session
from sqlalchemy.util import greenlet_spawn

from hybrid_rrf.core.concurrency import called_from_async, own_loop, wait_for
from hybrid_rrf.utils.introspection import after_fork

# JSON comes as text, so that only the hits that are returned are parsed.
_AS_TEXT = sa.text(
    "key, CAST(id AS text), text, CAST(document AS text), CAST(to_json(own) AS text)"
)
Work = Callable[[Session], Any]
Transact = Callable[[Work], Any]
# These are kept for good, since asyncpg hangs up on a connection that is collected.
_inherited_pools: list[Any] = []


@dataclass(eq=False)
class Table:
    """A store's table, with its columns under our names."""

    transact: Transact
    key: Any  # unique to a row, which LlamaIndex's node ids are not
    id: Any
    text: Any
    vector: Any
    document: Any  # the metadata as JSON
    columns: Mapping[str, Any] = field(default_factory=dict)  # those that hold a metadata key each
    operator: str = "<=>"
    scope: Sequence[Any] = ()  # the conditions for a row to belong to the store
    settings: Mapping[str, Any] = field(default_factory=dict)  # the user's, for the vector index
    write_filter: Any = None  # a function that gives SQL for a filter in the store's dialect
    words: str | None = None  # the tsvector column that the store fills
    language: str | None = None  # the text search configuration that the store names

    def run(self, *statements: Any, **values: Any) -> Any:
        """Run statements in one transaction, and give the last one's rows."""
        return self.transact(lambda on: [on.execute(s, values).all() for s in statements][-1])

    def select(self) -> Any:
        """A query for the store's rows."""
        own = sa.func.row(*self.columns.values())
        named = {"key": self.key, "id": self.id, "text": self.text, "document": self.document}
        columns = [column.label(name) for name, column in named.items()]
        return sa.select(*columns, own.label("own")).where(*self.scope)


def as_text(rows: Any, *more: str) -> Any:
    """The rows that a query from `Table.select` ends up with, and some more of its columns."""
    return sa.select(_AS_TEXT, *map(sa.column, more)).select_from(rows.subquery())


def of_pgvector(store: Any) -> Table:
    """LangChain's PGVector, whose collections share one table."""
    rows = _columns("langchain_pg_embedding", None, "id", "collection_id", "document", "embedding")
    rows.id.table.append_column(sa.Column("cmetadata", JSONB))
    collections = _columns("langchain_pg_collection", None, "uuid", "name")
    collection = sa.select(collections.uuid).where(collections.name == store.collection_name)
    engine = store._async_engine
    transact = on_async(engine, store.session_maker) if engine else on_sync(store.session_maker)
    table = Table(transact, rows.id, rows.id, rows.document, rows.embedding, rows.cmetadata)
    table.operator = {"cosine": "<=>", "l2": "<->", "inner": "<#>"}[store._distance_strategy]
    table.scope = [sa.column("collection_id") == collection.scalar_subquery()]
    # The store writes its filters against this attribute, so a copy writes them for our table.
    writer = copy.copy(store)
    writer.EmbeddingStore, table.write_filter = rows, writer._create_filter_clause
    return table


def of_pgvector_store(store: Any, host: Any) -> Table:
    """The async store within LangChain's PGVectorStore, and its PGEngine."""

    def write_filter(source: Any) -> Any:
        sql, values = store._create_filter_clause(source)
        return sa.text(f"({sql})").bindparams(*(untyped(v, name) for name, v in values.items()))

    names = [store.id_column, store.content_column, store.embedding_column]
    json = store.metadata_json_column
    rows = _columns(store.table_name, store.schema_name, *names, json, *store.metadata_columns)
    id_, text, vector = (rows[name] for name in names)
    document = rows[json] if json else sa.cast(None, JSONB)
    table = Table(on_async(store.engine, host=host), id_, id_, text, vector, document)
    table.columns = {name: rows[name] for name in store.metadata_columns}
    table.operator, table.write_filter = store.distance_strategy.operator, write_filter
    options = store.index_query_options.to_parameter() if store.index_query_options else []
    table.settings = dict(option.replace(" ", "").split("=", 1) for option in options)
    if hybrid := store.hybrid_search_config:
        table.words, table.language = hybrid.tsv_column, hybrid.tsv_lang
    return table


def of_llama_index(store: Any) -> Table:
    if not store._is_initialized:
        store._connect()  # makes the engines; `_initialize` would create the table too
    names = ("id", "node_id", "text", "embedding", "metadata_")
    rows = _columns(store._table_class.__tablename__, store.schema_name, *names)
    sync, async_ = on_sync(store._session), on_async(store._async_engine, store._async_session)
    # Each call takes the engine that the store would take, since their roles may differ.
    table = Table(lambda work: (async_ if called_from_async() else sync)(work), *rows)
    table.settings = {"hnsw.ef_search": (store.hnsw_kwargs or {}).get("hnsw_ef_search")}
    if store.hybrid_search:
        table.words, table.language = "text_search_tsv", store.text_search_config
    return table


def untyped(value: Any, name: str | None = None) -> Any:
    """A parameter that reaches the driver as it is, and whose type Postgres infers."""
    return sa.bindparam(name, value, type_=sa.types.NullType())


def _columns(table: str, schema: str | None, *names: str | None) -> Any:
    columns: list[Any] = [sa.Column(name) for name in dict.fromkeys(names) if name]
    return sa.Table(table, sa.MetaData(), *columns, schema=schema).c


def on_sync(sessions: Any) -> Transact:
    """On a store's own maker of sessions."""
    after_fork(getattr(sessions, "session_factory", sessions).kw["bind"], _leave_pool)
    return partial(_transact, sessions)


def on_async(engine: Any, maker: Any = None, host: Any = None) -> Transact:
    """A pooled connection works only on the loop that opened it: the host's, or the caller's."""
    engine, loops = engine.sync_engine, list[asyncio.AbstractEventLoop]()
    sessions = (lambda: maker().sync_session) if maker else partial(Session, engine)
    after_fork(engine, _leave_pool)

    async def pooled(work: Work) -> Any:
        if loops and loops[0].is_closed():  # as after each asyncio.run
            _leave_pool(engine)
        loops[:] = [asyncio.get_running_loop()]
        return await greenlet_spawn(_transact, sessions, work)

    def transact(work: Work) -> Any:
        if host and host._thread:  # which a forked child lacks
            loop = host._loop if host._thread.is_alive() else own_loop()
            return asyncio.run_coroutine_threadsafe(pooled(work), loop).result()
        if called_from_async():
            return (host._run_as_sync if host and host._loop else wait_for)(pooled(work))
        return wait_for(greenlet_spawn(_transact_apart, engine, sessions(), work))

    return transact


def _transact(sessions: Callable[[], Session], work: Work) -> Any:
    with sessions() as session:
        engine: Any = session.get_bind().engine
        levels = (
            engine.dialect._on_connect_isolation_level,
            *engine.get_execution_options().values(),
        )
        if "AUTOCOMMIT" in levels:  # our settings last for one transaction, so we need one
            session.connection(execution_options={"isolation_level": "READ COMMITTED"})
        return work(session)


def _transact_apart(engine: Any, session: Session, work: Work) -> Any:
    """On a connection of its own, since a sync call may be blocking the loop of the user's pool."""
    session.bind = apart = copy.copy(engine)
    apart.pool = engine.pool.recreate()
    try:
        return _transact(lambda: session, work)
    finally:
        apart.pool.dispose()


def _leave_pool(engine: Any) -> None:
    _inherited_pools.append(engine.pool)
    engine.dispose(close=False)
