"""The nearest eligible chunks of any backend, however little of the filter it can apply."""

from dataclasses import replace

from hybrid_rrf.backends.protocol import Backend
from hybrid_rrf.core.legs import Ranking
from hybrid_rrf.filters.tree import NOTHING, Filter
from hybrid_rrf.utils.arrays import Array

_DEPTHS = (1, 4, 16)


def nearest_eligible(backend: Backend, vector: Array, depth: int, where: Filter | None) -> Ranking:
    """At least `depth` hits if that many pass, and none that does not."""
    ranking = Ranking.of([], []) if where == NOTHING else _search(backend, vector, depth, where)
    return replace(ranking, filtered=True, made_up_ids=backend.makes_ids)


def _search(backend: Backend, vector: Array, depth: int, where: Filter | None) -> Ranking:
    if where is None:
        return backend.nearest(vector, depth, None)
    for times in _DEPTHS:
        ranking = backend.nearest(vector, times * depth, where)
        eligible = ranking if ranking.filtered else ranking.passing(where)
        if len(eligible.ids) >= depth or len(ranking.ids) < times * depth:
            return eligible
    # Few chunks pass, and the store cannot tell which: find them, and score them exactly.
    ids = [str(chunk.id) for chunk in backend.scan(where) if where.matches(chunk.fields)]
    return backend.nearest_among(vector, depth, ids)
