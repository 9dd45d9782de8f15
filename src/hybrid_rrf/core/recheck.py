"""The store is the record: where a BM25 leg is a copy of it, the store's chunks are served."""

import random
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.core.identity import is_random
from hybrid_rrf.core.legs import Ask, Hits, Leg, Ranking, Request, VectorStoreLeg
from hybrid_rrf.core.pairing import agree, twins_among
from hybrid_rrf.errors import FilterError
from hybrid_rrf.filters.tree import NOTHING, keys_of, passes
from hybrid_rrf.utils.introspection import memo

OwnKeys = Mapping[VectorStoreLeg, set[str]]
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
        """One of the chunks."""
        raise NotImplementedError

    def search(self, request: Request) -> Ranking:
        ranking = self.rank(request)
        return request.recheck(self, self.rank, request, ranking) if request.recheck else ranking

    def scan(self, names: Sequence[str] | None) -> Iterable[Chunk]:
        return map(self.chunk_at, range(self.statistics()[1]))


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
        copied = {
            store: known["own keys"] for store, known in verdicts.items() if known.get("copy")
        }
        if not copied or any(self.answers.get(store, ()) is None for store in copied):
            return replace(ranking, notes=[_UNCHECKED]) if copied else ranking
        where, count, notes = request.filter, request.depth, list[str]()
        current = partial(self._current, copied, notes)
        read = {key.split(".")[0] for key in keys_of(where or NOTHING)}
        reads_own_keys = any(read & own_keys for own_keys in copied.values())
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
        twins = current(
            [chunk for chunk in copy.scan(None) if chunk.text in texts] if texts else []
        )
        out = [twin for twin in twins if twin and not passes(where, twin.fields)]
        ids = [*ranking.ids, *(twin.id or "" for twin in out)]
        scores = ranking.scores and [*ranking.scores, *(0 for _ in out)]
        checked = replace(ranking, source=None, filtered=False, notes=notes)
        return replace(checked, ids=ids, scores=scores, hits=[*hits, *out])

    def _current(self, copied: OwnKeys, notes: list[str], chunks: Hits) -> list[Chunk | None]:
        """Each chunk as the first store that holds it has it now, or None."""
        current, wanted = {}, [chunk for chunk in chunks if chunk]
        for store, own_keys in copied.items():
            for old, new in self._look_up(store, [c for c in wanted if id(c) not in current]):
                own = {key: old.metadata[key] for key in own_keys & old.metadata.keys()}
                node = new.node or (old.node if agree(old, new) else None)
                current[id(old)] = Chunk(old.id, new.text, own | new.metadata, node)
        for old in wanted:
            if not ((now := current.get(id(old))) and agree(old, now) and _keys(old) <= _keys(now)):
                notes[:] = [STALE]
        return [current.get(id(chunk)) for chunk in chunks]

    def _look_up(self, store: VectorStoreLeg, chunks: list[Chunk]) -> list[tuple[Chunk, Chunk]]:
        """The chunks that a store holds, each with its own: by id, or else by text and metadata."""
        by_id, ids = {}, list({chunk.id for chunk in chunks if chunk.id})
        with suppress(NotImplementedError):
            by_id = {stored.id: stored for stored in store.get(ids)} if ids else {}
        # An id that was drawn at random says nothing, if the chunks were split twice.
        unnamed = [
            chunk
            for chunk in chunks
            if chunk.id not in by_id
            if not chunk.id or self.always or (store.is_listed and is_random(chunk.id))
        ]
        found = twins_among(unnamed, self._answered(store) if unnamed else [])
        if rest := [chunk for chunk in unnamed if id(chunk) not in found]:
            found |= twins_among(rest, store.with_texts({chunk.text for chunk in rest}))
        return [(c, new) for c in chunks if (new := by_id.get(c.id) or found.get(id(c)))]

    def _verdict(self, copy: BM25Leg, store: VectorStoreLeg) -> Any:
        """Whether it is a copy, which it stays however it drifts, and the keys that only it has."""
        (owner, size), started = copy.statistics(), time.monotonic()
        known = memo(owner, store.store).setdefault(str(self.always), {}) if size else {}
        is_due = size and not known.get("copy") and started >= known.get("look at", 0)
        if not is_due or self.answers.get(store, ()) is None:
            return known
        rows = random.Random(0).sample(range(size), min(size, _SAMPLE))
        sample, held = list(map(copy.chunk_at, rows)), []
        if not (store.is_listed or sample[0].id):
            del sample[_SEARCHED_SAMPLE:]  # each costs a search
        try:
            held = [new for old, new in self._look_up(store, sample) if old.text == new.text]
        except Exception as error:  # many stores refuse ids of another form
            if isinstance(error, OSError) or not sample[0].id:
                raise
        if 0 < len(held) < _SHARE_OF_A_COPY * len(sample) and not self.always:
            raise FilterError(
                f"Of {len(sample)} chunks of the BM25 retriever, {len(held)} are in a store beside "
                "it, so it may be a copy that still holds deleted chunks. If it is a copy, pass "
                'recheck="always" or build it again. If it is another corpus, pass recheck=False.'
            )
        # Users strip values that their store refuses, such as lists, before they write to it.
        entries = (entry for c in (copy.scan(None) if held else ()) for entry in c.metadata.items())
        refused = {key for key, value in entries if not isinstance(value, str | int | float | None)}
        known["own keys"] = refused.difference(*(chunk.metadata for chunk in held))
        known["look at"] = started + max(_LEAST_PAUSE, _PATIENCE * (time.monotonic() - started))
        known["copy"] = self.always or bool(held)
        return known

    def _answered(self, *stores: Leg) -> list[Chunk]:
        answers = filter(None, map(self.answers.get, stores))
        return [chunk for answer in answers for chunk in answer.chunks() if chunk]


def _keys(chunk: Chunk) -> set[str]:
    """The keys that have a value. Stores drop the others."""
    return {key for key, value in chunk.metadata.items() if str(value) not in ("None", "nan")}
