"""Search and read a table."""

import re
import time
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY, JSONB, JSONPATH

from hybrid_rrf.backends.postgres.table import Table, untyped
from hybrid_rrf.backends.protocol import COSINE, EUCLIDEAN, INNER_PRODUCT, Backend, Watched
from hybrid_rrf.backends.pushdown import SIGNS, Dialect, is_sendable, pushable
from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.core.legs import Ranking
from hybrid_rrf.core.nodes import from_flat
from hybrid_rrf.filters.syntax import parse_filter
from hybrid_rrf.filters.translation import translate
from hybrid_rrf.filters.tree import Condition, Filter
from hybrid_rrf.utils.arrays import Array

_PAGE, _MOST_VALUES, _MOST_EF_SEARCH, _FACTS_SECONDS = 2000, 1000, 1000, 10
# For each of pgvector's operators: its metric, and the score for one of its distances.
_METRICS: dict[str, Any] = {
    "<=>": (COSINE, lambda distance: 1 - distance),
    "<->": (EUCLIDEAN, lambda distance: 1 - distance**2 / 2),
    "<#>": (INNER_PRODUCT, lambda distance: -distance),
}
# There is no row while a store has yet to create its table. If `has_index` is out of date,
# a search is slower but still right. Since pgvector 0.8 an index can go on until enough rows pass.
_FACTS = sa.text("""
    SELECT relkind IN ('v', 'f') AS is_view,
        (SELECT atttypid = CAST('uuid' AS regtype) FROM pg_attribute
            WHERE attrelid = pg_class.oid AND attname = :id) AS has_uuids,
        EXISTS (SELECT FROM pg_indexes WHERE tablename = relname
            AND indexdef ~ '(vector|halfvec)_[a-z0-9]+_ops') AS has_index,
        (SELECT extversion !~ '^0[.][0-7][.]' FROM pg_extension WHERE extname = 'vector') AS goes_on
    FROM pg_class WHERE relname = :table AND relkind IN ('r', 'p', 'm', 'v', 'f')
    ORDER BY relnamespace = to_regnamespace(quote_ident(:schema)) DESC LIMIT 1
""")
_XMIN = sa.cast(sa.column("xmin"), sa.Text)  # the transaction that last wrote a row
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_WORD = re.compile(r"(?!true$|false$|[-.0-9eE]+$)[\w .,@-]+", re.ASCII)


class Postgres(Backend, Watched):
    """LangChain's two stores, and all that LlamaIndex's shares with them."""

    dialect = Dialect(restricting={"filter"})
    holds_nodes = False

    def __init__(self, table: Table, embedding: Any = None, matches_in_lists: bool = False) -> None:
        self.table, self.embedding = table, embedding
        self.dialect = replace(self.dialect, matches_in_lists=matches_in_lists)
        self.metric, self._score = _METRICS[table.operator]
        rows = table.id.table
        facts = _FACTS.bindparams(schema=rows.schema or "", table=rows.name, id=table.id.name)
        stamp = sa.func.hashtextextended(sa.func.concat(table.key, " ", _XMIN), 0)
        checksum = sa.select(sa.func.sum(stamp)).where(*table.scope)
        # Each answer is kept until its argument changes.
        self._facts_in = lru_cache(1)(lambda period: table.run(facts))
        self._version_at = lru_cache(1)(lambda snapshot: tuple(table.run(checksum)[0]))

    def nearest(self, vector: Array, count: int, where: Filter | None) -> Ranking:
        if not (facts := self._facts()):
            return self.ranking([], [])
        distance = self.table.vector.op(self.table.operator)(untyped(str(vector.tolist())))
        query, exact = self._select(where)
        query, rows = query.where(self.table.vector.is_not(None)).limit(count), []
        if facts.has_index:
            by_index = query.add_columns(distance.label("distance")).order_by("distance")
            rows = self.table.run(self._settings(count, facts.goes_on), by_index)
        if len(rows) < count:  # the index may have given up, and it cannot serve a sum
            unindexed = (distance + sa.literal_column("0")).label("distance")
            rows = self.table.run(query.add_columns(unindexed).order_by("distance"))
        scores = np.nan_to_num(self._score(np.array([row.distance for row in rows])))
        ranking = self.ranking([self._chunk(row) for row in rows], scores.tolist())
        ranking.filtered = exact
        return ranking

    def get(self, ids: Sequence[str], vectors: bool = False) -> Iterator[Chunk]:
        if ids and (facts := self._facts()):
            among = _is_among(self.table.id, ids, facts.has_uuids)
            yield from self._read(None, vectors, among)

    def scan(self, where: Filter | None = None, vectors: bool = False) -> Iterator[Chunk]:
        return self._read(where, vectors) if self._facts() else iter(())

    def written_filter(self) -> Filter | None:
        source = self.arguments.get("filter") or {}
        others = {self.table.id.name, self.table.text.name}  # PGVectorStore filters on these too
        on_metadata = all(key.isidentifier() and key not in others for key in source)
        return parse_filter(source) if on_metadata and all(map(_is_word, source.values())) else None

    def version(self) -> Hashable:
        if not (facts := self._facts()) or facts.is_view:
            return None
        # The snapshot changes whenever any transaction on the server has written.
        [[snapshot]] = self.table.run(sa.text("SELECT CAST(pg_current_snapshot() AS text)"))
        return self._version_at(snapshot)

    def stamps(self) -> Mapping[str, Hashable] | None:
        if not (facts := self._facts()) or facts.is_view:
            return None
        query = sa.select(sa.cast(self.table.id, sa.Text), _XMIN).where(*self.table.scope)
        return dict(self.table.run(query.order_by(self.table.key)))

    def _facts(self) -> Any:
        rows = self._facts_in(time.monotonic() // _FACTS_SECONDS)
        if not rows:
            self._facts_in.cache_clear()
        return rows[0] if rows else None

    def _read(self, where: Filter | None, vectors: bool, *conditions: Any) -> Iterator[Chunk]:
        vector = sa.cast(self.table.vector if vectors else None, ARRAY(sa.REAL)).label("vector")
        query, _ = self._select(where, self.table.key.label("key"), vector)
        query = rest = query.where(*conditions).order_by(self.table.key).limit(_PAGE)
        while True:
            page = self.table.run(rest)
            yield from (self._chunk(row, row.vector) for row in page)
            if len(page) < _PAGE:
                return
            rest = query.where(self.table.key > untyped(page[-1].key))

    def _select(self, where: Filter | None, *more: Any) -> tuple[Any, bool]:
        """A query for the rows that pass, and whether it applies all of the filter."""
        table = self.table
        pushed, exact = pushable(where, _can_test, self.holds_nodes)
        clause = translate(
            pushed, self._test, lambda all_, parts: (sa.and_ if all_ else sa.or_)(*parts)
        )
        columns = [sa.cast(table.id, sa.Text), table.text, table.document, *table.columns.values()]
        query = sa.select(*(column.label(None) for column in columns), *more)
        query = query.where(*table.scope, *self._restrictions())
        return query if clause is None else query.where(clause), exact

    def _chunk(self, row: Any, vector: Any = None) -> Chunk:
        id_, text, document, *values = row
        own = zip(self.table.columns, values, strict=False)
        metadata = (document or {}) | {name: value for name, value in own if value is not None}
        chunk = (
            from_flat(id_, text or "", metadata)
            if self.holds_nodes
            else Chunk(id_, text or "", metadata)
        )
        chunk.vector = None if vector is None else np.array(vector, np.float32)
        return chunk

    def _test(self, condition: Condition, negated: bool) -> Any:
        key, op, values = condition.key, condition.op, [value for _, value in condition.operands]
        document, columns = self.table.document, self.table.columns
        stored = columns.get(key, document.op("->")(sa.cast(key, sa.Text)).cast(JSONB))
        if op == "$substring":  # `pushable` looks for a key in a stored node
            test = sa.func.strpos(document.op("->>")(key), values[0]) > 0
        elif op in SIGNS:  # a JSON path compares like with like, and text by code point
            path = sa.cast(f"strict $[*] ? (@ {SIGNS[op]} $operand)", JSONPATH)
            members = _json([]).op("||")(stored)  # a single value becomes a list of one
            test = sa.func.jsonb_path_exists(members, path, _json({"operand": values[0]}))
        elif self.table.scope:  # PGVector has a GIN index for this form
            test = _contains_any(document, [{key: form} for v in values for form in (v, [v])])
        else:
            test = _contains_any(stored, values)
            if key not in columns and len(values) == 1 and _is_word(values[0]):
                # Looking for a word in a json column takes half as long as parsing it.
                test = sa.case((sa.func.strpos(document.cast(sa.Text), values[0]) > 0, test))
        return sa.Grouping(test).is_not(True) if negated else test  # it is NULL for a missing key

    def _settings(self, count: int, goes_on: bool) -> Any:
        """A statement whose settings last only for its transaction."""
        given = {
            name.replace("_", ".", 1): self.arguments.get(name) for name in self.dialect.harmless
        }
        settings = {k: v for k, v in (*self.table.settings.items(), *given.items()) if v}
        ef_search = max(int(settings.get("hnsw.ef_search", 40)), count)
        settings["hnsw.ef_search"] = min(ef_search, _MOST_EF_SEARCH)
        if goes_on:
            settings["hnsw.iterative_scan"] = settings["ivfflat.iterative_scan"] = "relaxed_order"
        return sa.select(*(sa.func.set_config(k, str(v), True) for k, v in settings.items()))

    def _restrictions(self) -> list[Any]:
        source = self.arguments.get("filter")
        return [self.table.write_filter(source)] if source else []


class LlamaIndexPostgres(Postgres):
    """The store ignores a retriever's `node_ids` and `doc_ids`. We fail closed, and obey them."""

    dialect = Dialect({"node_ids", "doc_ids"}, harmless={"hnsw_ef_search", "ivfflat_probes"})
    holds_nodes = True

    def _restrictions(self) -> list[Any]:
        places = {"node_ids": self.table.id, "doc_ids": self.table.document.op("->>")("ref_doc_id")}
        return [
            _is_among(at, ids) for name, at in places.items() if (ids := self.arguments.get(name))
        ]


def _can_test(condition: Condition) -> bool:
    is_short_list = condition.op == "$in" and len(condition.operand) <= _MOST_VALUES
    return "." not in condition.key and (is_short_list or condition.op in SIGNS)


def _is_word(value: Any) -> bool:
    """Whether this is a string that JSON never escapes, and whose text no other value has."""
    return isinstance(value, str) and bool(_WORD.fullmatch(value))


def _contains_any(stored: Any, values: list[Any]) -> Any:
    """A JSON value contains itself, and a list contains its members."""
    return stored.bool_op("@>")(sa.any_(sa.literal(values, ARRAY(JSONB, dimensions=1))))


def _is_among(column: Any, ids: Sequence[str], uuids: bool = False) -> Any:
    kind: Any = sa.Uuid if uuids else sa.Text
    fitting = [id_ for id_ in ids if (_UUID.fullmatch(id_) if uuids else is_sendable(id_))]
    return sa.cast(column, kind) == sa.any_(sa.literal(fitting, ARRAY(sa.Text)).cast(ARRAY(kind)))


def _json(value: Any) -> Any:
    return sa.cast(sa.literal(value, JSONB), JSONB)
