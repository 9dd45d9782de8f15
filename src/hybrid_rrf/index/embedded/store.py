"""The embedded store: SQLite is the record, and each process searches a snapshot of it."""

import json
import os
import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from hybrid_rrf.core.errors import StoreError
from hybrid_rrf.index.embedded import cache, database
from hybrid_rrf.index.embedding import Embedder
from hybrid_rrf.index.memory import MemoryStore
from hybrid_rrf.index.records import Row
from hybrid_rrf.index.snapshot import Snapshot
from hybrid_rrf.index.store import IndexSettings

_UNCACHED_ROWS, _UNCACHED_SHARE = 1000, 0.05
_KEPT_REMOVALS = 10_000


class LocalStore(MemoryStore):
    """Writes go to the file alone. Memory follows the file, whoever wrote to it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.expanduser().absolute()
        database.create_if_new(self.folder)
        self._file = os.fspath(self.folder / database.FILE_NAME)
        self._inode = os.stat(self._file).st_ino
        self._read_lock = threading.Lock()
        self._connections: dict[str, sqlite3.Connection] = {}
        self._model: str | None = None
        self._data_version: int | None = None
        self._seen = -1  # the last number that the snapshot covers
        self._cached_rows = 0
        super().__init__()

    def stored_settings(self) -> IndexSettings | None:
        with self._read_lock, database.reported(self.folder):
            [(settings,)] = self._connection("reader").execute("SELECT settings FROM state")
        return None if settings is None else IndexSettings(**json.loads(settings))

    def open(self, settings: IndexSettings) -> None:
        self._model = settings.model
        if self.stored_settings() != settings:
            with self._writing():
                self._check_model(self.stored_settings() or settings)
                self._store_settings(settings)

    def reembed(self, embedder: Embedder | None) -> None:
        """Give every chunk a new vector, in one transaction at the end."""
        settings = self.stored_settings() or IndexSettings()
        self.open(settings)
        before = self.view()
        chunks = list(self.find())
        if embedder:
            embedder.fill(chunks, progress=True)
        model = embedder.name if embedder else None
        with self._writing():
            if self.view() is not before:
                raise StoreError("The index changed while it was re-embedded. Run it again.")
            self._apply([Row.of(chunk) for chunk in chunks], [])
            self._store_settings(replace(settings, model=model))
        self._model = model

    def view(self) -> Snapshot:
        with self._read_lock, database.reported(self.folder):
            if os.stat(self._file).st_ino != self._inode:  # SQLite would go on with the old file
                raise StoreError(f"The index at {self.folder} has been replaced. Open it again.")
            reader = self._connection("reader")
            [(version,)] = reader.execute("PRAGMA data_version")
            if version != self._data_version:
                with database.transaction(reader, write=False):
                    self._catch_up(reader)
                self._data_version = version
                self._save_cache()
            return self._snapshot

    def close(self) -> None:
        self._pause()
        self._resume()

    @contextmanager
    def _transaction(self) -> Iterator[Snapshot]:
        with self._writing():
            yield self.view()
        self.view()  # the writer pays for its change, not the next query

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with (
            self._write_lock,
            database.reported(self.folder),
            database.transaction(self._connection("writer"), write=True),
        ):
            yield

    def _apply(self, rows: list[Row], removed: list[str]) -> None:
        writer = self._connection("writer")
        first = self._take_numbers(len(rows) + len(removed))
        writer.executemany("DELETE FROM chunks WHERE id = ?", ((id_,) for id_ in removed))
        writer.executemany("INSERT INTO removals VALUES (?, ?)", enumerate(removed, first))
        writer.executemany(
            "INSERT OR REPLACE INTO chunks VALUES (?, ?, ?, ?, ?, ?)",
            ((number, *row[1:]) for number, row in enumerate(rows, first + len(removed))),
        )
        rows.clear()
        if removed:
            [(logged,)] = writer.execute("SELECT count(*) FROM removals")
            if logged > max(self._snapshot.count, _KEPT_REMOVALS):
                writer.execute("DELETE FROM removals")
                writer.execute("UPDATE state SET horizon = last")

    def _take_numbers(self, count: int) -> int:
        """Numbers follow the clock, so a file restored from a backup never uses one again."""
        writer = self._connection("writer")
        [(last,)] = writer.execute("SELECT last FROM state")
        first: int = max(last + 1, time.time_ns())
        writer.execute("UPDATE state SET last = ?", (first + count,))
        return first

    def _store_settings(self, settings: IndexSettings) -> None:
        self._take_numbers(0)
        self._connection("writer").execute(
            "UPDATE state SET settings = ?, horizon = last", (json.dumps(asdict(settings)),)
        )

    def _catch_up(self, reader: sqlite3.Connection) -> None:
        [(stored, last, horizon)] = reader.execute("SELECT settings, last, horizon FROM state")
        if not horizon <= self._seen <= last:
            settings = IndexSettings(**json.loads(stored))
            self._check_model(settings)
            self._snapshot = self._read_all(reader, settings)
        elif last != self._seen:
            newer = (self._seen,)
            removed = reader.execute("SELECT id FROM removals WHERE number > ?", newer).fetchall()
            [(count,)] = reader.execute("SELECT count(*) FROM chunks WHERE number > ?", newer)
            before, rows = self._snapshot, _rows_after(reader, self._seen)
            self._snapshot = before.changed(rows, count, [id_ for (id_,) in removed])
            if self._snapshot.table is not before.table:
                self._cached_rows = 0
        self._seen = last

    def _read_all(self, reader: sqlite3.Connection, settings: IndexSettings) -> Snapshot:
        living = np.fromiter((n for (n,) in reader.execute("SELECT number FROM chunks")), np.int64)
        rows, cached = _rows_after(reader, 0), cache.load(self.folder, settings.language)
        self._cached_rows = 0
        if cached and len(cached.numbers):
            # It must know every living row up to its last one, and be mostly about living rows.
            old = living[living <= cached.numbers[-1]]
            if 2 * len(old) > len(cached.numbers) and np.isin(old, cached.numbers).all():
                self._cached_rows = len(cached.numbers)
                count = len(cached.numbers) + len(living) - len(old)
                if len(old) < len(cached.numbers):
                    rows = _with_gaps(rows, cached.numbers.tolist())
                return Snapshot(settings).changed(rows, count, cached=cached[1:])
        return Snapshot(settings).changed(rows, len(living))

    def _save_cache(self) -> None:
        size = len(self._snapshot.alive)
        if size - self._cached_rows > max(_UNCACHED_ROWS, _UNCACHED_SHARE * size):
            cache.save(self.folder, self._snapshot)
            self._cached_rows = size

    def _check_model(self, settings: IndexSettings) -> None:
        if settings.model != self._model:
            raise StoreError(
                f"The index at {self.folder} now holds vectors of {settings.model!r}, but was "
                f"opened with {self._model!r}. Open it again with the new model."
            )

    def _connection(self, role: str) -> sqlite3.Connection:
        if role not in self._connections:
            self._connections[role] = database.connect(self.folder)
            if role == "writer":  # up to 64 MB, so that a large write does not thrash the id index
                self._connections[role].execute("PRAGMA cache_size = -65536")
        return self._connections[role]

    def _pause(self) -> None:
        """SQLite forbids carrying a connection across a fork. They open again on demand."""
        super()._pause()
        self._read_lock.acquire()
        while self._connections:
            self._connections.popitem()[1].close()
        self._data_version = None

    def _resume(self) -> None:
        self._read_lock.release()
        super()._resume()


def _rows_after(reader: sqlite3.Connection, number: int) -> Iterator[Row]:
    query = "SELECT * FROM chunks WHERE number > ? ORDER BY number"
    return map(Row._make, reader.execute(query, (number,)))


def _with_gaps(rows: Iterable[Row], numbers: list[int]) -> Iterator[Row]:
    """Put a gap where the cache has a row that has been deleted since."""
    living = iter(rows)
    row = next(living, None)
    blank = bytes(len(row.vector)) if row and row.vector else None
    for number in numbers:
        if row and row.number == number:
            yield row
            row = next(living, None)
        else:
            yield Row(number, None, "", "{}", None, blank)
    if row:
        yield row
        yield from living
