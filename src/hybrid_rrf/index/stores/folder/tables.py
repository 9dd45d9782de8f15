"""The folder's tables, and the SQL that reads and writes them.

Every write takes new numbers and rows never change, so a reader catches up by asking for what is
newer than the last number that it saw. `removals` lists what was deleted or replaced since the
number `horizon`.
"""

import json
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from itertools import chain
from sqlite3 import Connection, DatabaseError, sqlite_version_info
from typing import Any

import numpy as np

from hybrid_rrf.index.migrations import looks_whole
from hybrid_rrf.index.protocol import IndexSettings
from hybrid_rrf.index.records import Row
from hybrid_rrf.utils.arrays import Array, pages

SCHEMA = (
    """CREATE TABLE chunks (
        number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, text TEXT NOT NULL,
        metadata TEXT NOT NULL, node TEXT, vector BLOB)""",
    "CREATE TABLE removals (number INTEGER PRIMARY KEY, id TEXT NOT NULL)",
    "CREATE TABLE state (settings TEXT, last INTEGER NOT NULL, horizon INTEGER NOT NULL)",
    "INSERT INTO state VALUES (NULL, 0, 0)",
)
# SQLite does not notice damage inside a row. The first write adds this table to any index.
_CHECKSUMS = "CREATE TABLE IF NOT EXISTS checksums (number INTEGER PRIMARY KEY, crc INTEGER)"
_KEPT_REMOVALS = 10_000
_ROWS_A_STATEMENT = 2048 if sqlite_version_info >= (3, 32) else 166  # older ones take 999 values


def state(database: Connection) -> tuple[IndexSettings | None, int, int]:
    """The index's settings, the number that its latest write ended on, and the horizon."""
    try:
        [(stored, last, horizon)] = database.execute("SELECT settings, last, horizon FROM state")
        is_new = stored is None and last == 0
        return None if is_new else IndexSettings(**json.loads(stored)), int(last), int(horizon)
    except (TypeError, ValueError) as error:
        raise DatabaseError(f"its settings cannot be read ({error})") from error


def numbers(database: Connection, after: int | None = None) -> Array:
    """The numbers of the newer rows or of all, rising. All are read from the small index on ids."""
    newer = "" if after is None else f"WHERE number > {after:d}"
    [(listed,)] = database.execute(f"SELECT group_concat(number) FROM chunks {newer}")
    return np.sort(np.fromstring(listed or "", np.int64, sep=","))


def removed_since(database: Connection, seen: int, horizon: int) -> list[str] | None:
    """The ids removed after a reader's last number, or None if the tables cannot tell.

    They cannot if the write that the reader saw last is not among them, as after a restore.
    """
    query = "SELECT 1 FROM chunks WHERE number = ?1 UNION SELECT 1 FROM removals WHERE number = ?1"
    if seen < horizon or (seen > horizon and not database.execute(query, [seen - 1]).fetchall()):
        return None
    return [id_ for (id_,) in database.execute("SELECT id FROM removals WHERE number > ?", [seen])]


def rows(database: Connection, wanted: Array) -> Iterator[Row]:
    """The newest rows, which must be whole and have just these numbers."""
    if not len(wanted):
        return
    query = "SELECT chunks.*, crc FROM chunks LEFT JOIN checksums USING (number)"
    if not database.execute("SELECT 1 FROM sqlite_master WHERE name = 'checksums'").fetchall():
        query = "SELECT *, NULL FROM chunks"
    found = database.execute(f"{query} WHERE number >= ? ORDER BY number", wanted[:1].tolist())
    sizes = set()
    for number in wanted.tolist():
        *fields, crc = found.fetchone() or [None] * 7
        row = Row._make(fields)
        sizes.add(len(row.vector) if isinstance(row.vector, bytes) else row.vector)
        fits = row.number == number and len(sizes) == 1 and isinstance(row.vector, bytes | None)
        if not (fits and (looks_whole(row) if crc is None else crc == _crc(row))):
            raise DatabaseError(f"the chunk {row.id!r:.80} is not as it was written")
        yield row
    if found.fetchone():
        raise DatabaseError("its chunks do not match the list of their ids")


def take_numbers(database: Connection, count: int) -> int:
    """Numbers follow the clock, so a file restored from a backup never uses one again."""
    first = max(state(database)[1] + 1, time.time_ns())
    database.execute("UPDATE state SET last = ?", [first + count])
    return first


def write(database: Connection, new: list[Row], old: list[tuple[int, str]], first: int) -> None:
    """Delete the old rows, given as (number, id) and logged from `first` on, and add the new."""
    database.execute(_CHECKSUMS)
    for table in ("chunks", "checksums"):
        _execute(database, f"DELETE FROM {table} WHERE number IN ({{}})", ((n,) for n, _ in old))
    _execute(database, "INSERT OR FAIL INTO chunks {}", new)
    _execute(database, "INSERT OR FAIL INTO checksums {}", ((r.number, _crc(r)) for r in new))
    logged = enumerate((id_ for _, id_ in old), first)
    _execute(database, "INSERT OR FAIL INTO removals {}", logged)


def trim_removals(database: Connection) -> None:
    """Before a write, empty a long list. Only readers that are behind need start afresh."""
    if database.execute("SELECT 1 FROM removals LIMIT 1 OFFSET ?", [_KEPT_REMOVALS]).fetchall():
        database.execute("DELETE FROM removals")
        database.execute("UPDATE state SET horizon = last")


def write_settings(database: Connection, settings: IndexSettings) -> None:
    """Store settings, after which readers start afresh."""
    take_numbers(database, 0)
    stored = json.dumps(asdict(settings))
    database.execute("UPDATE state SET settings = ?, horizon = last", [stored])


def _execute(database: Connection, template: str, values: Iterable[Sequence[Any]]) -> None:
    """Many rows a statement, so that SQLite works for long stretches without Python's lock."""
    for page in pages(values, _ROWS_A_STATEMENT):
        marks = ",".join([f"({','.join('?' * len(page[0]))})"] * len(page))
        database.execute(template.format(f"VALUES {marks}"), list(chain.from_iterable(page)))


def _crc(row: Row) -> int:
    text = f"{row.id}\n{row.text}\n{row.metadata}\n{row.node or ''}"
    return zlib.crc32(b"" if row.vector is None else row.vector, zlib.crc32(text.encode()))
