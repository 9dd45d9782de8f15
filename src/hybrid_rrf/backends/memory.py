"""Each framework's in-memory store: `InMemoryVectorStore` and `SimpleVectorStore`."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hybrid_rrf.backends.metrics import COSINE, Metric
from hybrid_rrf.backends.protocol import Assisting, Backend
from hybrid_rrf.backends.pushdown import Dialect
from hybrid_rrf.backends.search import ranking_by_id
from hybrid_rrf.core.chunks import OVERWRITTEN_KEYS, Chunk, Metadata, to_chunk
from hybrid_rrf.core.legs import Ranking
from hybrid_rrf.filters.tree import Filter, keys_of, passes
from hybrid_rrf.utils.arrays import Array, leaders


class _InMemory(Assisting):
    """We run the filter and the search ourselves, on the store's own dictionaries."""

    _store: Any

    @property
    def _rows(self) -> Any:
        """The store's dictionary by id, read anew because clearing a store replaces it."""
        store = self._store
        return store.store if hasattr(store, "store") else store.data.embedding_dict

    @abstractmethod
    def _vector(self, id_: str) -> Any:
        """The vector under an id."""

    @abstractmethod
    def _chunk(self, id_: str) -> Chunk | None:
        """The chunk under an id, without its vector."""

    @abstractmethod
    def _eligible(self, ids: Iterable[str], where: Filter | None) -> list[str]:
        """Those of the stored ids that pass the leg's own arguments and a filter."""

    def nearest(self, vector: Array, count: int, where: Filter | None) -> Ranking:
        ids = self._eligible(list(self._rows), where)
        rows = np.array(list(map(self._vector, ids))).reshape(len(ids), len(vector))
        scores = self.metric.scores(rows, vector)
        best = {ids[at]: float(scores[at]) for at in leaders(scores, count)}
        return ranking_by_id(self, best, best.values(), filtered=True).first(count)

    def get(self, ids: Sequence[str], vectors: bool = False) -> Iterator[Chunk]:
        return self._chunks(ids, None, vectors)

    def scan(self, where: Filter | None = None, vectors: bool = False) -> Iterator[Chunk]:
        return self._chunks(None, where, vectors)

    def _chunks(
        self, ids: Sequence[str] | None, where: Filter | None, vectors: bool
    ) -> Iterator[Chunk]:
        stored = self._rows
        present = list(stored) if ids is None else [i for i in dict.fromkeys(ids) if i in stored]
        for id_ in self._eligible(present, where):
            if chunk := self._chunk(id_):
                yield replace(chunk, vector=np.array(self._vector(id_), "<f4") if vectors else None)


class LangChainMemory(_InMemory):
    """`InMemoryVectorStore`, whose own filter is a function of a document."""

    dialect = Dialect({"filter"}, takes_filter=callable, negation_keeps_missing=True)

    def __init__(self, store: Any) -> None:
        self._store, self.embedding = store, store.embeddings

    def search_arguments(self, where: Filter | None) -> Mapping[str, Any]:
        return {"filter": lambda document: bool(self._eligible([document.id], where))}

    def _vector(self, id_: str) -> Any:
        return self._rows[id_]["vector"]

    def _chunk(self, id_: str) -> Chunk | None:
        row = self._store.store.get(id_)
        return row and Chunk(id_, row["text"], row["metadata"])

    def _eligible(self, ids: Iterable[str], where: Filter | None) -> list[str]:
        rows, own = self._store.store, self.arguments.get("filter")
        kept = [id_ for id_ in ids if passes(where, rows[id_]["metadata"])]
        return [d.id for d in self._store.get_by_ids(kept) if own(d)] if own else kept


class LlamaIndexMemory(_InMemory):
    """`SimpleVectorStore`, whose text is in the index's document store."""

    metric = Metric("similarity", COSINE.scores)
    dialect = Dialect({"node_ids"}, negation_keeps_missing=True)

    def __init__(self, store: Any, index: Any) -> None:
        self._store, self._docstore = store, index.docstore

    def search_arguments(self, where: Filter | None) -> Mapping[str, Any]:
        return {"node_ids": self._eligible(list(self._rows), where)}

    def _vector(self, id_: str) -> Any:
        return self._rows[id_]

    def _chunk(self, id_: str) -> Chunk | None:
        node = self._docstore.get_document(id_, raise_error=False)
        return node and to_chunk(node)

    def _eligible(self, ids: Iterable[str], where: Filter | None) -> list[str]:
        if "node_ids" in self.arguments:
            ids = filter(set(self.arguments["node_ids"]).__contains__, ids)
        if where is None:
            return list(ids)
        # The store's flat copy of the metadata is far quicker to read than the nodes.
        flat = self._store.data.metadata_dict if keys_of(where).isdisjoint(OVERWRITTEN_KEYS) else {}
        return [i for i in ids if where.matches(flat[i] if i in flat else self._fields(i))]

    def _fields(self, id_: str) -> Metadata:
        chunk = self._chunk(id_)
        return chunk.fields if chunk else {}


def attach(store: Any, index: Any) -> Backend | None:
    """The backend for either store. LlamaIndex's holds no text, so it needs its index."""
    if not hasattr(store, "stores_text"):
        return LangChainMemory(store)
    return None if index is None else LlamaIndexMemory(store, index)
