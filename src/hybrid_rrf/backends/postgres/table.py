"""Where each Postgres store keeps its chunks, and how to run a query on its engine."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import JSONB
from sqlalchemy.util import greenlet_spawn

from hybrid_rrf.core.concurrency import called_from_async, wait_for


@dataclass
class Table:
    """A store's table, with its columns under our names."""

    run: Callable[..., Any]  # runs statements in one transaction, and gives the last one's rows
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


def of_pgvector(store: Any) -> Table:
    """LangChain's PGVector, whose collections share one table."""
    rows = _columns("langchain_pg_embedding", None, "id", "collection_id", "document", "embedding")
    rows.id.table.append_column(sa.Column("cmetadata", JSONB))
    collections = _columns("langchain_pg_collection", None, "uuid", "name")
    collection = sa.select(collections.uuid).where(collections.name == store.collection_name)
    engine = store._async_engine
    run = partial(_run_async, engine, None) if engine else partial(_run, store.session_maker)
    table = Table(run, rows.id, rows.id, rows.document, rows.embedding, rows.cmetadata)
    table.operator = {"cosine": "<=>", "l2": "<->", "inner": "<#>"}[store._distance_strategy]
    table.scope = [rows.collection_id == collection.scalar_subquery()]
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
    document, run = store.metadata_json_column, partial(_run_async, store.engine, host)
    rows = _columns(store.table_name, store.schema_name, *names, document, *store.metadata_columns)
    id_, text, vector = (rows[name] for name in names)
    table = Table(run, id_, id_, text, vector, rows[document] if document else sa.cast(None, JSONB))
    table.columns = {name: sa.func.to_jsonb(rows[name]) for name in store.metadata_columns}
    table.operator, table.write_filter = store.distance_strategy.operator, write_filter
    options = store.index_query_options.to_parameter() if store.index_query_options else []
    table.settings = dict(option.replace(" ", "").split("=", 1) for option in options)
    return table


def of_llama_index(store: Any) -> Table:
    """LlamaIndex's store."""
    if not store._is_initialized:
        store._connect()  # makes the engines; `_initialize` would create the table too
    names = ("id", "node_id", "text", "embedding", "metadata_")
    rows = _columns(store._table_class.__tablename__, store.schema_name, *names)
    table = Table(partial(_run, store._session), *rows)
    table.settings = {"hnsw.ef_search": (store.hnsw_kwargs or {}).get("hnsw_ef_search")}
    return table


def untyped(value: Any, name: str | None = None) -> Any:
    """A parameter that reaches the driver as it is, and whose type Postgres infers."""
    return sa.bindparam(name, value, type_=sa.types.NullType())


def _columns(table: str, schema: str | None, *names: str | None) -> Any:
    columns: list[Any] = [sa.Column(name) for name in dict.fromkeys(names) if name]
    return sa.Table(table, sa.MetaData(), *columns, schema=schema).c


def _run(connect: Callable[[], Any], *statements: Any) -> Any:
    with connect() as connection:
        return [connection.execute(statement).all() for statement in statements][-1]


def _run_async(engine: Any, host: Any, *statements: Any) -> Any:
    """A pooled connection works only on the loop that opened it: the host's, or the caller's."""
    pooled = partial(greenlet_spawn, _run, engine.sync_engine.connect, *statements)
    if host and host._loop and (host._thread or called_from_async()):
        return host._run_as_sync(pooled())
    if called_from_async():
        return wait_for(pooled())
    pool = engine.pool.recreate()  # a sync call may be blocking the loop of the user's pool
    try:
        apart = partial(_run, lambda: sa.Connection(engine.sync_engine, pool.connect()))
        return wait_for(greenlet_spawn(apart, *statements))
    finally:
        wait_for(greenlet_spawn(pool.dispose))
