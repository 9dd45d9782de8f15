"""From the legs' answers to lists of distinct, eligible ids, and from fused ids to chunks."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import cast

from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.core.errors import leg_failure
from hybrid_rrf.core.filters import Filter, passes, verdict
from hybrid_rrf.core.fusion import Fused, RankedList, raw_scores
from hybrid_rrf.core.legs import Ranking

Filters = Mapping[str, Filter | None]


def admit(
    rankings: Mapping[str, Ranking], filters: Filters, checked: Collection[str]
) -> dict[str, Ranking]:
    """Drop the hits of the `checked` legs that are gone or ineligible.

    If a copy is gone, or holds a value that fails the filter, its id is out on every leg.
    """
    admitted, barred = dict(rankings), set()
    for name in checked:
        where, loaded, kept = filters[name], rankings[name].loaded(), []
        for position, chunk in enumerate(loaded.chunks()):
            if chunk and passes(where, chunk.fields):
                kept.append(position)
            elif chunk is None or (where and verdict(where, chunk.fields) is False):
                barred.add(loaded.ids[position])
        admitted[name] = loaded.keep(kept)
    for name, ranking in admitted.items() if barred else ():
        admitted[name] = ranking.keep([i for i, id_ in enumerate(ranking.ids) if id_ not in barred])
    return admitted


def cut(name: str, ranking: Ranking, depth: int, min_score: float | None) -> Ranking:
    """Keep each id's first hit, if it scores enough, down to the depth."""
    ids = ranking.ids
    if min_score is None and len(ids) <= depth and len({None, *ids}) > len(ids):
        return ranking
    firsts: dict[str, int] = {}
    for position, id_ in enumerate(ids):
        if id_ is not None:
            firsts.setdefault(id_, position)
    positions = list(firsts.values())
    if min_score is not None:
        scores = raw_scores(name, as_list(ranking), "min_score")
        positions = [position for position in positions if scores[position] >= min_score]
    return ranking.keep(positions[:depth])


def as_list(ranking: Ranking) -> RankedList:
    """A ranking that has been cut, as a plain value."""
    ids = cast("Sequence[str]", ranking.ids)
    return RankedList(ids, ranking.scores, ranking.score_kind, ranking.confidence)


def first_text(rankings: Mapping[str, Ranking], name: str) -> str:
    """The text of a leg's first hit, with its metadata, since a leg may search a title too."""
    try:
        [chunk] = rankings[name].load([0])
    except Exception as error:
        raise leg_failure({name: error}) from error
    values = [chunk.text, *chunk.metadata.values()] if chunk else []
    return " | ".join(value for value in values if isinstance(value, str))


def load(
    best: Sequence[Fused], rankings: Mapping[str, Ranking], filters: Filters
) -> dict[str, list[Chunk]]:
    """Each id's chunk from each store that returned it, with one request a store.

    An id is left out if one of its copies turns out to be gone or ineligible.
    """
    legs_by_store = defaultdict(list)
    for name, ranking in rankings.items():
        legs_by_store[id(ranking.store or ranking)].append(name)
    copies: dict[str, list[Chunk]] = {fused.id: [] for fused in best}
    failed = set()
    for names in legs_by_store.values():
        name, ranking = names[0], rankings[names[0]]
        wanted = [fused for fused in best if not fused.legs.keys().isdisjoint(names)]
        try:
            if ranking.store:
                chunks = ranking.store.fetch([fused.id for fused in wanted])
            else:
                chunks = ranking.load([fused.legs[name]["rank"] - 1 for fused in wanted])
        except Exception as error:
            raise leg_failure(dict.fromkeys(names, error)) from error
        for fused, chunk in zip(wanted, chunks, strict=True):
            if chunk and passes(filters[name], chunk.fields):
                copies[fused.id].append(chunk)
            else:
                failed.add(fused.id)
    return {id_: chunks for id_, chunks in copies.items() if id_ not in failed}


def fullest(copies: Sequence[Chunk]) -> Chunk:
    """The copy to return, chosen so that the order of the legs cannot matter."""
    best = copies[0]
    if len(copies) == 1:
        return best
    if any(copy.text != best.text or copy.metadata != best.metadata for copy in copies[1:]):
        best = min(copies, key=_fullest_first)
    node = next((copy.node for copy in (best, *copies) if copy.node is not None), None)
    return Chunk(best.id, best.text, best.metadata, node)


def _fullest_first(chunk: Chunk) -> tuple[int, str, int, list[str]]:
    entries = sorted(map(repr, chunk.metadata.items()))
    return -len(chunk.text), chunk.text, -len(entries), entries
