"""The statements for the rows that pass one filter. Writing one takes as long as running it."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import sqlalchemy as sa

from hybrid_rrf.backends.postgres import conditions
from hybrid_rrf.backends.postgres.catalog import Facts
from hybrid_rrf.backends.postgres.table import as_text, untyped
from hybrid_rrf.backends.postgres.words import Words
from hybrid_rrf.backends.pushdown import pushable
from hybrid_rrf.filters.translation import translate
from hybrid_rrf.filters.tree import Condition, Filter, conjuncts


class Rows:
    """The rows that pass a filter, as far as Postgres can tell, and a retriever's own clauses."""

    def __init__(
        self, facts: Facts, where: Filter | None, holds_nodes: bool, own: Sequence[Any] = ()
    ) -> None:
        self._facts, self._table = facts, facts.table
        self._pushed, self.is_exact = pushable(where, conditions.can_test, holds_nodes)
        clause = translate(self._pushed, partial(conditions.test, facts), _join)
        self.query = facts.table.select().where(*own, *([] if clause is None else [clause]))

    @cached_property
    def by_index(self) -> Any:
        """The nearest `count` to a `vector`, by the index. The store's own distance comes last."""
        key, operator = self._facts.vector_index or (self._table.vector, self._table.operator)
        own = [] if operator == self._table.operator else [self._distance.label("own_distance")]
        return self._nearest(key.op(operator)(untyped(None, "vector")), *own)

    @cached_property
    def by_distance(self) -> Any:
        """The same by exact search, since no index can serve a sum."""
        return self._nearest(self._distance + sa.literal_column("0"))

    @cached_property
    def words(self) -> Words:
        """Their word search."""
        keys = [part.key for part in conjuncts(self._pushed) if isinstance(part, Condition)]
        return Words(self._facts, self.query, any(map(self._facts.has_index_on, keys)))

    @property
    def _distance(self) -> Any:
        return self._table.vector.op(self._table.operator)(untyped(None, "vector"))

    def _nearest(self, distance: Any, *more: Any) -> Any:
        query = self.query.add_columns(distance.label("distance"), *more).order_by("distance")
        query = query.where(self._table.vector.is_not(None)).limit(sa.bindparam("count"))
        return as_text(query, "distance", *(column.name for column in more))


def _join(needs_all: bool, clauses: list[Any]) -> Any:
    return sa.and_(*clauses) if needs_all else sa.or_(*clauses)
