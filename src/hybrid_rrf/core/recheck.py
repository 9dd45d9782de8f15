"""The store is the record: where a BM25 leg is a copy of it, the store's chunks are served."""

import random
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from hybrid_rrf.core.capabilities import Copy, Record, offering
from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.core.legs import Leg, Ranking, Remote
from hybrid_rrf.core.pairing import agree
from hybrid_rrf.utils.introspection import memo

_SAMPLE, _SHARE_OF_A_COPY = 64, 3 / 4
_SECONDS_BETWEEN_LOOKS = 30  # a store may be filled after the retriever is made
_STALE = "its copy of the store is out of date, so its hits were corrected. Build it again."
_UNCHECKED = "its hits could not be checked against the store, which did not answer."


def rechecks(
    legs: Mapping[str, Leg], answers: Mapping[str, Ranking], failed: Collection[str]
) -> dict[str, Callable[[], Ranking]]:
    """For each leg that may be a copy of the one store beside it, how to check its answer."""
    records = {name: found for name, leg in legs.items() if (found := offering(leg, Record))}
    if len({id(record.store) for record in records.values()}) != 1:
        return {}
    name, record = next(iter(records.items()))
    return {
        leg: partial(_rechecked, ranking, copy, record, name not in failed)
        for leg, ranking in answers.items()
        if (copy := offering(legs[leg], Copy)) and any(ranking.ids)
    }


def _rechecked(ranking: Ranking, copy: Copy, record: Record, store_answers: bool) -> Ranking:
    known = memo(copy.statistics(), record.store)
    if store_answers and not known.get("is copy") and time.monotonic() >= known.get("look at", 0):
        known["is copy"] = _is_copy(copy, record)
        known["look at"] = time.monotonic() + _SECONDS_BETWEEN_LOOKS
    if not known.get("is copy"):
        return ranking
    if not store_answers:
        return replace(ranking, notes=[_UNCHECKED])
    notes: list[str] = []

    def current(ids: Sequence[str]) -> Iterator[Chunk]:
        stored = {chunk.id: chunk for chunk in record.look_up(ids)}
        positions = {id_: at for at, id_ in enumerate(ranking.ids)}
        for id_, copied in zip(ids, ranking.load([positions[id_] for id_ in ids]), strict=True):
            chunk = stored.get(id_)
            if chunk and copied and agree(chunk, copied) and _keys(copied) <= _keys(chunk):
                yield replace(chunk, node=chunk.node or copied.node)
                continue
            notes[:] = [_STALE]
            if chunk:
                yield chunk

    source = Remote(current)

    def load(positions: Sequence[int]) -> list[Chunk | None]:
        ids = [ranking.ids[at] for at in positions]
        checked = iter(source.fetch([id_ for id_ in ids if id_]))
        return [
            next(checked) if id_ else ranking.load([at])[0]
            for at, id_ in zip(positions, ids, strict=True)
        ]

    return replace(ranking, load=load, store=source, notes=notes)


def _keys(chunk: Chunk) -> set[str]:
    """The keys that have a value. Stores drop the others."""
    return {key for key, value in chunk.metadata.items() if str(value) not in ("None", "nan")}


def _is_copy(copy: Copy, record: Record) -> bool:
    size = copy.size()
    sample = list(map(copy.chunk_at, random.Random(0).sample(range(size), min(size, _SAMPLE))))
    try:
        texts = {c.id: c.text for c in record.look_up([c.id for c in sample if c.id])}
    except OSError:  # the store is down, which settles nothing
        raise
    except Exception:  # many stores cannot look up ids, or not ids of this form
        return False
    return sum(texts.get(c.id) == c.text for c in sample) >= _SHARE_OF_A_COPY * len(sample)
