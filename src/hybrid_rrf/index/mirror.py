"""A Chroma collection as a store: it stays the record and the semantic leg, and BM25 mirrors it."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

from hybrid_rrf.chroma import writer
from hybrid_rrf.chroma.reader import ChromaReader, scan
from hybrid_rrf.chroma.where import to_where
from hybrid_rrf.core.arrays import Array
from hybrid_rrf.core.chunks import Chunk, is_a
from hybrid_rrf.core.errors import StoreError
from hybrid_rrf.core.filters import Filter
from hybrid_rrf.core.legs import Ranking, Request
from hybrid_rrf.core.settings import is_number
from hybrid_rrf.core.stored_nodes import OVERWRITTEN_KEYS
from hybrid_rrf.core.threads import ForkSafeLock, Job
from hybrid_rrf.index.masks import Mask
from hybrid_rrf.index.memory import MemoryStore
from hybrid_rrf.index.records import check_dimension
from hybrid_rrf.index.snapshot import Snapshot
from hybrid_rrf.index.store import IndexSettings

# By default the mirror may be 5 s old, or 20 times the time that reading the collection takes.
_LEAST_STALENESS, _STALENESS_PER_READ = 5.0, 20
# Chroma's own filtering costs time in proportion to the collection. These are cheaper ways.
_SMALL_COLLECTION, _MOST_TO_SCORE, _OVERFETCH_SHARE = 2000, 1000, 0.1


class ChromaStore:
    """Keeps a lexical mirror of the collection no older than `max_staleness` seconds."""

    def __init__(self, source: Any, max_staleness: float | None) -> None:
        if max_staleness is not None and not (
            max_staleness == math.inf or (is_number(max_staleness) and max_staleness >= 0)
        ):
            raise ValueError(f"max_staleness must be a number of seconds, not {max_staleness!r}.")
        self._collection = _collection_of(source)
        self._max_staleness = max_staleness
        self._mirror = MemoryStore()
        self._lock = ForkSafeLock()  # a read of the collection must not undo a write of ours
        self._read_at = self._read_seconds = self._reading_since = 0.0

    def stored_settings(self) -> IndexSettings | None:
        return None

    def open(self, settings: IndexSettings) -> None:
        self._mirror.open(settings)
        self.refresh()

    def view(self) -> "ChromaView":
        now, limit = time.monotonic(), self._max_staleness
        if limit is None:
            limit = max(_LEAST_STALENESS, _STALENESS_PER_READ * self._read_seconds)
        if now - self._read_at > limit:
            self._read_if_older(now - limit)
        elif now - max(self._read_at, self._reading_since) > max(
            limit / 2, limit - 3 * self._read_seconds
        ):
            # Under steady traffic no query waits. If this read fails, one that is due will raise.
            self._reading_since = now
            Job(partial(self._read_if_older, now)).start()
        return ChromaView(self._collection, self._mirror.view(), self)

    def find(
        self, ids: Sequence[str] | None = None, where: Filter | None = None, vectors: bool = False
    ) -> Iterator[Chunk]:
        wider = to_where(where, OVERWRITTEN_KEYS) if ids is None else None
        chunks = scan(self._collection, ids, wider, vectors)
        return (chunk for chunk in chunks if where is None or where.matches(chunk.fields))

    def write(self, chunks: list[Chunk], replacing: Filter | None) -> None:
        if chunks and chunks[0].vector is None:
            raise StoreError("Chroma needs a vector for every chunk. Pass embedding= to write.")
        with self._lock:
            if chunks:
                stored = self._collection.get(limit=1, include=["embeddings"])["embeddings"]
                expected = len(stored[0]) if len(stored) else None
                check_dimension(len(chunks[0].vector), expected, f"chunk {chunks[0].id!r}")
            written = _ids(chunks)
            old = set(_ids(self.find(None, replacing)) if replacing else ()).difference(written)
            writer.upsert(self._collection, chunks)  # first, so that a failure loses nothing
            writer.delete(self._collection, list(old))
            self._copy([*written, *old])

    def delete(self, ids: Sequence[str] | None, where: Filter | None) -> int:
        with self._lock:
            found = _ids(self.find(ids, where))
            writer.delete(self._collection, found)
            self._mirror.delete(found, None)
        return len(found)

    def count(self) -> int:
        return int(self._collection.count())

    def refresh(self) -> None:
        self._read_if_older(math.inf)

    def close(self) -> None:
        pass

    def repair(self, ids: Sequence[str]) -> None:
        """Correct the mirror for ids that a query found out of date, without making it wait."""

        def copy() -> None:
            with self._lock:
                self._copy(ids)

        Job(copy).start()

    def _read_if_older(self, moment: float) -> None:
        with self._lock:
            if self._read_at >= moment:
                return
            started = time.monotonic()
            chunks = {chunk.id: chunk for chunk in self.find()}
            self._read_seconds = time.monotonic() - started
            mirror = self._mirror.view()
            # Pages shift when others delete, so an id that was not seen is asked for by name.
            unseen = set(mirror.table.ids_of(mirror.select(None, None))).difference(chunks)
            self._mirror.write(list(chunks.values()), None)
            self._copy(list(unseen))
            self._read_at = started

    def _copy(self, ids: Sequence[str]) -> None:
        chunks = list(self.find(ids))
        self._mirror.delete(list(set(ids).difference(_ids(chunks))), None)
        self._mirror.write(chunks, None)


class ChromaView(ChromaReader):
    """Ranks by the mirror or by Chroma, and always takes the chunks themselves from Chroma."""

    def __init__(self, collection: Any, mirror: Snapshot, store: ChromaStore) -> None:
        super().__init__(collection)
        self._mirror, self._store = mirror, store
        self.analyzer, self.version, self.sample = mirror.analyzer, mirror.version, mirror.sample

    def fetch(self, ids: Sequence[str]) -> list[Chunk | None]:
        chunks = super().fetch(ids)
        copies = zip(ids, chunks, self._mirror.fetch(ids), strict=True)
        if stale := [id_ for id_, chunk, mirrored in copies if chunk != mirrored]:
            self._store.repair(stale)
        return chunks

    def lexical(self, terms: Sequence[str], request: Request) -> tuple[Ranking, set[str]]:
        ranking, held = self._mirror.lexical(terms, request)
        ids, scores = cast("list[str]", ranking.ids), ranking.scores or []
        return Ranking.stored(self, ids, scores, score_kind="bm25", filtered=True), held

    def semantic(self, vector: Array, request: Request) -> Ranking:
        where, total = request.filter, self._mirror.count
        mask = self._mirror.mask(where) if where and total > _SMALL_COLLECTION else None
        if where and mask and mask.count:
            count = math.ceil(1.25 * request.depth * total / mask.count)
            if mask.count <= min(_MOST_TO_SCORE, count / 3):
                ids = self._mirror.table.ids_of(mask.rows.tolist())
                return replace(self.ranking(*self.measure(vector, ids)), filtered=True)
            while count <= _OVERFETCH_SHARE * total:
                ranking = self._overfetch(vector, count, mask, where)
                if len(ranking.ids) >= request.depth:
                    return ranking
                count *= 2
        return self.nearest(vector, to_where(where, OVERWRITTEN_KEYS), request)

    def _overfetch(self, vector: Array, count: int, mask: Mask, where: Filter) -> Ranking:
        """Query without a filter, and keep what the mirror knows to be eligible."""
        ids, distances = self.query(vector, count, None)
        rows = list(map(self._mirror.row_of, ids))
        new = self.fetch([id_ for id_, row in zip(ids, rows, strict=True) if row is None])
        admitted = {chunk.id for chunk in new if chunk and where.matches(chunk.fields)}
        kept = [
            at
            for at, row in enumerate(rows)
            if (ids[at] in admitted if row is None else mask.flags[row])
        ]
        ranking = self.ranking([ids[at] for at in kept], [distances[at] for at in kept])
        return replace(ranking, filtered=True)


def own_embedding(source: Any) -> Any:
    """The embedding that the store was given. Chroma's default is no evidence of anything."""
    embedding = getattr(source, "embeddings", None)
    if embedding is None:
        collection = _collection_of(source)
        functions = (
            collection._embedding_function,
            collection.configuration.get("embedding_function"),
        )
        named = (f for f in functions if f and type(f).__name__ != "DefaultEmbeddingFunction")
        embedding = next(named, None)
    if embedding is None:
        raise ValueError(
            "This store does not say which model made its vectors. Pass that model as embedding=. "
            'If Chroma embedded the texts itself, that is embedding="all-MiniLM-L6-v2". '
            "Pass embedding=None for lexical search alone."
        )
    return embedding


def _collection_of(source: Any) -> Any:
    collection = getattr(source, "_collection", source)
    if not is_a(collection, "chromadb.api.models.Collection", "Collection"):
        raise TypeError(
            f"A {type(source).__name__} is not a Chroma store. Give a chromadb collection, "
            "LangChain's Chroma or LlamaIndex's ChromaVectorStore."
        )
    return collection


def _ids(chunks: Any) -> list[str]:
    return [chunk.id for chunk in chunks]
