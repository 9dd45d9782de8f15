"""FAISS, in either framework. It holds only vectors, so we filter on the docstore beside it."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import faiss
import numpy as np

from hybrid_rrf.backends.metrics import COSINE, EUCLIDEAN, INNER_PRODUCT
from hybrid_rrf.backends.protocol import Assisting, Backend, Watched
from hybrid_rrf.backends.pushdown import Dialect
from hybrid_rrf.backends.search import ranking_by_id
from hybrid_rrf.core.chunks import Chunk, to_chunk
from hybrid_rrf.core.legs import Ranking
from hybrid_rrf.filters.tree import Filter, passes
from hybrid_rrf.utils.arrays import Array, unit

_OVERFETCH = 8  # under a filter: one deep search costs FAISS much less than two shallow ones
_METRICS = {faiss.METRIC_L2: EUCLIDEAN, faiss.METRIC_INNER_PRODUCT: INNER_PRODUCT}


class FaissBackend(Assisting, Watched):
    """FAISS knows a vector by its row. LangChain's store, or LlamaIndex's `nodes`, has its id."""

    filters_slowly = True
    # LlamaIndex's store ignores node_ids, which `as_retriever` fills with the nodes of that moment.
    dialect = Dialect(restricting={"filter"}, harmless={"fetch_k", "score_threshold", "node_ids"})

    def __init__(self, store: Any, nodes: Any) -> None:
        self._store, self._docstore = store, (nodes or store).docstore
        self._node_ids = nodes and nodes.index_struct.nodes_dict
        self._row_names = getattr(store, "_faiss_id_to_node_id_map", None)  # FaissMapVectorStore's
        self._rows = cache(self._number_rows)  # shared with the views that `restricted` makes
        normalizes = getattr(store, "_normalize_L2", False)
        self.metric = COSINE if normalizes else _METRICS[self._index.metric_type]
        self.embedding = getattr(store, "embeddings", None)

    @property
    def _index(self) -> Any:  # read anew, since users swap in a rebuilt one
        return self._store.index if self._node_ids is None else self._store.client

    def nearest(self, vector: Array, count: int, where: Filter | None) -> Ranking:
        ranking = self._search(unit(vector) if self.metric is COSINE else vector, count, where)
        if (threshold := self.arguments.get("score_threshold")) is None:
            return ranking
        return ranking.first(sum(score >= self._score(threshold) for score in ranking.scores or ()))

    def _search(self, vector: Array, count: int, where: Filter | None) -> Ranking:
        index, test = self._index, self._test(where)
        asked = min(count * _OVERFETCH if test else count, index.ntotal)
        found: dict[str, float] = {}
        while asked:
            [values], [rows] = index.search(vector[None], asked, params=_reaching(index, asked))
            found, scores = {}, self._score(values.astype(float))
            for id_, score in zip(map(self._id_at, rows.tolist()), scores.tolist(), strict=True):
                if id_ and (not test or test(id_)):
                    found.setdefault(id_, score)
                    if len(found) == count:
                        break
            if len(found) == count or (asked == index.ntotal and rows[-1] >= 0):
                break
            if asked == index.ntotal:  # a graph may have rows that no search reaches
                return self.nearest_among(vector, count, list(filter(test, self._number_rows())))
            asked = min(math.ceil(1.5 * asked * count / max(len(found), 1)), index.ntotal)
        return ranking_by_id(self, found, found.values(), filtered=True)

    def get(self, ids: Sequence[str], vectors: bool = False) -> Iterator[Chunk]:
        rows, is_current = self._rows(), False
        for id_ in filter(self._test(None), ids):
            if (chunk := self._chunk(id_)) is None:
                continue
            if not is_current and self._id_at(rows.get(id_, -1)) != id_:
                self._rows.cache_clear()
                rows, is_current = self._rows(), True
            if id_ in rows:  # a docstore may hold more than the index, such as parents
                chunk.vector = _vector(self._index, rows[id_]) if vectors else None
                yield chunk

    def scan(self, where: Filter | None = None, vectors: bool = False) -> Iterator[Chunk]:
        return self.get(list(filter(self._test(where), self._number_rows())), vectors)

    def as_stored(self, vectors: Array) -> Array:
        index = self._index
        while hasattr(index, "id_map") or hasattr(index, "storage"):  # these have no codes
            index = faiss.downcast_index(getattr(index, "storage", None) or index.index)
        with suppress(RuntimeError, AssertionError):  # it cannot encode, or has another dimension
            vectors = unit(vectors) if self.metric is COSINE else vectors
            return np.asarray(index.sa_decode(index.sa_encode(vectors)))
        return vectors

    def written_filter(self) -> Filter | None:
        """Only for equal texts: to this store True is 1, and a dotted key is no path."""
        own = self.arguments["filter"]
        is_plain = not callable(own) and all("." not in k and type(own[k]) is str for k in own)
        return super().written_filter() if is_plain else None

    def search_arguments(self, where: Filter | None) -> Mapping[str, Any]:
        if self._node_ids is not None or (test := self._test(where)) is None:
            return {}
        # The store filters only its first fetch_k hits, so these must hold enough that pass.
        total, passing = self._index.ntotal, sum(map(test, self._number_rows()))
        fetch_k = max(self.arguments.get("fetch_k", 1), total * 100 // max(passing, 100))
        return {"filter": self._metadata_test(where), "fetch_k": fetch_k}

    def version(self) -> Hashable:
        # In LangChain, adding lengthens this dictionary and deleting replaces it. Its method stands
        # for it, since methods are hashable, and equal only if they are bound to the same object.
        ids = getattr(self._store, "index_to_docstore_id", None)
        return None if ids is None else (ids.get, len(ids))

    def _score(self, value: Any) -> Any:
        return 1 - value / 2 if self._index.metric_type == faiss.METRIC_L2 else value

    @property
    def _id_at(self) -> Any:
        """A function from a row to its id, or to None."""
        if self._node_ids is None:
            return self._store.index_to_docstore_id.get
        name_of = str if self._row_names is None else self._row_names.get
        return lambda row: self._node_ids.get(name_of(row))

    def _number_rows(self) -> dict[str, int]:
        rows = self._row_names or range(self._index.ntotal)
        return {id_: row for row in rows if (id_ := self._id_at(row))}

    def _chunk(self, id_: str) -> Chunk | None:
        if self._node_ids is not None:
            node = self._docstore.get_document(id_, raise_error=False)
            return node and to_chunk(node)
        found = self._docstore.search(id_)  # a message, if there is no such document
        return None if isinstance(found, str) else Chunk(id_, found.page_content, found.metadata)

    def _test(self, where: Filter | None) -> Callable[[str], bool] | None:
        """Whether an id passes `where` and the leg's own filter. None if there is neither."""
        docstore, test = self._docstore, self._metadata_test(where)
        if test is None:
            return None
        if self._node_ids is None:
            return lambda id_: not isinstance(d := docstore.search(id_), str) and test(d.metadata)

        def test_node(id_: str) -> bool:
            # Building a node takes many times as long as testing the record that it is built from.
            node = (docstore._kvstore.get(id_, docstore._node_collection) or {}).get("__data__")
            return node is not None and test(Chunk(id_, "", node["metadata"], node).fields)

        return test_node

    def _metadata_test(self, where: Filter | None) -> Callable[[Mapping[str, Any]], bool] | None:
        if (own := self.arguments.get("filter")) is None:
            return where.matches if where else None
        own_test = self._store._create_filter_func(own)

        def test(metadata: Mapping[str, Any]) -> bool:
            try:
                return bool(own_test(metadata)) and passes(where, metadata)
            except TypeError:  # the store's $gt and the like raise on a missing key
                if callable(own):
                    raise
                return False

        return test


def _reaching(index: Any, count: int) -> Any:
    """Parameters under which an approximate index visits enough rows, and no fewer than it did."""
    inner = faiss.downcast_index(index.index) if hasattr(index, "index") else index
    parameters: Any = None
    if isinstance(inner, faiss.IndexHNSW):
        parameters = faiss.SearchParametersHNSW()
        parameters.efSearch = max(inner.hnsw.efSearch, count)
    elif isinstance(inner, faiss.IndexIVF):
        parameters = faiss.SearchParametersIVF()
        parameters.nprobe = max(inner.nprobe, math.ceil(2 * inner.nlist * count / inner.ntotal))
    return parameters


def _vector(index: Any, row: int) -> Any:
    """An IVF index gives a range of rows, but a single one only after a map is added to it."""
    is_ivf = faiss.try_extract_index_ivf(index) is not None
    return index.reconstruct_n(row, 1)[0] if is_ivf else index.reconstruct(row)


def attach(store: Any, index: Any) -> Backend | None:
    """LlamaIndex's store holds no text, so it is served only together with its index."""
    vectors = store.client if index else getattr(store, "index", None)
    if vectors is None or vectors.metric_type not in _METRICS:
        return None
    # A map of ids gives vectors back only if it is an IndexIDMap2, and not over IVF.
    is_map2 = isinstance(vectors, faiss.IndexIDMap2) and not faiss.try_extract_index_ivf(vectors)
    return None if hasattr(vectors, "id_map") and not is_map2 else FaissBackend(store, index)
