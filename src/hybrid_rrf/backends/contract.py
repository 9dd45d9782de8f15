"""Tests that hold any backend to the protocol. Subclass `BackendContract` in a pytest module."""

from collections.abc import Sequence
from typing import Any
from uuid import UUID

import numpy as np
import pytest

from hybrid_rrf.backends.protocol import Backend, TextSearch, Watched
from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.filters.syntax import parse_filter
from hybrid_rrf.filters.tree import passes
from hybrid_rrf.utils.arrays import unit

DIMENSION = 32
_VECTORS = unit(np.random.default_rng(0).normal(size=(121, DIMENSION)).astype(np.float32))
QUERY = _VECTORS[-1]
CHUNKS = [
    Chunk(
        str(UUID(int=n, version=5)),
        f"Text number {n}",
        {"team": ["red", "o'blue", 'a "b"\\'][n % 3], "n": n},
        vector=_VECTORS[n],
    )
    for n in range(120)
]
_FILTERS: list[Any] = [
    None,
    {"team": "o'blue"},
    {"team": {"$in": ['a "b"\\', "green"]}},
    {"team": {"$ne": "red"}, "n": {"$gte": 99.5}},
    {"$or": [{"n": {"$lt": 3}}, {"$not": {"team": {"$gt": "b"}}}]},
    {"absent": {"$nin": ["x"]}},
    {"absent": "x"},
]
_QUERIES = [
    "Which text has number 17 in it?",
    '"17 text"',
    "!text & (17 :* \\'",
    "NOT 17 AND -text\0",
]


class BackendContract:
    """Define a `backend` fixture: your backend over a store that holds just `CHUNKS`."""

    def test_scan_gives_every_chunk_once(self, backend: Backend) -> None:
        assert sorted(backend.scan(), key=lambda chunk: chunk.metadata["n"]) == CHUNKS

    def test_get_skips_ids_that_are_not_there(self, backend: Backend) -> None:
        wanted = [str(CHUNKS[7].id), str(UUID(int=999, version=5)), "it's not a UUID", "7"]
        [found] = backend.get(wanted, vectors=True)
        assert found == CHUNKS[7]
        assert np.allclose(found.vector, CHUNKS[7].vector, atol=1e-5)
        assert not list(backend.get([]))

    @pytest.mark.parametrize("count", [1, 50, 500])
    def test_nearest_reaches_the_count_with_scores(self, backend: Backend, count: int) -> None:
        ranking = backend.nearest(QUERY, count, None)
        assert list(ranking.chunks()) == _by_distance(CHUNKS)[:count]
        assert ranking.score_kind == backend.metric.name
        rows = np.array([chunk.vector for chunk in _by_distance(CHUNKS)[:count]])
        assert ranking.scores == pytest.approx(backend.metric.scores(rows, QUERY), abs=1e-3)

    def test_nearest_among_some_ids(self, backend: Backend) -> None:
        ranking = backend.nearest_among(QUERY, 5, ["gone", *(str(c.id) for c in CHUNKS[:20])])
        assert list(ranking.chunks()) == _by_distance(CHUNKS[:20])[:5]

    @pytest.mark.parametrize("source", _FILTERS, ids=str)
    def test_a_filter_never_drops_an_eligible_chunk(self, backend: Backend, source: Any) -> None:
        where = parse_filter(source)
        eligible = {chunk.id for chunk in CHUNKS if passes(where, chunk.fields)}
        rankings = [backend.nearest(QUERY, len(CHUNKS), where)]
        if isinstance(backend, TextSearch) and backend.has_text_index():
            rankings.append(backend.matching("text", len(CHUNKS), where))
        for ranking in rankings:
            assert eligible <= set(ranking.ids)
            assert len(eligible) == len(ranking.ids) or not ranking.filtered
        assert eligible <= {chunk.id for chunk in backend.scan(where)}

    @pytest.mark.parametrize("query", _QUERIES)
    def test_any_word_matches_and_the_rare_one_leads(self, backend: Backend, query: str) -> None:
        if isinstance(backend, TextSearch) and backend.has_text_index():
            best, *others = backend.matching(query, 50, None).chunks()
            assert (best, len(others)) == (CHUNKS[17], 49)

    def test_reading_is_not_taken_for_a_write(self, backend: Backend) -> None:
        if not isinstance(backend, Watched):
            return
        before = backend.version(), backend.stamps()
        backend.nearest(QUERY, 5, None)
        assert (backend.version(), backend.stamps()) == before
        assert before[1] is None or set(before[1]) == {chunk.id for chunk in CHUNKS}


def _by_distance(chunks: Sequence[Chunk]) -> list[Chunk]:
    return sorted(chunks, key=lambda chunk: -float(chunk.vector @ QUERY))
