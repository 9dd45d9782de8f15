"""Put a filter in a store's terms, or back in the dictionary form."""

from collections.abc import Callable
from typing import Any, TypeVar

from hybrid_rrf.filters.tree import COMPARISONS, PATTERNS, Condition, Filter, Not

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
    if op in ("$contains", *PATTERNS, *COMPARISONS):
        return {"$not": {key: {op: values[0]}}} if negated else {key: {op: values[0]}}
    return None
