"""The default weights: 1 for each leg, unless there is strong evidence for or against it."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from itertools import product

import regex

from hybrid_rrf.core.exact import SPACED_CODE, codes_in, exact_among, only_names, phrases_in
from hybrid_rrf.core.fusion import RankedList
from hybrid_rrf.core.legs import Confidence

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
    "this language. Pass weights to overrule this."
)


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
        weight, reason = listed.confidence.factor, listed.confidence.reason
        if _BLIND_WEIGHT < weight <= 1 and listed in blind:
            weight, reason = _BLIND_WEIGHT, reason or (None if listed.latin_query else _MISSED)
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
    is_missed = scores[0] >= 2 * scores[-1] > 0 and bm25.ids[0] not in listed.ids[:3]
    # Legs that have no hit in common may be searching different corpora.
    return is_missed and not set(listed.ids).isdisjoint(bm25.ids)


def _misses_meaning(bm25: RankedList, listed: RankedList) -> bool:
    """Whether BM25 matched one stray word, and not the clear favourite of a leg that can read."""
    scores = (listed.scores or [])[:10]
    leads = len(scores) > 2 and scores[0] - scores[1] > 0.4 * (scores[0] - scores[-1])
    can_read = listed.latin_query and listed.confidence.factor >= 1
    return bm25.confidence.one_word and leads and can_read and listed.ids[0] not in bm25.ids
