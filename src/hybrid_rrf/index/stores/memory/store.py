"""A store that lives and ends with its process. The folder store adds a file to it."""

import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from weakref import WeakSet

from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.core.concurrency import giving_way
from hybrid_rrf.index.protocol import Ids, IndexSettings, Replacing, Store, Where
from hybrid_rrf.index.records import Row
from hybrid_rrf.index.stores.memory.snapshot import Snapshot
from hybrid_rrf.utils.arrays import check_dimension


class MemoryStore(Store):
    """The latest snapshot, and a lock that makes writers take turns."""

    in_memory = True

    def __init__(self) -> None:
        self._snapshot = Snapshot(IndexSettings())
        self._write_lock = threading.Lock()
        with _registry_lock:
            _stores.add(self)

    def open(self, settings: IndexSettings) -> None:
        self._snapshot = Snapshot(settings)

    def view(self) -> Snapshot:
        return self._snapshot

    def find(self, ids: Ids = None, where: Where = None, vectors: bool = False) -> Iterator[Chunk]:
        snapshot = self.view()
        return snapshot.chunks(snapshot.select(ids, where), vectors)

    def write(self, chunks: list[Chunk], replacing: Replacing | None) -> None:
        rows = [Row.of(chunk) for chunk in giving_way(chunks)]
        with self._transaction() as before:
            if rows and rows[0].vector is not None:
                check_dimension(rows[0].vector, before.dimension, rows[0].id)
            old = replacing() if replacing else []
            removed = set(old).difference(row.id for row in rows)
            rows = [row for row in giving_way(rows) if not before.holds(row)]
            if rows or removed:
                self._apply(rows, list(removed))

    def delete(self, ids: Ids, where: Where) -> int:
        with self._transaction() as before:
            removed = before.ids(ids, where)
            if removed:
                self._apply([], removed)
        return len(removed)

    def count(self) -> int:
        return self.view().count

    def refresh(self) -> None:
        self.view()

    @contextmanager
    def _transaction(self) -> Iterator[Snapshot]:
        """Keep other writers out, and give the state that the write starts from."""
        with self._write_lock:
            yield self._snapshot

    def _apply(self, rows: list[Row], removed: list[str]) -> None:
        self._snapshot = self._snapshot.changed(rows, len(rows), removed)

    def _idle(self) -> AbstractContextManager[object]:
        """A time in which no change is half made."""
        return self._write_lock


# A fork copies locks and half-made changes, but not the threads behind them. So it waits for both.
_stores, _paused, _registry_lock = WeakSet[MemoryStore](), ExitStack(), threading.Lock()


def _pause() -> None:
    _registry_lock.acquire()
    for store in _stores:
        _paused.enter_context(store._idle())


def _resume() -> None:
    _paused.close()
    _registry_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_pause, after_in_parent=_resume, after_in_child=_resume)
