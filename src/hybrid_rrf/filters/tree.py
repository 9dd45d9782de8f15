"""What a filter means. `matches` is the definition, and back ends only translate these classes."""

import fnmatch
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from functools import cached_property
from numbers import Real
from pathlib import PurePath
from typing import Any
from uuid import UUID

# A value with its kind, so that 1 equals 1.0 but not True.
Typed = tuple[str, Any]
COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "$gt": operator.gt,
    "$gte": operator.ge,
    "$lt": operator.lt,
    "$lte": operator.le,
}
# Tests of a stored value as a whole. The dictionary form offers only the first: the others serve
# LlamaIndex's operators, and stores that do not look inside lists.
WHOLE_VALUE_TESTS: dict[str, Callable[[str, Any, Any], bool]] = {
    "$exists": lambda kind, stored, _: kind != "missing",
    "$is_list": lambda kind, stored, _: kind == "list",
    "$is_empty": lambda kind, stored, _: kind == "missing" or stored in ("", frozenset()),
    "$substring": lambda kind, stored, part: kind == "string" and part[1] in stored,
    "$substring_any_case": lambda kind, stored, part: (
        kind == "string" and part[1].lower() in stored.lower()
    ),
}
PATTERNS = ("$like", "$ilike")
_AS_GLOB = {"%": "*", "_": "?", "*": "[*]", "?": "[?]", "[": "[[]"}
_KINDS = {str: "string", int: "number", float: "number", bool: "boolean", type(None): "missing"}
_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d[\d:.,]*( ?Z| UTC| ?[+-]\d\d(:?\d\d)?)?")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def typed(value: Any) -> Typed:
    """Tag a value with its kind. Dates, paths and UUIDs are strings. The result is hashable."""
    if kind := _KINDS.get(type(value)):
        return kind, value
    if isinstance(value, list | tuple | set | frozenset):
        return "list", frozenset(map(typed, value))
    if isinstance(value, str):
        return "string", str.__str__(value)
    if isinstance(value, date):
        return "string", value.isoformat()
    if isinstance(value, PurePath | UUID):
        return "string", str(value)
    if hasattr(value, "ndim") and hasattr(value, "tolist"):  # a NumPy scalar or array
        return typed(value.tolist())
    return ("number", value) if isinstance(value, Real) else ("other", None)


def instant(value: Typed) -> int | None:
    """Microseconds since 1970, if the value is an ISO timestamp. With no offset, it is in UTC."""
    if value[0] != "string" or not _TIMESTAMP.fullmatch(value[1]):
        return None
    try:
        moment = datetime.fromisoformat(value[1].removesuffix(" UTC"))
    except ValueError:  # such as a 13th month
        return None
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1)


def look_up(fields: Mapping[str, Any], key: str) -> Any:
    """The value under a key, or failing that at the end of its dotted path."""
    value: Any = fields.get(key)
    if value is None and "." in key:
        value = fields
        for step in key.split("."):
            value = value.get(step) if isinstance(value, Mapping) else None
    return value


def paths_in(fields: Mapping[str, Any], start: str = "") -> Iterator[str]:
    """Every key, and the dotted path of every nested one."""
    for key, value in fields.items():
        yield start + key
        if isinstance(value, Mapping):
            yield from paths_in(value, f"{start}{key}.")


@dataclass(frozen=True)
class Condition:
    """A test of one key: `$in`, `$contains`, a comparison, a pattern or a whole-value test."""

    key: str
    op: str
    operand: Any = None  # a frozenset of typed values for $in, else one typed value or None

    @property
    def operands(self) -> Iterable[Typed]:
        """The typed values that the condition names."""
        return self.operand if self.op == "$in" else [self.operand] if self.operand else []

    @cached_property
    def instants(self) -> frozenset[int]:
        """The operands that are timestamps. A store would compare them as text."""
        return frozenset(at for at in map(instant, self.operands) if at is not None)

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        """SQL's LIKE, by way of a glob, whose expression cannot take exponential time."""
        parts = re.findall(r"(?s)\\?.", self.operand[1])
        glob = "".join(p[-1] if p in ("\\%", "\\_") else _AS_GLOB.get(p[-1], p[-1]) for p in parts)
        return re.compile(fnmatch.translate(glob), re.IGNORECASE if self.op == "$ilike" else 0)

    def accepts(self, value: Typed) -> bool:
        """Whether a stored value passes. A list passes if one of its members does."""
        kind, stored = value
        if self.op in WHOLE_VALUE_TESTS:
            return WHOLE_VALUE_TESTS[self.op](kind, stored, self.operand)
        if kind == "list":
            return any(map(self._accepts_one, stored))
        return self.op != "$contains" and self._accepts_one(value)

    def matches(self, fields: Mapping[str, Any]) -> bool:
        """Whether a chunk with these fields is eligible."""
        return self.accepts(typed(look_up(fields, self.key)))

    def _accepts_one(self, value: Typed) -> bool:
        if self.op in PATTERNS:
            return value[0] == "string" and self.pattern.match(value[1]) is not None
        moment = instant(value) if self.instants else None
        if self.op not in COMPARISONS:
            return value in self.operands if moment is None else moment in self.instants
        compare = COMPARISONS[self.op]
        if moment is not None:
            return compare(moment, min(self.instants))
        return value[0] == self.operand[0] and compare(value[1], self.operand[1])


@dataclass(frozen=True, slots=True)
class Not:
    """The opposite of a filter."""

    part: "Filter"

    def matches(self, fields: Mapping[str, Any]) -> bool:
        return not self.part.matches(fields)


@dataclass(frozen=True, slots=True)
class Group:
    """All of its parts, or any of them."""

    needs_all: bool
    parts: frozenset["Filter"]

    def matches(self, fields: Mapping[str, Any]) -> bool:
        return (all if self.needs_all else any)(part.matches(fields) for part in self.parts)


Filter = Condition | Not | Group
EVERYTHING, NOTHING = Group(True, frozenset()), Group(False, frozenset())


def group(needs_all: bool, parts: Iterable[Filter]) -> Filter:
    """Join filters in a canonical form, so that two spellings of one filter are equal."""
    flat: set[Filter] = set()
    for part in parts:
        flat |= part.parts if isinstance(part, Group) and part.needs_all == needs_all else {part}
    if needs_all and NOTHING in flat:
        return NOTHING
    if not needs_all:
        flat = set(_merged_alternatives(flat))
    return flat.pop() if len(flat) == 1 else Group(needs_all, frozenset(flat))


def all_of(*filters: Filter | None) -> Filter | None:
    """AND the filters that are given. None stands for no filter."""
    given = [part for part in filters if part is not None]
    if len(given) < 2:
        return given[0] if given else None
    return group(True, given)


def passes(where: Filter | None, fields: Mapping[str, Any]) -> bool:
    """`matches`, for a filter that may be None."""
    return where is None or where.matches(fields)


def conjuncts(where: Filter | None) -> Iterable[Filter]:
    """The parts that a chunk must all pass."""
    if isinstance(where, Group) and where.needs_all:
        return where.parts
    return [] if where is None else [where]


def conditions_of(where: Filter) -> list[Condition]:
    if isinstance(where, Condition):
        return [where]
    parts = [where.part] if isinstance(where, Not) else where.parts
    return [condition for part in parts for condition in conditions_of(part)]


def keys_of(where: Filter) -> set[str]:
    return {condition.key for condition in conditions_of(where)}


def pins(where: Filter | None, key: str, negated: bool = False) -> bool:
    """Whether every way to pass the filter needs an equality or `$in` on the key."""
    if isinstance(where, Group):
        enough = any if where.needs_all != negated else all
        return enough(pins(part, key, negated) for part in where.parts)
    if isinstance(where, Not):
        return pins(where.part, key, not negated)
    return where is not None and not negated and (where.key, where.op) == (key, "$in")


def verdict(where: Filter, fields: Mapping[str, Any]) -> bool | None:
    """What the values that a copy holds say, or None if it depends on a key that it lacks."""
    if isinstance(where, Condition):
        # Stores differ in how they keep a list, so its form says nothing about other copies.
        unknown = where.op == "$is_list" or look_up(fields, where.key) is None
        return None if unknown else where.matches(fields)
    if isinstance(where, Not):
        inner = verdict(where.part, fields)
        return None if inner is None else not inner
    verdicts = {verdict(part, fields) for part in where.parts}
    if (not where.needs_all) in verdicts:
        return not where.needs_all
    return None if None in verdicts else where.needs_all


def _merged_alternatives(parts: Iterable[Filter]) -> Iterator[Filter]:
    """An OR of many values for one key becomes one `$in`, which every store answers quickly."""
    alike: dict[tuple[str, str], list[Condition]] = defaultdict(list)
    for part in parts:
        if isinstance(part, Condition) and part.op in ("$in", "$contains"):
            alike[part.key, part.op].append(part)
        else:
            yield part
    for (key, op), conditions in alike.items():
        if len(conditions) == 1:
            yield conditions[0]
            continue
        member = Condition(key, "$in", frozenset().union(*(c.operands for c in conditions)))
        yield member if op == "$in" else group(True, [member, Condition(key, "$is_list")])
