"""What some legs can do besides searching. A leg needs none of these."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.core.legs import Leg


class Refreshes(ABC):
    """A leg that can be behind other programs' writes."""

    @abstractmethod
    def refresh(self) -> None:
        """Take them in now."""


class Scans(ABC):
    """A leg that can list its chunks. Evaluation explains misses by it."""

    @abstractmethod
    def scan(self, names: Sequence[str] | None) -> Iterable[Chunk] | None:
        """At least the chunks whose id or source is named, or all. None if it cannot tell."""


class Record(ABC):
    """A leg over a vector store that can give chunks by id."""

    store: Any

    @abstractmethod
    def look_up(self, ids: Sequence[str]) -> Iterable[Chunk]:
        """The chunks that the store has now under these ids."""


class Copy(Scans):
    """A leg that holds its chunks in memory, and so may be a stale copy of a `Record`."""

    @abstractmethod
    def statistics(self) -> object:
        """The object that stands for these chunks, however often the retriever is copied."""

    @abstractmethod
    def size(self) -> int:
        """The number of chunks."""

    @abstractmethod
    def chunk_at(self, row: int) -> Chunk:
        """One of the chunks."""

    def scan(self, names: Sequence[str] | None) -> Iterable[Chunk]:
        return map(self.chunk_at, range(self.size()))


class Local(ABC):
    """A leg that may run wholly in this process."""

    @abstractmethod
    def inline(self) -> bool:
        """Whether a thread would cost a search more than it gains. If so, it never waits."""

    @abstractmethod
    def for_batch(self, queries: Sequence[str]) -> Leg:
        """The leg, with the work that these queries can share already done."""


class Wraps(ABC):
    """A leg that hands each search to another."""

    @abstractmethod
    def current(self) -> Leg:
        """The leg that a search would reach now."""


def runs_inline(leg: Leg) -> bool:
    """Whether a leg is better run on the caller's thread."""
    return isinstance(leg, Local) and leg.inline()


def offering(leg: Leg, capability: Any) -> Any:
    """The leg, or the one that it wraps, if it has a capability. Otherwise None."""
    inner = leg.current() if isinstance(leg, Wraps) else leg
    return inner if isinstance(inner, capability) else None
