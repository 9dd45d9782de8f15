"""A filter's spellings: read the users', and write a store's or the dictionary form."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from hybrid_rrf.errors import FilterError
from hybrid_rrf.filters import tree
from hybrid_rrf.filters.tree import COMPARISONS, PATTERNS, Condition, Filter, Not, Typed

MAX_NESTING = 32
MAX_CONDITIONS = 10_000
MAX_VALUES = 1_000_000

_ONE_OPERAND = (*tree.COMPARISONS, "$contains", *tree.PATTERNS)
_OPERATORS = ("$eq", "$ne", "$in", "$nin", *_ONE_OPERAND, "$between", "$exists")
_LLAMA_COMPARISONS = ("eq", "ne", "gt", "gte", "lt", "lte", "in", "nin")  # ours, without the $
_LLAMA_TEXT_MATCHES = {"text_match": "$substring", "text_match_insensitive": "$substring_any_case"}
T = TypeVar("T")


def parse_filter(source: Any) -> Filter | None:
    """Check a user's filter and give it its meaning. None and `{}` give None: no filter."""
    if source is None or isinstance(source, Filter):
        return source
    parsed = _Parser().read(source, 1)
    return None if parsed == tree.EVERYTHING else parsed


def as_one(sources: list[Any]) -> Any:
    """The AND of filters, each left as it was written."""
    given = list(filter(parse_filter, sources))
    return {"$and": given} if len(given) > 1 else next(iter(given), None)


class _Parser:
    def __init__(self) -> None:
        self.conditions = self.values = 0

    def read(self, source: Any, level: int) -> Filter:
        self.count(conditions=1)
        if level > MAX_NESTING:
            raise FilterError(f"The filter nests more than {MAX_NESTING} levels deep. Flatten it.")
        if not isinstance(source, Mapping):
            return source if isinstance(source, Filter) else self.llama_index(source, level)
        return tree.group(True, [self.entry(key, value, level) for key, value in source.items()])

    def entry(self, key: Any, value: Any, level: int) -> Filter:
        if not isinstance(key, str):
            raise FilterError(f"The filter key {key!r} is not a string.")
        if key in ("$and", "$or"):
            if not isinstance(value, list | tuple):
                raise FilterError(f"{key} takes a list of filters, not {value!r:.80}.")
            return tree.group(key == "$and", [self.read(part, level + 1) for part in value])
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
        return tree.group(True, [self.test(key, op, given, level) for op, given in tests.items()])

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
        if op == "$between":
            if not (isinstance(operand, list | tuple) and len(operand) == 2):
                raise FilterError(f"$between on {key!r} takes [low, high], not {operand!r:.80}.")
            return self.entry(key, {"$gte": operand[0], "$lte": operand[1]}, level)
        if op in tree.PATTERNS and not isinstance(operand, str):
            raise FilterError(f'{op} on {key!r} takes text such as "re%", not {operand!r:.80}.')
        if op in _ONE_OPERAND:
            value = _operand(key, op, operand)
            if op != "$contains" and value[0] == "boolean":
                raise FilterError(f"{op} on {key!r} cannot order True and False. Use $eq.")
            return Condition(key, op, value)
        values = [operand] if op in ("$eq", "$ne") else operand
        if not isinstance(values, list | tuple | set | frozenset):
            raise FilterError(f"{op} on {key!r} takes a list, not {operand!r:.80}.")
        self.count(values=len(values))
        operands = frozenset(_operand(key, op, value) for value in values)
        member = Condition(key, "$in", operands) if operands else tree.NOTHING
        return member if op in ("$eq", "$in") else Not(member)

    def llama_index(self, source: Any, level: int) -> Filter:
        if hasattr(source, "filters") and hasattr(source, "condition"):
            condition = getattr(source.condition, "value", "and")
            parts = [self.read(part, level + 1) for part in source.filters]
            if condition == "not":
                return Not(tree.group(False, parts)) if parts else tree.EVERYTHING
            return tree.group(condition == "and", parts)
        if not (hasattr(source, "operator") and hasattr(source, "key")):
            raise FilterError(
                'A filter is a dictionary such as {"team": "red"} or LlamaIndex\'s '
                f"MetadataFilters, not a {type(source).__name__}."
            )
        key, name, value = source.key, source.operator.name.lower(), source.value
        if name in _LLAMA_COMPARISONS:
            return self.test(key, f"${name}", value, level)
        if name == "is_empty":
            return Condition(key, "$is_empty")
        if name in _LLAMA_TEXT_MATCHES and isinstance(value, str):
            return Condition(key, _LLAMA_TEXT_MATCHES[name], tree.typed(value))
        if name in ("contains", "any", "all"):
            values = value if name != "contains" and isinstance(value, list) else [value]
            self.count(conditions=len(values))
            if name == "all" and not values:
                return Condition(key, "$exists")
            return tree.group(name == "all", [_holds(key, _operand(key, name, v)) for v in values])
        raise FilterError(f"The filter operator {name!r} on {key!r} cannot take {value!r:.80}.")

    def count(self, conditions: int = 0, values: int = 0) -> None:
        self.conditions += conditions
        self.values += values
        if self.conditions > 2 * MAX_CONDITIONS or self.values > MAX_VALUES:
            raise FilterError(
                f"The filter is too large: the limits are {MAX_CONDITIONS:,} conditions and "
                f"{MAX_VALUES:,} values. Use $in for long lists, or store a group key to filter on."
            )


def _operand(key: str, op: str, operand: Any) -> Typed:
    kind, value = tree.typed(operand)
    if kind == "missing":
        raise FilterError(
            f"The filter compares {key!r} with None, which could let every chunk through. "
            'Give a value, or ask for a missing key with {"$exists": False}.'
        )
    if kind in ("list", "other") or value != value:  # NaN equals nothing
        raise FilterError(
            f"{op} on {key!r} takes a string, number, boolean or date, not {operand!r:.80}. "
            "Use $in for several values."
        )
    return kind, value


def _holds(key: str, value: Typed) -> Filter:
    """LlamaIndex's `contains` is Python's `in`: a member of a list, or a part of a string."""
    ops = ["$contains", "$substring"] if value[0] == "string" else ["$contains"]
    return tree.group(False, [Condition(key, op, value) for op in ops])


def translate(
    where: Filter | None,
    leaf: Callable[[Condition, bool], T | None],
    join: Callable[[bool, list[T]], T],
    negated: bool = False,
) -> T | None:
    """A clause that passes every eligible chunk, and maybe others. None restricts nothing.

    `leaf(condition, negated)` gives a clause that passes all that the condition passes (or fails,
    if negated), or None if the store has no such clause. `join(needs_all, clauses)` gets two or
    more clauses.
    """
    if where is None:
        return None
    if isinstance(where, Not):
        return translate(where.part, leaf, join, not negated)
    if isinstance(where, Condition):
        return leaf(where, negated)
    clauses = [translate(part, leaf, join, negated) for part in where.parts]
    return joined(where.needs_all != negated, clauses, join)


def joined(
    needs_all: bool, clauses: list[T | None], join: Callable[[bool, list[T]], T]
) -> T | None:
    """The AND or the OR of clauses, any of which may be None and so restrict nothing."""
    given = [clause for clause in clauses if clause is not None]
    if not given or (not needs_all and len(given) < len(clauses)):
        return None
    return given[0] if len(given) == 1 else join(needs_all, given)


def join_dictionaries(needs_all: bool, clauses: list[dict[str, Any]]) -> dict[str, Any]:
    """`join` for the dictionary form, in an order that is the same on every run."""
    return {"$and" if needs_all else "$or": sorted(clauses, key=repr)}


def to_dictionary(where: Filter | None) -> dict[str, Any] | None:
    """The plainest dictionary form of a filter, less any test that the form cannot express."""
    return translate(where, _dictionary_leaf, join_dictionaries)


def _dictionary_leaf(condition: Condition, negated: bool) -> dict[str, Any] | None:
    key, op = condition.key, condition.op
    values = [value for _, value in sorted(condition.operands)]
    if op == "$in" and len(values) == 1:
        return {key: {"$ne": values[0]} if negated else values[0]}
    if op == "$in":
        return {key: {"$nin" if negated else "$in": values}}
    if op == "$exists":
        return {key: {op: not negated}}
    if op in ("$contains", *PATTERNS, *COMPARISONS):
        return {"$not": {key: {op: values[0]}}} if negated else {key: {op: values[0]}}
    return None
