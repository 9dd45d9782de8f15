"""Searches by vector and by words on any backend, however little of the filter it can apply."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from hybrid_rrf.backends.protocol import AtHand, Backend, TextSearch
from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.core.fusion import fuse_lists, holds_one_word
from hybrid_rrf.core.legs import Fetch, Ranking, Remote, Request, VectorStoreLeg, widen
from hybrid_rrf.core.pairing import twins_among
from hybrid_rrf.core.settings import DEFAULT_C
from hybrid_rrf.filters.tree import NOTHING, Filter
from hybrid_rrf.lexical.analysis import DEFINES, Analyzer
from hybrid_rrf.lexical.bm25 import exact_first, raised
from hybrid_rrf.utils.arrays import Array, unit
from hybrid_rrf.utils.introspection import kept, recent

_DEPTHS, _PROBED_IDS = (1, 4, 16), 8
_MOST_SIFTED = 10_000
_MAY_MISS = (
    f"the store cannot apply all of this filter, so only its best {_MOST_SIFTED:,} matches were "
    "checked, and eligible chunks may be missing."
)
_ANALYZER = Analyzer()  # for codes and phrases, which no language stems


class Diversity(NamedTuple):
    """The settings of maximal marginal relevance (MMR)."""

    candidates: int  # how many of the nearest chunks it chooses among
    relevance: float  # the weight of nearness to the query; the rest is for being unlike others


class Answers(Remote):
    """The chunks of one query's hits: as they came with a search, or else fetched by id."""

    def __init__(self, backend: Backend) -> None:
        super().__init__(self._fetch)
        self._backend, self._sources = backend, dict[str, Fetch]()

    def taken(self, ranking: Ranking) -> Ranking:
        """The same hits, all of them eligible, with this as their source."""
        if ranking.hits:
            self._fetched |= zip(ranking.ids, ranking.hits, strict=True)
        elif isinstance(ranking.source, AtHand):
            self._sources |= dict.fromkeys(ranking.ids, ranking.source)
        return replace(ranking, hits=(), source=self, filtered=True, made_up_ids=False)

    def _fetch(self, ids: Sequence[str]) -> Iterable[Chunk]:
        for source in set(map(self._sources.get, ids)):
            wanted = [id_ for id_ in ids if self._sources.get(id_) is source]
            yield from filter(None, (source or self._backend.get)(wanted))


def ranking_by_id(
    backend: Backend, ids: Iterable[str], scores: Iterable[float], **more: Any
) -> Ranking:
    """`Backend.ranking`, for hits whose chunks are fetched only if they are needed."""
    return Ranking.by_score(ids, scores, backend.metric.name, source=Remote(backend.get), **more)


def nearest_eligible(
    backend: Backend, vector: Array, depth: int, where: Filter | None, mmr: Diversity | None = None
) -> Ranking:
    """At least `depth` hits if that many pass, and none that does not."""
    depth = max(depth, mmr.candidates) if mmr else depth
    ranking = Ranking.of([], []) if where == NOTHING else _search(backend, vector, depth, where)
    ranking = _diversified(backend, vector, ranking, mmr) if mmr else ranking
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


def _diversified(backend: Backend, vector: Array, nearest: Ranking, mmr: Diversity) -> Ranking:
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
    same_text = with_texts(store, {chunk.text for _, chunk in others}, whole.get, whole.scan)
    ids = dict.fromkeys(str(twin.id) for twin in same_text)
    twins = twins_among((chunk for _, chunk in others), backend.get(list(ids)))
    for at, chunk in others:
        verdicts[at] = chunk.id not in ids and id(chunk) in twins
    return verdicts


class ListedStoreLeg(VectorStoreLeg):
    """A leg over a store that can be read whole, so that a chunk is found by its text."""

    is_listed = True

    def with_texts(self, texts: Collection[str]) -> Iterable[Chunk]:
        return with_texts(self.store, texts, self.get, self.listing)


def with_texts(
    store: Any,
    texts: Collection[str],
    get: Callable[[Sequence[str]], Iterable[Chunk]],
    scan: Callable[[], Iterable[Chunk]],
) -> list[Chunk]:
    """The chunks that a store has now with these texts, by a table that a miss may renew."""

    def read_table() -> Mapping[int, list[str]]:
        ids = defaultdict(list)
        for chunk in scan():
            ids[hash(chunk.text)].append(str(chunk.id))
        return ids

    def listed_in(table: Mapping[int, list[str]]) -> list[Chunk]:
        ids = [id_ for text in texts for id_ in table.get(hash(text), ())]
        return [chunk for chunk in get(ids) if chunk.text in texts] if ids else []

    table = kept(store, "ids by text") or {}
    found = listed_in(table)
    if len({chunk.text for chunk in found}) < len(texts):
        renewed = recent(store, "ids by text", read_table)
        found = found if renewed is table else listed_in(renewed)
    return found


def best_matches(backend: TextSearch, request: Request) -> Ranking:
    """The database's best eligible chunks, with those that hold a code or phrase exactly first."""

    def search(terms: Sequence[str], request: Request) -> Ranking:
        ranking = _matching(backend, request)
        if names := {term for term in terms if term[0] == DEFINES}:
            defined = (_ANALYZER.definitions(c.text) if c else () for c in ranking.chunks())
            ranking = raised(ranking, [not names.isdisjoint(its) for its in defined])
        for best in filter(None, ranking.chunks(1)):
            ranking.one_word = holds_one_word(terms, _ANALYZER.terms(best.text))
        return ranking

    if request.filter == NOTHING or not request.query.strip():
        return Ranking.of([], [])
    return exact_first(search, _ANALYZER, request, indexes_codes=False)


def as_set_up(backend: Any, vector: Callable[[], Array], request: Request) -> Ranking:
    """What a sparse or hybrid store's own retriever stands for, but to the full depth."""
    ranking = words = best_matches(backend, request)
    if backend.mode == "hybrid":
        nearest = nearest_eligible(backend, vector(), request.depth, request.filter)
        answers, lists = Answers(backend), {"words": words, "vectors": nearest}
        lists = {name: answers.taken(listed) for name, listed in lists.items()}
        scores = fuse_lists(lists, dict.fromkeys(lists, 1), DEFAULT_C).scores
        ranking = Ranking.by_score(scores, scores.values(), "fused", source=answers)
    return replace(ranking, notes=words.notes, filtered=True, made_up_ids=backend.makes_ids)


def _matching(backend: TextSearch, request: Request) -> Ranking:
    where = request.filter
    ranking = backend.matching(request.query, request.depth, where)
    if where is None or ranking.filtered:
        return ranking

    def fetch(count: int) -> Ranking:
        return ranking if count == request.depth else backend.matching(request.query, count, where)

    ranking = widen(fetch, request, _MOST_SIFTED) if len(ranking.ids) >= request.depth else ranking
    kept = ranking.passing(where)
    is_cut = len(kept.ids) < request.depth and len(ranking.ids) >= _MOST_SIFTED
    return replace(kept, notes=[_MAY_MISS]) if is_cut else kept
