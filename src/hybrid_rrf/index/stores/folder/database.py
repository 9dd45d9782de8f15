"""The folder's SQLite file: how to create, open and lock it."""

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from hybrid_rrf.errors import StoreError
from hybrid_rrf.index.stores.folder.tables import SCHEMA

FILE_NAME = "index.sqlite3"
FORMAT_VERSION = 1
_APPLICATION_ID = 0x48525246  # "HRRF"
_LOG_NAME, _LOG_INDEX_NAME = f"{FILE_NAME}-wal", f"{FILE_NAME}-shm"
# This file exists while an index is being made. Without it, an empty database is a damaged one.
_UNFINISHED_NAME = f"{FILE_NAME}-new"


def is_index(folder: Path) -> bool:
    return (folder / FILE_NAME).is_file()


def is_writable(folder: Path) -> bool:
    """Whether this process may change the index, for which SQLite makes files beside it."""
    return os.access(folder, os.W_OK) and os.access(folder / FILE_NAME, os.W_OK)


def create_if_new(folder: Path) -> None:
    """Make an index in a new or empty folder. Refuse any other that is not an index."""
    unfinished = folder / _UNFINISHED_NAME
    with reported(folder):
        if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
            folder.mkdir(parents=True, exist_ok=True)
            unfinished.touch()
        if unfinished.exists():
            _create(folder)
            unfinished.unlink(missing_ok=True)
        if not is_index(folder):
            raise StoreError(
                f"{folder} is not a hybrid-rrf index: it has no {FILE_NAME}. "
                "Give the folder of an index, or a new or empty folder."
            )
        with closing(connect(folder)) as connection:
            _check_format(connection, folder)


def connect(folder: Path) -> sqlite3.Connection:
    """A connection that any one thread at a time may use."""
    if not (folder / FILE_NAME).stat().st_size:
        raise sqlite3.DatabaseError(f"{FILE_NAME} is empty")
    if is_writable(folder):
        return _connect(folder, "mode=rw")
    if not (folder / _LOG_NAME).exists():
        return _connect(folder, "immutable=1")  # or SQLite would insist on making a log
    if (folder / _LOG_INDEX_NAME).exists():
        return _connect(folder, "mode=ro")
    # A log was copied without its index. These options let SQLite rebuild that in memory.
    no_locks = "win32-none" if os.name == "nt" else "unix-none"
    return _connect(folder, f"mode=ro&vfs={no_locks}", "PRAGMA locking_mode = EXCLUSIVE")


def stamp(folder: Path, writable: bool) -> tuple[object, ...]:
    """The file's inode, and then what changes when it is written without SQLite's knowledge.

    That happens when a backup is copied over it, or when it was opened read-only with no log.
    """
    file = os.stat(f"{folder}/{FILE_NAME}")
    has_log = writable or (folder / _LOG_INDEX_NAME).exists()
    return file.st_ino, file.st_size, file.st_mtime_ns, has_log


@contextmanager
def transaction(connection: sqlite3.Connection, write: bool) -> Iterator[None]:
    """All of the statements or none, on one state of the file."""
    try:
        when_free(connection, "BEGIN IMMEDIATE" if write else "BEGIN")
        yield
        connection.commit()
    finally:
        connection.rollback()


@contextmanager
def write(connection: sqlite3.Connection) -> Iterator[None]:
    """A transaction that ends with an empty log, unless another process is in a long read."""
    connection.execute("PRAGMA cache_size = -32768")  # room for the index on ids
    connection.execute("PRAGMA busy_timeout = 50")  # how long to wait for readers
    with transaction(connection, write=True):
        yield
    with suppress(sqlite3.OperationalError):  # a full disk; the commit stands
        empty_log(connection)


def empty_log(connection: sqlite3.Connection) -> bool:
    """Move the write-ahead log into the database, and say whether readers allowed that.

    A log that is left holds deleted text, and would be laid over a backup that is restored.
    """
    [(busy, _, _)] = when_free(connection, "PRAGMA wal_checkpoint(TRUNCATE)")
    return not busy


@contextmanager
def reported(folder: Path) -> Iterator[None]:
    """Say which index a failure of the disk or of SQLite belongs to."""
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        if type(error) is sqlite3.DatabaseError:  # the other failures have subclasses
            raise StoreError(
                f"The index at {folder} is damaged: {error}. Restore a backup, or delete the "
                "folder and build the index again."
            ) from error
        raise StoreError(
            f"The index at {folder} could not be read or written: {error}. It holds what it held "
            "at its last commit. Check free space and permissions, and that it is an index."
        ) from error


def when_free(connection: sqlite3.Connection, statement: str) -> sqlite3.Cursor:
    """Queue behind other writers for as long as they take, in waits short enough for Ctrl-C."""
    while True:
        try:
            return connection.execute(statement)
        except sqlite3.OperationalError as error:
            if "database is locked" not in str(error):  # pysqlite3 gives no code
                raise
            time.sleep(0.01)


def _connect(folder: Path, options: str, *pragmas: str) -> sqlite3.Connection:
    uri = f"{(folder / FILE_NAME).as_uri()}?{options}"
    connection = sqlite3.connect(
        uri, uri=True, timeout=1, isolation_level=None, check_same_thread=False
    )
    for pragma in (*pragmas, "PRAGMA synchronous = FULL"):
        when_free(connection, pragma)
    return connection


def _create(folder: Path) -> None:
    with closing(_connect(folder, "mode=rwc")) as connection:
        connection.execute("PRAGMA page_size = 16384")  # a chunk and its vector fit a page
        when_free(connection, "PRAGMA journal_mode = WAL")
        with transaction(connection, write=True):
            # Another process may have come first.
            if not connection.execute("SELECT 1 FROM sqlite_master").fetchall():
                for statement in SCHEMA:
                    connection.execute(statement)
                connection.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


def _check_format(connection: sqlite3.Connection, folder: Path) -> None:
    [(application,)] = when_free(connection, "PRAGMA application_id")
    [(version,)] = when_free(connection, "PRAGMA user_version")
    if application != _APPLICATION_ID:
        raise StoreError(
            f"{folder} is not a hybrid-rrf index: another program made its {FILE_NAME}, "
            "or that file is damaged."
        )
    if version > FORMAT_VERSION:
        raise StoreError(
            f"The index at {folder} has format version {version}, newer than the "
            f"{FORMAT_VERSION} that this release reads. Upgrade hybrid-rrf."
        )
