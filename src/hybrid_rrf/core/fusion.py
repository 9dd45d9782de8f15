"""Reciprocal rank fusion: score = sum(weight / (c + rank)), ranks from 1, ties by id."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from math import fsum, inf
from typing import Any

from hybrid_rrf.core.settings import DEFAULT_C, PerLeg, Settings

Totals = dict[str, float]
Votes = Sequence[float]  # what a leg gives its first hit, its second hit, and so on


@lru_cache(64)
def rank_votes(count: int, weight: float, c: float) -> Votes:
    """The votes of a leg that returned `count` distinct ids."""
    return [weight / (c + rank) for rank in range(1, count + 1)]


def minmax_votes(scores: Sequence[float], weight: float) -> Votes:
    """The opt-in alternative: a leg's scores stretched so that its worst is 0 and its best 1."""
    low, high = min(scores, default=0), max(scores, default=0)
    return [weight * ((score - low) / (high - low) if high > low else 1) for score in scores]


def tally(legs: Sequence[tuple[Sequence[str], Votes]]) -> Totals:
    """Add up each id's votes, in a way that the order of the legs cannot change."""
    if len(legs) > 2:  # plain addition of three floats depends on their order
        given = defaultdict(list)
        for id_, vote in chain.from_iterable(zip(*leg, strict=True) for leg in legs):
            given[id_].append(vote)
        return {id_: fsum(votes) for id_, votes in given.items()}
    totals = dict(zip(*legs[0], strict=True))
    for ids, votes in legs[1:]:
        for id_, vote in zip(ids, votes, strict=True):
            totals[id_] = totals[id_] + vote if id_ in totals else vote
    return totals


def best_first(totals: Totals, k: int | None = None) -> list[str]:
    """The ids by falling score, and by rising id among equals."""
    least = sorted(totals.values())[-k] if k is not None and k < len(totals) else -inf
    ids = [id_ for id_, total in totals.items() if total >= least]
    return sorted(sorted(ids), key=totals.__getitem__, reverse=True)[:k]


@dataclass(frozen=True, slots=True)
class Fused:
    """One id after fusion. `legs` gives its rank, weight and contribution in each leg."""

    id: str
    score: float
    rank: int
    legs: dict[str, dict[str, Any]]


def fuse(
    rankings: Mapping[str, Iterable[str]],
    c: float | None = DEFAULT_C,
    weights: PerLeg[float] | None = None,
) -> list[Fused]:
    """Fuse named lists of ids, each best first. A repeated id votes once and takes up no rank."""
    if not isinstance(rankings, Mapping) or any(isinstance(r, str) for r in rankings.values()):
        raise TypeError('fuse takes lists of ids by leg name, such as {"lexical": ["a", "b"]}.')
    if not rankings:
        raise ValueError("There are no legs to fuse. Give at least one list of ids.")
    settings = Settings(c=c, weights=weights)
    c = c or DEFAULT_C
    if settings.auto:
        raise ValueError('weights="auto" needs the legs\' scores. Use it on a retriever.')
    weight = {name: w for name, w in settings.leg_weights(list(rankings)).items() if w}
    lists = {name: list(dict.fromkeys(rankings[name])) for name in weight}
    if any(None in ids for ids in lists.values()):
        raise ValueError("A list holds None for an id. Give every chunk one, as assign_ids does.")
    votes = {name: (ids, rank_votes(len(ids), weight[name], c)) for name, ids in lists.items()}
    legs: dict[str, dict[str, dict[str, Any]]] = defaultdict(dict)
    for name, leg in votes.items():
        for rank, (id_, vote) in enumerate(zip(*leg, strict=True), 1):
            legs[id_][name] = {"rank": rank, "weight": weight[name], "contribution": vote}
    totals = tally(list(votes.values()))
    return [Fused(i, totals[i], rank, legs[i]) for rank, i in enumerate(best_first(totals), 1)]
