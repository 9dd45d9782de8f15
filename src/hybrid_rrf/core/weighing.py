"""The default weights: 1 for each leg, unless there is strong evidence for or against it."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import regex

from hybrid_rrf.core.exact import SPACED_CODE, codes_in, exact_among, only_names, phrases_in
from hybrid_rrf.core.fusion import RankedList
from hybrid_rrf.core.legs import Confidence

# With so small a constant, a leg's first hits outweigh two legs' agreement far down their lists.
AUTO_C = 7
# The first keeps an exact lookup ahead of a near miss that every other leg and a reranker prefer.
_LOOKUP_WEIGHT, _CODE_WEIGHT, _BLIND_WEIGHT = 50.0, 2.0, 0.1
_NOT_LATIN = regex.compile(r"[\p{L}--\p{Latin}--\p{Common}]{3}|\p{Han}", regex.V1)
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
    weights, notes = {}, []
    for name, listed in lists.items():
        weight, reason = listed.confidence.factor, listed.confidence.reason
        if _BLIND_WEIGHT < weight <= 1 and any(_is_blind(listed, r) for r in lists.values()):
            weight, reason = _BLIND_WEIGHT, reason or (None if listed.latin_query else _MISSED)
        weights[name] = weight
        if reason:
            notes.append(f"The leg {name!r} was distrusted: {reason}")
    return weights, notes


def keyword_confidence(terms: Collection[str], held: Collection[str]) -> Confidence:
    """What a BM25 leg knows of itself, from the query's terms and those of its best hit."""
    asked = set(terms)
    return Confidence(one_word=len(asked) >= 3 and len(asked.intersection(held)) == 1)


def _is_blind(listed: RankedList, other: RankedList) -> bool:
    """Whether a leg has missed what a leg of the other kind plainly found."""
    is_bm25 = listed.score_kind == "bm25"
    if not listed.ids or not other.scores or is_bm25 == (other.score_kind == "bm25"):
        return False
    found, scores = listed.ids, other.scores[:10]
    if is_bm25:
        # BM25 matched one stray word, while the model has a clear favourite that shares none.
        leads = len(scores) > 2 and scores[0] - scores[1] > 0.4 * (scores[0] - scores[-1])
        is_believed = other.latin_query and other.confidence.factor >= 1
        return listed.confidence.one_word and leads and is_believed and other.ids[0] not in found
    # A model that reads the script nearly always has one of BM25's first hits in a long list.
    are_long = len(found) >= 50 and len(other.ids) >= 5 and not other.confidence.one_word
    if not listed.latin_query and are_long and set(other.ids[:5]).isdisjoint(found):
        return True
    # Legs that have no hit in common may be searching different corpora.
    stands_out = scores[0] >= 2 * scores[-1] > 0
    return stands_out and other.ids[0] not in found[:3] and not set(found).isdisjoint(other.ids)
