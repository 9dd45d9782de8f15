"""What we need to know about a vector database. It serves both frameworks."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, Protocol, Self, runtime_checkable

from hybrid_rrf.backends.metrics import COSINE, Metric
from hybrid_rrf.backends.pushdown import Dialect
from hybrid_rrf.core.chunks import Chunk, to_chunk
from hybrid_rrf.core.legs import Ranking, Remote
from hybrid_rrf.errors import FilterError, StoreError
from hybrid_rrf.filters.syntax import parse_filter
from hybrid_rrf.filters.tree import PATTERNS, Filter, conditions_of
from hybrid_rrf.utils.arrays import Array


class AtHand(Remote):
    """A ranking's `source` for hits that came with the search, and are only parsed on demand."""


class Backend(ABC):
    """One vector store. A subclass needs `nearest`, `get` and `scan`, and may refine the rest.

    Its methods are called from many threads. They obey `arguments` exactly as the store means
    them. They apply `where` as far as the store gets it right, and never drop an eligible chunk:
    the caller removes the others.
    """

    metric: Metric = COSINE
    embedding: Any = None  # the model that the store was given, if it has one
    dialect: Dialect = Dialect()  # which search arguments we understand, and what they mean
    arguments: Mapping[str, Any] = {}  # those that the user's retriever gives
    scope: Filter | None = None  # see `within`
    mode: Literal["dense", "sparse", "hybrid"] = "dense"  # what the store's own search goes by
    # Whether the store makes up ids, such as row numbers, that no other leg can know.
    makes_ids: bool = False
    # False if its `version` and `stamps` only tell of chunks that were added or deleted.
    shows_edits: bool = True
    # Whether a filter costs the store more than a deeper search without one.
    filters_slowly: bool = False

    @abstractmethod
    def nearest(self, vector: Array, count: int, where: Filter | None) -> Ranking:
        """The nearest `count` chunks, and fewer only if the store has no more that pass.

        The ranking is marked `filtered` if the store applied all of `where` exactly.
        """

    @abstractmethod
    def get(self, ids: Sequence[str], vectors: bool = False) -> Iterable[Chunk]:
        """The chunks that have one of the ids. An id that the store cannot hold is no error."""

    @abstractmethod
    def scan(self, where: Filter | None = None, vectors: bool = False) -> Iterable[Chunk]:
        """Every chunk, read in pages."""

    def nearest_among(self, vector: Array, count: int, ids: Sequence[str]) -> Ranking:
        """The nearest `count` of the chunks with these ids, by exact search."""
        chunks = list(self.get(ids, vectors=True))
        return self.ranking(chunks, self.metric.of(chunks, vector)).first(count)

    def as_stored(self, vectors: Array) -> Array:
        """Rows as `get` would give them back, if the store compresses them."""
        return vectors

    def ranking(self, chunks: Sequence[Chunk], scores: Sequence[float], **more: Any) -> Ranking:
        """Hits by falling score, and by id among equals."""
        order = sorted(range(len(chunks)), key=lambda at: (-scores[at], chunks[at].id))
        return Ranking.of(chunks, scores, **{"score_kind": self.metric.name} | more).keep(order)

    def restricted(self, arguments: Mapping[str, Any]) -> Self:
        """The same store, as a retriever with these search arguments sees it."""
        view = copy.copy(self)
        view.arguments = arguments
        return view

    def within(self, scope: Filter | None) -> Self:
        """The same store, which may leave the chunks that fail a filter out of its `stamps`."""
        view = copy.copy(self)
        view.scope = scope
        return view

    def check_copy(self) -> None:
        """Raise if one copy of the store's chunks cannot serve all requests."""
        return

    def written_filter(self) -> Filter | None:
        """What `arguments` restrict, if our filters can say it up to the store's `dialect`.

        If this is None, the store is asked which of the other legs' hits pass.
        """
        name = self.dialect.filter_argument
        if self.dialect.restrictions_in(self.arguments).keys() == {name}:
            with suppress(FilterError):
                where = parse_filter(self.arguments[name])
                # Stores compare timestamps as text, and match a pattern against any value's text.
                if where and not any(c.instants or c.op in PATTERNS for c in conditions_of(where)):
                    return where
        return None


@runtime_checkable
class TextSearch(Protocol):
    """A backend that can search words in its database, so that it needs no copy."""

    def has_text_index(self) -> bool:
        """Whether this store is set up for that."""

    def matching(self, query: str, count: int, where: Filter | None) -> Ranking:
        """As `nearest`, for the chunks with any of a query's words. No text is query syntax."""

    def create_text_index(self, language: str | None) -> None:
        """Set the store up, unless it is."""
        if not self.has_text_index():
            raise StoreError(
                "This database takes a text index only when a collection is made. Set the store "
                'up for hybrid search and fill it anew, or keep a copy with lexical="memory".'
            )


@runtime_checkable
class Watched(Protocol):
    """A backend that can tell what other programs wrote, so that its mirror need not read all."""

    def version(self) -> Hashable:
        """A value that differs after any write, or None if the store cannot tell cheaply."""
        return None

    def stamps(self) -> Mapping[str, Hashable] | None:
        """For each id, a value that differs after a write to it, or None if that is not cheap."""
        return None


@runtime_checkable
class Writable(Protocol):
    """A backend through which an index can write."""

    def upsert(self, chunks: Sequence[Chunk]) -> None:
        """Store chunks with their vectors, replacing by id."""

    def delete(self, ids: Sequence[str]) -> None:
        """Remove chunks."""


class Assisting(Backend):
    """A backend that helps with searches that the framework runs, such as by a threshold."""

    def search_arguments(self, where: Filter | None) -> Mapping[str, Any]:
        """`arguments`, with as much of `where` added as the store gets right."""
        return self.arguments

    def chunk_of(self, hit: Any) -> Chunk:
        """A document or node from such a search, under the store's real id."""
        return to_chunk(hit)
