"""Reach the depth with a search that takes a count and little else."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from hybrid_rrf.core.chunks import Chunk, to_chunk
from hybrid_rrf.core.legs import Ranking, Request, widen
from hybrid_rrf.errors import FilterError

_MOST_TO_ASK = 10_000
_MAY_HAVE_MISSED = (
    "this leg could only be filtered afterwards, so it may have missed eligible chunks."
)


class Deepener:
    """Asks for more while too few hits pass the filter, and for less if the count is refused."""

    def __init__(self) -> None:
        self._accepted = 1  # the largest count that a refusing store took last time

    def search(self, fetch: Callable[[int], Ranking], request: Request) -> Ranking:
        """The eligible hits, with a note if there may be more."""
        capped: list[Ranking] = []

        def attempt(count: int) -> Ranking:
            if not capped:
                try:
                    return fetch(count)
                except (OSError, FilterError):  # these have nothing to do with the count
                    raise
                except Exception as error:
                    capped.append(self._largest_answer(fetch, count, error))
            return capped[0]

        ranking = widen(attempt, request, _MOST_TO_ASK)
        notes = list(ranking.notes)
        if capped:
            notes.append(f"it refused to be asked for more than {self._accepted} hits.")
        if request.filter and len(ranking.passing(request.filter).ids) < min(
            request.depth, len(ranking.ids)
        ):
            notes.append(_MAY_HAVE_MISSED)
        return replace(ranking, notes=notes)

    def _largest_answer(
        self, fetch: Callable[[int], Ranking], refused: int, error: Exception
    ) -> Ranking:
        """Bisect for the store's limit, starting from where it was."""
        accepted, answer, guesses = 0, None, [self._accepted + 1, self._accepted]
        while accepted + 1 < refused:
            count = guesses.pop() if guesses else (accepted + refused) // 2
            if accepted < count < refused:
                try:
                    answer, accepted = fetch(count), count
                except Exception:
                    refused = count
        if answer is None:
            raise error
        self._accepted = accepted
        return answer


def ranking_of(
    hits: Iterable[Any], score_kind: str = "similarity", read: Callable[[Any], Chunk] = to_chunk
) -> Ranking:
    """Documents, nodes, records or strings, each alone or in a pair with its score."""
    if isinstance(hits, str | Mapping):
        raise TypeError(f"it returned a {type(hits).__name__}, not a list of documents")
    hits = list(hits)
    chunks, scores = [read(hit[0] if isinstance(hit, tuple) else hit) for hit in hits], []
    for hit in hits:
        score = hit[1] if isinstance(hit, tuple) else getattr(hit, "score", None)
        if score is None:
            return Ranking.of(chunks)
        scores.append(float(score))
    if scores and scores[0] < scores[-1] and scores == sorted(scores):
        return Ranking.of(chunks, [-score for score in scores], score_kind="-distance")
    return Ranking.of(chunks, scores, score_kind=score_kind)
