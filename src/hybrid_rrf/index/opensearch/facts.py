"""Metadata as keywords in one field, on which any filter is an exact term or range query.

One field serves every key and type, so there is no mapping to outgrow, and 1.5 is never an integer.
"""

import hashlib
import math
import struct
from typing import Any

from hybrid_rrf.core.chunks import Metadata
from hybrid_rrf.core.errors import FilterError
from hybrid_rrf.core.filters import Condition, Filter, Not, Typed, typed

FIELD = "facts"
MAX_RANGE_LENGTH = 200
_MOST_TERMS = 60_000  # below index.max_terms_count
_SCALARS = ("string", "number", "boolean")


def facts_of(fields: Metadata) -> list[str]:
    """Everything that a filter could ask about a chunk."""
    facts = []
    for key, stored in fields.items():
        kind, value = item = typed(stored)
        if kind != "missing":
            facts.append(_digest(key, "$exists"))
        if kind == "list":
            facts += [_equality(key, "$contains", part) for part in value if part[0] in _SCALARS]
        elif kind in _SCALARS and value == value:
            facts.append(_equality(key, "$in", item))
            if kind != "boolean":
                facts.append(_digest(key, kind) + _sortable(value))
    return facts


def to_query(where: Filter | None) -> dict[str, Any]:
    """A query that matches exactly the chunks that pass."""
    if where is None:
        return {"match_all": {}}
    if isinstance(where, Not):
        return {"bool": {"must_not": to_query(where.part)}}
    if isinstance(where, Condition):
        return _condition(where)
    parts = [to_query(part) for part in where.parts]
    return {"bool": {"filter": parts}} if where.needs_all else _any(parts)


def _condition(condition: Condition) -> dict[str, Any]:
    key, op = condition.key, condition.op
    if op == "$exists":
        return {"term": {FIELD: _digest(key, op)}}
    if op == "$contains":
        return {"term": {FIELD: _equality(key, op, condition.operand)}}
    if op == "$in":
        terms = [_equality(key, op, value) for value in condition.operand]
        starts = range(0, len(terms), _MOST_TERMS)
        return _any([{"terms": {FIELD: terms[at : at + _MOST_TERMS]}} for at in starts])
    kind, value = condition.operand
    if kind == "string" and len(value) > MAX_RANGE_LENGTH:
        raise FilterError(f"On OpenSearch, {op} compares up to {MAX_RANGE_LENGTH} characters.")
    prefix = _digest(key, kind)
    # The prefix ends in ":", and ";" is the next character.
    other_end = {"lt": prefix[:-1] + ";"} if op in ("$gt", "$gte") else {"gte": prefix}
    return {"range": {FIELD: {op[1:]: prefix + _sortable(value), **other_end}}}


def _any(parts: list[dict[str, Any]]) -> dict[str, Any]:
    return {"bool": {"should": parts, "minimum_should_match": 1}} if parts else {"match_none": {}}


def _equality(key: str, op: str, item: Typed) -> str:
    kind, value = item
    return _digest(key, op, kind, _sortable(value) if kind == "number" else value)


def _sortable(value: Any) -> str:
    """Text that sorts as the values do. A string cut just past the limit keeps its order."""
    if isinstance(value, str):
        return value[: MAX_RANGE_LENGTH + 1]
    nearest = float(value) + 0.0  # -0.0 is 0
    [bits] = struct.unpack(">Q", struct.pack(">d", nearest))
    bits ^= 2**64 - 1 if nearest < 0 else 2**63
    # Integers above 2**53, such as nanosecond times, differ by less than a float can tell.
    rest = int(value) - int(nearest) if math.isfinite(nearest) else 0
    return f"{bits:016x}{rest + 2**127:032x}"


def _digest(*parts: Any) -> str:
    return hashlib.blake2b(ascii(parts).encode(), digest_size=16).hexdigest() + ":"
