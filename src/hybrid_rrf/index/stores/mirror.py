"""A vector database as an index's store: it stays the record and the semantic leg.

BM25 runs on a mirror of it in memory.
"""

import json
import math
import time
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from hybrid_rrf.backends.protocol import Backend
from hybrid_rrf.backends.registry import watcher, writer
from hybrid_rrf.backends.search import Known, nearest_eligible, nearest_known
from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.core.concurrency import ForkSafeLock, start
from hybrid_rrf.core.legs import Ranking, Remote, Request
from hybrid_rrf.core.nodes import node_fields
from hybrid_rrf.core.settings import expect, is_number
from hybrid_rrf.errors import StoreError
from hybrid_rrf.filters.tree import NOTHING, passes, typed
from hybrid_rrf.index.protocol import Ids, IndexSettings, Replacing, Store, Where
from hybrid_rrf.index.stores.memory.snapshot import Snapshot
from hybrid_rrf.index.stores.memory.store import MemoryStore
from hybrid_rrf.utils.arrays import Array, check_dimension

# By default the mirror may be 5 s old, or 20 times the time that catching up takes.
_LEAST_STALENESS, _STALENESS_PER_READ = 5.0, 20
_QUICK_READ = 0.05  # seconds; a query does not mind waiting this long to see a new write


class MirrorStore(Store):
    """Keeps a lexical mirror of the database no older than `max_staleness` seconds."""

    def __init__(self, backend: Backend, max_staleness: float | None) -> None:
        is_time = max_staleness in (None, math.inf) or is_number(max_staleness)
        is_valid = is_time and (max_staleness or 0) >= 0
        expect("max_staleness", max_staleness, "a number of seconds", is_valid)
        self.backend, self._max_staleness = backend, max_staleness
        self._watched, self.as_stored = watcher(backend), backend.as_stored
        self._mirror = MemoryStore()
        self._lock = ForkSafeLock()  # a read of the database must not undo a write of ours
        self._read_at = -math.inf
        self._read_seconds = self._reading_since = 0.0
        self._version: Hashable = None
        self._stamps: Mapping[str, Hashable] | None = None

    def open(self, settings: IndexSettings) -> None:
        self._mirror.open(settings)
        self.refresh()

    def view(self) -> "MirrorView":
        now, limit = time.monotonic(), self._max_staleness
        if limit is None:
            limit = max(_LEAST_STALENESS, _STALENESS_PER_READ * self._read_seconds)
            tells_quickly = self._version is not None and self._read_seconds < _QUICK_READ
            if tells_quickly and self._watched.version() != self._version:
                limit = 0
        nearly_due = max(limit / 2, limit - 3 * self._read_seconds)
        if now - self._read_at >= limit:
            self._catch_up(now - limit)
        elif now - max(self._read_at, self._reading_since) > nearly_due:
            # Under steady traffic no query waits. If this read fails, one that is due will raise.
            self._reading_since = now
            start(partial(self._catch_up, now))
        return MirrorView(self.backend, self._mirror.view())

    def find(self, ids: Ids = None, where: Where = None, vectors: bool = False) -> Iterator[Chunk]:
        if where == NOTHING:
            return iter(())
        backend = self.backend
        chunks = backend.scan(where, vectors) if ids is None else backend.get(ids, vectors)
        return (chunk for chunk in chunks if passes(where, chunk.fields))

    def write(self, chunks: list[Chunk], replacing: Replacing | None) -> None:
        if chunks and chunks[0].vector is None:
            raise StoreError("The store needs a vector for every chunk. Pass embedding= to write.")
        with self._lock:
            any_id = _ids(islice(self._mirror.find(), 1))
            for stored, chunk in zip(self.backend.get(any_id, vectors=True), chunks, strict=False):
                check_dimension(chunk.vector, len(stored.vector), chunk.id)
            written = _ids(chunks)
            old = set(replacing() if replacing else ()).difference(written)
            writer(self.backend).upsert(chunks)  # first, so that a failure loses nothing
            writer(self.backend).delete(list(old))
            self._copy([*written, *old])

    def delete(self, ids: Ids, where: Where) -> int:
        with self._lock:
            found = _ids(self.find(ids, where))
            writer(self.backend).delete(found)
            self._mirror.delete(found, None)
        return len(found)

    def count(self) -> int:
        self.refresh()
        return self._mirror.count()

    def refresh(self) -> None:
        self._catch_up(math.inf)

    def _catch_up(self, moment: float) -> None:
        """Take in the database's state, unless another thread has done so since a moment."""
        with self._lock:
            if self._read_at >= moment:
                return
            started, version = time.monotonic(), self._watched.version()
            if version is None or version != self._version:
                stamps, known = self._watched.stamps(), self._stamps
                if stamps is None or known is None:
                    self._read_all()
                else:
                    self._copy(list({id_ for id_, _ in stamps.items() ^ known.items()}))
                self._version, self._stamps = version, stamps
            self._read_at, self._read_seconds = started, time.monotonic() - started

    def _read_all(self) -> None:
        chunks = {chunk.id: _mirrored(chunk) for chunk in self.backend.scan()}
        # Pages shift when others delete, so an id that was not seen is asked for by name.
        unseen = set(self._mirror.view().ids()).difference(chunks)
        self._mirror.write(list(chunks.values()), None)
        self._copy(list(unseen))

    def _copy(self, ids: Sequence[str]) -> None:
        chunks = list(map(_mirrored, self.backend.get(ids)))
        self._mirror.delete(list(set(ids).difference(_ids(chunks))), None)
        self._mirror.write(chunks, None)


class MirrorView(Remote):
    """Ranks by the mirror or by the database, and always takes chunks from the database."""

    def __init__(self, backend: Backend, mirror: Snapshot) -> None:
        super().__init__(backend.get)
        self._backend, self._mirror = backend, mirror

    def lexical(self, request: Request) -> Ranking:
        return self._from_database(self._mirror.lexical(request))

    def semantic(self, vector: Array, request: Request) -> Ranking:
        where, mirror, ranking = request.filter, self._mirror, None
        if where and self._backend.filters_slowly and (mask := mirror.mask(where)):

            def verdict(id_: str) -> bool | None:
                return None if (row := mirror.row_of(id_)) is None else bool(mask.flags[row])

            known = Known(mirror.count, mask.count, verdict, partial(mirror.ids, None, where))
            ranking = nearest_known(self._backend, vector, request.depth, where, known)
        ranking = ranking or nearest_eligible(self._backend, vector, request.depth, where)
        return self._from_database(ranking)

    def _from_database(self, ranking: Ranking) -> Ranking:
        """The same hits, with their chunks as the database has them now."""
        return replace(ranking, hits=(), source=self, filtered=True, made_up_ids=False)


def _mirrored(chunk: Chunk) -> Chunk:
    """A chunk in JSON's types, which a store in memory need not keep to."""
    metadata = json.loads(json.dumps(chunk.metadata, default=_as_json, skipkeys=True))
    return Chunk(chunk.id, chunk.text, metadata, node_fields(chunk.node))


def _as_json(value: Any) -> Any:
    kind, plain = typed(value)
    return list(value) if kind == "list" else str(value) if kind == "other" else plain


def _ids(chunks: Iterable[Chunk]) -> list[str]:
    return [str(chunk.id) for chunk in chunks]
