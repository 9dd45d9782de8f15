"""The folder store: SQLite is the record, and each process searches a snapshot of it."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np

from hybrid_rrf.core.concurrency import start
from hybrid_rrf.errors import StoreError
from hybrid_rrf.index.embedding.embedder import Embedder
from hybrid_rrf.index.protocol import IndexSettings
from hybrid_rrf.index.records import Row
from hybrid_rrf.index.stores.folder import cache, database, tables
from hybrid_rrf.index.stores.memory.snapshot import Snapshot
from hybrid_rrf.index.stores.memory.store import MemoryStore
from hybrid_rrf.lexical.bm25 import Lexicon

# The cache is written again once this many rows, and this share of all rows, are not in it.
_UNCACHED_ROWS, _UNCACHED_SHARE = 1000, 0.05
_SHARE_TO_RELOAD = 0.1  # with more new rows, reading all and the cache beats analysing those


class FolderStore(MemoryStore):
    """Memory follows the file, whoever wrote to it.

    A writer makes the next snapshot and the cache before it commits. Until then queries go on
    with the old snapshot, and afterwards none has to analyse the new text.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder.expanduser().absolute()
        database.create_if_new(self.folder)
        self._writable = database.is_writable(self.folder)
        self._stamp = database.stamp(self.folder, self._writable)
        self._read_lock = threading.Lock()
        self._reader: sqlite3.Connection | None = None
        self._writer: sqlite3.Connection  # during a write
        self._data_version: int | None = None
        self._model: str | None = None
        self._seen = -1  # the last number that the snapshot covers
        # A write's last number and its snapshot, which takes over once it has been committed.
        self._prepared: tuple[int, Snapshot] | None = None
        self._cached_up_to = 0  # the last number in the cache, as far as this process knows
        super().__init__()

    def stored_settings(self) -> IndexSettings | None:
        with self._read_lock, database.reported(self.folder):
            return tables.state(self._fresh_reader())[0]

    def open(self, settings: IndexSettings) -> None:
        self._model = settings.model
        if self.stored_settings() != settings:
            with self._writing() as writer:
                self._check_model(tables.state(writer)[0] or settings)
                tables.write_settings(writer, settings)
                self._prepare(self._load(writer, settings))

    def reembed(self, embedder: Embedder | None) -> None:
        """Give every chunk a new vector, in one transaction at the end."""
        settings = self.stored_settings() or IndexSettings()
        self.open(settings)
        before = self.view()
        chunks = list(self.find())
        settings = replace(settings, model=embedder.name if embedder else None)
        with (
            embedder.filled(chunks, True) if embedder else nullcontext(),
            self._writing() as writer,
        ):
            if self.view() is not before:
                raise StoreError("The index changed while it was re-embedded. Run it again.")
            rows = [Row.of(chunk) for chunk in chunks]
            after = self._written(Snapshot(settings), rows, [], before.lexicon.only(before.alive))
            tables.write_settings(writer, settings)
            self._prepare(after)
        self._model = settings.model

    def view(self) -> Snapshot:
        with self._read_lock, database.reported(self.folder):
            reader = self._fresh_reader()
            [(version,)] = database.when_free(reader, "PRAGMA data_version")
            if version != self._data_version:
                with database.transaction(reader, write=False):
                    self._catch_up(reader)
                self._data_version = version
            return self._snapshot

    def close(self) -> None:
        with self._idle():
            pass
        with self._write_lock, database.reported(self.folder):
            if database.is_writable(self.folder):
                self._erase_deleted_text()

    @contextmanager
    def _transaction(self) -> Iterator[Snapshot]:
        with self._writing():
            yield self.view()
        self.view()

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        with self._write_lock, database.reported(self.folder):
            if not database.is_writable(self.folder) and database.is_index(self.folder):
                raise StoreError(
                    f"The index at {self.folder} is read-only. To change it or its settings, "
                    "allow writing to the folder and its files, or work on a copy."
                )
            # A connection of its own, as an old one may hold pages from before a restore.
            self._writer = database.connect(self.folder)
            with closing(self._writer), database.write(self._writer):
                yield self._writer

    def _apply(self, rows: list[Row], removed: list[str]) -> None:
        self._prepare(self._written(self._snapshot, rows, removed))

    def _written(
        self, base: Snapshot, rows: list[Row], removed: list[str], analysed: Lexicon | None = None
    ) -> Snapshot:
        """Write rows to the file, and meanwhile add them to a snapshot."""
        table = self._snapshot.table
        dying = self._snapshot.rows_of([*removed, *(row.id for row in rows)])
        old = [(table.numbers[row], table.ids[row]) for row in dying]
        if old:
            tables.trim_removals(self._writer)
        first = tables.take_numbers(self._writer, len(rows) + len(old))
        rows = [Row(number, *row[1:]) for number, row in enumerate(rows, first)]
        writing = start(lambda: tables.write(self._writer, rows, old, first + len(rows)))
        try:
            after = base.changed(rows, len(rows), [id_ for _, id_ in old], analysed)
            writing.result()
            return after
        finally:
            writing.exception()  # waits after Ctrl-C too, or it would write on past the rollback

    def _prepare(self, snapshot: Snapshot) -> None:
        self._save_cache(snapshot)
        self._prepared = tables.state(self._writer)[1], snapshot

    def _fresh_reader(self) -> sqlite3.Connection:
        """A connection that holds no page from before the file last changed."""
        stamp = database.stamp(self.folder, self._writable)
        if stamp[0] != self._stamp[0]:  # SQLite would go on with the old file
            raise StoreError(f"The index at {self.folder} has been replaced. Open it again.")
        if stamp != self._stamp or self._reader is None:
            self._disconnect()
            self._reader, self._stamp = database.connect(self.folder), stamp
        return self._reader

    def _catch_up(self, reader: sqlite3.Connection) -> None:
        settings, last, horizon = tables.state(reader)
        if last == self._seen or settings is None:
            return
        self._check_model(settings)
        prepared, self._prepared = self._prepared, None
        if prepared and tables.removed_since(reader, prepared[0], horizon) is not None:
            self._seen, self._snapshot = prepared
        if last == self._seen:
            return
        removed = tables.removed_since(reader, self._seen, horizon)
        new = tables.numbers(reader, after=last if removed is None else self._seen)
        many = max(_UNCACHED_ROWS, _SHARE_TO_RELOAD * self._snapshot.count)
        if removed is None or len(new) > many:
            self._snapshot = self._load(reader, settings)
        else:
            self._snapshot = self._snapshot.changed(tables.rows(reader, new), len(new), removed)
        self._save_cache(self._snapshot)
        # A file that was opened read-only has no locks, so it may have changed meanwhile.
        steady = self._writable or database.stamp(self.folder, False) == self._stamp
        self._seen = last if steady else -1

    def _load(self, connection: sqlite3.Connection, settings: IndexSettings) -> Snapshot:
        """Read every row. The cache may have the lexicon of the first ones."""
        numbers, (cached, lexicon) = tables.numbers(connection), cache.load(self.folder, settings)
        covered = numbers[np.logical_and.accumulate(np.isin(numbers, cached))]
        analysed = lexicon.only(np.isin(cached, covered))
        self._cached_up_to = covered.max(initial=0)
        rows = tables.rows(connection, numbers)
        return Snapshot(settings).changed(rows, len(numbers), (), analysed)

    def _save_cache(self, snapshot: Snapshot) -> None:
        numbers = np.frombuffer(snapshot.table.numbers[: len(snapshot.alive)], np.int64)
        uncached = len(numbers) - numbers.searchsorted(self._cached_up_to)
        if uncached > max(_UNCACHED_ROWS, _UNCACHED_SHARE * len(numbers)):
            cache.save(self.folder, snapshot.settings, numbers, snapshot.lexicon)
            self._cached_up_to = int(numbers[-1])

    def _erase_deleted_text(self) -> None:
        """Only rewriting the file is sure: `secure_delete` misses copies of rows that had moved."""
        with closing(database.connect(self.folder)) as connection:
            if connection.execute("SELECT 1 FROM removals LIMIT 1").fetchall():
                # The blank entries stay until the end, in case this is interrupted.
                with database.transaction(connection, write=True):
                    connection.execute("UPDATE removals SET id = ''")
                    connection.execute("UPDATE state SET horizon = last")
                database.when_free(connection, "VACUUM")
                database.when_free(connection, "DELETE FROM removals WHERE id = ''")
                while not database.empty_log(connection):
                    pass  # each try waits a second for other processes to finish reading
            settings = tables.state(connection)[0] or IndexSettings()
            cache.keep_only(self.folder, settings, tables.numbers(connection))

    def _check_model(self, settings: IndexSettings) -> None:
        if settings.model != self._model:
            raise StoreError(
                f"The index at {self.folder} now holds vectors of {settings.model!r}, but was "
                f"opened with {self._model!r}. Open it again with the new model."
            )

    def _disconnect(self) -> None:
        if self._reader:
            self._reader.close()
        self._reader = self._data_version = None

    @contextmanager
    def _idle(self) -> Iterator[None]:
        """SQLite forbids carrying a connection across a fork. It opens again on demand."""
        with self._write_lock, self._read_lock:
            self._disconnect()
            yield
