"""Read a filter written as a dictionary or as LlamaIndex's `MetadataFilters`."""

from collections.abc import Mapping
from typing import Any

from hybrid_rrf.core.errors import FilterError
from hybrid_rrf.core.filters import COMPARISONS, Condition, Filter, Group, Not, Typed, group, typed

MAX_NESTING = 32
MAX_CONDITIONS = 10_000
MAX_VALUES = 1_000_000

_OPERATORS = ("$eq", "$ne", *COMPARISONS, "$in", "$nin", "$contains", "$exists")
_LLAMA_OPERATORS = {
    "==": "$eq",
    "!=": "$ne",
    ">": "$gt",
    ">=": "$gte",
    "<": "$lt",
    "<=": "$lte",
    "in": "$in",
    "nin": "$nin",
    "contains": "$contains",
    "any": "$or",
    "all": "$and",
}


def parse_filter(source: Any) -> Filter | None:
    """Check a user's filter and give it its meaning. None and `{}` give None: no filter."""
    if source is None or isinstance(source, Condition | Not | Group):
        return source
    parsed = _Parser().read(source, 1)
    return None if parsed == group(True, []) else parsed


class _Parser:
    def __init__(self) -> None:
        self.conditions = self.values = 0

    def read(self, source: Any, level: int) -> Filter:
        self.count(conditions=1)
        if level > MAX_NESTING:
            raise FilterError(f"The filter nests more than {MAX_NESTING} levels deep. Flatten it.")
        if not isinstance(source, Mapping):
            source = _from_llama_index(source)
        return group(True, [self.entry(key, value, level) for key, value in source.items()])

    def entry(self, key: Any, value: Any, level: int) -> Filter:
        if not isinstance(key, str):
            raise FilterError(f"The filter key {key!r} is not a string.")
        if key in ("$and", "$or"):
            if not isinstance(value, list | tuple):
                raise FilterError(f"{key} takes a list of filters, not {value!r:.80}.")
            return group(key == "$and", [self.read(part, level + 1) for part in value])
        if key == "$not":
            return Not(self.read(value, level + 1))
        if key.startswith("$"):
            raise FilterError(
                f"Unknown filter operator {key!r} in place of a key. Use $and, $or or $not, "
                'or a condition such as {"year": {"$gte": 2020}}.'
            )
        tests = value if isinstance(value, Mapping) else {"$eq": value}
        if not tests:
            raise FilterError(f"The condition on {key!r} is empty. Give a value or an operator.")
        return group(True, [self.test(key, op, operand, level) for op, operand in tests.items()])

    def test(self, key: str, op: str, operand: Any, level: int) -> Filter:
        self.count(conditions=1)
        if op == "$not":
            return Not(self.read({key: operand}, level + 1))
        if op not in _OPERATORS:
            raise FilterError(
                f"Unknown filter operator {op!r} on {key!r}. Use one of {', '.join(_OPERATORS)}."
            )
        if op == "$exists":
            if not isinstance(operand, bool):
                raise FilterError(f"$exists on {key!r} takes True or False, not {operand!r:.80}.")
            return Condition(key, op) if operand else Not(Condition(key, op))
        if op == "$contains" or op in COMPARISONS:
            value = _operand(key, op, operand)
            if op != "$contains" and value[0] == "boolean":
                raise FilterError(f"{op} on {key!r} cannot order True and False. Use $eq.")
            return Condition(key, op, value)
        values = [operand] if op in ("$eq", "$ne") else operand
        if not isinstance(values, list | tuple | set | frozenset):
            raise FilterError(f"{op} on {key!r} takes a list, not {operand!r:.80}.")
        self.count(values=len(values))
        member = Condition(key, "$in", frozenset(_operand(key, op, value) for value in values))
        return member if op in ("$eq", "$in") else Not(member)

    def count(self, conditions: int = 0, values: int = 0) -> None:
        self.conditions += conditions
        self.values += values
        if self.conditions > 2 * MAX_CONDITIONS or self.values > MAX_VALUES:
            raise FilterError(
                f"The filter is too large: the limits are {MAX_CONDITIONS:,} conditions and "
                f"{MAX_VALUES:,} values. Use $in for long lists, or store a group key to filter on."
            )


def _operand(key: str, op: str, operand: Any) -> Typed:
    kind, value = typed(operand)
    if kind == "missing":
        raise FilterError(
            f"The filter compares {key!r} with None, which could let every chunk through. "
            'Give a value, or ask for a missing key with {"$exists": False}.'
        )
    if kind in ("list", "other") or value != value:  # NaN equals nothing
        raise FilterError(
            f"{op} on {key!r} takes a string, number or boolean, not {operand!r:.80}. "
            "Use $in for several values, $contains for a stored list, and ISO strings for dates."
        )
    return kind, value


def _from_llama_index(source: Any) -> Mapping[str, Any]:
    """Spell one level of `MetadataFilters` in the dictionary form."""
    if hasattr(source, "filters") and hasattr(source, "condition"):
        condition = getattr(source.condition, "value", "and")
        if not source.filters:
            return {}
        if condition == "not":
            return {"$not": {"$or": source.filters}}
        return {f"${condition}": source.filters}
    if not (hasattr(source, "operator") and hasattr(source, "key")):
        raise FilterError(
            'A filter is a dictionary such as {"team": "red"} or LlamaIndex\'s MetadataFilters, '
            f"not a {type(source).__name__}."
        )
    name = source.operator.value
    if name not in _LLAMA_OPERATORS:
        raise FilterError(
            f"The filter operator {name!r} on {source.key!r} is not supported. "
            f"Use one of {', '.join(_LLAMA_OPERATORS)}."
        )
    if name in ("any", "all"):
        values = source.value if isinstance(source.value, list) else [source.value]
        return {_LLAMA_OPERATORS[name]: [{source.key: {"$contains": value}} for value in values]}
    return {source.key: {_LLAMA_OPERATORS[name]: source.value}}
