"""The embedded index's SQLite file: its format, and how to open and lock it."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hybrid_rrf.core.errors import StoreError

FILE_NAME = "index.sqlite3"
FORMAT_VERSION = 1
_APPLICATION_ID = 0x48525246  # "HRRF"

# Every write takes new numbers and rows never change, so a reader catches up by asking for what
# is newer than the last number that it saw. One that is behind `horizon` reads everything again.
_SCHEMA = (
    """CREATE TABLE chunks (
        number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, text TEXT NOT NULL,
        metadata TEXT NOT NULL, node TEXT, vector BLOB)""",
    "CREATE TABLE removals (number INTEGER PRIMARY KEY, id TEXT NOT NULL)",
    "CREATE TABLE state (settings TEXT, last INTEGER NOT NULL, horizon INTEGER NOT NULL)",
    "INSERT INTO state VALUES (NULL, 0, 0)",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)


def is_index(folder: Path) -> bool:
    """Whether a folder holds an embedded index."""
    return (folder / FILE_NAME).is_file()


def create_if_new(folder: Path) -> None:
    """Make an index in a new or empty folder. Refuse any other that is not an index."""
    if folder.exists() and not (
        folder.is_dir() and (not any(folder.iterdir()) or is_index(folder))
    ):
        raise StoreError(
            f"{folder} is not a hybrid-rrf index: it has no {FILE_NAME}. "
            "Give the folder of an index, or a new or empty folder."
        )
    with reported(folder):
        folder.mkdir(parents=True, exist_ok=True)
        connection = connect(folder)
        try:
            if _is_blank(connection):
                connection.execute("PRAGMA page_size = 16384")  # a chunk and its vector fit a page
                _when_free(connection, "PRAGMA journal_mode = WAL")
                with transaction(connection, write=True):
                    for statement in _SCHEMA if _is_blank(connection) else ():
                        connection.execute(statement)
            _check_format(connection, folder)
        finally:
            connection.close()


def connect(folder: Path) -> sqlite3.Connection:
    """A connection that any one thread at a time may use."""
    connection = sqlite3.connect(
        folder / FILE_NAME, timeout=1, isolation_level=None, check_same_thread=False
    )
    _when_free(connection, "PRAGMA synchronous = FULL")
    connection.execute("PRAGMA journal_size_limit = 67108864")
    return connection


@contextmanager
def transaction(connection: sqlite3.Connection, write: bool) -> Iterator[None]:
    """All of the statements or none, on one state of the file."""
    try:
        _when_free(connection, "BEGIN IMMEDIATE" if write else "BEGIN")
        yield
        connection.commit()
    finally:
        connection.rollback()


@contextmanager
def reported(folder: Path) -> Iterator[None]:
    """Say which index a failure of the disk or of SQLite belongs to."""
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        raise StoreError(
            f"The index at {folder} could not be read or written: {error}. It holds what it held "
            "at its last commit. Check free space and permissions, and that it is an index."
        ) from error


def _when_free(connection: sqlite3.Connection, statement: str) -> sqlite3.Cursor:
    """Queue behind other writers for as long as they take, in waits short enough for Ctrl-C."""
    while True:
        try:
            return connection.execute(statement)
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:
                raise
            time.sleep(0.01)


def _is_blank(connection: sqlite3.Connection) -> bool:
    return _when_free(connection, "SELECT count(*) FROM sqlite_master").fetchall() == [(0,)]


def _check_format(connection: sqlite3.Connection, folder: Path) -> None:
    [(application,)] = _when_free(connection, "PRAGMA application_id")
    [(version,)] = _when_free(connection, "PRAGMA user_version")
    if application != _APPLICATION_ID:
        raise StoreError(
            f"{folder} is not a hybrid-rrf index: another program made its {FILE_NAME}."
        )
    if version > FORMAT_VERSION:
        raise StoreError(
            f"The index at {folder} has format version {version}, newer than the "
            f"{FORMAT_VERSION} that this release reads. Upgrade hybrid-rrf."
        )
