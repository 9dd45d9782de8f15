"""Rewrite a filter into one that a database evaluates as we do, and read one in its dialect."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from typing import Any, TypeVar

from hybrid_rrf.core.chunks import OVERWRITTEN_KEYS, SOURCE_DOCUMENT_KEYS
from hybrid_rrf.filters import tree
from hybrid_rrf.filters.syntax import translate
from hybrid_rrf.filters.tree import COMPARISONS, Condition, Filter, Not, all_of, group, typed

T = TypeVar("T")
SIGNS = {"$gt": ">", "$gte": ">=", "$lt": "<", "$lte": "<="}
_UNSENDABLE = re.compile("[\0\ud800-\udfff]")
_MOST_CONDITIONS = 1000  # a database limits the size of a query
_PLAIN_KEY, _PLAIN_TEXT = re.compile(r"[A-Za-z_]\w*"), re.compile(r"\w[\w .,@:/+-]*")
_MOST_PLAIN_VALUES = 100
_MICROSECONDS_A_DAY = 86_400_000_000


@dataclass(frozen=True)
class Dialect:
    """A store's own search arguments. The defaults assume the strictest store."""

    # The names that we understand. Any other is refused.
    restricting: Collection[str] = ()
    harmless: Collection[str] = ()
    filter_argument: str = "filter"  # the one that holds a filter in the dictionary form
    # Whether the store would take a value for that. If not, we apply the filter ourselves.
    takes_filter: Callable[[Any], bool] = lambda _: True
    # Where the store's filters pass less than ours:
    matches_in_lists: bool = False  # whether "red" equals ["red", "blue"]
    negation_keeps_missing: bool = False  # whether "not red" passes a chunk without the key

    def restrictions_in(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Those of a retriever's search arguments that restrict what it finds."""
        return {name: value for name, value in arguments.items() if name in self.restricting}

    def meaning(self, where: Filter, negated: bool = False) -> Filter:
        """What a filter means when it is given to this store, or something narrower."""
        if isinstance(where, Not):
            return self.meaning(where.part, not negated)
        if not isinstance(where, Condition):
            parts = [self.meaning(part, negated) for part in where.parts]
            return group(where.needs_all != negated, parts)
        compares = where.op in ("$in", *COMPARISONS, *tree.PATTERNS)
        parts = [Not(where) if negated else where]
        if compares and negated and not self.negation_keeps_missing:
            parts.append(Condition(where.key, "$exists"))
        if compares and not negated and not self.matches_in_lists:
            parts.append(Not(Condition(where.key, "$is_list")))
        return group(True, parts)


_OUR_DIALECT = Dialect(matches_in_lists=True, negation_keeps_missing=True)


def is_sendable(text: str) -> bool:
    """Whether a database takes the text. Most refuse NUL and lone surrogates."""
    return not _UNSENDABLE.search(text)


def pushable(
    where: Filter | None, can_test: Callable[[Condition], bool], holds_nodes: bool
) -> tuple[Filter | None, bool]:
    """A filter that passes all that `where` does, and whether it passes no more.

    It has only conditions that the store `can_test`, with plain operands and no timestamps.
    """

    def leaf(condition: Condition, negated: bool) -> Filter | None:
        key = condition.key
        if condition.instants and condition.op in COMPARISONS:
            condition = _by_day(condition, negated)
        if condition.instants or not (_is_plain(condition) and can_test(condition)):
            return None
        if holds_nodes and key in SOURCE_DOCUMENT_KEYS and not negated:
            # The store holds the source document's id here, but a node's own value would win.
            mentioned = Condition("_node_content", "$substring", typed(f'"{key}":'))
            return group(False, [condition, mentioned])
        if holds_nodes and key.split(".")[0] in {*OVERWRITTEN_KEYS, "_node_content", "_node_type"}:
            return None
        return Not(condition) if negated else condition

    if where is not None and len(tree.conditions_of(where)) > _MOST_CONDITIONS:
        return None, False
    pushed = translate(where, leaf, group)
    return pushed, where is None or pushed == _OUR_DIALECT.meaning(where)


def accepted(
    ask: Callable[[Filter | None], T],
    probe: Callable[[Filter], object],
    where: Filter | None,
    refusals: tuple[type[Exception], ...],
) -> tuple[T, Filter | None]:
    """The answer under a filter, or else under those of its parts that the server takes."""
    with suppress(*refusals if where else ()):
        return ask(where), where
    taken = []
    for part in tree.conjuncts(where):
        with suppress(*refusals):
            probe(part)
            taken.append(part)
    with suppress(*refusals if taken else ()):  # together they may be too many
        return ask(all_of(*taken)), all_of(*taken)
    return ask(None), None


def _by_day(condition: Condition, negated: bool) -> Condition:
    """A comparison of text in place of one of instants, with room for any offset from UTC."""
    day = date(1970, 1, 1).toordinal() + min(condition.instants) // _MICROSECONDS_A_DAY
    day += -1 if (condition.op in ("$gt", "$gte")) != negated else 2
    if not date.min.toordinal() <= day <= date.max.toordinal():
        return condition
    return Condition(condition.key, condition.op, typed(date.fromordinal(day)))


def _is_plain(condition: Condition) -> bool:
    def is_plain(value: Any) -> bool:
        if isinstance(value, str):
            return is_sendable(value)
        # Past 2**53 a float's digits are not its value, so a database may compare it otherwise.
        if type(value) is int and condition.op == "$in" and 2**53 < abs(value) < 2**63:
            return float(value) != value
        return isinstance(value, int | float) and abs(value) < 2**53

    return is_sendable(condition.key) and all(is_plain(value) for _, value in condition.operands)


def plain_equalities(where: Filter | None) -> Iterator[tuple[str, list[str]]]:
    """Keys, and the simple strings of which every eligible chunk has one. Any store takes those.

    Many stores paste keys and values into a query of their own, so only harmless ones are given.
    """
    for part in tree.conjuncts(where):
        if not (isinstance(part, Condition) and part.op == "$in") or part.instants:
            continue
        values = [v for _, v in part.operands if isinstance(v, str) and _PLAIN_TEXT.fullmatch(v)]
        usable = _PLAIN_KEY.fullmatch(part.key) and part.key not in OVERWRITTEN_KEYS
        if usable and len(values) == len(part.operand) <= _MOST_PLAIN_VALUES:
            yield part.key, sorted(values)
