"""Any search function as a leg."""

import inspect
from collections.abc import Callable
from typing import Any

from hybrid_rrf.adapters.depth import Deepener, ranking_of
from hybrid_rrf.core.concurrency import wait_for
from hybrid_rrf.core.legs import Leg, Ranking, Request
from hybrid_rrf.filters.translation import to_dictionary

Search = Callable[[str, int, dict[str, Any] | None], Any]


def as_leg(search: Search) -> Leg:
    """Make a leg of `search(query, depth, filter)`, which may be async.

    `filter` is in the dictionary form, or None. The function returns documents, nodes or records,
    best first, each alone or as a pair with its score. Its hits are checked against the filter
    again, so it may apply only a part of the filter.
    """
    if not callable(search):
        raise TypeError(f"as_leg takes a function of (query, depth, filter), not {search!r:.80}.")
    return _FunctionLeg(search)


class _FunctionLeg(Leg):
    def __init__(self, search: Search) -> None:
        self._search, self._deepener = search, Deepener()
        self.owner = getattr(search, "__self__", search)
        self.name = getattr(search, "__name__", "leg").replace("<lambda>", "leg")

    def search(self, request: Request) -> Ranking:
        def fetch(count: int) -> Ranking:
            hits = self._search(request.query, count, to_dictionary(request.filter))
            return ranking_of(wait_for(hits) if inspect.iscoroutine(hits) else hits)

        return self._deepener.search(fetch, request)
