"""A vector database as an index's store. BM25 runs in it, or else on a mirror in memory."""

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from hybrid_rrf.backends.registry import searches_words, writer
from hybrid_rrf.backends.search import Answers, best_matches, nearest_eligible
from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.core.concurrency import ForkSafeLock
from hybrid_rrf.core.legs import Ranking, Request
from hybrid_rrf.core.settings import expect, is_number
from hybrid_rrf.errors import StoreError
from hybrid_rrf.filters.tree import NOTHING, all_of, passes
from hybrid_rrf.index.protocol import Ids, IndexSettings, Replacing, Store, Where
from hybrid_rrf.index.stores.mirror import Mirror
from hybrid_rrf.utils.arrays import Array, check_dimension

_UNUSED = (
    "The database searches this store's words, so language, k1, b and search_metadata do not "
    'change what matches. Pass lexical="memory" to search a copy under them.'
)


class DatabaseStore(Store):
    """The database's chunks that pass `where`. The database stays the record."""

    def __init__(self, backend: Any, lexical: str, where: Where, staleness: float | None) -> None:
        is_time = staleness in (None, math.inf) or is_number(staleness)
        expect("max_staleness", staleness, "a number of seconds", is_time and (staleness or 0) >= 0)
        self.backend, self.where, self.as_stored = backend.within(where), where, backend.as_stored
        self.lexical = "store" if searches_words(backend, lexical) else "memory"
        self.mirror: Mirror | None = None
        self._staleness, self._lock = staleness, ForkSafeLock()

    def open(self, settings: IndexSettings) -> None:
        self._settings = settings
        if self.lexical == "memory":
            self.mirror = Mirror(self.backend, self._staleness, settings)
        elif replace(settings, model=None, place_keys=IndexSettings.place_keys) != IndexSettings():
            warnings.warn(_UNUSED, stacklevel=4)

    def view(self) -> "DatabaseView":
        if self.mirror:
            self.mirror.keep_up()
        return DatabaseView(self)

    def mirror_for(self, where: Where) -> Mirror | None:
        """A retriever's filter can be replaced, and then the mirror must hold the other chunks."""
        if self.mirror and all_of(where, self.mirror.backend.scope) != where:
            with self._lock:
                if self.mirror.backend.scope:
                    self.backend = self.backend.within(None)
                    self.open(self._settings)
        return self.mirror

    def find(self, ids: Ids = None, where: Where = None, vectors: bool = False) -> Iterator[Chunk]:
        if (where := all_of(where, self.where)) == NOTHING:
            return iter(())
        backend = self.backend
        chunks = backend.scan(where, vectors) if ids is None else backend.get(ids, vectors)
        return (chunk for chunk in chunks if passes(where, chunk.fields))

    def write(self, chunks: list[Chunk], replacing: Replacing | None) -> None:
        if chunks and chunks[0].vector is None:
            raise StoreError("The store needs a vector for every chunk. Pass embedding= to write.")
        with self._lock:
            any_id = _ids(islice((self.mirror or self).find(), 1))
            for chunk, stored in zip(chunks, self.backend.get(any_id, vectors=True), strict=False):
                check_dimension(chunk.vector, len(stored.vector), chunk.id)
            old = set(replacing() if replacing else ()).difference(_ids(chunks))
            writer(self.backend).upsert(chunks)  # first, so that a failure loses nothing
            self._delete(list(old), _ids(chunks))

    def delete(self, ids: Ids, where: Where) -> int:
        with self._lock:
            self._delete(found := _ids(self.find(ids, where)), [])
        return len(found)

    def count(self) -> int:
        self.refresh()
        return self.mirror.count() if self.mirror else len(set(_ids(self.find())))

    def refresh(self) -> None:
        if self.mirror:
            self.mirror.catch_up()

    def _delete(self, ids: Sequence[str], written: Sequence[str]) -> None:
        writer(self.backend).delete(ids)
        if self.mirror:
            self.mirror.take([*written, *ids])


class DatabaseView(Answers):
    """Ranks by the mirror or by the database, and always takes chunks from the database."""

    def __init__(self, store: DatabaseStore) -> None:
        super().__init__(store.backend)
        self._store = store

    def lexical(self, request: Request) -> Ranking:
        request = replace(request, filter=all_of(request.filter, self._store.where))
        if mirror := self._store.mirror_for(request.filter):
            ranking = replace(mirror.view().lexical(request), source=None)
        else:
            ranking = best_matches(self._store.backend, request)
        return replace(self.taken(ranking), searched_in=self._store.lexical)

    def semantic(self, vector: Array, request: Request) -> Ranking:
        where = all_of(request.filter, self._store.where)
        if mirror := self._store.mirror_for(where):
            return self.taken(mirror.nearest(vector, request.depth, where))
        return self.taken(nearest_eligible(self._store.backend, vector, request.depth, where))


def _ids(chunks: Iterable[Chunk]) -> list[str]:
    return [str(chunk.id) for chunk in chunks]
