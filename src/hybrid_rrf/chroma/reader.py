"""Read a collection: ids first, and text only for the hits that need it, which costs the most."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from hybrid_rrf.chroma.where import Where
from hybrid_rrf.core.arrays import Array, pages, unit
from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.core.legs import Ranking, Remote, Request, count_eligible, widen
from hybrid_rrf.core.stored_nodes import from_flat

PAGE = 5000  # an unpaged read of a large collection fails
_WIDEST = 16  # times the depth

# What a score is called, and how to get it from a distance. For unit vectors, each is the cosine.
Similarity = tuple[str, Callable[[float], float]]
_SIMILARITIES: dict[str, Similarity] = {
    "cosine": ("cosine", lambda distance: 1 - distance),
    "ip": ("inner product", lambda distance: 1 - distance),
    "l2": ("1 - squared l2 / 2", lambda distance: 1 - distance / 2),
}
_DISTANCES: dict[str, Callable[[Array, Array], Array]] = {
    "cosine": lambda matrix, vector: 1 - unit(matrix) @ unit(vector),
    "ip": lambda matrix, vector: 1 - matrix @ vector,
    "l2": lambda matrix, vector: ((matrix - vector) ** 2).sum(axis=1),
}


def space_of(collection: Any) -> str:
    """The distance that the collection was made with."""
    configuration = collection.configuration_json or {}
    index = configuration.get("hnsw") or configuration.get("spann") or {}
    return str(index.get("space") or (collection.metadata or {}).get("hnsw:space", "l2"))


class ChromaReader(Remote):
    """A collection as one query sees it."""

    def __init__(self, collection: Any) -> None:
        self.collection = collection
        super().__init__(partial(scan, collection))

    def nearest(
        self, vector: Any, where: Where, request: Request, similarity: Similarity | None = None
    ) -> Ranking:
        """Query with a `where` that may be wider than the request's filter."""
        ranking = widen(
            lambda count: self.ranking(*self.query(vector, count, where), similarity),
            request,
            limit=_WIDEST * request.depth,
        )
        wanted = request.filter
        if wanted is None or count_eligible(ranking, wanted) >= request.depth:
            return ranking
        # Eligible chunks may lie further out, or where Chroma's graph does not lead.
        ids = [str(c.id) for c in scan(self.collection, None, where) if wanted.matches(c.fields)]
        if set(ids) <= set(ranking.ids):
            return ranking
        return self.ranking(*self.measure(vector, ids), similarity).first(request.depth)

    def measure(self, vector: Any, ids: Sequence[str]) -> tuple[list[str], list[float]]:
        """Those of the ids that exist, and their exact distances."""
        found, distances, space = [], [], space_of(self.collection)
        for page in pages(ids, PAGE):
            rows = self.collection.get(ids=page, include=["embeddings"])
            matrix = np.reshape(rows["embeddings"], (len(rows["ids"]), len(vector)))
            found += rows["ids"]
            distances += _DISTANCES[space](matrix, np.asarray(vector)).tolist()
        return found, distances

    def query(self, vector: Any, count: int, where: Where) -> tuple[list[str], list[float]]:
        """The nearest ids and their distances."""
        found = self.collection.query(
            query_embeddings=[vector], n_results=count, where=where, include=["distances"]
        )
        return found["ids"][0], found["distances"][0]

    def ranking(
        self, ids: Sequence[str], distances: Sequence[float], similarity: Similarity | None = None
    ) -> Ranking:
        """Hits by rising distance, and by id among equals."""
        kind, convert = similarity or _SIMILARITIES[space_of(self.collection)]
        hits = sorted(zip(distances, ids, strict=True))
        scores = [convert(distance) for distance, _ in hits]
        return Ranking.stored(self, [id_ for _, id_ in hits], scores, score_kind=kind)


def scan(
    collection: Any, ids: Sequence[str] | None = None, where: Where = None, vectors: bool = False
) -> Iterator[Chunk]:
    """The chunks that have one of the ids and pass `where`, read in pages."""
    include = ["documents", "metadatas", *(["embeddings"] if vectors else [])]
    distinct = list(dict.fromkeys(ids or ()))
    start = 0
    while ids is None or start < len(distinct):
        page = (
            {"limit": PAGE, "offset": start}
            if ids is None
            else {"ids": distinct[start : start + PAGE]}
        )
        rows = collection.get(where=where, include=include, **page)
        for at, id_ in enumerate(rows["ids"]):
            chunk = from_flat(id_, rows["documents"][at], rows["metadatas"][at])
            if vectors:
                chunk.vector = rows["embeddings"][at].astype("<f4")
            yield chunk
        if ids is None and len(rows["ids"]) < PAGE:
            return
        start += PAGE
