"""What a filter means. Back ends only translate these classes; `matches` is the definition."""

import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

# A value with its kind, so that 1 equals 1.0 but not True.
Typed = tuple[str, Any]
COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "$gt": operator.gt,
    "$gte": operator.ge,
    "$lt": operator.lt,
    "$lte": operator.le,
}
_KINDS = {str: "string", int: "number", float: "number", bool: "boolean", type(None): "missing"}


def typed(value: Any) -> Typed:
    """Tag a value with its kind. The result is hashable."""
    if kind := _KINDS.get(type(value)):
        return kind, value
    if isinstance(value, list | tuple):
        return "list", frozenset(typed(item) for item in value)
    if isinstance(value, str):
        return "string", str.__str__(value)
    if getattr(value, "ndim", None) == 0:  # a NumPy scalar
        return typed(value.item())
    return ("number", value) if isinstance(value, Real) else ("other", None)


@dataclass(frozen=True, slots=True)
class Condition:
    """A test of one key: `$in`, `$contains`, `$exists` or a comparison."""

    key: str
    op: str
    operand: Any = None  # a frozenset of typed values for $in, else one typed value

    def accepts(self, value: Typed) -> bool:
        """Whether a stored value passes."""
        if self.op == "$in":
            return value in self.operand
        kind, stored = value
        if self.op == "$exists":
            return kind != "missing"
        if self.op == "$contains":
            return kind == "list" and self.operand in stored
        return kind == self.operand[0] and COMPARISONS[self.op](stored, self.operand[1])

    def matches(self, fields: Mapping[str, Any]) -> bool:
        """Whether a chunk with these fields is eligible."""
        return self.accepts(typed(fields.get(self.key)))


@dataclass(frozen=True, slots=True)
class Not:
    """The opposite of a filter."""

    part: "Filter"

    def matches(self, fields: Mapping[str, Any]) -> bool:
        """Whether a chunk with these fields is eligible."""
        return not self.part.matches(fields)


@dataclass(frozen=True, slots=True)
class Group:
    """All of its parts, or any of them."""

    needs_all: bool
    parts: frozenset["Filter"]

    def matches(self, fields: Mapping[str, Any]) -> bool:
        """Whether a chunk with these fields is eligible."""
        return (all if self.needs_all else any)(part.matches(fields) for part in self.parts)


Filter = Condition | Not | Group


def group(needs_all: bool, parts: Iterable[Filter]) -> Filter:
    """Join filters in a canonical form, so that two spellings of one filter are equal."""
    flat: set[Filter] = set()
    for part in parts:
        flat |= part.parts if isinstance(part, Group) and part.needs_all == needs_all else {part}
    return flat.pop() if len(flat) == 1 else Group(needs_all, frozenset(flat))


def all_of(*filters: Filter | None) -> Filter | None:
    """AND the filters that are given. None stands for no filter."""
    given = [part for part in filters if part is not None]
    if len(given) < 2:
        return given[0] if given else None
    return group(True, given)


def keys_of(where: Filter) -> set[str]:
    """The keys that a filter reads."""
    if isinstance(where, Condition):
        return {where.key}
    parts = [where.part] if isinstance(where, Not) else where.parts
    return {key for part in parts for key in keys_of(part)}


def verdict(where: Filter, fields: Mapping[str, Any]) -> bool | None:
    """What the values that a copy holds say, or None if it depends on a key that it lacks."""
    if isinstance(where, Condition):
        return None if fields.get(where.key) is None else where.matches(fields)
    if isinstance(where, Not):
        inner = verdict(where.part, fields)
        return None if inner is None else not inner
    verdicts = {verdict(part, fields) for part in where.parts}
    if (not where.needs_all) in verdicts:
        return not where.needs_all
    return None if None in verdicts else where.needs_all
