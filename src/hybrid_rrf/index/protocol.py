"""What an index needs from a store. One contract suite holds every store to it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.core.identity import DEFAULT_PLACE_KEYS, PlaceKeys
from hybrid_rrf.core.legs import ChunkSource, Ranking, Request
from hybrid_rrf.core.settings import is_number
from hybrid_rrf.filters.tree import Filter
from hybrid_rrf.lexical.analysis import Analyzer
from hybrid_rrf.utils.arrays import Array

# Gives the ids of the chunks that a write replaces. It reads the store, and may refuse the write.
Replacing = Callable[[], Iterable[str]]


@dataclass(frozen=True)
class IndexSettings:
    """What is stored with an index. `model` is None for a lexical-only one."""

    model: str | None = None
    language: str = "english"
    k1: float = 1.2
    b: float = 0.75
    search_metadata: tuple[str, ...] = ()
    place_keys: PlaceKeys = DEFAULT_PLACE_KEYS

    def __post_init__(self) -> None:
        # JSON gives lists and dictionaries back.
        keys = self.search_metadata
        keys = (keys,) if isinstance(keys, str) else tuple(keys)
        object.__setattr__(self, "search_metadata", keys)
        if isinstance(self.place_keys, dict):
            object.__setattr__(self, "place_keys", PlaceKeys(**self.place_keys))
        if not isinstance(self.place_keys, PlaceKeys):
            raise TypeError(f"place_keys must be a PlaceKeys, not {self.place_keys!r}.")
        if not all(isinstance(key, str) for key in keys):
            raise ValueError(f"search_metadata must be a list of metadata keys, not {keys!r}.")
        Analyzer(self.language)
        if not (is_number(self.k1) and self.k1 >= 0):
            raise ValueError(f"k1 must be a number from 0 up, not {self.k1!r}.")
        if not (is_number(self.b) and 0 <= self.b <= 1):
            raise ValueError(f"b must be a number from 0 to 1, not {self.b!r}.")


class View(ChunkSource, Protocol):
    """The store as both legs of one query see it."""

    def lexical(self, request: Request) -> Ranking:
        """The best eligible chunks by BM25."""

    def semantic(self, vector: Array, request: Request) -> Ranking:
        """The eligible chunks nearest to a vector."""


class Store(ABC):
    """The record of an index's chunks."""

    in_memory: bool = False  # whether its searches only compute, and never wait

    def stored_settings(self) -> IndexSettings | None:
        """The settings that the store remembers, if any."""
        return None

    @abstractmethod
    def open(self, settings: IndexSettings) -> None:
        """Get ready to serve under these settings, and remember them if it can."""

    @abstractmethod
    def view(self) -> View:
        """The present state, for one query."""

    @abstractmethod
    def find(
        self, ids: Sequence[str] | None = None, where: Filter | None = None, vectors: bool = False
    ) -> Iterator[Chunk]:
        """The chunks that have one of the ids and pass the filter. None restricts nothing."""

    @abstractmethod
    def write(self, chunks: list[Chunk], replacing: Replacing | None) -> None:
        """Store chunks by id, and remove the others that `replacing` names just before that."""

    @abstractmethod
    def delete(self, ids: Sequence[str] | None, where: Filter | None) -> int:
        """Remove what `find` would give, and return how many that was."""

    @abstractmethod
    def count(self) -> int:
        """The number of chunks."""

    @abstractmethod
    def refresh(self) -> None:
        """Take in other programs' writes now."""

    def close(self) -> None:  # noqa: B027
        """Release what the store opened itself."""
