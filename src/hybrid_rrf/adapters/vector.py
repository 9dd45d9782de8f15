"""A framework's vector store retriever, over a database that has a backend."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from hybrid_rrf.adapters.restrictions import (
    HARMLESS_ARGUMENTS,
    admitted,
    given,
    read_filter,
    unknown_argument,
)
from hybrid_rrf.backends.protocol import Backend
from hybrid_rrf.backends.search import nearest_eligible
from hybrid_rrf.core.capabilities import Record, Scans
from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.core.concurrency import once
from hybrid_rrf.core.legs import Leg, OpaqueFilter, Ranking, Request, Restriction, StoreFilter
from hybrid_rrf.filters.tree import all_of


class StoreRetriever(Protocol):
    """A vector store retriever of either framework, read anew at each search."""

    store: Any

    def arguments(self) -> Mapping[str, Any]:
        """What it hands to its store, beside the query and the number of hits."""

    def metadata_filters(self) -> Any:
        """Its `MetadataFilters`, or None."""

    def is_plain(self) -> bool:
        """Whether it does nothing but ask for the nearest chunks to the query."""

    def embed(self, text: str) -> Any:
        """A query's vector."""

    def search_through(self, backend: Backend, request: Request) -> Ranking:
        """Let the framework search, with the backend's `search_arguments` in place of its own."""


class VectorLeg(Leg, Record, Scans):
    """Goes straight to the backend for a plain search, and through the framework for any other."""

    def __init__(self, source: StoreRetriever, backend: Backend) -> None:
        self.source, self.store, self.backend = source, source.store, backend

    def search(self, request: Request) -> Ranking:
        backend, restrictions = self._read()
        ours = (r.for_owner for r in restrictions if isinstance(r, StoreFilter))
        request = replace(request, filter=all_of(request.filter, *ours))
        if not self.source.is_plain() or any(isinstance(r, OpaqueFilter) for r in restrictions):
            ranking = self.source.search_through(backend, request).passing(request.filter)
            return replace(ranking, made_up_ids=backend.makes_ids)
        vector = once((self, request.query), partial(request.vector, self.source.embed))
        return nearest_eligible(backend, vector, request.depth, request.filter)

    def own_filters(self) -> Sequence[Restriction]:
        return self._read()[1]

    def look_up(self, ids: Sequence[str]) -> Iterable[Chunk]:
        return self.backend.get(ids)

    def scan(self, names: Sequence[str] | None) -> Iterable[Chunk]:
        return self.backend.scan()

    def _read(self) -> tuple[Backend, list[Restriction]]:
        """The store as the leg's own arguments restrict it, and those restrictions."""
        arguments, whole = given(self.source.arguments()), self.backend
        # A filter that the store is not given is applied by us, with the meaning it has there.
        unsent = read_filter(self.source.metadata_filters(), whole.dialect)
        if whole.filter_argument in arguments and whole.restricted(arguments).rejects_filter():
            unsent += read_filter(arguments.pop(whole.filter_argument), whole.dialect)
        found = [
            replace(r, for_owner=r.for_others) if isinstance(r, StoreFilter) else r for r in unsent
        ]

        known = whole.restricting | whole.harmless
        found += map(unknown_argument, arguments.keys() - known - HARMLESS_ARGUMENTS)
        backend = whole.restricted({n: value for n, value in arguments.items() if n in known})
        if restricting := {n: value for n, value in arguments.items() if n in whole.restricting}:
            if written := backend.written_filter():
                found.append(StoreFilter(written, whole.dialect.meaning(written)))
            else:
                admits = partial(admitted, self.store, backend)
                found.append(StoreFilter(restricting, admits=admits))
        return backend, found
