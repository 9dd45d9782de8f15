"""An index's two legs. They are the same for every store."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain
from typing import Any, Self

from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.core.identity import DEFAULT_PLACE_KEYS
from hybrid_rrf.core.legs import Leg, Ranking, Request
from hybrid_rrf.index.embedding import Embedder
from hybrid_rrf.index.memory import MemoryStore
from hybrid_rrf.index.records import as_vector
from hybrid_rrf.index.store import Store, View
from hybrid_rrf.index.trust import Literacy, lexical_trust
from hybrid_rrf.lexical.analysis import script_of


class IndexLeg(Leg):
    """A leg over a store."""

    def __init__(self, store: Store) -> None:
        self.store = store

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # a copy of a retriever searches the same index

    def blocks(self, shared: dict[Any, Any]) -> bool:
        return not isinstance(self.store, MemoryStore)

    def scan(self, names: Sequence[str] | None) -> Iterable[Chunk]:
        if names is None:
            return self.store.find()
        return chain(
            self.store.find(names), self.store.find(None, DEFAULT_PLACE_KEYS.from_sources(names))
        )

    def _view(self, request: Request) -> View:
        """The state of the store that the query's first leg saw."""
        view: View | None = request.shared.get(self.store)
        return view or request.shared.setdefault(self.store, self.store.view())


class LexicalLeg(IndexLeg):
    """BM25 over the analysed text."""

    name = "lexical"

    def search(self, request: Request) -> Ranking:
        view = self._view(request)
        query = view.analyzer.query(request.query)
        ranking, held = view.lexical(query.terms, request)
        ranking.trust = partial(
            lexical_trust, query.terms, held, query.identifiers, query.is_lookup
        )
        return ranking

    def refresh(self) -> None:
        self.store.refresh()


class SemanticLeg(IndexLeg):
    """The nearest vectors to the query's."""

    name = "semantic"

    def __init__(self, store: Store, embedder: Embedder) -> None:
        super().__init__(store)
        self.embedder = embedder
        self._literacy = Literacy(store)

    def search(self, request: Request) -> Ranking:
        vector = request.shared.get(self)
        if request.embedding is not None:
            vector = as_vector(request.embedding, "the query")
        elif not request.query.strip():
            return Ranking.of([], [])
        elif vector is None:
            vector = self.embedder.query(request.query)
        view = self._view(request)
        ranking = view.semantic(vector, request)
        ranking.trust = partial(self._literacy.trust, script_of(request.query), view)
        return ranking

    def blocks(self, shared: dict[Any, Any]) -> bool:
        return self not in shared or super().blocks(shared)  # embedding may be a remote call

    def prepare(self, queries: Sequence[str]) -> Sequence[dict[Any, Any]]:
        vectors = self.embedder.queries(queries)
        return super().prepare(queries) if vectors is None else [{self: v} for v in vectors]
