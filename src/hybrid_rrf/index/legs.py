"""An index's two legs. They are the same for every store."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, Self

import numpy as np

from hybrid_rrf.core.capabilities import Local, Refreshes, Scans
from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.core.concurrency import once
from hybrid_rrf.core.fusion import keyword_confidence
from hybrid_rrf.core.identity import DEFAULT_PLACE_KEYS
from hybrid_rrf.core.legs import Leg, Ranking, Request
from hybrid_rrf.errors import StoreError
from hybrid_rrf.index.embedding.embedder import Embedder
from hybrid_rrf.index.embedding.model_check import ModelCheck
from hybrid_rrf.index.records import as_vector
from hybrid_rrf.index.searched_text import searched_text
from hybrid_rrf.index.stores.memory.snapshot import Snapshot
from hybrid_rrf.index.stores.memory.store import MemoryStore
from hybrid_rrf.index.stores.mirror import MirrorView
from hybrid_rrf.index.stores.protocol import Store, View
from hybrid_rrf.lexical.bm25 import exact_first
from hybrid_rrf.utils.arrays import Array

_QUERIES_A_SCAN = 32
_WORTH_A_THREAD = 10_000  # chunks


class IndexLeg(Leg, Local, Scans):
    """A leg over a store."""

    def __init__(self, store: Store) -> None:
        self.store = store

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # a copy of a retriever searches the same index

    def inline(self) -> bool:
        return False

    def for_batch(self, queries: Sequence[str]) -> Leg:
        return self

    def scan(self, names: Sequence[str] | None) -> Iterable[Chunk]:
        if names is None:
            return self.store.find()
        return chain(
            self.store.find(names), self.store.find(None, DEFAULT_PLACE_KEYS.from_sources(names))
        )

    def _view(self) -> View:
        """The state of the store that the query's first leg saw."""
        return once(self.store, self.store.view)


class LexicalLeg(IndexLeg, Refreshes):
    """BM25 over the analysed text."""

    name = "lexical"

    def __init__(self, store: Store, search_metadata: Sequence[str]) -> None:
        super().__init__(store)
        self._text_of = partial(searched_text, search_metadata=search_metadata)

    def search(self, request: Request) -> Ranking:
        view = self._view()
        query = view.analyzer.query(request.query)

        def bm25(request: Request) -> Ranking:
            ranking, held = view.lexical(query.terms, request)
            ranking.confidence = keyword_confidence(query.terms, held)
            return ranking

        ranking = exact_first(bm25, query, request, self._text_of)
        return view.from_database(ranking) if isinstance(view, MirrorView) else ranking

    def inline(self) -> bool:
        """On a large index, a thread lets BM25 run while the vectors are scanned."""
        if isinstance(self.store, MemoryStore):
            # Taking the view now also spares the two threads a race for it.
            with suppress(StoreError):  # the search then meets the error, and reports it
                return once(self.store, self.store.view).count < _WORTH_A_THREAD
        return isinstance(self.store, MemoryStore)

    def refresh(self) -> None:
        self.store.refresh()


class SemanticLeg(IndexLeg):
    """The nearest vectors to the query's."""

    name = "semantic"

    def __init__(self, store: Store, embedder: Embedder, model_check: ModelCheck) -> None:
        super().__init__(store)
        self.embedder, self.model_check = embedder, model_check

    def search(self, request: Request) -> Ranking:
        if not request.query.strip() and getattr(request.bundle, "embedding", None) is None:
            return Ranking.of([], [])
        vector = once((self, request.query), lambda: request.vector(self.embed))
        return self._nearest(self._view(), as_vector(vector, "the query"), request)

    def for_batch(self, queries: Sequence[str]) -> Leg:
        self.model_check.check_stored(self.embedder)
        vectors = self.embedder.queries(queries)
        return _BatchLeg(self, dict(zip(queries, vectors, strict=True))) if vectors else self

    def embed(self, text: str) -> Array:
        """A query's vector, by the model that made the store's."""
        self.model_check.check_stored(self.embedder)
        return self.embedder.query(text)

    def _nearest(self, view: View, vector: Array, request: Request) -> Ranking:
        return view.semantic(vector, request)


class _BatchLeg(SemanticLeg):
    """The leg during one batch, whose queries are embedded already and can share scans."""

    def __init__(self, leg: SemanticLeg, vectors: dict[str, Array]) -> None:
        vars(self).update(vars(leg))
        self._vectors, self._queries, self._scanned = vectors, list(vectors), 0
        self._positions = {query: at for at, query in enumerate(vectors)}
        self._ready: dict[tuple[View, Request], Ranking] = {}

    def inline(self) -> bool:
        return isinstance(self.store, MemoryStore)

    def embed(self, text: str) -> Array:
        return self._vectors[text] if text in self._vectors else super().embed(text)

    def _nearest(self, view: View, vector: Array, request: Request) -> Ranking:
        """What was found ahead of time holds only for the same snapshot, depth and filter."""
        ready, first = self._ready, self._positions.get(request.query, -1)
        if first >= self._scanned and isinstance(view, Snapshot):
            self._scanned = first + _QUERIES_A_SCAN
            queries = self._queries[first : first + _QUERIES_A_SCAN]
            rankings = view.semantic_batch(np.array(list(map(self.embed, queries))), request)
            keys = [(view, replace(request, query=query)) for query in queries]
            ready = self._ready = dict(zip(keys, rankings, strict=True))
        return ready.pop((view, request), None) or view.semantic(vector, request)
