"""LanceDB through LlamaIndex. We write the SQL ourselves, as the store's own is often wrong."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from hybrid_rrf.backends.protocol import COSINE, EUCLIDEAN, INNER_PRODUCT, Backend, Metric, Watched
from hybrid_rrf.backends.pushdown import SIGNS, Dialect, is_sendable, pushable
from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.core.legs import Ranking, Remote
from hybrid_rrf.core.nodes import from_flat
from hybrid_rrf.filters.translation import joined, translate
from hybrid_rrf.filters.tree import Condition, Filter
from hybrid_rrf.utils.arrays import Array, pages

_PAGE = 2000
_METRICS = {None: EUCLIDEAN, "l2": EUCLIDEAN, "cosine": COSINE, "dot": INNER_PRODUCT}
# The kind of value in each type of field that LlamaIndex makes for flat metadata.
_KINDS = {"string": "string", "int64": "number", "double": "number", "bool": "boolean"}


class LanceBackend(Backend, Watched):
    """Metadata is one column of structs, with a field of one type for each key."""

    # The store ignores node_ids, which `as_retriever` fills.
    dialect = Dialect(restricting={"where"}, harmless={"node_ids"})

    def __init__(self, store: Any) -> None:
        self._store = store

    @property
    def metric(self) -> Metric:  # type: ignore[override]
        return _METRICS[self._indexed_by()]

    def nearest(self, vector: Array, count: int, where: Filter | None) -> Ranking:
        if self._store._table is None:
            return Ranking.of([], [])
        store, table, distance = self._store, self._latest(), self._indexed_by()
        query = table.search(vector, store.vector_column_name).distance_type(distance or "l2")
        query, exact = self._narrowed(query.limit(count).nprobes(store.nprobes), where, "_distance")
        rows = query.refine_factor(store.refine_factor).to_arrow()
        if len(rows) < count and distance:  # the partitions that were probed held too few
            rows = query.bypass_vector_index().to_arrow()
        metric, ids = _METRICS[distance], rows["id"].to_pylist()
        scores = (1 - rows["_distance"].to_numpy() / (2 if metric is EUCLIDEAN else 1)).tolist()
        positions = {id_: at for at, id_ in reversed(list(enumerate(ids)))}

        def find(wanted: Sequence[str]) -> Iterator[Chunk]:
            return self._chunks(rows.take([positions[id_] for id_ in wanted]))

        return Ranking(ids, scores, metric.name, source=Remote(find), filtered=exact)

    def get(self, ids: Sequence[str], vectors: bool = False) -> Iterator[Chunk]:
        for page in pages(filter(is_sendable, ids), _PAGE):
            view = self.restricted({**self.arguments, "ids": _is_in("id", page)})
            # Adding a node again adds a second row, and the later one is the newer.
            yield from {chunk.id: chunk for chunk in view.scan(None, vectors)}.values()

    def scan(self, where: Filter | None = None, vectors: bool = False) -> Iterator[Chunk]:
        if self._store._table is not None:  # LlamaIndex creates it with the first node
            more = [self._store.vector_column_name] if vectors else []
            query, _ = self._narrowed(self._latest().search().limit(None), where, *more)
            for rows in query.to_batches(_PAGE):
                yield from self._chunks(rows)

    def version(self) -> Hashable:
        # A table that is dropped and made again counts from 1 again, so its size is part of this.
        if self._store._table is None:
            return None
        table = self._latest()
        return table.version, table.stats()["total_bytes"]

    def stamps(self) -> Mapping[str, Hashable] | None:
        if (table := self._store._table) is None:
            return None
        # Rows never change in place: a write gives a row a new address.
        created = self._latest().list_versions()[0]["timestamp"]
        rows = table.search().select(["id", "_rowaddr"]).limit(None).to_list()
        return {row["id"]: (created, row["_rowaddr"]) for row in rows}

    def _latest(self) -> Any:
        """The table with other programs' writes, unless the user has checked out a version."""
        table = self._store.table
        if getattr(table, "_checkout_version", "remote") is None:
            table.checkout_latest()
        return table

    def _indexed_by(self) -> Any:
        """The distance of the table's vector index, by which a search ranks, if it has one."""
        table, column = self._store._table, self._store.vector_column_name
        indexes = () if table is None else table.list_indices()
        names = [index.name for index in indexes if index.columns == [column]]
        return table.index_stats(names[0]).distance_type if names else None

    def _chunks(self, rows: Any) -> Iterator[Chunk]:
        for row in rows.to_pylist():
            flat = {key: value for key, value in row["metadata"].items() if value is not None}
            chunk = from_flat(row["id"], row[self._store.text_key], flat)
            vector = row.get(self._store.vector_column_name)
            chunk.vector = vector and np.array(vector, np.float32)
            yield chunk

    def _narrowed(self, query: Any, where: Filter | None, *columns: str) -> tuple[Any, bool]:
        """The query under the leg's own clause and a filter, and whether it has all the filter."""
        types = {f.name: str(f.type) for f in self._store.table.schema.field("metadata").type}
        pushed, exact = pushable(where, partial(_can_test, types), holds_nodes=True)
        clauses = [self.arguments.get(name) or None for name in ("where", "ids")]
        clause = joined(True, [*clauses, translate(pushed, partial(_test, types), _join)], _join)
        query = query.select(["id", self._store.text_key, "metadata", *columns])
        return query.where(clause) if clause else query, exact


def _can_test(types: Mapping[str, str], condition: Condition) -> bool:
    is_flat = types.get(condition.key) in _KINDS and "." not in condition.key
    return is_flat and condition.op in ("$in", "$exists", *SIGNS)


def _test(types: Mapping[str, str], condition: Condition, negated: bool) -> str | None:
    if not _can_test(types, condition):
        return None
    column, type_ = "metadata.`{}`".format(condition.key.replace("`", "``")), types[condition.key]
    values = [value for kind, value in condition.operands if kind == _KINDS[type_]]
    values = [value for value in values if type_ != "double" or float(value) == value]
    if condition.op == "$exists":
        test = f"{column} IS NOT NULL"
    elif condition.op in SIGNS and values:
        test = f"{column} {SIGNS[condition.op]} {_literal(values[0])}"
    else:
        test = _is_in(column, values) if values else "FALSE"
    return f"({test}) IS NOT TRUE" if negated else test


def _literal(value: Any) -> str:
    return "'{}'".format(value.replace("'", "''")) if isinstance(value, str) else str(value)


def _is_in(column: str, values: Sequence[Any]) -> str:
    return f"{column} IN ({', '.join(map(_literal, values))})"


def _join(needs_all: bool, clauses: list[str]) -> str:
    # The line break ends any comment in a user's clause.
    return (" AND " if needs_all else " OR ").join(f"({clause}\n)" for clause in clauses)


def attach(store: Any, index: Any) -> Backend | None:
    """Full-text and hybrid search are other searches, which the store must run."""
    return LanceBackend(store) if store.query_type == "vector" else None
