"""An index's two legs. They are the same for every store."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, Self, cast

from hybrid_rrf.backends.search import ListedStoreLeg
from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.core.concurrency import once
from hybrid_rrf.core.identity import DEFAULT_PLACE_KEYS
from hybrid_rrf.core.legs import Leg, Ranking, Request
from hybrid_rrf.errors import StoreError
from hybrid_rrf.index.embedding.embedder import Embedder
from hybrid_rrf.index.model_check import ModelCheck
from hybrid_rrf.index.protocol import Store, View
from hybrid_rrf.index.stores.memory.snapshot import Snapshot
from hybrid_rrf.utils.arrays import Array

_WORTH_A_THREAD, _LONG_SCAN = 10_000, 500_000  # chunks


@dataclass(eq=False, repr=False)
class IndexLeg(ListedStoreLeg):
    """A leg over a store."""

    store: Store
    may_wait: bool = field(default=True, kw_only=True)

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # a copy of a retriever searches the same index

    def __repr__(self) -> str:
        where = self.name == "lexical" and self.store.lexical
        return f"{type(self).__name__}({f'lexical={where!r}' if where else ''})"

    def get(self, ids: Sequence[str]) -> Iterable[Chunk]:
        return self.store.find(ids)

    def scan(self, names: Sequence[str] | None) -> Iterable[Chunk]:
        if names is None:
            return self.store.find()
        from_sources = DEFAULT_PLACE_KEYS.from_sources(names)
        return chain(self.store.find(names), self.store.find(None, from_sources))

    def _view(self) -> View:
        """The state of the store that the query's first leg saw."""
        return once(self.store, self.store.view)


class LexicalLeg(IndexLeg):
    """BM25 over the analysed text."""

    name, embedded_keys = "lexical", None

    def search(self, request: Request) -> Ranking:
        return self._view().lexical(request)

    def runs_inline(self, request: Request) -> bool:
        """A thread pays only if there are many vectors to scan meanwhile."""
        if self.may_wait:
            return False
        with suppress(StoreError):  # the search then meets the error, and reports it
            view = cast("Snapshot", self._view())  # taken now, so that no two threads race for it
            return (view.mask(request.filter) or view).count < _WORTH_A_THREAD
        return True

    def refresh(self) -> None:
        self.store.refresh()


@dataclass(eq=False, repr=False)
class SemanticLeg(IndexLeg):
    """The nearest vectors to the query's."""

    name = "semantic"

    embedder: Embedder
    model_check: ModelCheck
    embedded: Mapping[str, Array] = field(default_factory=dict)  # the queries of a batch
    scans_long: bool = False

    def __post_init__(self) -> None:
        self.embedded_keys = self.embedder.search_metadata if self.model_check.enabled else None

    def search(self, request: Request) -> Ranking:
        vector = once((self, request.query), lambda: request.vector(self.embed))
        return self._view().semantic(vector, request)

    def for_batch(self, queries: Sequence[str]) -> Leg:
        self.model_check.check_stored()
        vectors = self.embedder.queries(queries)
        embedded = dict(zip(queries, vectors or (), strict=False))
        may_wait = not self.store.in_memory if embedded else self.may_wait
        is_large = self.store.in_memory and self.store.count() > _LONG_SCAN
        return replace(self, embedded=embedded, may_wait=may_wait, scans_long=is_large)

    def embed(self, text: str) -> Array:
        """A query's vector, by the model that made the store's."""
        if not self.model_check.has_passed:
            self.model_check.check_stored()
        return self.embedded[text] if text in self.embedded else self.embedder.query(text)
