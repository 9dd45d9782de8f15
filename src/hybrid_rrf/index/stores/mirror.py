"""A copy of a vector database's text, kept up with other programs' writes at the least cost."""

import json
import math
from collections.abc import Collection, Hashable, Iterable, Mapping
from functools import partial
from time import monotonic
from typing import Any

from hybrid_rrf.backends.protocol import Backend, Watched
from hybrid_rrf.backends.search import nearest_eligible
from hybrid_rrf.core.chunks import Chunk, node_fields
from hybrid_rrf.core.concurrency import ForkSafeLock, start
from hybrid_rrf.core.legs import Ranking
from hybrid_rrf.filters.tree import Filter, passes, typed
from hybrid_rrf.index.protocol import IndexSettings
from hybrid_rrf.index.stores.memory.store import MemoryStore
from hybrid_rrf.utils.arrays import Array

# By default the copy may be 5 s old, or 20 times the time that looking for changes takes.
_LEAST_STALENESS, _STALENESS_PER_READ = 5.0, 20
_LEAST_BETWEEN_READS = 300.0  # of all of a store whose stamps do not show edits
_QUICK = 0.05  # seconds; a query does not mind waiting this long to see a new write
_SMALL_STORE, _MOST_TO_SCORE, _OVERFETCH_SHARE = 2000, 1000, 0.1


class Mirror(MemoryStore):
    """Holds the chunks in a backend's `scope`, no older than `max_staleness` seconds."""

    def __init__(self, backend: Backend, max_staleness: float | None, settings: IndexSettings):
        super().__init__()
        self.backend, self._max_staleness = backend, max_staleness
        self._watched = backend if isinstance(backend, Watched) else None
        self._lock = ForkSafeLock()  # a read of the database must not undo a write of ours
        self._looked_at = self._read_at = self._looking_since = -math.inf
        self._look_seconds = self._read_seconds = 0.0
        self._version: Hashable = None
        self._stamps: Mapping[str, Hashable] | None = None
        self.open(settings)
        self.catch_up()

    def keep_up(self) -> None:
        """Catch up if that is due, or start to if it soon will be."""
        self.backend.check_copy()
        now, limit = monotonic(), self._max_staleness
        if limit is None:
            limit = max(_LEAST_STALENESS, _STALENESS_PER_READ * self._look_seconds)
            can_tell = self._version is not None and self.backend.shows_edits
            if self._watched and can_tell and self._look_seconds < _QUICK:
                limit = limit if self._watched.version() == self._version else 0
                self._look_seconds = max(self._look_seconds, monotonic() - now)
        nearly_due = max(limit / 2, limit - 3 * self._look_seconds)
        if now - self._looked_at >= limit:
            self.catch_up(now - limit)
        elif now - max(self._looked_at, self._looking_since) > nearly_due:
            # Under steady traffic no query waits. If this fails, a query that is due will raise.
            self._looking_since = now
            start(partial(self.catch_up, now))

    def catch_up(self, moment: float = math.inf) -> None:
        """Take in the database's state, unless another thread has done so since a moment."""
        with self._lock:
            if self._looked_at > moment:
                return
            self.backend.check_copy()
            started, watched, known = monotonic(), self._watched, self._stamps
            version = watched and watched.version()
            has_changed = version is None or version != self._version
            stamps = watched.stamps() if watched and has_changed else known
            seconds, misses_edits = monotonic() - started, not self.backend.shows_edits
            pause = max(_LEAST_BETWEEN_READS, _STALENESS_PER_READ * self._read_seconds)
            is_asked = self._max_staleness is not None or moment == math.inf
            is_due = misses_edits and (is_asked or started - self._read_at >= pause)
            if is_due or (has_changed and (stamps is None or known is None)):
                self._look_seconds = self._read_seconds  # so that queries do not wait meanwhile
                self._read_all()
            elif has_changed and stamps is not None and known is not None:
                self._copy({id_ for id_, _ in stamps.items() ^ known.items()})
            if has_changed or misses_edits:
                self._look_seconds = self._read_seconds if stamps is None else seconds
            self._version, self._stamps, self._looked_at = version, stamps, started

    def take(self, ids: Collection[str]) -> None:
        """Take in a write of our own."""
        with self._lock:
            self._copy(ids)

    def nearest(self, vector: Array, depth: int, where: Filter | None) -> Ranking:
        """The database's nearest eligible chunks."""
        ranking = self._sifted(vector, depth, where) if where else None
        ranking = ranking or nearest_eligible(self.backend, vector, depth, where)
        if not self.backend.shows_edits and None in map(self.view().row_of, ranking.ids):
            self._version = None  # a chunk is new, although the count may be the same
        return ranking

    def _sifted(self, vector: Array, depth: int, where: Filter) -> Ranking | None:
        """Spare a store that filters slowly its filter. None if that would not be cheaper."""
        held = self.view()
        mask = self.backend.filters_slowly and held.count > _SMALL_STORE and held.mask(where)
        # A copy of only some chunks cannot tell a new one from one that it leaves out.
        if not (mask and mask.count) or self.backend.scope:
            return None
        count = math.ceil(1.25 * depth * held.count / mask.count)
        if mask.count <= min(_MOST_TO_SCORE, count / 3):
            return self.backend.nearest_among(vector, depth, held.ids(None, where))
        while count <= _OVERFETCH_SHARE * held.count:
            ranking = self.backend.nearest(vector, count, None)
            rows = {id_: held.row_of(id_) for id_ in ranking.ids}
            new = set(ranking.those(rows[id_] is None for id_ in ranking.ids).passing(where).ids)
            kept = ranking.those(
                i in new if rows[i] is None else mask.flags[rows[i]] for i in ranking.ids
            )
            if len(kept.ids) >= depth:
                return kept
            count *= 2
        return None

    def _read_all(self) -> None:
        started = monotonic()
        # Pages shift when others delete, so an id that was not seen is asked for by name.
        self._copy(self._keep(self.backend.scan(self.backend.scope), self.view().ids()))
        self._read_at, self._read_seconds = started, monotonic() - started

    def _copy(self, ids: Collection[str]) -> None:
        self.delete(self._keep(self.backend.get(list(ids)), ids), None)

    def _keep(self, chunks: Iterable[Chunk], expected: Iterable[str]) -> list[str]:
        """Store those of some chunks that are in scope, and give the expected ids that are not."""
        kept = {c.id: _mirrored(c) for c in chunks if passes(self.backend.scope, c.fields)}
        self.write(list(kept.values()), None)
        return [id_ for id_ in expected if id_ not in kept]


def _mirrored(chunk: Chunk) -> Chunk:
    """A chunk in JSON's types, which a store in memory need not keep to."""
    metadata = json.loads(json.dumps(chunk.metadata, default=_as_json, skipkeys=True))
    return Chunk(chunk.id, chunk.text, metadata, node_fields(chunk.node))


def _as_json(value: Any) -> Any:
    kind, plain = typed(value)
    return list(value) if kind == "list" else str(value) if kind == "other" else plain
