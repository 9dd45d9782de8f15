"""Translate a filter into a Chroma `where` that passes every eligible chunk, and few others."""

import math
from collections.abc import Collection
from typing import Any

from hybrid_rrf.core.filters import Condition, Filter, Not

Where = dict[str, Any] | None  # None restricts nothing

_MOST_VALUES, _MOST_CONDITIONS = 1000, 200  # Chroma's SQL has limits of its own
_EXACT_NUMBERS = 2**53
RESERVED_PREFIXES = ("#", "$", "chroma:")


def to_where(where: Filter | None, unreliable_keys: Collection[str] = ()) -> Where:
    """What Chroma cannot evaluate, or gets wrong, is left out. The caller narrows afterwards."""
    clause = None if where is None else _translate(where, False, unreliable_keys)
    conditions, values = _size(clause)
    return clause if conditions <= _MOST_CONDITIONS and values <= 10 * _MOST_VALUES else None


def both(first: Where, second: Where) -> Where:
    """The AND of two clauses. Several keys in one clause are split, as Chroma rejects them."""
    clauses = [{key: value} for clause in (first, second) for key, value in (clause or {}).items()]
    return _joined(True, list(clauses))


def _translate(where: Filter, negated: bool, unreliable: Collection[str]) -> Where:
    if isinstance(where, Not):
        return _translate(where.part, not negated, unreliable)
    if isinstance(where, Condition):
        key = where.key
        if not key or key in unreliable or key.startswith(RESERVED_PREFIXES):
            return None
        return _exclusion(where) if negated else _inclusion(where)
    parts = [_translate(part, negated, unreliable) for part in where.parts]
    return _joined(where.needs_all != negated, parts)


def _inclusion(condition: Condition) -> Where:
    key, op = condition.key, condition.op
    if op == "$in":
        if not all(_is_safe(value) for _, value in condition.operand):
            return None
        return _joined(False, _lists(key, "$in", [value for _, value in condition.operand]))
    if op == "$exists" or not _is_safe(condition.operand[1]):
        return None
    kind, value = condition.operand
    if op == "$contains":
        if kind != "number":
            return {key: {op: value}}
        # Chroma keeps lists of integers and of floats apart.
        return {"$or": [{key: {op: int(value)}}, {key: {op: float(value)}}]}
    if kind != "number":
        return None
    if value == int(value):
        return {key: {op: int(value)}}
    # Chroma truncates a fraction when it compares integers, so only whole bounds are sent.
    return {key: {"$gt": math.floor(value)} if op in ("$gt", "$gte") else {"$lt": math.ceil(value)}}


def _exclusion(condition: Condition) -> Where:
    if condition.op != "$in":
        return None
    # Excluding 1.5 would exclude a stored 1 too, and LlamaIndex stores None as "".
    values = [v for _, v in condition.operand if _is_safe(v) and v != "" and not _is_fraction(v)]
    return _joined(True, _lists(condition.key, "$nin", values))


def _lists(key: str, op: str, values: list[Any]) -> list[Where]:
    """One clause for each type, as Chroma takes no mixed list."""
    if len(values) > _MOST_VALUES:
        return [None]
    by_type: dict[type, list[Any]] = {}
    for value in values:
        by_type.setdefault(type(value), []).append(value)
    return [{key: {op: same}} for same in by_type.values()]


def _joined(needs_all: bool, parts: list[Where]) -> Where:
    given = [part for part in parts if part is not None]
    if not given or (not needs_all and len(given) < len(parts)):
        return None
    return given[0] if len(given) == 1 else {"$and" if needs_all else "$or": given}


def _size(clause: Where) -> tuple[int, int]:
    if clause is None:
        return 0, 0
    [(key, value)] = clause.items()
    if key in ("$and", "$or"):
        sizes = [_size(part) for part in value]
        return sum(size[0] for size in sizes), sum(size[1] for size in sizes)
    [operand] = value.values()
    return 1, len(operand) if isinstance(operand, list) else 1


def _is_safe(value: Any) -> bool:
    return isinstance(value, str) or (
        isinstance(value, int | float) and abs(value) < _EXACT_NUMBERS
    )


def _is_fraction(value: Any) -> bool:
    return isinstance(value, float) and not value.is_integer()
