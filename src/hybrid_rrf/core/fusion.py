"""Reciprocal rank fusion: score = sum(weight / (c + rank)), ranks from 1, ties by id."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import fsum
from operator import neg
from typing import Any

from hybrid_rrf.core.legs import Confidence
from hybrid_rrf.core.settings import DEFAULT_C, PerLeg, Settings


@dataclass(frozen=True, slots=True)
class RankedList:
    """What one leg brings to the fusion: distinct ids, best first."""

    ids: Sequence[str]
    scores: Sequence[float] | None = None
    score_kind: str | None = None
    confidence: Confidence = Confidence()  # noqa: RUF009
    latin_query: bool = True  # most embedding models read the Latin script

    def first(self, count: int) -> "RankedList":
        """The list down to a depth."""
        return replace(self, ids=self.ids[:count], scores=self.scores and self.scores[:count])


@dataclass(frozen=True, slots=True)
class Fused:
    """One id after fusion. `legs` gives its rank, weight and contribution in each leg."""

    id: str
    score: float
    rank: int
    legs: dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Fusion:
    """Ranked lists, each leg's vote for each of its ids, and each id's score."""

    lists: Mapping[str, RankedList]
    weights: Mapping[str, float]
    votes: Mapping[str, Mapping[str, float]]
    scores: Mapping[str, float]

    @cached_property
    def order(self) -> list[str]:
        """Every id, in fused order."""
        return best_first(self.scores, self.scores.values())

    def top(self, count: int | None = None) -> list[Fused]:
        """The best ids, and how each one's score came about."""
        least = min(sorted(self.scores.values(), reverse=True)[:count], default=0)
        high = {id_: score for id_, score in self.scores.items() if score >= least}
        ranked = enumerate(best_first(high, high.values())[:count], 1)
        best = {id_: Fused(id_, high[id_], rank, {}) for rank, id_ in ranked}
        for name, listed in self.lists.items():
            weight, votes = self.weights[name], self.votes[name]
            for rank, id_ in enumerate(listed.ids, 1):
                if id_ in best:
                    vote = {"rank": rank, "weight": weight, "contribution": votes[id_]}
                    best[id_].legs[name] = vote
        return list(best.values())


def fuse_lists(
    lists: Mapping[str, RankedList], weights: Mapping[str, float], c: float, method: str = "rrf"
) -> Fusion:
    """Add up each id's votes."""
    votes, scores = {}, dict[str, float]()
    for name, listed in lists.items():
        weight = weights[name]
        if method == "rrf":
            votes[name] = {id_: weight / (c + rank) for rank, id_ in enumerate(listed.ids, 1)}
        else:
            stretched = _minmax_votes(raw_scores(name, listed, 'method="minmax"'), weight)
            votes[name] = dict(zip(listed.ids, stretched, strict=True))
        shared = scores.keys() & votes[name].keys()
        scores |= votes[name]
        for id_ in shared:  # plain addition of three floats would depend on the order of the legs
            scores[id_] = fsum([leg.get(id_, 0) for leg in votes.values()])
    return Fusion(lists, weights, votes, scores)


def best_first(ids: Iterable[str], scores: Iterable[float]) -> list[str]:
    """Ids by falling score, and by rising id among equals."""
    return [id_ for _, id_ in sorted(zip(map(neg, scores), ids, strict=True))]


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
    settings = Settings(c=DEFAULT_C if c is None else c, weights=weights)
    if settings.auto:
        raise ValueError('weights="auto" needs the legs\' scores. Use it on a retriever.')
    weight = {name: w for name, w in settings.leg_weights(list(rankings)).items() if w}
    lists = {name: RankedList(list(dict.fromkeys(rankings[name]))) for name in weight}
    if any(None in listed.ids for listed in lists.values()):
        raise ValueError("A list holds None for an id. Give every chunk one, as assign_ids does.")
    return fuse_lists(lists, weight, c or DEFAULT_C).top()


def has_scores(listed: RankedList) -> bool:
    """Whether a list's scores can be used. Rising ones are distances."""
    return not listed.ids or bool(listed.scores and listed.scores[0] >= listed.scores[-1])


def raw_scores(name: str, listed: RankedList, needed_by: str) -> Sequence[float]:
    """A leg's raw scores, for a setting that cannot do without them."""
    if not has_scores(listed):
        raise ValueError(
            f"{needed_by} needs raw scores that fall with rank, and the leg {name!r} gives none. "
            "Drop the setting, or write an adapter that reports this retriever's scores."
        )
    return listed.scores or ()


def _minmax_votes(scores: Sequence[float], weight: float) -> list[float]:
    """The opt-in alternative: a leg's scores stretched so that its worst is 0 and its best 1."""
    low, high = min(scores, default=0), max(scores, default=0)
    return [weight * ((score - low) / (high - low) if high > low else 1) for score in scores]
