"""SQL for the rows that pass a filter, in forms that a table's indexes can serve."""

import operator
import re
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY, JSONB, JSONPATH

from hybrid_rrf.backends.postgres.catalog import Facts
from hybrid_rrf.backends.postgres.table import as_text, untyped
from hybrid_rrf.backends.postgres.words import Words
from hybrid_rrf.backends.pushdown import SIGNS, is_sendable, pushable
from hybrid_rrf.filters.syntax import translate
from hybrid_rrf.filters.tree import Condition, Filter, conjuncts, instant

_MOST_VALUES = 1000
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_INTEGER = re.compile(r"0|-?[1-9][0-9]{,17}")
_WORD = re.compile(r"(?!true$|false$|[-.0-9eE]+$)[\w .,@-]+", re.ASCII)
# For each type of column: the operands that it can be compared with, and their type in SQL.
_TEXT = lambda value: isinstance(value, str), sa.Text
_WHOLE = lambda value: type(value) is int and abs(value) < 2**63, sa.BigInteger
_DAY = lambda value: len(str(value)) == 10 and instant(("string", f"{value}T00:00")), sa.Date
_OPERANDS: dict[str, Any] = {
    **dict.fromkeys(["text", "character varying", "text[]"], _TEXT),
    **dict.fromkeys(["smallint", "integer", "bigint", "numeric"], _WHOLE),
    **dict.fromkeys(["date", "timestamp without time zone", "timestamp with time zone"], _DAY),
    "double precision": (lambda value: type(value) in (int, float), sa.Double),
    "boolean": (lambda value: type(value) is bool, sa.Boolean),
    "uuid": (lambda value: _UUID.fullmatch(str(value)), sa.Uuid),
}


class Rows:
    """One filter's statements, which are kept since writing one takes as long as running it."""

    def __init__(self, facts: Facts, where: Filter | None, holds_nodes: bool, *own: Any) -> None:
        self._facts, self._table = facts, facts.table
        self._distance = facts.table.vector.op(facts.table.operator)(untyped(None, "vector"))
        self._pushed, self.is_exact = pushable(where, _can_test, holds_nodes)
        test = partial(_test, facts)
        clause = translate(self._pushed, test, lambda all_, of: (sa.and_ if all_ else sa.or_)(*of))
        self.query = facts.table.select().where(*own, *([] if clause is None else [clause]))

    @cached_property
    def by_index(self) -> Any:
        """The nearest `count` to a `vector`, by the index. The store's own distance comes last."""
        key, operator = self._facts.vector_index or (self._table.vector, self._table.operator)
        own = [] if operator == self._table.operator else [self._distance.label("own_distance")]
        return self._nearest(key.op(operator)(untyped(None, "vector")), *own)

    @cached_property
    def by_distance(self) -> Any:
        """The same by exact search, since no index can serve a sum."""
        return self._nearest(self._distance + sa.literal_column("0"))

    @cached_property
    def words(self) -> Words:
        keys = [part.key for part in conjuncts(self._pushed) if isinstance(part, Condition)]
        return Words(self._facts, self.query, any(map(self._facts.has_index_on, keys)))

    def _nearest(self, distance: Any, *more: Any) -> Any:
        query = self.query.add_columns(distance.label("distance"), *more).order_by("distance")
        query = query.where(self._table.vector.is_not(None)).limit(sa.bindparam("count"))
        return as_text(query, "distance", *(column.name for column in more))


def _can_test(condition: Condition) -> bool:
    is_short_list = condition.op == "$in" and len(condition.operand) <= _MOST_VALUES
    return "." not in condition.key and (is_short_list or condition.op in SIGNS)


def _test(facts: Facts, condition: Condition, negated: bool) -> Any:
    """SQL that is true for just the rows that pass a condition, or that fail it."""
    key, op, values = condition.key, condition.op, [value for _, value in condition.operands]
    document, column = facts.table.document, facts.table.columns.get(key)
    stored = document.op("->")(sa.cast(key, sa.Text)).cast(JSONB)
    stored = stored if column is None else sa.func.to_jsonb(column)
    if op == "$substring":  # `pushable` looks for a key in a stored node
        exact = sa.func.strpos(document.op("->>")(key), values[0]) > 0
    elif op in SIGNS:  # a JSON path compares like with like, and text by code point
        path = sa.cast(f"strict $[*] ? (@ {SIGNS[op]} $operand)", JSONPATH)
        members = _json([]).op("||")(stored)  # a single value becomes a list of one
        exact = sa.func.jsonb_path_exists(members, path, _json({"operand": values[0]}))
    elif facts.table.scope:  # PGVector has a GIN index for this form
        exact = _contains_any(document, [{key: form} for v in values for form in (v, [v])])
    else:
        exact = _contains_any(stored, values)
        is_parsed = column is None and key not in facts.indexed_keys
        if is_parsed and len(values) == 1 and is_word(values[0]):
            # Looking for a word in a json column takes half as long as parsing it.
            exact = sa.case((sa.func.strpos(document.cast(sa.Text), f'"{values[0]}"') > 0, exact))
    if negated:
        return sa.Grouping(exact).is_not(True)  # it is NULL for a missing key
    return _for_index(facts, key, op, values, exact)


def is_word(value: Any) -> bool:
    """Whether this is a string that JSON never escapes, and whose text no other value has."""
    return isinstance(value, str) and bool(_WORD.fullmatch(value))


def is_among(column: Any, ids: Sequence[str], type_: str = "text") -> Any:
    """Whether a column of ids holds one of these. Those that it cannot hold are left out."""
    if _OPERANDS.get(type_) is _WHOLE:
        return column == _any_of(list(filter(_INTEGER.fullmatch, ids)), sa.BigInteger)
    if type_ == "uuid":
        return column == _any_of(list(filter(_UUID.fullmatch, ids)), sa.Uuid)
    return sa.cast(column, sa.Text) == _any_of(list(filter(is_sendable, ids)), sa.Text)


def _for_index(facts: Facts, key: str, op: str, values: list[Any], exact: Any) -> Any:
    """An exact test, beside a wider one that an index on the key can serve."""
    column = facts.table.columns.get(key)
    type_ = facts.indexed_keys.get(key) if column is None else facts.columns[key][1]
    fits, kind = _OPERANDS.get(type_ or "", (None, None))
    if not (fits and all(map(fits, values))) or op == "$substring":
        return exact
    if in_json := column is None:
        text = facts.table.document.op("->>")(sa.cast(key, sa.Text))
        column = sa.Grouping(text).op("::")(sa.text(str(type_)))
    # The planner does not look into COALESCE, so it does not count the condition twice.
    hidden = sa.func.coalesce(exact, sa.false())
    if op in SIGNS:  # not for text, which a column orders by its collation and we by code point
        compare = operator.ge if op in ("$gt", "$gte") else operator.le
        is_ordered = kind in (sa.BigInteger, sa.Double, sa.Date)
        return (
            compare(column, sa.cast(str(values[0]), sa.Text).cast(kind)) & hidden
            if is_ordered
            else exact
        )
    if type_ == "text[]":
        return column.bool_op("&&")(sa.cast(values, ARRAY(sa.Text))) & hidden
    among = column == _any_of(values, kind)
    if not (in_json and kind is sa.Text):
        return among & hidden
    # A list's text starts with a bracket. The last test is for a collation that ignores those.
    is_list = (column >= "[") & (column < "]") | sa.literal_column("'[z' >= ']a'", sa.Boolean)
    if all(map(is_word, values)) and not facts.guarded:  # then only lists need their JSON parsed
        lists = sa.select(1).select_from(facts.table.id.table).where(is_list).correlate(None)
        hidden = sa.func.coalesce(~lists.exists() | exact, sa.false())
    return (among | is_list) & hidden


def _any_of(values: list[Any], kind: Any) -> Any:
    return sa.any_(sa.literal(list(map(str, values)), ARRAY(sa.Text)).cast(ARRAY(kind)))


def _contains_any(stored: Any, values: list[Any]) -> Any:
    """A JSON value contains itself, and a list contains its members."""
    return stored.bool_op("@>")(sa.any_(sa.literal(values, ARRAY(JSONB, dimensions=1))))


def _json(value: Any) -> Any:
    return sa.cast(sa.literal(value, JSONB), JSONB)
