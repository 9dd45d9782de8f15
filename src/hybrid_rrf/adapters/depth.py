"""Reach the depth with a search that takes a count and little else, such as a user's function."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import takewhile
from typing import Any

from hybrid_rrf.core.chunks import Chunk, to_chunk
from hybrid_rrf.core.concurrency import wait_for
from hybrid_rrf.core.legs import Leg, Ranking, Request, widen
from hybrid_rrf.errors import FilterError
from hybrid_rrf.filters.syntax import to_dictionary

Search = Callable[[str, int, dict[str, Any] | None], Any]
_MOST_TO_ASK, _FEW_HITS = 10_000, 10
_MISSED = "this leg could only be filtered afterwards, so it may have missed eligible chunks."


def as_leg(search: Search) -> Leg:
    """Make a leg of `search(query, depth, filter)`, which may be async.

    `filter` is in the dictionary form, or None. The function returns documents, nodes or records,
    best first, each alone or as a pair with its score, which is higher for a better hit. Its hits
    are checked against the filter again, so it may apply only a part of the filter.
    """
    if not callable(search):
        raise TypeError(f"as_leg takes a function of (query, depth, filter), not {search!r:.80}.")
    return _FunctionLeg(search)


class _FunctionLeg(Leg):
    def __init__(self, search: Search) -> None:
        self._search, self.owner = search, getattr(search, "__self__", search)
        self.name = getattr(search, "__name__", "leg").replace("<lambda>", "leg")

    def search(self, request: Request) -> Ranking:
        def fetch(count: int | None) -> Ranking:
            hits = self._search(request.query, count or _FEW_HITS, to_dictionary(request.filter))
            return ranking_of(wait_for(hits) if inspect.iscoroutine(hits) else hits)

        return deepen(fetch, request)


def deepen(fetch: Callable[[int | None], Ranking], request: Request) -> Ranking:
    """Ask for more while too few hits pass the filter. `fetch(None)` asks for the usual few."""
    answers: list[Ranking] = []
    refusals: list[str] = []

    def attempt(count: int) -> Ranking:
        # An error is put down to the count only if fewer hits are given, and it then repeats.
        for is_repeat in () if refusals else (False, True):
            try:
                answers.append(fetch(count))
                break
            except (OSError, FilterError):  # these have nothing to do with the count
                raise
            except Exception as error:
                if is_repeat:
                    refusals.append(
                        f"it failed twice when asked for {count} hits ({type(error).__name__}), "
                        f"and gave {len(answers[-1].ids)}. Set its depth to any limit it has."
                    )
                elif not answers:
                    answers.append(fetch(None))
        return answers[-1]

    ranking = widen(attempt, request, _MOST_TO_ASK)
    return noting_misses(replace(ranking, notes=[*ranking.notes, *refusals]), request)


def noting_misses(ranking: Ranking, request: Request) -> Ranking:
    """The ranking, with a note if the filter has left it short of the depth."""
    enough = min(request.depth, len(ranking.ids))
    if request.filter and len(ranking.passing(request.filter).ids) < enough:
        return replace(ranking, notes=[*ranking.notes, _MISSED])
    return ranking


def ranking_of(
    hits: Iterable[Any], score_kind: str = "score", read: Callable[[Any], Chunk] = to_chunk
) -> Ranking:
    """Documents, nodes, records or strings, each alone or in a pair with its score."""
    if isinstance(hits, str | Mapping):
        raise TypeError(f"it returned a {type(hits).__name__}, not a list of documents")
    hits = list(hits)
    items = [hit[0] if isinstance(hit, tuple) else hit for hit in hits]
    given: Any = (h[1] if isinstance(h, tuple) else getattr(h, "score", None) for h in hits)
    sign = -1 if score_kind == "-distance" else 1
    scores = [sign * float(score) for score in takewhile(lambda s: s is not None, given)]
    best, kind = (scores, score_kind) if len(scores) == len(items) else (None, None)
    are_documents = read is to_chunk and any(hasattr(item, "page_content") for item in items[:1])
    ids = [getattr(item, "id", None) for item in items] if are_documents else [None]
    return Ranking.on_demand(ids, items, read, best, score_kind=kind)
