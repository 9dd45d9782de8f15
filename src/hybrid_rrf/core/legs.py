"""What a leg is asked, and what it answers. A leg is one retriever under fusion."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, compress
from operator import neg
from typing import Any, Self

import numpy as np

from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.filters.tree import NOTHING, Filter, passes
from hybrid_rrf.utils.arrays import Array, as_vector

_WIDENING = 4
Hits = Sequence[Chunk | None]
Ask = Callable[["Request"], "Ranking"]
# A store as one query sees it: the chunk under each id, or None. Asking again gives the same.
Fetch = Callable[[Sequence[str]], Hits]


@dataclass(frozen=True, slots=True)
class Request:
    """One query, as one leg is asked it."""

    query: str
    depth: int
    filter: Filter | None = None
    bundle: Any = None  # LlamaIndex's QueryBundle, if the caller gave one
    allow_partial: bool = False  # whether part of an answer, with a note, is better than an error
    max_concurrency: int | None = None  # for the legs of a hybrid retriever inside
    recheck: Any = None  # the `Recheck` for a BM25 retriever that is deep inside the leg

    @property
    def finds_nothing(self) -> bool:
        """Whether no chunk can pass, or the query is blank, which hosted models refuse."""
        if self.query.strip() or getattr(self.bundle, "embedding", None) is not None:
            return self.filter == NOTHING
        return self.filter == NOTHING or not getattr(self.bundle, "custom_embedding_strs", None)

    def vector(self, embed: Callable[[str], Any]) -> Array:
        """The vector to search for: the caller's, or the mean for the texts that stand for it."""
        given = getattr(self.bundle, "embedding", None)
        if given is None:
            texts = getattr(self.bundle, "custom_embedding_strs", None)
            given = np.mean(list(map(embed, texts)), axis=0) if texts else embed(self.query)
        return as_vector(given, "the query")


@dataclass(slots=True)
class Ranking:
    """A leg's answer, best first. Its chunks are at hand, or a `source` gives them on demand."""

    ids: Sequence[str]  # "" for a hit that has none
    scores: Sequence[float] | None = None  # higher is better
    score_kind: str | None = None
    hits: Hits = ()
    source: Fetch | None = None  # legs that name the same one share each chunk and its id
    current: Callable[[Hits], Hits] | None = None  # gives a copy's hits as its store has them now
    notes: Sequence[str] = ()
    # Whether the leg has held every hit to the filter, so that only returned ones are rechecked.
    filtered: bool = False
    # Whether the store made up the ids, so that another leg may know the chunks by other ids.
    made_up_ids: bool = False
    searched_in: str | None = None  # "store" or "memory", for the words of a user's vector store
    # For the automatic weights: whether BM25's best hit holds only one of several query terms,
    # and the weight that the leg has earned if its best hit holds a code or phrase exactly.
    one_word: bool = False
    boost: float = 1.0

    @classmethod
    def of(cls, chunks: Sequence[Chunk], scores: Iterable[Any] | None = None, **more: Any) -> Self:
        """A ranking of chunks that are already at hand."""
        listed = None if scores is None else list(scores)  # they may be an array
        return cls([chunk.id or "" for chunk in chunks], listed, hits=chunks, **more)

    @classmethod
    def on_demand(
        cls, ids: list[Any], items: list[Any], read: Callable[..., Chunk], scores: Any, **more: Any
    ) -> Self:
        """`of`, for items that are read as chunks only when needed, if ids tell them apart."""
        if not all(ids) or len(by_id := dict(zip(ids, items, strict=True))) < len(ids):
            return cls.of(list(map(read, items)), scores, **more)
        source = Remote(lambda wanted: [read(by_id[id_]) for id_ in wanted])
        return cls(ids, scores, source=source, **more)

    @classmethod
    def by_score(cls, ids: Iterable[str], scores: Iterable[float], kind: str, **more: Any) -> Self:
        """Ids by falling score, and by rising id among equals."""
        pairs = sorted(zip(map(neg, scores), ids, strict=True))
        return cls([id_ for _, id_ in pairs], [-score for score, _ in pairs], kind, **more)

    def chunks(self, count: int | None = None) -> Hits:
        """The chunk of each hit, or of the first few. One that was deleted meanwhile is None."""
        return self.source(self.ids[:count]) if self.source else self.hits[:count]

    def first(self, count: int) -> "Ranking":
        return self if count >= len(self.ids) else self.keep(range(count))

    def keep(self, positions: Sequence[int]) -> "Ranking":
        """The ranking of the hits at these positions alone."""
        return replace(
            self,
            ids=[self.ids[at] for at in positions],
            scores=self.scores and [self.scores[at] for at in positions],
            hits=self.hits and [self.hits[at] for at in positions],
        )

    def those(self, flags: Iterable[object]) -> "Ranking":
        """The ranking of the hits whose flags are true."""
        return self.keep(list(compress(range(len(self.ids)), flags)))

    def passing(self, where: Filter | None) -> "Ranking":
        """The hits that still exist and pass a filter."""
        kept = self.those(chunk and passes(where, chunk.fields) for chunk in self.chunks())
        return replace(kept, filtered=True)


class Remote:
    """A `Fetch` for a store that can change and is slow to ask: each id is asked for once."""

    def __init__(self, find: Callable[[Sequence[str]], Iterable[Chunk]]) -> None:
        self._find = find
        self._fetched: dict[str, Chunk | None] = {}

    def __call__(self, ids: Sequence[str]) -> list[Chunk | None]:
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
    """One retriever under fusion. A subclass needs `search`, and may refine the rest."""

    name = "leg"
    owner: object = None  # the user's object that the leg calls, by which a hung one is known
    alters_hits = False  # whether it returns anything but what its `parts` found
    # The metadata that its vectors cover beside the text. None if they may be of something else.
    embedded_keys: Sequence[str] | None = ()
    rewritten: Callable[[str], "Leg"] | None = None  # if an LLM writes its search for each query
    may_wait = True  # whether it may wait for a server or a model, so that searches should overlap
    scans_long = False  # whether it spends most of a search outside the GIL

    def search(self, request: Request) -> Ranking:
        """Return at least `request.depth` eligible hits if there are that many.

        Hits that fail the filter may be among them: they are removed afterwards. Many threads may
        call this at once.
        """
        raise NotImplementedError

    def own_filters(self) -> Sequence[Restriction]:
        """What the user has restricted this leg to. It binds the other legs too."""
        return ()

    def parts(self) -> Sequence["Leg"]:
        """The legs to which a known wrapper hands its search, under the call's config."""
        return ()

    def leaves(self) -> list["Leg"]:
        """The legs that do the searching, however deeply they are wrapped."""
        return [leaf for part in self.parts() for leaf in part.leaves()] or [self]

    def innermost(self) -> "Leg":
        """The one leg whose hits this one returns as they are, or else this one."""
        parts = () if self.alters_hits else self.parts()
        return parts[0].innermost() if len(parts) == 1 else self

    def refresh(self) -> None:
        """Take in other programs' writes now, if the leg can be behind them."""
        for part in self.parts():
            part.refresh()

    def scan(self, names: Sequence[str] | None) -> Iterable[Chunk] | None:
        """At least the chunks whose id or source is named, or all. None if it cannot tell."""
        scans: list[Any] = [] if self.alters_hits else [part.scan(names) for part in self.parts()]
        return chain(*scans) if scans and None not in scans else None

    def runs_inline(self, request: Request) -> bool:
        """Whether a thread would cost a search more than it gains."""
        return False

    def for_batch(self, queries: Sequence[str]) -> "Leg":
        """The leg, with the work that these queries can share already done."""
        return self

    @property
    def owner_id(self) -> int:
        """Equal for legs that call the same object."""
        return id(self if self.owner is None else self.owner)


class VectorStoreLeg(Leg):
    """A leg over a store, of which a BM25 leg may hold a stale copy."""

    store: Any
    is_listed = False  # whether it has a `listing`; if not, finding a text takes a search

    def get(self, ids: Sequence[str]) -> Iterable[Chunk]:
        """The chunks that the store has now under these ids."""
        raise NotImplementedError

    def listing(self) -> Iterable[Chunk]:
        return self.scan(None) or ()

    def with_texts(self, texts: Collection[str]) -> Iterable[Chunk]:
        """At least the chunks that the store has now with these texts."""
        raise NotImplementedError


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
