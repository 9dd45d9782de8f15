"""A framework's vector store retriever, over a database that has a backend."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from hybrid_rrf.adapters.known import Kind, kind_of
from hybrid_rrf.adapters.restrictions import FILTER_NAMES, given, read_filter, unknown_arguments
from hybrid_rrf.adapters.retriever import RetrieverLeg
from hybrid_rrf.backends.protocol import Assisting, Backend
from hybrid_rrf.backends.search import (
    Diversity,
    ListedStoreLeg,
    admitted,
    as_set_up,
    nearest_eligible,
)
from hybrid_rrf.core import legs
from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.core.concurrency import once
from hybrid_rrf.core.legs import Leg, OpaqueFilter, Ranking, Request, Restriction, StoreFilter
from hybrid_rrf.filters.tree import all_of
from hybrid_rrf.utils.introspection import altered, state_of


class VectorSearch(NamedTuple):
    """How a vector store retriever is set up. It is read anew at each search."""

    arguments: Mapping[str, Any]  # what it hands to its store, beside the query and the count
    # How it embeds a query, if it does nothing but ask for the nearest chunks, perhaps by MMR.
    embed: Callable[[str], Any] | None
    mmr: Diversity | None


class StoreRetrieverLeg(RetrieverLeg, legs.VectorStoreLeg):
    """A vector store retriever that its framework runs."""

    def with_texts(self, texts: Collection[str]) -> Iterator[Chunk]:
        """Each text that has not yet come up is searched for, past the retriever's own filter."""
        given = state_of(self.retriever).get("search_kwargs", {})
        plain = {name: value for name, value in given.items() if name not in FILTER_NAMES}
        copy = altered(self.retriever, search_type="similarity", search_kwargs=plain, _filters=None)
        missing = {text for text in texts if text.strip()}
        while missing:
            for hit in filter(None, self.search_with(copy, Request(missing.pop(), 20)).chunks()):
                missing.discard(hit.text)
                yield hit

    def own_filters(self) -> list[Restriction]:
        return [*super().own_filters(), *(r for leg in self._ours() for r in leg.own_filters())]

    def leaves(self) -> list[Leg]:
        return [leaf for leg in self._ours() for leaf in leg.leaves()] or [self]

    def _ours(self) -> list[Leg]:
        """The hybrid retriever behind one of our own vector stores, which may have a filter."""
        inner = state_of(self.store).get("_retriever")
        return [self.leg_of(inner)] if kind_of(inner) is Kind.HYBRID else []

    def describe(self) -> VectorSearch:
        """The retriever's settings as they are now."""
        raise NotImplementedError

    def search_through(self, backend: Assisting, request: Request) -> Ranking:
        """Let the framework search, with the backend's `search_arguments` in place of its own."""
        raise NotImplementedError


class BackendLeg(ListedStoreLeg):
    """Goes straight to the backend for a plain search, and through the framework for any other."""

    def __init__(self, leg: StoreRetrieverLeg, backend: Backend) -> None:
        self._leg, self.store, self.backend = leg, leg.store, backend

    def search(self, request: Request) -> Ranking:
        arguments, embed, mmr = self._leg.describe()
        backend, restrictions = self._read(arguments)
        ours = (r.for_owner for r in restrictions if isinstance(r, StoreFilter))
        request = replace(request, filter=all_of(request.filter, *ours))
        if embed and not any(isinstance(r, OpaqueFilter) for r in restrictions):
            vector = partial(once, (self, request.query), partial(request.vector, embed))
            if backend.mode == "dense" or mmr:
                return nearest_eligible(backend, vector(), request.depth, request.filter, mmr)
            if "score_threshold" not in arguments:
                return as_set_up(backend, vector, request)
        if isinstance(backend, Assisting):
            ranking = self._leg.search_through(backend, request)
        else:
            ranking = self._leg.search(request)
        return replace(ranking.passing(request.filter), made_up_ids=backend.makes_ids)

    def own_filters(self) -> Sequence[Restriction]:
        return self._read(self._leg.describe().arguments)[1]

    def get(self, ids: Sequence[str]) -> Iterable[Chunk]:
        return self.backend.get(ids)

    def scan(self, names: Sequence[str] | None) -> Iterable[Chunk]:
        return self.backend.scan()

    def _read(self, arguments: Mapping[str, Any]) -> tuple[Backend, list[Restriction]]:
        """The store as the leg's own arguments restrict it, and those restrictions."""
        arguments, dialect = given(arguments), self.backend.dialect
        # A filter that the store is not given is applied by us, with the meaning it has there.
        unsent = read_filter(getattr(self._leg.retriever, "_filters", None), dialect)
        if (own := arguments.get(dialect.filter_argument)) and not dialect.takes_filter(own):
            unsent += read_filter(arguments.pop(dialect.filter_argument), dialect)
        found = [
            replace(r, for_owner=r.for_others) if isinstance(r, StoreFilter) else r for r in unsent
        ]

        known = {*dialect.restricting, *dialect.harmless}
        found += unknown_arguments(arguments.keys() - known)
        backend = self.backend.restricted({n: arguments[n] for n in known & arguments.keys()})
        if restricting := dialect.restrictions_in(arguments):
            if written := backend.written_filter():
                found.append(StoreFilter(written, dialect.meaning(written)))
            else:
                admits = partial(admitted, self.store, backend)
                found.append(StoreFilter(restricting, admits=admits))
        return backend, found
