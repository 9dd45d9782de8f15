"""What an index needs from a store. One contract suite holds every store to it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.core.identity import DEFAULT_PLACE_KEYS, PlaceKeys, as_place_keys
from hybrid_rrf.core.legs import Ranking, Request
from hybrid_rrf.core.settings import expect, is_number
from hybrid_rrf.filters.tree import Filter
from hybrid_rrf.lexical.analysis import Analyzer
from hybrid_rrf.utils.arrays import Array

Ids = Sequence[str] | None
Where = Filter | None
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
        object.__setattr__(self, "place_keys", as_place_keys(self.place_keys))
        expect("search_metadata", keys, "a list of keys", all(isinstance(k, str) for k in keys))
        expect("k1", self.k1, "a number from 0 up", is_number(self.k1) and self.k1 >= 0)
        expect("b", self.b, "a number from 0 to 1", is_number(self.b) and 0 <= self.b <= 1)
        Analyzer(self.language)


class View(Protocol):
    """The store as both legs of one query see it."""

    def lexical(self, request: Request) -> Ranking:
        """The best eligible chunks by BM25."""

    def semantic(self, vector: Array, request: Request) -> Ranking:
        """The eligible chunks nearest to a vector."""


class Store(Protocol):
    """The record of an index's chunks."""

    lexical: str | None = None  # where the words of a user's vector store are searched
    in_memory: bool = False  # whether its searches only compute, and never wait
    as_stored: Callable[[Array], Array] | None = None  # what it makes of vectors, if it codes them

    def stored_settings(self) -> IndexSettings | None:
        """The settings that the store remembers, if any."""
        return None

    def open(self, settings: IndexSettings) -> None:
        """Get ready to serve under these settings, and remember them if it can."""

    def view(self) -> View:
        """The present state, for one query."""

    def find(self, ids: Ids = None, where: Where = None, vectors: bool = False) -> Iterator[Chunk]:
        """The chunks that have one of the ids and pass the filter. None restricts nothing."""

    def write(self, chunks: list[Chunk], replacing: Replacing | None) -> None:
        """Store chunks by id, and remove the others that `replacing` names just before that."""

    def delete(self, ids: Ids, where: Where) -> int:
        """Remove what `find` would give, and return how many that was."""

    def count(self) -> int:
        """The number of chunks."""

    def refresh(self) -> None:
        """Take in other programs' writes now."""

    def close(self) -> None:
        """Release what the store opened itself."""
        return
