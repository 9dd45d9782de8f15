"""Keep a copy of a store up with other programs' writes, at the least cost to the store."""

import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from functools import partial
from time import monotonic

from hybrid_rrf.backends.protocol import Backend, Watched
from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.core.concurrency import ForkSafeLock, start
from hybrid_rrf.filters.tree import passes

# By default the copy may be 5 s old, or 20 times the time that looking for changes takes.
_LEAST_STALENESS, _STALENESS_PER_READ = 5.0, 20
_LEAST_BETWEEN_READS = 300.0  # of all of a store whose stamps do not show edits
_QUICK = 0.05  # seconds; a query does not mind waiting this long to see a new write


class Follower:
    """Follows the chunks in a backend's `scope`.

    `held` gives the ids in the copy, and `apply` has it take some chunks and drop some ids.
    """

    def __init__(
        self,
        backend: Backend,
        max_staleness: float | None,
        held: Callable[[], Iterable[str]],
        apply: Callable[[list[Chunk], list[str]], None],
    ) -> None:
        self.backend, self._max_staleness = backend, max_staleness
        self._held, self._apply = held, apply
        self._watched = backend if isinstance(backend, Watched) else _Unwatched()
        self._lock = ForkSafeLock()
        self._looked_at = self._read_at = self._looking_since = -math.inf
        self._look_seconds = self._read_seconds = 0.0
        self._version: Hashable = None
        self._stamps: Mapping[str, Hashable] | None = None

    def keep_up(self) -> None:
        """Catch up if that is due, or start to if it soon will be."""
        self.backend.check_copy()
        now, limit = monotonic(), self._max_staleness
        if limit is None:
            limit = max(_LEAST_STALENESS, _STALENESS_PER_READ * self._look_seconds)
            if (
                self._version is not None
                and self.backend.shows_edits
                and self._look_seconds < _QUICK
            ):
                limit = limit if self._watched.version() == self._version else 0
                self._look_seconds = max(self._look_seconds, monotonic() - now)
        nearly_due = max(limit / 2, limit - 3 * self._look_seconds)
        if now - self._looked_at >= limit:
            self.catch_up(now - limit)
        elif now - max(self._looked_at, self._looking_since) > nearly_due:
            # Under steady traffic no query waits. If this fails, a query that is due will raise.
            self._looking_since = now
            start(partial(self.catch_up, now))

    def doubt(self) -> None:
        """Note that the store has changed, even if its version, such as a count, has not."""
        self._version = self._version and object()

    def catch_up(self, moment: float = math.inf) -> None:
        """Take in the store's state, unless another thread has done so since a moment."""
        with self._lock:
            if self._looked_at > moment:
                return
            self.backend.check_copy()
            started, version, known = monotonic(), self._watched.version(), self._stamps
            has_changed = version is None or version != self._version
            stamps = self._watched.stamps() if has_changed else known
            seconds = monotonic() - started
            pause = max(_LEAST_BETWEEN_READS, _STALENESS_PER_READ * self._read_seconds)
            is_due = self._max_staleness is not None or started - self._read_at >= pause
            if not self.backend.shows_edits and (is_due or moment == math.inf):
                self._look_seconds = self._read_seconds  # so that queries do not wait meanwhile
                self._read_all()
            elif has_changed and (stamps is None or known is None):
                self._read_all()
            elif has_changed and stamps is not None and known is not None:
                self._copy({id_ for id_, _ in stamps.items() ^ known.items()})
            if has_changed or not self.backend.shows_edits:
                self._look_seconds = self._read_seconds if stamps is None else seconds
            self._version, self._stamps, self._looked_at = version, stamps, started

    def take(self, ids: Collection[str]) -> None:
        """Take in a write of our own. A read that is under way must not undo it."""
        with self._lock:
            self._copy(ids)

    def _read_all(self) -> None:
        started, scope = monotonic(), self.backend.scope
        chunks = {c.id: c for c in self.backend.scan(scope) if passes(scope, c.fields)}
        # Pages shift when others delete, so an id that was not seen is asked for by name.
        unseen = set(self._held()).difference(chunks)
        self._apply(list(chunks.values()), [])
        self._copy(unseen)
        self._read_at, self._read_seconds = started, monotonic() - started

    def _copy(self, ids: Collection[str]) -> None:
        found = {chunk.id: chunk for chunk in self.backend.get(list(ids))}.values()
        chunks = [chunk for chunk in found if passes(self.backend.scope, chunk.fields)]
        self._apply(chunks, list(set(ids).difference(chunk.id for chunk in chunks)))


class _Unwatched(Watched):
    """A store that cannot tell what has changed."""
