"""The store is the record: where a BM25 leg is a copy of it, the store's chunks are served."""

import random
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.core.legs import Leg, Ranking, Remote, VectorStoreLeg
from hybrid_rrf.core.pairing import agree
from hybrid_rrf.utils.introspection import memo

_SAMPLE, _SHARE_OF_A_COPY = 64, 3 / 4
_SECONDS_BETWEEN_LOOKS = 30  # a store may be filled after the retriever is made
_STALE = "its copy of the store is out of date, so its hits were corrected. Build it again."
_UNCHECKED = "its hits could not be checked against the store, which did not answer."


class BM25Leg(Leg):
    """A user's BM25 retriever. It holds its chunks in memory, and so may be a stale copy."""

    def __init__(self, retriever: Any) -> None:
        self.retriever = retriever

    def statistics(self) -> tuple[object, int]:
        """What stands for these chunks, however often the retriever is copied, and their number."""
        raise NotImplementedError

    def chunk_at(self, row: int) -> Chunk:
        """One of the chunks."""
        raise NotImplementedError

    def scan(self, names: Sequence[str] | None) -> Iterable[Chunk]:
        return map(self.chunk_at, range(self.statistics()[1]))


def copy_in(leg: Leg) -> BM25Leg | None:
    """The BM25 retriever whose hits a leg returns as they are, if there is just one."""
    while len(parts := leg.parts()) == 1 and not leg.alters_hits:
        leg = parts[0]
    return leg if isinstance(leg, BM25Leg) else None


def rechecked(ranking: Ranking, copy: BM25Leg, stores: Mapping[VectorStoreLeg, bool]) -> Ranking:
    """A BM25 leg's hits, from the store that it copies. `stores` says which of them answered."""
    for store, answered in stores.items():
        known = memo(copy.statistics()[0], store.store)
        if answered and not known.get("is copy") and time.monotonic() >= known.get("look at", 0):
            known["is copy"] = _is_copy(copy, store)
            known["look at"] = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        if known.get("is copy"):
            return _from_store(ranking, store) if answered else replace(ranking, notes=[_UNCHECKED])
    return ranking


def _from_store(ranking: Ranking, store: VectorStoreLeg) -> Ranking:
    notes: list[str] = []

    def current(ids: Sequence[str]) -> Iterator[Chunk]:
        stored = {chunk.id: chunk for chunk in store.get(ids)}
        positions = {id_: at for at, id_ in enumerate(ranking.ids)}
        copies = ranking.keep([positions[id_] for id_ in ids]).chunks()
        for id_, copied in zip(ids, copies, strict=True):
            chunk = stored.get(id_)
            if chunk and copied and agree(chunk, copied) and _keys(copied) <= _keys(chunk):
                yield replace(chunk, node=chunk.node or copied.node)
                continue
            notes[:] = [_STALE]
            if chunk:
                yield chunk

    source = Remote(current)
    if all(ranking.ids):
        return replace(ranking, hits=(), source=source, notes=notes)
    checked = iter(source([id_ for id_ in ranking.ids if id_]))
    hits = [next(checked) if hit and hit.id else hit for hit in ranking.hits]
    return replace(replace(ranking, hits=hits).passing(None), notes=notes, filtered=False)


def _keys(chunk: Chunk) -> set[str]:
    """The keys that have a value. Stores drop the others."""
    return {key for key, value in chunk.metadata.items() if str(value) not in ("None", "nan")}


def _is_copy(copy: BM25Leg, store: VectorStoreLeg) -> bool:
    size = copy.statistics()[1]
    sample = list(map(copy.chunk_at, random.Random(0).sample(range(size), min(size, _SAMPLE))))
    try:
        texts = {c.id: c.text for c in store.get([c.id for c in sample if c.id])}
    except OSError:  # the store is down, which settles nothing
        raise
    except Exception:  # many stores cannot look up ids, or not ids of this form
        return False
    return sum(texts.get(c.id) == c.text for c in sample) >= _SHARE_OF_A_COPY * len(sample)
