"""A framework's vector store retriever, over a database that has a backend."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from hybrid_rrf.adapters.restrictions import (
    HARMLESS_ARGUMENTS,
    given,
    read_filter,
    unknown_argument,
)
from hybrid_rrf.adapters.retriever import RetrieverLeg
from hybrid_rrf.backends.protocol import Backend
from hybrid_rrf.backends.search import Diversity, admitted, diversified, nearest_eligible
from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.core.concurrency import once
from hybrid_rrf.core.legs import (
    OpaqueFilter,
    Ranking,
    Request,
    Restriction,
    StoreFilter,
    VectorStoreLeg,
)
from hybrid_rrf.filters.tree import all_of


class StoreRetrieverLeg(RetrieverLeg, VectorStoreLeg):
    """A vector store retriever that its framework runs. It is read anew at each search."""

    def arguments(self) -> Mapping[str, Any]:
        """What it hands to its store, beside the query and the number of hits."""
        raise NotImplementedError

    def is_plain(self) -> bool:
        """Whether it does nothing but ask for the nearest chunks to the query, perhaps by MMR."""
        raise NotImplementedError

    def diversity(self) -> Diversity | None:
        """Its settings for MMR, if it searches by that."""
        raise NotImplementedError

    def embed(self, text: str) -> Any:
        """A query's vector."""
        raise NotImplementedError

    def search_through(self, backend: Backend, request: Request) -> Ranking:
        """Let the framework search, with the backend's `search_arguments` in place of its own."""
        raise NotImplementedError


class BackendLeg(VectorStoreLeg):
    """Goes straight to the backend for a plain search, and through the framework for any other."""

    def __init__(self, leg: StoreRetrieverLeg, backend: Backend) -> None:
        self._leg, self.store, self.backend = leg, leg.store, backend

    def search(self, request: Request) -> Ranking:
        backend, restrictions = self._read()
        ours = (r.for_owner for r in restrictions if isinstance(r, StoreFilter))
        request = replace(request, filter=all_of(request.filter, *ours))
        if not self._leg.is_plain() or any(isinstance(r, OpaqueFilter) for r in restrictions):
            ranking = self._leg.search_through(backend, request).passing(request.filter)
            return replace(ranking, made_up_ids=backend.makes_ids)
        vector = once((self, request.query), partial(request.vector, self._leg.embed))
        diversity = self._leg.diversity()
        depth = max(request.depth, diversity.candidates if diversity else 0)
        ranking = nearest_eligible(backend, vector, depth, request.filter)
        return diversified(backend, vector, ranking, diversity) if diversity else ranking

    def own_filters(self) -> Sequence[Restriction]:
        return self._read()[1]

    def get(self, ids: Sequence[str]) -> Iterable[Chunk]:
        return self.backend.get(ids)

    def scan(self, names: Sequence[str] | None) -> Iterable[Chunk]:
        return self.backend.scan()

    def _read(self) -> tuple[Backend, list[Restriction]]:
        """The store as the leg's own arguments restrict it, and those restrictions."""
        arguments, whole = given(self._leg.arguments()), self.backend
        # A filter that the store is not given is applied by us, with the meaning it has there.
        unsent = read_filter(getattr(self._leg.retriever, "_filters", None), whole.dialect)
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
