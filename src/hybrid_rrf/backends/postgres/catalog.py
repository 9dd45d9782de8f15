"""What Postgres's catalog says about a store's table, and which of its indexes can serve us."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import sqlalchemy as sa

from hybrid_rrf.backends.postgres.table import Table

# `under` is the table with its partitions, or a view with the tables that it reads.
_FACTS = sa.text("""
    WITH RECURSIVE own AS (
        SELECT oid, relkind FROM pg_class
        WHERE oid = to_regclass(concat_ws('.', quote_ident(:schema), quote_ident(:table)))
    ), link (above, below) AS (
        SELECT inhparent, inhrelid FROM pg_inherits UNION ALL
        SELECT ev_class, refobjid FROM pg_rewrite JOIN pg_depend ON objid = pg_rewrite.oid
            JOIN pg_class ON pg_class.oid = ev_class
        WHERE relkind = 'v' AND refclassid = 'pg_class'::regclass
    ), under AS (SELECT oid FROM own UNION SELECT below FROM under JOIN link ON above = oid)
    SELECT relkind IN ('v', 'f'),
        has_table_privilege(oid, 'SELECT'),
        (SELECT extversion !~ '^0[.][0-7][.]' FROM pg_extension WHERE extname = 'vector'),
        ARRAY(SELECT oid::bigint FROM under JOIN pg_class USING (oid) WHERE relrowsecurity),
        (SELECT json_agg(json_build_array(oid, relnamespace::regnamespace || '.' ||
                quote_ident(relname), relkind = 'p') ORDER BY relkind DESC)
            FROM under JOIN pg_class USING (oid) WHERE relkind IN ('r', 'p', 'm')),
        (SELECT json_object_agg(attname, json_build_array(quote_ident(attname),
                atttypid::regtype, coalesce(pg_get_expr(adbin, adrelid), '')))
            FROM pg_attribute LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
            WHERE attrelid = own.oid),
        (SELECT json_agg(json_build_array(amname, opcname, pg_get_indexdef(indexrelid, 1, true),
                indpred IS NOT NULL) ORDER BY indexrelid)
            FROM pg_index JOIN pg_opclass ON pg_opclass.oid = indclass[0]
                JOIN pg_am ON pg_am.oid = opcmethod
            WHERE indrelid IN (TABLE under) AND indisvalid)
    FROM own
""")
_OPERATORS = {"cosine": "<=>", "l2": "<->", "ip": "<#>"}
_CONFIGURATION = re.compile(r"to_tsvector\('([^']+)'::regconfig")


class Index(NamedTuple):
    """An index, by its first key."""

    method: str
    operator_class: str
    key: str  # as SQL
    is_partial: bool


class TextIndex(NamedTuple):
    """Where a row's lexemes are."""

    lexemes: str  # SQL for the tsvector
    language: str  # the text search configuration
    is_stored: bool  # whether that is a column, and so cheap to read
    is_indexed: bool


@dataclass(eq=False)
class Facts:
    """If they are out of date, a search is slower but still right."""

    table: Table
    is_view: bool
    has_stamps: bool  # whether the role can read which transaction wrote each row
    goes_on: bool  # since pgvector 0.8, an index can go on until enough rows pass
    guarded: list[int]  # the tables that have row-level security
    tables: list[tuple[str, str, bool]]  # the oid, the name, and whether it is partitioned
    columns: dict[str, tuple[str, str, str]]  # the name as SQL, the type, and what fills it
    indexes: list[Index]

    @classmethod
    def read(cls, table: Table, session: Any) -> "Facts | None":
        """None while a store has yet to create its table."""
        schema = session.connection().schema_for_object(table.id.table)
        row = session.execute(_FACTS, {"schema": schema, "table": table.id.table.name}).first()
        return cls(table, *row[:-1], [Index(*i) for i in row[-1] or ()]) if row else None  # type: ignore[call-arg]

    def has_index_on(self, key: str) -> bool:
        """Whether rows can be looked up by a column, or by a key in their metadata."""
        column = self.columns.get(key, [None])[0]
        return key in self.indexed_keys or any(index.key == column for index in self.indexes)

    @cached_property
    def hides_rows(self) -> Any:
        """SQL for whether row-level security applies to the role of this transaction."""
        tests = [f"row_security_active(CAST({oid} AS oid))" for oid in self.guarded]
        return sa.literal_column(" OR ".join(tests) or "false")

    @cached_property
    def vector_index(self) -> tuple[Any, str] | None:
        """The key and the operator of an index on the vectors, the store's own if there is one."""
        column = re.escape(self.columns[self.table.vector.name][0])
        found = []
        for index in self.indexes:
            distance = re.fullmatch(
                r"(?:half)?vec(?:tor)?_(cosine|l2|ip)_ops", index.operator_class
            )
            if distance and re.fullmatch(rf"\(?{column}(::[\w.]+\(\d+\))?\)?", index.key):
                # Rows outside a partial index may be of another size, and so fail its cast.
                key = self.table.vector if index.is_partial else sa.literal_column(index.key)
                found.append((key, _OPERATORS[distance[1]]))
        return min(found, key=lambda index: index[1] != self.table.operator, default=None)

    @cached_property
    def text_index(self) -> TextIndex | None:
        """The store's own tsvector column, or any column or index that is made of the text."""
        text = re.compile(rf"(?<![\w'\"]){re.escape(self.columns[self.table.text.name][0])}(?!\w)")
        whole = [index for index in self.indexes if not index.is_partial]
        indexed = [index.key for index in whole if index.operator_class == "tsvector_ops"]
        stored = {sql: made for sql, type_, made in self.columns.values() if type_ == "tsvector"}
        own = self.columns.get(self.table.words or "", [None])[0]
        found = []
        for sql, made in ({key: key for key in indexed} | stored).items():
            named = _CONFIGURATION.search(made)
            if sql == own or (named and text.search(made.replace("::text", ""))):
                language = named[1] if named else self.table.language or "english"
                found.append(TextIndex(sql, language, sql in stored, sql in indexed))
        return max(found, key=lambda one: (one.is_indexed, one.is_stored), default=None)

    @cached_property
    def indexed_keys(self) -> dict[str, str | None]:
        """The keys in the JSON that have an index, each with its type if that is a B-tree."""
        document = self.columns.get(getattr(self.table.document, "name", ""), ["NULL"])[0]
        path = rf"\(*{re.escape(document)} ->(>?) '([^']+)'::text\)*(?:::([a-z ]+)\))?"
        found = filter(None, (re.fullmatch(path, index.key) for index in self.indexes))
        return {key[2]: (key[3] or "text") if key[1] else None for key in found}
