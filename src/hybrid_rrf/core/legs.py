"""What a leg is asked, and what it answers. A leg is one retriever under fusion."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.filters.tree import Filter, passes
from hybrid_rrf.utils.arrays import Array

_WIDENING = 4


@dataclass(frozen=True, slots=True)
class Request:
    """One query, as one leg is asked it."""

    query: str
    depth: int
    filter: Filter | None = None
    bundle: Any = None  # LlamaIndex's QueryBundle, if the caller gave one
    allow_partial: bool = False  # whether part of an answer, with a note, is better than an error

    def vector(self, embed: Callable[[str], Any]) -> Array:
        """The vector to search for: the caller's, or the mean for the texts that stand for it."""
        given = getattr(self.bundle, "embedding", None)
        if given is None:
            texts = getattr(self.bundle, "custom_embedding_strs", None)
            given = np.mean(list(map(embed, texts)), axis=0) if texts else embed(self.query)
        return np.asarray(given, np.float32)


@dataclass(frozen=True, slots=True)
class Confidence:
    """A factor on a leg's automatic weight."""

    factor: float = 1.0
    one_word: bool = False  # whether BM25's best hit holds only one of several query terms


@dataclass(slots=True)
class Ranking:
    """A leg's answer, best first. Text is loaded only for the hits that need it."""

    ids: Sequence[str | None]
    # The chunks at some positions, with None for one that was deleted meanwhile.
    load: Callable[[Sequence[int]], Sequence[Chunk | None]]
    scores: Sequence[float] | None = None  # higher is better
    score_kind: str | None = None
    notes: Sequence[str] = ()
    # Whether the leg has held every hit to the filter, so that only returned ones are rechecked.
    filtered: bool = False
    # Where the chunks come from. Legs that name the same store share each chunk and its id.
    store: "ChunkSource | None" = None
    # Whether the store made up the ids, so that another leg may know the chunks by other ids.
    made_up_ids: bool = False
    confidence: Confidence = Confidence()

    @classmethod
    def of(
        cls, chunks: Sequence[Chunk], scores: Sequence[float] | None = None, **more: Any
    ) -> "Ranking":
        """A ranking of chunks that are already at hand."""
        ids = [chunk.id for chunk in chunks]
        return cls(ids, lambda positions: [chunks[i] for i in positions], scores, **more)

    @classmethod
    def stored(
        cls, store: "ChunkSource", ids: Sequence[str], scores: Sequence[float] | None, **more: Any
    ) -> "Ranking":
        """A ranking of ids whose chunks a store gives on demand."""
        return cls(ids, lambda at: store.fetch([ids[i] for i in at]), scores, store=store, **more)

    def chunks(self) -> Sequence[Chunk | None]:
        """Every hit's chunk."""
        return self.load(range(len(self.ids)))

    def loaded(self) -> "Ranking":
        """The same ranking, with every chunk fetched once."""
        chunks = self.chunks()
        return replace(self, load=lambda positions: [chunks[i] for i in positions])

    def first(self, count: int) -> "Ranking":
        """The ranking down to a depth."""
        return self if count >= len(self.ids) else self.keep(range(count))

    def keep(self, positions: Sequence[int]) -> "Ranking":
        """The ranking of the hits at these positions alone."""
        return replace(
            self,
            ids=[self.ids[i] for i in positions],
            load=lambda wanted: self.load([positions[i] for i in wanted]),
            scores=None if self.scores is None else [self.scores[i] for i in positions],
        )

    def passing(self, where: Filter | None) -> "Ranking":
        """The hits that still exist and pass a filter."""
        loaded = self.loaded()
        kept = [at for at, c in enumerate(loaded.chunks()) if c and passes(where, c.fields)]
        return replace(loaded.keep(kept), filtered=True)


class ChunkSource(Protocol):
    """A store as one query sees it."""

    def fetch(self, ids: Sequence[str]) -> Sequence[Chunk | None]:
        """The chunk under each id, or None. Asking again gives the same answer."""


class Remote:
    """A `ChunkSource` for a store that can change and is slow to ask: each id is asked for once."""

    def __init__(self, find: Callable[[Sequence[str]], Iterable[Chunk]]) -> None:
        self._find = find
        self._fetched: dict[str, Chunk | None] = {}

    def fetch(self, ids: Sequence[str]) -> list[Chunk | None]:
        """The chunk under each id as the store has it now, or None."""
        if missing := [id_ for id_ in dict.fromkeys(ids) if id_ not in self._fetched]:
            found = {chunk.id: chunk for chunk in self._find(missing)}
            self._fetched |= {id_: found.get(id_) for id_ in missing}
        return [self._fetched[id_] for id_ in ids]


@dataclass(frozen=True)
class StoreFilter:
    """A restriction in a store's own terms, which its leg applies by itself.

    The other legs are held to `for_others`, or else the store says which of their hits it `admits`.
    """

    written: Any  # as a `Filter` if it can be read as one, and else as the user gave it
    for_others: Filter | None = None
    admits: Callable[[Sequence[Chunk]], Sequence[bool]] | None = None
    for_owner: Filter | None = None  # what the leg's own hits must pass as well


@dataclass(frozen=True)
class OpaqueFilter:
    """A restriction on one leg that cannot be put on the others."""

    description: str
    # Whether a filter that binds every leg already excludes all that this one does.
    follows_from: Callable[[Filter], bool] = lambda _: False


Restriction = Filter | StoreFilter | OpaqueFilter


class Leg:
    """One retriever under fusion: a search, and what restricts it."""

    name = "leg"
    owner: object = None  # the user's object that the leg calls, by which a hung one is known

    @property
    def owner_id(self) -> int:
        """Equal for legs that call the same object."""
        return id(self if self.owner is None else self.owner)

    def search(self, request: Request) -> Ranking:
        """Return at least `request.depth` eligible hits if there are that many.

        Hits that fail the filter may be among them: they are removed afterwards. Many threads may
        call this at once.
        """
        raise NotImplementedError

    def own_filters(self) -> Sequence[Restriction]:
        """What the user has restricted this leg to. It binds the other legs too."""
        return ()


def widen(
    fetch: Callable[[int], Ranking],
    request: Request,
    limit: float = float("inf"),
    eligible: Callable[[Ranking], Ranking] | None = None,
) -> Ranking:
    """Ask for ever more hits, until `depth` of them are eligible or no more come.

    A short answer alone proves nothing: the retriever may drop repeats after it counts.
    `eligible` gives the hits that count, which by default are those that pass the filter.
    """
    count, before = request.depth, -1
    while True:
        ranking = fetch(count)
        if eligible is None and request.filter is None:
            return ranking
        kept = eligible(ranking) if eligible else ranking.passing(request.filter)
        if len(kept.ids) >= request.depth or len(ranking.ids) <= before or count >= limit:
            return kept if eligible else ranking
        count, before = int(min(count * _WIDENING, limit)), len(ranking.ids)
