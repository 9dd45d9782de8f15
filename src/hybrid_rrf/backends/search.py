"""Searches that work on any backend, however little of the filter it can apply."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hybrid_rrf.backends.protocol import Backend
from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.core.legs import Ranking
from hybrid_rrf.core.pairing import agree
from hybrid_rrf.filters.tree import NOTHING, Filter
from hybrid_rrf.utils.arrays import Array, unit
from hybrid_rrf.utils.introspection import recent

_DEPTHS, _PROBED_IDS = (1, 4, 16), 8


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


class Diversity(NamedTuple):
    """The settings of maximal marginal relevance (MMR)."""

    candidates: int  # how many of the nearest chunks it chooses among
    relevance: float  # the weight of nearness to the query; the rest is for being unlike others


def diversified(backend: Backend, vector: Array, nearest: Ranking, mmr: Diversity) -> Ranking:
    """The candidates in MMR's order, and then the other hits. Such an order has no scores."""
    vectors = {c.id: c.vector for c in backend.get(nearest.ids[: mmr.candidates], vectors=True)}
    candidates = [at for at, id_ in enumerate(nearest.ids[: mmr.candidates]) if id_ in vectors]
    rows = unit(np.reshape([vectors[nearest.ids[at]] for at in candidates], (-1, len(vector))))
    relevance, likeness, order = rows @ unit(vector), np.full(len(rows), -1.0), list[int]()
    for _ in candidates:
        gains = mmr.relevance * relevance - (1 - mmr.relevance) * likeness if order else +relevance
        gains[order] = -np.inf
        order.append(int(gains.argmax()))
        likeness = np.maximum(likeness, rows @ rows[order[-1]])
    positions = [*(candidates[at] for at in order), *range(mmr.candidates, len(nearest.ids))]
    return replace(nearest.keep(positions), scores=None, score_kind=None)


def admitted(store: Any, backend: Backend, chunks: Sequence[Chunk]) -> list[bool]:
    """Which of another leg's hits a store holds and passes under the backend's `arguments`."""
    passing = {chunk.id for chunk in backend.get([c.id for c in chunks if c.id])}
    verdicts = [chunk.id in passing for chunk in chunks]
    others = [(at, chunk) for at, chunk in enumerate(chunks) if not verdicts[at]]
    whole, probed = backend.restricted({}), [chunk.id or "" for _, chunk in others[:_PROBED_IDS]]
    if all(probed) and len(list(whole.get(probed))) == len(set(probed)):
        return verdicts  # the store knows these hits, and turned them down

    # The store has ids of its own for the chunks, so they are found by their text.
    ids_by_text = recent(store, "ids by text", partial(_ids_by_text, whole))
    twins = {at: ids_by_text.get(hash(chunk.text), []) for at, chunk in others}
    stored = {c.id: c for c in backend.get([id_ for ids in twins.values() for id_ in ids])}
    for at, chunk in others:
        verdicts[at] = chunk.id not in twins[at] and any(
            id_ in stored and agree(chunk, stored[id_]) for id_ in twins[at]
        )
    return verdicts


def _ids_by_text(backend: Backend) -> Mapping[int, list[str]]:
    ids = defaultdict(list)
    for chunk in backend.scan():
        ids[hash(chunk.text)].append(str(chunk.id))
    return ids
