"""Weigh the legs and fuse their ranks: score = sum(weight / (c + rank)), with ties by id."""

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import fsum
from typing import Any

import numpy as np
import regex

from hybrid_rrf.core.legs import Ranking
from hybrid_rrf.core.settings import DEFAULT_C, PerLeg, Settings
from hybrid_rrf.core.spelling import SPACED_CODE, codes_in, exact_among, only_names, phrases_in

Lists = Mapping[str, Ranking]
IdSet = Collection[str]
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
class Fused:
    """One id after fusion. `legs` gives its rank, weight and contribution in each leg."""

    id: str
    score: float
    rank: int
    legs: dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Fusion:
    """Ranked lists, each one's vote for each of its ranks, and each id's score."""

    lists: Lists
    weights: Mapping[str, float]
    votes: Mapping[str, Sequence[float]]
    scores: Mapping[str, float]
    last: IdSet = ()  # those that go after all others, whatever their scores

    def order(self, count: int | None = None) -> list[str]:
        """The best ids, or all, in fused order."""
        least = min(sorted(self.scores.values(), reverse=True)[:count], default=0)
        high = sorted([(-s, id_) for id_, s in self.scores.items() if s >= least or self.last])
        return sorted([id_ for _, id_ in high], key=self.last.__contains__)[:count]

    def top(self, count: int | None = None) -> list[Fused]:
        """The best ids, and how each one's score came about."""
        best = [Fused(i, self.scores[i], rank, {}) for rank, i in enumerate(self.order(count), 1)]
        for name, listed in self.lists.items():
            weight, ranks = self.weights[name], dict(zip(listed.ids, itertools.count(1)))
            for fused in best:
                if rank := ranks.get(fused.id):
                    vote = self.votes[name][rank - 1]
                    fused.legs[name] = {"rank": rank, "weight": weight, "contribution": vote}
        return best


def fuse_lists(
    lists: Lists, weights: Mapping[str, float], c: float, method: str = "rrf", last: IdSet = ()
) -> Fusion:
    """Add up each id's votes."""
    votes, by_id, scores = {}, [], dict[str, float]()
    for name, listed in lists.items():
        if method == "rrf":
            votes[name] = (weights[name] / (c + np.arange(1.0, len(listed.ids) + 1))).tolist()
        else:
            # The opt-in alternative: scores stretched so that the worst is 0 and the best 1.
            raw = raw_scores(name, listed, 'method="minmax"')
            low, high = min(raw, default=0), max(raw, default=0)
            stretched = ((s - low) / (high - low) if high > low else 1 for s in raw)
            votes[name] = [weights[name] * share for share in stretched]
        by_id.append(dict(zip(listed.ids, votes[name], strict=True)))
        shared = {id_: scores[id_] + by_id[-1][id_] for id_ in scores.keys() & by_id[-1].keys()}
        if len(by_id) > 2:  # plain addition of three floats would depend on the order of the legs
            shared = {id_: fsum([leg.get(id_, 0) for leg in by_id]) for id_ in shared}
        scores |= by_id[-1]
        scores |= shared
    return Fusion(lists, weights, votes, scores, last)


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
    lists = {name: Ranking(list(dict.fromkeys(rankings[name]))) for name in weight}
    if any(None in listed.ids for listed in lists.values()):
        raise ValueError("A list holds None for an id. Give every chunk one, as assign_ids does.")
    return fuse_lists(lists, weight, c or DEFAULT_C).top()


def has_scores(listed: Ranking) -> bool:
    """Whether a list's scores can be used. Rising ones are distances."""
    return not listed.ids or bool(listed.scores and listed.scores[0] >= listed.scores[-1])


def raw_scores(name: str, listed: Ranking, needed_by: str) -> Sequence[float]:
    """A leg's raw scores, for a setting that cannot do without them."""
    if not has_scores(listed):
        raise ValueError(
            f"{needed_by} needs raw scores that fall with rank, and the leg {name!r} gives none. "
            "Drop the setting, or write an adapter that reports this retriever's scores."
        )
    return listed.scores or ()


def exact_boosts(query: str, lists: Lists, first_text: Callable[[str], str]) -> dict[str, float]:
    """The weight of each leg whose first hit holds the most of the query's codes and phrases."""
    phrases = phrases_in(query)
    looked_up = [query] if SPACED_CODE.fullmatch(query) else only_names(query)
    wanted = exact_among(query, phrases, looked_up or codes_in(query))
    if not wanted:
        return {}
    texts = {name: first_text(name) for name, listed in lists.items() if listed.ids}
    counts = {name: sum(exact.is_in(text) for exact in wanted) for name, text in texts.items()}
    most = max([1, *counts.values()])
    best = [name for name, count in counts.items() if count == most]
    is_lookup = looked_up or (phrases and sum(exact.importance for exact in wanted) >= 1)
    weight = _LOOKUP_WEIGHT if is_lookup and most == len(wanted) else _CODE_WEIGHT
    # BM25 is the better judge among chunks that hold the same words.
    return dict.fromkeys([n for n in best if lists[n].score_kind == "bm25"] or best, weight)


def auto_weights(query: str, lists: Lists) -> tuple[dict[str, float], list[str]]:
    """1 for each leg, unless there is strong evidence for or against it; and notes on that."""
    latin = query.isascii() or not _NOT_LATIN.search(query)  # which most embedding models read
    keywords = [r for r in lists.values() if r.score_kind == "bm25" and r.scores]
    others = [r for r in lists.values() if r.score_kind != "bm25" and r.ids]
    pairs = list(itertools.product(keywords, others))
    blind = [other for bm25, other in pairs if _misses_keywords(other, bm25, latin)]
    blind += [bm25 for bm25, other in pairs if latin and _misses_meaning(bm25, other)]
    weights, notes = {}, []
    for name, listed in lists.items():
        weights[name] = listed.boost
        if listed.boost == 1 and listed in blind:
            weights[name] = _BLIND_WEIGHT
            notes += [] if latin else [f"The leg {name!r} was distrusted: {_MISSED}"]
        elif listed.boost == 1 and listed.one_word and latin and others:
            weights[name] = _ONE_WORD_WEIGHT
    return weights, notes


def holds_one_word(terms: Collection[str], held: Collection[str]) -> bool:
    """Whether BM25's best hit, which holds these terms, has only one of three or more asked for."""
    asked = set(terms)
    return len(asked) >= 3 and len(asked.intersection(held)) == 1


def _misses_keywords(listed: Ranking, bm25: Ranking, latin: bool) -> bool:
    """Whether a leg has missed what BM25 plainly found."""
    if latin and (bm25.one_word or listed.ids[0] in bm25.ids[:5]):
        return False
    # A model that reads the script nearly always has one of BM25's first hits in a long list.
    are_long = len(listed.ids) >= 50 and len(bm25.ids) >= 5 and not bm25.one_word
    if not latin and are_long and set(bm25.ids[:5]).isdisjoint(listed.ids):
        return True
    scores = (bm25.scores or [0])[:10]
    # In another script, a smaller lead will do if the two legs' first hits are all different.
    lead = 2 if latin or set(bm25.ids[:5]) & set(listed.ids[:5]) else 1.5
    is_missed = scores[0] >= lead * scores[-1] > 0 and bm25.ids[0] not in listed.ids[:3]
    # Legs that have no hit in common may be searching different corpora.
    return is_missed and not set(listed.ids).isdisjoint(bm25.ids)


def _misses_meaning(bm25: Ranking, listed: Ranking) -> bool:
    """Whether BM25 matched one stray word, and not the clear favourite of another leg."""
    scores = (listed.scores or [])[:10]
    leads = len(scores) > 2 and scores[0] - scores[1] > 0.4 * (scores[0] - scores[-1])
    return bm25.one_word and leads and listed.ids[0] not in bm25.ids
