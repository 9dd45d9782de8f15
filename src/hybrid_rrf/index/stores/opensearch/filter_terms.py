"""Metadata as keywords in one field, and filters as queries on that field.

One field serves every key and type, so there is no mapping to outgrow, and 1.5 is never an integer.
A term is a digest of the key and the kind of value, followed by text that sorts as the values do.
"""

import hashlib
from decimal import Decimal
from itertools import accumulate
from typing import Any, NamedTuple

from hybrid_rrf.core.chunks import Metadata
from hybrid_rrf.filters import tree
from hybrid_rrf.filters.tree import Condition, Filter, Not, Typed
from hybrid_rrf.utils.arrays import pages

Json = dict[str, Any]

FIELD = "derived.filter_terms"
MAX_CLAUSES = 500  # a cluster allows 1,024, and the query's words need the rest
_MAX_VALUES = 60_000  # in one `terms` query, below index.max_terms_count
_MAX_BYTES = 256  # of a value in a term; longer values are cut
_REVERSE_DIGITS = str.maketrans("0123456789", "9876543210")


class Clause(NamedTuple):
    """A query, how many of the cluster's clauses it takes, and whether it needs no recheck."""

    query: Json
    size: int = 1
    exact: bool = True


def terms_of(fields: Metadata) -> list[str]:
    """The terms by which filters find a chunk."""
    terms = []
    for key in dict.fromkeys(tree.paths_in(fields)):
        kind, stored = value = tree.typed(tree.look_up(fields, key))
        if kind != "missing":
            terms.append(_term(key, "kind", kind))
        if stored in ("", frozenset()):
            terms.append(_term(key, "kind", "empty"))
        for member in stored if kind == "list" else [value]:
            terms += [_term(key, *form) for form in _forms(member)]
    return terms


def wider(where: Filter, negated: bool = False) -> Clause:
    """A query for every chunk that passes (or fails, if negated), and no other if it is `exact`."""
    if isinstance(where, Not):
        return wider(where.part, not negated)
    if isinstance(where, Condition):
        clause = _condition(where)
        if clause is not None:
            return negate(clause) if negated else clause
        # The terms cannot tell. A substring can only be in a string, though.
        if where.op.startswith("$substring") and not negated:
            return _of_kind(where.key, "string")._replace(exact=False)
        return Clause({"match_all": {}}, exact=False)
    parts = (wider(part, negated) for part in where.parts)
    clauses = sorted({repr(part): part for part in parts}.values(), key=lambda part: part.size)
    needs_all = where.needs_all != negated
    if sum(clause.size for clause in clauses) <= MAX_CLAUSES:
        return join(needs_all, clauses)
    # Too large for the cluster. An AND keeps the parts that fit; an OR can drop none of its parts.
    sizes = accumulate(clause.size for clause in clauses)
    kept = [c for c, size in zip(clauses, sizes, strict=True) if needs_all and size <= MAX_CLAUSES]
    return join(True, kept)._replace(exact=False)


def any_value(field: str, values: list[str]) -> Clause:
    """Matches the chunks that hold one of the values in a field."""
    return join(False, [Clause({"terms": {field: page}}) for page in pages(values, _MAX_VALUES)])


def join(needs_all: bool, clauses: list[Clause]) -> Clause:
    """The AND or the OR of clauses."""
    if len(clauses) == 1:
        return clauses[0]
    if not clauses:
        return Clause({"match_all" if needs_all else "match_none": {}})
    queries = [clause.query for clause in clauses]
    body = {"filter": queries} if needs_all else {"should": queries, "minimum_should_match": 1}
    return Clause({"bool": body}, sum(c.size for c in clauses), all(c.exact for c in clauses))


def negate(clause: Clause) -> Clause:
    """Matches what a clause does not. The cluster adds a clause that matches everything."""
    return Clause({"bool": {"must_not": clause.query}}, clause.size + 1, clause.exact)


def _condition(condition: Condition) -> Clause | None:
    """Exactly the chunks that pass, or None if the terms cannot tell."""
    key, op = condition.key, condition.op
    if op in ("$in", "$contains"):
        equal = any_value(FIELD, [_term(key, *_forms(value)[-1]) for value in condition.operands])
        return equal if op == "$in" else join(True, [equal, _of_kind(key, "list")])
    if op in tree.COMPARISONS:
        kind, value = condition.operand
        bounds = [(kind, value)]
        if kind == "string":  # two timestamps compare as instants, and all other strings as text
            moment = tree.instant(condition.operand)
            bounds.append(("time", value) if moment is None else ("instant", moment))
        fits = len(_sortable(value)) <= _MAX_BYTES
        return join(False, [_range(key, op, *bound) for bound in bounds]) if fits else None
    exists = Clause({"prefix": {FIELD: _prefix(key, "kind")}})
    is_empty = join(False, [negate(exists), _of_kind(key, "empty")])
    return {"$exists": exists, "$is_list": _of_kind(key, "list"), "$is_empty": is_empty}.get(op)


def _range(key: str, op: str, kind: str, value: Any) -> Clause:
    prefix = _prefix(key, kind)
    # The prefix ends in ":", and ";" is the next character.
    other_end = {"lt": prefix[:-1] + ";"} if op in ("$gt", "$gte") else {"gte": prefix}
    return Clause({"range": {FIELD: {op[1:]: _term(key, kind, value), **other_end}}})


def _of_kind(key: str, kind: str) -> Clause:
    return Clause({"term": {FIELD: _term(key, "kind", kind)}})


def _forms(value: Typed) -> list[Typed]:
    """The forms under which a value is indexed. The last one decides equality."""
    if (moment := tree.instant(value)) is not None:
        return [("time", value[1]), ("instant", moment)]
    is_scalar = value[0] in ("string", "number", "boolean") and value[1] == value[1]  # not NaN
    return [value] if is_scalar else []


def _term(key: str, kind: str, value: Any) -> str:
    text = _sortable(value)
    if len(text) > _MAX_BYTES:
        text = text[:_MAX_BYTES] + hashlib.blake2b(text.encode(), digest_size=16).hexdigest()
    return _prefix(key, kind) + text


def _prefix(key: str, kind: str) -> str:
    return hashlib.blake2b(ascii((key, kind)).encode(), digest_size=8).hexdigest() + ":"


def _sortable(value: Any) -> str:
    """Text that sorts as the values do: a string's bytes, or a number's sign, exponent and digits.

    A number keeps every digit, since nanosecond times differ by less than a float can tell.
    """
    if isinstance(value, str):
        return value.encode(errors="surrogatepass").decode("latin-1")
    number = Decimal(value if isinstance(value, int) else float(value))
    if not number:
        return "1"
    digits = "".join(map(str, number.as_tuple().digits)).rstrip("0")
    size = "9" if number.is_infinite() else f"{number.adjusted() + 50_000:05}{digits}"
    # ":" sorts after every digit, which puts -1.2 after -1.25.
    return f"2{size}" if number > 0 else f"0{size.translate(_REVERSE_DIGITS)}:"
