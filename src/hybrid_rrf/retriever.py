"""What the two framework classes have in common."""

import copy
from asyncio import Semaphore, get_running_loop
from collections.abc import AsyncIterator, Hashable, Iterable, Mapping
from contextlib import ExitStack, asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from types import MappingProxyType
from typing import Any, Self, TypeVar
from weakref import WeakValueDictionary

from hybrid_rrf.adapters import named_legs
from hybrid_rrf.adapters.rerankers import Reranker
from hybrid_rrf.adapters.restrictions import FilteredLeg
from hybrid_rrf.core import pipeline
from hybrid_rrf.core.chunks import Metadata, to_chunk
from hybrid_rrf.core.concurrency import holding, off_loop
from hybrid_rrf.core.legs import Leg
from hybrid_rrf.core.plan import OPTION_NAMES, Options, Plan, scope_of
from hybrid_rrf.core.results import SearchResult
from hybrid_rrf.core.settings import unpack_settings
from hybrid_rrf.filters.syntax import as_one, parse_filter
from hybrid_rrf.filters.tree import all_of, passes, verdict
from hybrid_rrf.index.hybrid_index import HybridIndex
from hybrid_rrf.index.legs import IndexLeg

T = TypeVar("T")
# How many async searches use one leg at once. Those that only compute would just slow each other.
MOST_WAITING, MOST_COMPUTING = 64, 8
_LONGEST_TURN = 2  # seconds
_turns = WeakValueDictionary[Hashable, Semaphore]()
_has_turn = ContextVar("within an async search", default=False)
_read_options = attrgetter(*OPTION_NAMES)


@dataclass
class AdaptedLegs:
    """A retriever's legs, adapted anew when the user has swapped one, even in place."""

    _known: tuple[Any, Any, dict[str, Leg]] | None = field(default=None, compare=False, repr=False)

    def of(self, retrievers: Any) -> dict[str, Leg]:
        """The legs for a list or dict of retrievers."""
        has_names = isinstance(retrievers, Mapping)
        parts = [*retrievers, *retrievers.values()] if has_names else retrievers
        known, identities = self._known, isinstance(parts, list | tuple) and list(map(id, parts))
        if known is None or known[0] != identities:
            # The retrievers are held too, so that no other object can take one's identity.
            known = self._known = identities, copy.copy(retrievers), named_legs(retrievers)
        return known[2]

    def __reduce__(self) -> tuple[Any, ...]:
        return AdaptedLegs, ()  # a deep copy of a retriever adapts its own legs


def _get_retrievers(retriever: "HybridRetriever") -> Any:
    """Our own legs go out with the filters, so that a retriever built on them is as safe."""
    given, required = vars(retriever)["retrievers"], retriever.require_filter
    legs = list(given.items() if isinstance(given, Mapping) else enumerate(given))
    are_ours = any(isinstance(leg, IndexLeg | FilteredLeg) for _, leg in legs)
    if not (are_ours and ((where := retriever.plan.filter) or required)):
        return given
    kept = {n: FilteredLeg(r, where, required) if isinstance(r, Leg) else r for n, r in legs}
    # These cannot be edited, since an edit to a copy would be lost.
    return MappingProxyType(kept) if isinstance(given, Mapping) else tuple(kept.values())


def _set_retrievers(retriever: "HybridRetriever", given: Any) -> None:
    vars(retriever)["retrievers"] = dict(given) if isinstance(given, MappingProxyType) else given


class HybridRetriever(Options):
    """The framework-free part of a HybridRRFRetriever. Its options are plain attributes."""

    retrievers: Any = property(_get_retrievers, _set_retrievers)
    _adapted: AdaptedLegs

    @property
    def plan(self) -> Plan:
        """The legs and the options as they are now."""
        options = Options(*_read_options(self))
        options.rerank = None if self.rerank is None else Reranker(self.rerank)
        return Plan(self._adapted.of(vars(self)["retrievers"]), options)

    def search(self, query: str, k: int | None = None, filter: Any = None) -> SearchResult:
        """The top hits, with the whole candidate pool and each leg's list as attributes."""
        return pipeline.search(self.plan, query, k, filter, with_pool=True)

    async def asearch(self, query: str, k: int | None = None, filter: Any = None) -> SearchResult:
        """`search`, without blocking the event loop."""
        async with self._turn():
            return await off_loop(partial(self.search, query, k, filter))

    def with_filter(self, filter: Any) -> Self:
        """A retriever that shares these legs and settings, under one more filter.

        No later filter can lift that one, whether a call, a binding or a config brings it.
        """
        narrowed = copy.copy(self)
        # It is kept as it was written, so that it can be dumped. A bad one fails now.
        kept = filter if parse_filter(filter) is filter else copy.deepcopy(filter)
        narrowed.bound_filters = (*self.bound_filters, kept)
        return narrowed

    def refresh(self) -> None:
        """Have the legs that mirror a vector store take in other programs' writes now."""
        for leg in self.plan.legs.values():
            leg.refresh()

    @classmethod
    def from_vector_store(cls, store: Any, embedding: Any = ..., **settings: Any) -> Self:
        """Hybrid search on a store that is already filled. See `HybridIndex.from_vector_store`."""
        where = settings.get("filter", settings.get("filters"))
        options = _index_options(settings) | {"lexical": settings.pop("lexical", "auto")}
        index: Any = HybridIndex.from_vector_store(store, embedding, filter=where, **options)
        index._store.where = None  # the retriever applies its filter, which a config may replace
        return cls._over(index, settings)

    from_chroma = from_vector_store

    @classmethod
    def _from_chunks(cls, chunks: Iterable[Any], embedding: Any, settings: dict[str, Any]) -> Self:
        index = HybridIndex(None, embedding, **_index_options(settings))
        retriever = cls._over(index, settings)  # a bad setting fails before embedding
        index.upsert(chunks)
        return retriever

    @classmethod
    def _over(cls, index: HybridIndex, settings: dict[str, Any]) -> Self:
        own: dict[str, Any] = {
            "retrievers": {**index.legs},
            "place_keys": index.settings.place_keys,
        }
        return cls(**own | settings)

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        """Wait until one more async search may start, since hundreds would stall the loop.

        Each leg has its own turns, so one that hangs does not hold up other retrievers.
        """
        used: list[Any] = [*self._adapted.of(vars(self)["retrievers"]).values()]
        used += [] if self.rerank is None else [Reranker(self.rerank)]
        limit = MOST_WAITING if any(one.may_wait for one in used) else MOST_COMPUTING
        with ExitStack() as turns:
            # One order for all rules out a deadlock. A search within another shares its turns.
            for owner in () if _has_turn.get() else sorted({one.owner_id for one in used}):
                key = get_running_loop(), owner, limit
                await (semaphore := _turns.setdefault(key, Semaphore(limit))).acquire()
                turns.callback(semaphore.release)
            if self.timeout is None:  # searches that hang must not shut out all others
                turns.callback(get_running_loop().call_later(_LONGEST_TURN, turns.close).cancel)
            with holding(_has_turn, True):
                yield

    def _held_to_bound(self, results: list[T]) -> list[T]:
        """A subclass may answer from a cache, which it shares with the copies of `with_filter`."""
        where = all_of(*map(parse_filter, self.bound_filters))

        def is_kept(fields: Metadata) -> bool:
            # Results that the subclass made itself need not have the filter's keys.
            is_its_own = where and "rrf_id" not in fields and verdict(where, fields) is None
            return is_its_own or passes(where, fields)

        return [r for r in results if is_kept(to_chunk(r).fields)] if where else results

    def _within(self, ids: Any, filter: Any) -> Any:
        """A filter for a vector store's get or delete, narrowed by this retriever's own."""
        is_given = ids is not None or parse_filter(filter)  # if not, a delete must be refused
        return as_one([self.plan.filter, filter]) if is_given else filter

    def _take_options(self, arguments: Mapping[str, Any]) -> None:
        """Set the options among a constructor's arguments. Bad ones fail now."""
        for name, value in arguments.items():
            setattr(self, name, value)
        scope_of(plan := self.plan)
        self.place_keys = plan.keys


def split_options(arguments: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A constructor's arguments as our options, with `settings=` spread out, and all the rest."""
    rest = unpack_settings(arguments)
    return {name: rest.pop(name) for name in OPTION_NAMES if name in rest}, rest


def _index_options(settings: dict[str, Any]) -> dict[str, Any]:
    """Take the arguments that are for the index out of those for the retriever."""
    names = ("language", "k1", "b", "max_staleness", "search_metadata", "check_model", "batch_size")
    taken = {name: settings.pop(name) for name in names if name in settings}
    return taken | {"place_keys": settings.get("place_keys")}  # which is for both
