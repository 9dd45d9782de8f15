"""`weights="auto"`: believe a leg as far as its best hit stands out from its own list."""

import math
from collections.abc import Collection, Mapping, Sequence

from hybrid_rrf.core.fusion import RankedList
from hybrid_rrf.core.legs import Confidence

# With so small a constant, a leg's first hits outweigh two legs' agreement far down their lists.
AUTO_C = 3
# A BM25 list falls more steeply than a list of similarities, however good or bad either is.
_BM25_DISCOUNT = 0.8
_SHORTEST_LIST, _LONGEST_LIST = 10, 100
_LEAST_SHARE = 0.01  # a doubted leg still fills the end of the list
_DOUBTED_SHARE = 0.1
# In a lookup, a near miss that both legs like must not pass the chunk that holds the very code.
_EXACT_MATCH, _EXACT_LOOKUP = Confidence(2.0), Confidence(50.0)
_ENOUGH_COVERAGE = 1 / 3


def auto_weights(rankings: Mapping[str, RankedList]) -> tuple[dict[str, float], list[str]]:
    """Weights that average 1, and a note for each leg that was distrusted."""
    answered = {name: ranking for name, ranking in rankings.items() if ranking.ids}
    weights = dict.fromkeys(rankings, 1.0)
    if len(answered) < 2:
        return weights, []

    # A longer list lets a hit stand out further, so all lists are judged at one length.
    lengths = [len(ranking.ids) for ranking in answered.values()]
    length = min(max(min(lengths), _SHORTEST_LIST), max(lengths), _LONGEST_LIST)
    leads = {name: _lead(r, r.scores, length) for name, r in answered.items() if r.scores}
    typical = math.fsum(leads.values()) / len(leads) if leads else 1.0
    trusts = {name: ranking.confidence for name, ranking in answered.items()}
    raw = {name: leads.get(name, typical) * trust.factor for name, trust in trusts.items()}

    most = max(raw.values()) or 1.0
    shares = {name: max(value / most, _LEAST_SHARE) for name, value in raw.items()}
    mean = math.fsum(shares.values()) / len(shares)
    outbid = any(trust.factor > 1 for trust in trusts.values())  # which is no fault of the others
    notes = []
    for name, share in shares.items():
        weights[name] = round(share / mean, 3)
        if trusts[name].reason:
            notes.append(f"The leg {name!r} was distrusted: {trusts[name].reason}")
        elif share < _DOUBTED_SHARE and not outbid:
            notes.append(
                f"The leg {name!r} was distrusted for this query: its evidence is far weaker than "
                "another leg's. Pass explicit weights to overrule this."
            )
    return weights, notes


def _lead(ranking: RankedList, scores: Sequence[float], length: int) -> float:
    """The squared z-score of the best hit within its list, and at least 1."""
    scores, discount = list(scores[:length]), 1.0
    if ranking.score_kind == "bm25":
        scores += [0.0] * (length - len(scores))  # what it did not return matched no term
        discount = _BM25_DISCOUNT
    mean = sum(scores) / len(scores)
    variance = math.dist(scores, [mean] * len(scores)) ** 2 / len(scores)
    return discount * max((scores[0] - mean) ** 2 / variance if variance else 1.0, 1.0)


def lexical_trust(
    terms: Collection[str],
    held: Collection[str],
    names: Collection[str] = (),
    is_lookup: bool = False,
) -> Confidence:
    """More if the best hit holds one of the query's identifiers, less if it holds few terms."""
    if any(name in held for name in names):
        return _EXACT_LOOKUP if is_lookup and all(name in held for name in names) else _EXACT_MATCH
    asked = {term for term in terms if not str(term).startswith("^")}
    coverage = len(asked.intersection(held)) / len(asked) if asked else 1
    return Confidence(min(1, coverage / _ENOUGH_COVERAGE) ** 2)
