"""What a leg is asked, and what it answers. An adapter implements `Leg`."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeVar

from hybrid_rrf.core.chunks import Chunk, to_chunk
from hybrid_rrf.core.filters import Filter, all_of
from hybrid_rrf.core.threads import wait_for

T = TypeVar("T")
_WIDENING = 4


@dataclass(slots=True)
class Request:
    """One query, as one leg is asked it."""

    query: str
    depth: int
    filter: Filter | None = None
    # LlamaIndex's QueryBundle, if the caller gave one: it may carry the query's embedding.
    bundle: Any = None
    # The caller's event loop, if the call was async. Legs always run on a thread.
    loop: asyncio.AbstractEventLoop | None = None
    timeout: float | None = None
    on_error: str = "raise"
    # False if nothing is listening, so that a leg may skip its framework's tracing.
    traced: bool = True
    # Common to the legs of one query, so that two legs on one store see one state of it.
    shared: dict[Any, Any] = field(default_factory=dict)

    @property
    def embedding(self) -> Sequence[float] | None:
        """The query's vector, if the caller gave one."""
        return getattr(self.bundle, "embedding", None)

    def wait_for(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the caller's loop, to which async clients are bound."""
        return wait_for(coroutine)


@dataclass(frozen=True, slots=True)
class Trust:
    """A factor on a leg's automatic weight, with the reason if the user should know it."""

    factor: float = 1.0
    reason: str | None = None


@dataclass(slots=True)
class Ranking:
    """A leg's answer, best first. Text is loaded only for the hits that need it."""

    ids: Sequence[str | None]
    # The chunks at some positions; None for one that was deleted meanwhile.
    load: Callable[[Sequence[int]], Sequence[Chunk | None]]
    scores: Sequence[float] | None = None  # higher is better
    score_kind: str | None = None
    notes: Sequence[str] = ()
    # Whether the leg has held every hit to the filter, so that only returned ones are rechecked.
    filtered: bool = False
    # Legs that name the same store hold the same copy of each chunk, under the same id.
    store: "Fetcher | None" = None
    # What the leg knows of its own worth for this query. Only `weights="auto"` asks.
    trust: Callable[[], Trust] = Trust

    @classmethod
    def of(
        cls, chunks: Sequence[Chunk], scores: Sequence[float] | None = None, **more: Any
    ) -> "Ranking":
        """A ranking of chunks that are already at hand."""
        ids = [chunk.id for chunk in chunks]
        return cls(ids, lambda positions: [chunks[i] for i in positions], scores, **more)

    @classmethod
    def lazy(
        cls, ids: Sequence[str | None], items: Sequence[Any], *more: Any, **named: Any
    ) -> "Ranking":
        """A ranking of documents or nodes, few of which will have to be read as chunks."""
        return cls(ids, lambda positions: [to_chunk(items[i]) for i in positions], *more, **named)

    @classmethod
    def stored(
        cls, store: "Fetcher", ids: Sequence[str], scores: Sequence[float], **more: Any
    ) -> "Ranking":
        """A ranking of ids whose chunks a store gives on demand."""
        return cls(ids, lambda at: store.fetch([ids[i] for i in at]), scores, store=store, **more)

    @property
    def origin(self) -> int:
        """Equal for rankings whose chunks are the same copies."""
        return id(self if self.store is None else self.store)

    def chunks(self) -> Sequence[Chunk | None]:
        """Every hit's chunk."""
        return self.load(range(len(self.ids)))

    def loaded(self) -> "Ranking":
        """The same ranking, with every chunk fetched once."""
        chunks = self.chunks()
        return replace(self, load=lambda positions: [chunks[i] for i in positions])

    def first(self, count: int) -> "Ranking":
        """The ranking down to a depth."""
        if count >= len(self.ids):
            return self
        return replace(self, ids=self.ids[:count], scores=self.scores and self.scores[:count])

    def keep(self, positions: Sequence[int]) -> "Ranking":
        """The ranking of the hits at these positions alone."""
        return replace(
            self,
            ids=[self.ids[i] for i in positions],
            load=lambda wanted: self.load([positions[i] for i in wanted]),
            scores=None if self.scores is None else [self.scores[i] for i in positions],
        )


class Fetcher(Protocol):
    """A store as one query sees it."""

    def fetch(self, ids: Sequence[str]) -> Sequence[Chunk | None]:
        """The chunk under each id, or None. Asking again costs nothing more."""


class Remote:
    """A `Fetcher` for a store that is slow to ask: each id is asked for once."""

    def __init__(self, find: Callable[[Sequence[str]], Iterable[Chunk]]) -> None:
        self._find = find
        self._fetched: dict[str, Chunk | None] = {}

    def fetch(self, ids: Sequence[str]) -> list[Chunk | None]:
        """The chunk under each id as the store has it now, or None."""
        if missing := [id_ for id_ in ids if id_ not in self._fetched]:
            found = {chunk.id: chunk for chunk in self._find(missing)}
            self._fetched |= {id_: found.get(id_) for id_ in missing}
        return [self._fetched[id_] for id_ in ids]


@dataclass(frozen=True)
class OpaqueFilter:
    """A restriction on one leg that cannot be put on the others, such as a function."""

    description: str
    # Whether a filter that binds every leg already excludes all that this one does.
    follows_from: Callable[[Filter], bool] = lambda _: False


def shareable(filters: Iterable[Filter | OpaqueFilter]) -> Filter | None:
    """Those of a leg's own filters that can be put on other legs, as one."""
    return all_of(*(where for where in filters if not isinstance(where, OpaqueFilter)))


class Leg:
    """One retriever under fusion. `search` must be safe to call from many threads."""

    name = "leg"
    # The framework, if any, in which calling the leg leaves a trace without our help.
    traced_by: str | None = None

    def search(self, request: Request) -> Ranking:
        """Return at least `request.depth` eligible hits if there are that many.

        Hits that fail the filter may be among them: they are removed afterwards.
        """
        raise NotImplementedError

    def own_filters(self) -> Sequence[Filter | OpaqueFilter]:
        """What the user has restricted this leg to."""
        return ()

    def deepened(self, count: int) -> Any:
        """For a retriever that holds this one: a copy that returns `count` hits, if it has one."""
        return None

    def prepare(self, queries: Sequence[str]) -> Sequence[dict[Any, Any]]:
        """Do the work that a batch can share. Each dict joins one query's `Request.shared`."""
        return [{} for _ in queries]

    def blocks(self, shared: dict[Any, Any]) -> bool:
        """False if the leg will only compute, briefly: a thread would cost more than it gains."""
        return True

    def refresh(self) -> None:
        """Take in other programs' writes now, if the leg can be behind them."""

    def scan(self, names: Sequence[str] | None) -> Iterable[Chunk] | None:
        """At least the chunks whose id or source is named (None names all), if the leg can tell.

        Evaluation explains misses by it.
        """
        return None


def widen(
    fetch: Callable[[int], Ranking], request: Request, limit: float = float("inf")
) -> Ranking:
    """Ask for ever more hits, until `depth` of them are eligible or there are no more."""
    count, where = request.depth, request.filter
    while True:
        ranking = fetch(count)
        if where is None:
            return ranking
        ranking = ranking.loaded()
        exhausted = len(ranking.ids) < count or count >= limit
        if exhausted or count_eligible(ranking, where) >= request.depth:
            return ranking
        count = int(min(count * _WIDENING, limit))


def count_eligible(ranking: Ranking, where: Filter) -> int:
    """How many of a ranking's hits pass a filter."""
    return sum(chunk is not None and where.matches(chunk.fields) for chunk in ranking.chunks())
