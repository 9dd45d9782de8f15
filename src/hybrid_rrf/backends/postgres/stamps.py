"""Follow a table's writes by `xmin`, the transaction that last wrote each row."""

from typing import Any

import sqlalchemy as sa

from hybrid_rrf.backends.postgres.table import Table
from hybrid_rrf.core.concurrency import ForkSafeLock

_SNAPSHOT = sa.text("SELECT CAST(pg_current_snapshot() AS text)")
# Rows that are older than the last look are only added up, and do not leave the server.
_CHANGES = sa.text("""
    sum(CAST(CAST(stamp AS text) AS bigint)),
    json_agg(json_build_array(key, CAST(id AS text), stamp))
        FILTER (WHERE (age(stamp) > age(CAST(CAST(:since AS text) AS xid))) IS NOT TRUE)
""")


class Stamps:
    """The key and the stamp of each id, as they were at the last `update`."""

    def __init__(self, table: Table, rows: Any) -> None:
        self._table, self._lock = table, ForkSafeLock()
        stamped = rows.add_columns(sa.column("xmin").label("stamp")).subquery()
        self._changes = sa.select(_CHANGES).select_from(stamped)
        self._snapshot, self._rows = "", dict[Any, tuple[str, int]]()
        self.by_id: dict[str, tuple[Any, int]] = {}
        self.version = self.last_key = 0

    def update(self) -> "Stamps":
        """Take in the writes since the last time, in one pass, or in two after a delete."""
        [[snapshot]] = self._table.run(_SNAPSHOT)  # which any write on the server changes
        with self._lock:
            if snapshot != self._snapshot:
                oldest = self._snapshot and str(int(self._snapshot.split(":")[0]) % 2**32)
                rows, total = self._written(oldest or None)
                rows = self._rows | rows
                if total != sum(stamp for _, stamp in rows.values()):
                    rows, _ = self._written(None)
                if rows != self._rows or not self.version:
                    # Of rows with one id, the last is the newest.
                    self.by_id = {id_: (key, at) for key, (id_, at) in sorted(rows.items())}
                    self.last_key = max(rows, default=0)
                    self._rows, self.version = rows, self.version + 1
                self._snapshot = snapshot
        return self

    def _written(self, since: str | None) -> tuple[dict[Any, tuple[str, int]], int]:
        [[total, rows]] = self._table.run(self._changes.params(since=since))
        return {key: (id_, int(stamp)) for key, id_, stamp in rows or ()}, total or 0
