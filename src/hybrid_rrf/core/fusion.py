"""Weigh the legs and fuse their ranks: score = sum(weight / (c + rank)), with ties by id."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import fsum
from operator import neg
from typing import Any

import regex

from hybrid_rrf.core.legs import Confidence
from hybrid_rrf.core.settings import DEFAULT_C, PerLeg, Settings
from hybrid_rrf.core.spelling import SPACED_CODE, codes_in, exact_among, only_names, phrases_in

# With so small a constant, a leg's first hits outweigh two legs' agreement far down their lists.
AUTO_C = 7
# The first keeps an exact lookup ahead of a near miss that every other leg and a reranker prefer.
_LOOKUP_WEIGHT, _CODE_WEIGHT = 50.0, 2.0
_ONE_WORD_WEIGHT, _BLIND_WEIGHT = 0.5, 0.1
_NOT_LATIN = regex.compile(
    r"[\p{L}--\p{Latin}--\p{Common}][\p{L}\p{M}--\p{Latin}]|\p{Han}", regex.V1
)
_MISSED = (
    "it missed the best keyword matches for this query. If that is common, its model may not read "
    "this language: use a multilingual one, such as paraphrase-multilingual-MiniLM-L12-v2. Pass "
    "weights to overrule this."
)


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


def with_evidence(
    query: str, lists: Mapping[str, RankedList], first_text: Callable[[str], str]
) -> dict[str, RankedList]:
    """Record on the lists what the weights need to know of the query and of their first hits."""
    latin = query.isascii() or not _NOT_LATIN.search(query)
    lists = {name: r if latin else replace(r, latin_query=False) for name, r in lists.items()}
    phrases = phrases_in(query)
    looked_up = [query] if SPACED_CODE.fullmatch(query) else only_names(query)
    wanted = exact_among(query, phrases, looked_up or codes_in(query))
    if not wanted:
        return lists
    texts = {name: first_text(name) for name, listed in lists.items() if listed.ids}
    counts = {name: sum(exact.is_in(text) for exact in wanted) for name, text in texts.items()}
    most = max([1, *counts.values()])
    holders = [name for name, count in counts.items() if count == most]
    is_lookup = looked_up or (phrases and sum(exact.importance for exact in wanted) >= 1)
    weight = _LOOKUP_WEIGHT if is_lookup and most == len(wanted) else _CODE_WEIGHT
    # BM25 is the better judge among chunks that hold the same words.
    for name in [name for name in holders if lists[name].score_kind == "bm25"] or holders:
        lists[name] = replace(lists[name], confidence=Confidence(weight))
    return lists


def auto_weights(lists: Mapping[str, RankedList]) -> tuple[dict[str, float], list[str]]:
    """Each leg's weight, and a note for each leg whose model may not read the language."""
    keywords = [r for r in lists.values() if r.score_kind == "bm25" and r.scores]
    others = [r for r in lists.values() if r.score_kind != "bm25" and r.ids]
    pairs = list(product(keywords, others))
    blind = [other for bm25, other in pairs if _misses_keywords(other, bm25)]
    blind += [bm25 for bm25, other in pairs if _misses_meaning(bm25, other)]
    weights, notes = {}, []
    for name, listed in lists.items():
        weight, reason = listed.confidence.factor, None
        if _BLIND_WEIGHT < weight <= 1 and listed in blind:
            weight, reason = _BLIND_WEIGHT, None if listed.latin_query else _MISSED
        elif listed.confidence.one_word and listed.latin_query and others:
            weight = _ONE_WORD_WEIGHT
        weights[name] = weight
        if reason:
            notes.append(f"The leg {name!r} was distrusted: {reason}")
    return weights, notes


def keyword_confidence(terms: Collection[str], held: Collection[str]) -> Confidence:
    """What a BM25 leg knows of itself, from the query's terms and those of its best hit."""
    asked = set(terms)
    return Confidence(one_word=len(asked) >= 3 and len(asked.intersection(held)) == 1)


def _misses_keywords(listed: RankedList, bm25: RankedList) -> bool:
    """Whether a leg has missed what BM25 plainly found."""
    if listed.latin_query and (bm25.confidence.one_word or listed.ids[0] in bm25.ids[:5]):
        return False
    # A model that reads the script nearly always has one of BM25's first hits in a long list.
    are_long = len(listed.ids) >= 50 and len(bm25.ids) >= 5 and not bm25.confidence.one_word
    if not listed.latin_query and are_long and set(bm25.ids[:5]).isdisjoint(listed.ids):
        return True
    scores = (bm25.scores or [0])[:10]
    # In another script, a smaller lead will do if the two legs' first hits are all different.
    lead = 2 if listed.latin_query or set(bm25.ids[:5]) & set(listed.ids[:5]) else 1.5
    is_missed = scores[0] >= lead * scores[-1] > 0 and bm25.ids[0] not in listed.ids[:3]
    # Legs that have no hit in common may be searching different corpora.
    return is_missed and not set(listed.ids).isdisjoint(bm25.ids)


def _misses_meaning(bm25: RankedList, listed: RankedList) -> bool:
    """Whether BM25 matched one stray word, and not the clear favourite of a leg that can read."""
    scores = (listed.scores or [])[:10]
    leads = len(scores) > 2 and scores[0] - scores[1] > 0.4 * (scores[0] - scores[-1])
    can_read = listed.latin_query and listed.confidence.factor >= 1
    return bm25.confidence.one_word and leads and can_read and listed.ids[0] not in bm25.ids
