"""Reciprocal rank fusion: score = sum(weight / (c + rank)), ranks from 1, ties by id."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import fsum
from typing import Any

from hybrid_rrf.core.settings import DEFAULT_C, PerLeg, Settings

Votes = dict[str, float]  # what one leg adds to each id that it returned


def rank_votes(ids: Sequence[str], weight: float, c: float) -> Votes:
    """The votes of a leg that returned these distinct ids, best first."""
    return {id_: weight / (c + rank) for rank, id_ in enumerate(ids, 1)}


def minmax_votes(ids: Sequence[str], weight: float, scores: Sequence[float]) -> Votes:
    """The opt-in alternative: a leg's scores stretched so that its worst is 0 and its best 1."""
    low, high = min(scores, default=0), max(scores, default=0)
    if low == high:
        return dict.fromkeys(ids, weight)
    stretched = ((score - low) / (high - low) for score in scores)
    return {id_: weight * share for id_, share in zip(ids, stretched, strict=True)}


def tally(legs: Sequence[Votes]) -> Votes:
    """Add up the votes. `fsum` is exact, so the order of the legs cannot change a total."""
    totals: Votes = {}
    shared: set[str] = set()
    for votes in legs:
        shared |= totals.keys() & votes.keys()
        totals |= votes
    for id_ in shared:
        totals[id_] = fsum([votes[id_] for votes in legs if id_ in votes])
    return totals


def best_first(totals: Votes, k: int | None = None) -> list[str]:
    """The ids by falling score, and by rising id among equals."""
    ids = list(totals)
    if k is not None and k < len(ids):
        least = sorted(totals.values())[-k]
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
    c: float = DEFAULT_C,
    weights: PerLeg[float] | None = None,
) -> list[Fused]:
    """Fuse named lists of ids, each best first. A repeated id votes once and takes up no rank."""
    if not isinstance(rankings, Mapping) or any(isinstance(r, str) for r in rankings.values()):
        raise TypeError('fuse takes lists of ids by leg name, such as {"lexical": ["a", "b"]}.')
    if not rankings:
        raise ValueError("There are no legs to fuse. Give at least one list of ids.")
    settings = Settings(c=c, weights=weights)
    if settings.auto:
        raise ValueError('weights="auto" needs the legs\' scores. Use it on a retriever.')
    weight = {name: w for name, w in settings.leg_weights(list(rankings)).items() if w}
    votes = {name: rank_votes([*dict.fromkeys(rankings[name])], weight[name], c) for name in weight}
    legs: dict[str, dict[str, dict[str, Any]]] = {}
    for name, leg in votes.items():
        for rank, (id_, vote) in enumerate(leg.items(), 1):
            entry = {"rank": rank, "weight": weight[name], "contribution": vote}
            legs.setdefault(id_, {})[name] = entry
    totals = tally(list(votes.values()))
    return [Fused(i, totals[i], rank, legs[i]) for rank, i in enumerate(best_first(totals), 1)]
