"""The store is the record: where a BM25 leg is a copy of it, the store's chunks are served."""

import random
import time
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.core.identity import is_random
from hybrid_rrf.core.legs import Ask, Hits, Leg, Ranking, Request, VectorStoreLeg
from hybrid_rrf.core.pairing import agree, twins_among
from hybrid_rrf.errors import FilterError
from hybrid_rrf.filters.tree import NOTHING, keys_of, passes
from hybrid_rrf.utils.introspection import memo

_SAMPLE, _SEARCHED_SAMPLE, _SHARE_OF_A_COPY = 64, 16, 3 / 4
# A store may be filled after the retriever is made. Looking again takes a small share of the time.
_LEAST_PAUSE, _PATIENCE = 30, 100
STALE = "its copy of the store is out of date, so its hits were corrected. Build it again."
_UNCHECKED = "its hits could not be checked against the store, which did not answer."


class BM25Leg(Leg):
    """A user's BM25 retriever. It holds its chunks in memory, and so may be a stale copy."""

    def __init__(self, retriever: Any) -> None:
        self.retriever = retriever

    def rank(self, request: Request) -> Ranking:
        """The best eligible chunks, as this retriever holds them."""
        raise NotImplementedError

    def statistics(self) -> tuple[object, int]:
        """What stands for these chunks, however often the retriever is copied, and their number."""
        raise NotImplementedError

    def chunk_at(self, row: int) -> Chunk:
        raise NotImplementedError

    def search(self, request: Request) -> Ranking:
        ranking = self.rank(request)
        return request.recheck(self, self.rank, request, ranking) if request.recheck else ranking

    def scan(self, names: Sequence[str] | None) -> Iterable[Chunk]:
        return map(self.chunk_at, range(self.statistics()[1]))


class _Verdict(NamedTuple):
    """What a sample of a BM25 leg's chunks showed about a store. A copy stays one for good."""

    is_copy: bool = False
    by_text: bool = False  # whether the store knows the chunks by other ids
    own_keys: Set[str] = frozenset()  # those whose values the store was never given
    until: float = 0


Verdicts = Mapping[VectorStoreLeg, _Verdict]
Pairs = list[tuple[Chunk, Chunk]]


@dataclass
class Recheck:
    """Reads a BM25 leg's hits from those of the stores beside it that it copies, in one search."""

    stores: Sequence[VectorStoreLeg]
    always: bool  # whether the user has said that it copies them
    # What each store's own leg found, which needs no looking up. None if that leg failed.
    answers: dict[Leg, Ranking | None] = field(default_factory=dict)

    def __call__(
        self, copy: BM25Leg, ask: Ask, request: Request, ranking: Ranking, at_once: bool = True
    ) -> Ranking:
        """Each hit as it is now, or None. Unless `at_once`, only returned hits are looked up."""
        verdicts = {store: self._verdict(copy, store) for store in self.stores}
        copied = {store: known for store, known in verdicts.items() if known.is_copy}
        if not copied or any(self.answers.get(store, ()) is None for store in copied):
            return replace(ranking, notes=[_UNCHECKED]) if copied else ranking
        where, count, notes = request.filter, request.depth, list[str]()
        current = partial(self._current, copied, notes)
        read = {key.split(".")[0] for key in keys_of(where or NOTHING)}
        reads_own_keys = any(read & known.own_keys for known in copied.values())
        if not (at_once or reads_own_keys):
            return replace(ranking, notes=notes, current=current)
        while True:
            hits = current(ranking.chunks())
            lost = sum(not (hit and passes(where, hit.fields)) for hit in hits)
            if len(hits) < count or len(hits) - lost >= request.depth:
                break
            ranking = ask(replace(request, depth=(count := count + 2 * lost)))
        # A store cannot judge a key that it lacks. As a hit here, its chunk is out on every leg.
        texts = {hit.text for hit in self._answered(*copied)} if reads_own_keys else ()
        twins = current([c for c in copy.scan(None) if c.text in texts] if texts else [])
        out = [twin for twin in twins if twin and not passes(where, twin.fields)]
        ids = [*ranking.ids, *(twin.id or "" for twin in out)]
        scores = ranking.scores and [*ranking.scores, *(0 for _ in out)]
        checked = replace(ranking, source=None, filtered=False, notes=notes)
        return replace(checked, ids=ids, scores=scores, hits=[*hits, *out])

    def needs_searches(self, rankings: Iterable[Ranking]) -> bool:
        """Whether each hit that is looked up may cost a search, so that few should be."""
        unnamed = self.always or not all(all(ranking.ids) for ranking in rankings)
        return unnamed and not all(store.is_listed for store in self.stores)

    def _current(self, copied: Verdicts, notes: list[str], chunks: Hits) -> Hits:
        """Each chunk as the first store that holds it has it now, or None."""
        current, wanted = {}, [chunk for chunk in chunks if chunk]
        for store, known in copied.items():
            rest = [chunk for chunk in wanted if id(chunk) not in current]
            for old, new in self._look_up(store, rest, known.by_text):
                own = {key: old.metadata[key] for key in known.own_keys & _complex_keys(old)}
                node = new.node or (old.node if agree(old, new) else None)
                current[id(old)] = Chunk(old.id, new.text, own | new.metadata, node)
        for old in wanted:
            if not ((now := current.get(id(old))) and agree(old, now) and _keys(old) <= _keys(now)):
                notes[:] = [STALE]
        return [current.get(id(chunk)) for chunk in chunks]

    def _look_up(self, store: VectorStoreLeg, chunks: list[Chunk], by_text: bool) -> Pairs:
        """The chunks that a store holds, each with the store's own: by id, or else by text."""
        ids = [] if by_text else list({chunk.id for chunk in chunks if chunk.id})
        by_id = {stored.id: stored for stored in store.get(ids)} if ids else {}
        unnamed = [chunk for chunk in chunks if by_text or not chunk.id]
        found = twins_among(unnamed, self._answered(store) if unnamed else [])
        if rest := [chunk for chunk in unnamed if id(chunk) not in found]:
            stored = list(store.with_texts({chunk.text for chunk in rest}))
            found |= twins_among(rest, stored)
            # One whose metadata has changed will do, unless it is another chunk's twin.
            taken = {twin.id for twin in found.values()}
            spare = {chunk.text: chunk for chunk in stored if chunk.id not in taken}
            found = {id(chunk): spare[chunk.text] for chunk in rest if chunk.text in spare} | found
        return [(c, new) for c in chunks if (new := by_id.get(c.id) or found.get(id(c)))]

    def _verdict(self, copy: BM25Leg, store: VectorStoreLeg) -> _Verdict:
        (owner, size), started = copy.statistics(), time.monotonic()
        verdicts = memo(owner, store.store) if size else {}
        known: _Verdict = verdicts.get(str(self.always), _Verdict())
        if known.is_copy or started < known.until or not size or not self.answers.get(store, True):
            return known
        sample = list(map(copy.chunk_at, random.Random(0).sample(range(size), min(size, _SAMPLE))))
        if not (store.is_listed or (sample[0].id and not self.always)):
            del sample[_SEARCHED_SAMPLE:]  # each costs a search
        try:
            held = self._look_up(store, sample, False)
        except Exception as error:  # many stores cannot look up ids, or not ids of this form
            if isinstance(error, OSError) or not sample[0].id:
                raise
            held = []
        # Ids say nothing if either side drew its own at random.
        first = [*islice(store.listing(), 1), sample[0]] if store.is_listed and not held else []
        by_text = not held and (self.always or any(is_random(chunk.id or "") for chunk in first))
        held = self._look_up(store, sample, True) if by_text else held
        if 0 < len(held) < _SHARE_OF_A_COPY * len(sample) and not self.always:
            raise FilterError(
                f"Of {len(sample)} chunks of the BM25 retriever, {len(held)} are in a store beside "
                "it, so it may be a copy that still holds deleted chunks. If it is a copy, pass "
                'recheck="always" or build it again. If it is another corpus, pass recheck=False.'
            )
        # Users strip values that their store refuses, such as lists, before they write to it.
        examples = {key: c for c in (copy.scan(None) if held else ()) for key in _complex_keys(c)}
        seen = held + self._look_up(store, list(examples.values()), by_text)
        own_keys = set(examples).difference(*(_complex_keys(stored) for _, stored in seen))
        pause = max(_LEAST_PAUSE, _PATIENCE * (time.monotonic() - started))
        until = 0 if store.is_listed and not first[1:] else started + pause  # empty, so far
        verdict = _Verdict(self.always or bool(held), by_text, own_keys, until)
        verdicts[str(self.always)] = verdict
        return verdict

    def _answered(self, *stores: Leg) -> list[Chunk]:
        answers = filter(None, map(self.answers.get, stores))
        return [chunk for answer in answers for chunk in answer.chunks() if chunk]


def _complex_keys(chunk: Chunk) -> set[str]:
    return {key for key, v in chunk.metadata.items() if not isinstance(v, str | int | float | None)}


def _keys(chunk: Chunk) -> set[str]:
    """The keys that have a value. Stores drop the others."""
    return {key for key, value in chunk.metadata.items() if str(value) not in ("None", "nan")}
