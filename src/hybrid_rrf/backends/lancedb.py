"""LanceDB through LlamaIndex. We write the SQL ourselves, as the store's own is often wrong."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from lancedb.query import MatchQuery

from hybrid_rrf.backends.metrics import COSINE, EUCLIDEAN, INNER_PRODUCT, Metric
from hybrid_rrf.backends.protocol import AtHand, Backend, TextSearch, Watched
from hybrid_rrf.backends.pushdown import SIGNS, Dialect, is_sendable, pushable
from hybrid_rrf.core.chunks import Chunk, from_flat
from hybrid_rrf.core.legs import Ranking
from hybrid_rrf.errors import StoreError
from hybrid_rrf.filters.syntax import joined, translate
from hybrid_rrf.filters.tree import Condition, Filter
from hybrid_rrf.utils.arrays import Array, pages

_PAGE = 2000
_MODES: dict[str, Any] = {"vector": "dense", "fts": "sparse", "hybrid": "hybrid"}
_METRICS = {None: EUCLIDEAN, "l2": EUCLIDEAN, "cosine": COSINE, "dot": INNER_PRODUCT}
# The kind of value in each type of field that LlamaIndex makes for flat metadata.
_KINDS = {"string": "string", "int64": "number", "double": "number", "bool": "boolean"}


class LanceBackend(Backend, TextSearch, Watched):
    """Metadata is one column of structs, with a field of one type for each key."""

    # The store ignores node_ids, which `as_retriever` fills.
    dialect = Dialect(restricting={"where"}, harmless={"node_ids"})

    def __init__(self, store: Any) -> None:
        self._store, self.mode = store, _MODES[store.query_type]

    @property
    def metric(self) -> Metric:  # type: ignore[override]
        return _METRICS[self._indexed_by()]

    def nearest(self, vector: Array, count: int, where: Filter | None) -> Ranking:
        if self._store._table is None:
            return Ranking.of([], [])
        store, table, distance = self._store, self._latest(), self._indexed_by()
        query = table.search(vector, store.vector_column_name).distance_type(distance or "l2")
        query, exact = self._narrowed(query.limit(count).nprobes(store.nprobes), where, "_distance")
        rows = query.with_row_id(True).refine_factor(store.refine_factor).to_arrow()
        if len(rows) < count and distance:  # the partitions that were probed held too few
            rows = query.bypass_vector_index().to_arrow()
        metric = _METRICS[distance]
        scores = 1 - rows["_distance"].to_numpy() / (2 if metric is EUCLIDEAN else 1)
        return self._ranking(rows, scores.tolist(), metric.name, exact)

    def has_text_index(self) -> bool:
        return self._store._table is not None and any(
            index.index_type == "FTS" and index.columns == [self._store.text_key]
            for index in self._latest().list_indices()
        )

    def matching(self, query: str, count: int, where: Filter | None) -> Ranking:
        if self._store._table is None:
            return Ranking.of([], [])
        # A plain string would be parsed for quotation marks.
        words = MatchQuery(query, self._store.text_key)  # type: ignore[call-arg]
        search = self._latest().search(words, query_type="fts")
        search, exact = self._narrowed(search.limit(count).with_row_id(True), where, "_score")
        rows = search.to_arrow()
        return self._ranking(rows, rows["_score"].to_pylist(), "bm25", exact)

    def create_text_index(self, language: str | None) -> None:
        if self._store._table is None:
            raise StoreError("The store has no table yet. Add a node to it, and then try again.")
        if not self.has_text_index():
            # Older releases have only this form of the call.
            options = {"language": (language or "english").title(), "use_tantivy": False}
            self._latest().create_fts_index(self._store.text_key, **options)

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
        if not hasattr(self._store._table, "to_lance"):  # as in the cloud
            return None
        # A write gives a row a new address, or its fragment a new file.
        table = self._latest()
        fragments = table.to_lance().get_fragments()
        files = {f.fragment_id: tuple(file.path for file in f.data_files()) for f in fragments}
        query, _ = self._narrowed(table.search().limit(None), self.scope)
        rows = query.select(["id", "_rowaddr"]).to_list()
        return {row["id"]: (files.get(row["_rowaddr"] >> 32), row["_rowaddr"]) for row in rows}

    def _latest(self) -> Any:
        """The table with other programs' writes, unless the user has checked out a version."""
        table = self._store.table
        if not hasattr(table, "_checkout_version"):  # before 0.34, a handle does not tell
            return self._store.client.open_table(table.name)
        if table._checkout_version is None:
            table.checkout_latest()
        return table

    def _ranking(self, rows: Any, scores: list[float], kind: str, exact: bool) -> Ranking:
        """Of rows with one id, the last that was written stands for all."""
        ids = rows["id"].to_pylist()
        newest = {ids[at]: at for at in np.argsort(rows["_rowid"].to_numpy()).tolist()}
        source = AtHand(lambda wanted: self._chunks(rows.take([newest[id_] for id_ in wanted])))
        return Ranking(ids, scores, kind, source=source, filtered=exact)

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


def attach(store: Any, index: Any) -> Backend:
    return LanceBackend(store)
