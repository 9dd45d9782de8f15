"""Put a filter in a store's terms, and read a store's own filter in ours."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from hybrid_rrf.filters.tree import COMPARISONS, Condition, Filter, Not, group

T = TypeVar("T")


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
    if op == "$contains" or op in COMPARISONS:
        return {"$not": {key: {op: values[0]}}} if negated else {key: {op: values[0]}}
    return None


@dataclass(frozen=True)
class Dialect:
    """Where a store's own filters pass less than ours. The defaults assume the strictest store."""

    matches_in_lists: bool = False  # whether "red" equals ["red", "blue"]
    negation_keeps_missing: bool = False  # whether "not red" passes a chunk without the key

    def meaning(self, where: Filter, negated: bool = False) -> Filter:
        """What a filter means when it is given to this store, or something narrower."""
        if isinstance(where, Not):
            return self.meaning(where.part, not negated)
        if not isinstance(where, Condition):
            parts = [self.meaning(part, negated) for part in where.parts]
            return group(where.needs_all != negated, parts)
        compares = where.op == "$in" or where.op in COMPARISONS
        parts = [Not(where) if negated else where]
        if compares and negated and not self.negation_keeps_missing:
            parts.append(Condition(where.key, "$exists"))
        if compares and not negated and not self.matches_in_lists:
            parts.append(Not(Condition(where.key, "$is_list")))
        return group(True, parts)
