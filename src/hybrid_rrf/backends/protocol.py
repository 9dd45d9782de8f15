"""What we need to know about a vector database. It serves both frameworks."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from hybrid_rrf.backends.pushdown import Dialect
from hybrid_rrf.core.chunks import Chunk, to_chunk
from hybrid_rrf.core.legs import Ranking, Remote
from hybrid_rrf.errors import FilterError, StoreError
from hybrid_rrf.filters.syntax import parse_filter
from hybrid_rrf.filters.tree import Filter, conditions_of
from hybrid_rrf.utils.arrays import Array, unit


@dataclass(frozen=True)
class Metric:
    """How a store scores a vector against a query. Higher is better."""

    name: str
    scores: Callable[[Array, Array], Array]  # of a matrix's rows against one vector


# For unit vectors all three equal the cosine, so one `min_score` suits them all.
COSINE = Metric("cosine", lambda rows, query: unit(rows) @ unit(query))
INNER_PRODUCT = Metric("inner product", lambda rows, query: rows @ query)
EUCLIDEAN = Metric("1 - squared l2 / 2", lambda rows, query: 1 - ((rows - query) ** 2).sum(1) / 2)


class Backend(ABC):
    """One vector store. A subclass needs `nearest`, `get` and `scan`, and may refine the rest.

    Its methods are called from many threads. They obey `arguments` exactly as the store means
    them. They apply `where` as far as the store gets it right, and never drop an eligible chunk:
    the caller removes the others.
    """

    metric: Metric = COSINE
    embedding: Any = None  # the model that the store was given, if it has one
    dialect: Dialect = Dialect()
    # Whether the store makes up ids, such as row numbers, that no other leg can know.
    makes_ids: bool = False
    # Whether a filter costs the store more than a deeper search without one.
    filters_slowly: bool = False

    # The names of a leg's own search arguments that we understand. Any other is refused.
    restricting: ClassVar[frozenset[str]] = frozenset()
    harmless: ClassVar[frozenset[str]] = frozenset()
    filter_argument = "filter"  # the one that holds a filter in the dictionary form
    arguments: Mapping[str, Any] = {}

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
        return self.nearest_of(vector, count, list(self.get(ids, vectors=True)))

    def nearest_of(self, vector: Array, count: int, chunks: Sequence[Chunk]) -> Ranking:
        """The nearest `count` of some chunks that have their vectors."""
        rows = np.reshape([chunk.vector for chunk in chunks], (len(chunks), len(vector)))
        return self.ranking(chunks, self.metric.scores(rows, vector).tolist()).first(count)

    def ranking(self, chunks: Sequence[Chunk], scores: Sequence[float]) -> Ranking:
        """Hits by falling score, and by id among equals."""
        order = sorted(range(len(chunks)), key=lambda at: (-scores[at], chunks[at].id))
        return Ranking.of(
            [chunks[at] for at in order], [scores[at] for at in order], score_kind=self.metric.name
        )

    def ranking_by_id(self, ids: Iterable[str], scores: Collection[float], **more: Any) -> Ranking:
        """`ranking`, for hits whose chunks are fetched only if they are needed."""
        return Ranking.by_score(ids, scores, self.metric.name, source=Remote(self.get), **more)

    # A leg's own search arguments

    def restricted(self, arguments: Mapping[str, Any]) -> Self:
        """The same store, as a leg with these `restricting` and `harmless` arguments sees it."""
        view = copy.copy(self)
        view.arguments = arguments
        return view

    def written_filter(self) -> Filter | None:
        """What `arguments` restrict, if our filters can say it up to the store's `dialect`.

        If this is None, the store is asked which of the other legs' hits pass.
        """
        if self.restricting.intersection(self.arguments) == {self.filter_argument}:
            with suppress(FilterError):
                where = parse_filter(self.arguments[self.filter_argument])
                if where and not any(condition.instants for condition in conditions_of(where)):
                    return where
        return None

    def rejects_filter(self) -> bool:
        """Whether the store would refuse the `filter_argument`, which we then apply ourselves."""
        return False

    def search_arguments(self, where: Filter | None) -> Mapping[str, Any]:
        """`arguments` with `where` added, for a search that the framework runs, such as MMR."""
        return self.arguments

    def chunk_of(self, hit: Any) -> Chunk:
        """A document or node from the framework's own search, under the store's real id."""
        return to_chunk(hit)

    # Noticing other programs' writes

    def version(self) -> Hashable:
        """A value that differs after any write, or None if the store cannot tell cheaply."""
        return None

    def stamps(self) -> Mapping[str, Hashable] | None:
        """For each id, a value that differs after a write to it, or None if that is not cheap."""
        return None

    # Writing

    def upsert(self, chunks: Sequence[Chunk]) -> None:
        """Store chunks with their vectors, replacing by id."""
        raise StoreError(_READ_ONLY)

    def delete(self, ids: Sequence[str]) -> None:
        """Remove chunks."""
        raise StoreError(_READ_ONLY)


_READ_ONLY = (
    "hybrid-rrf only reads this kind of store. Write with the store's own methods: "
    "the index catches up by itself, or at once if you call refresh()."
)
