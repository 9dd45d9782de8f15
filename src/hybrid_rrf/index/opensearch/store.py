"""An OpenSearch index as a store."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

from hybrid_rrf.core.arrays import Array
from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.core.errors import StoreError
from hybrid_rrf.core.filters import Filter
from hybrid_rrf.core.legs import Ranking, Remote, Request
from hybrid_rrf.index.opensearch import schema
from hybrid_rrf.index.opensearch.cluster import Cluster, ClusterError
from hybrid_rrf.index.opensearch.facts import to_query
from hybrid_rrf.index.opensearch.schema import Json
from hybrid_rrf.index.records import check_dimension
from hybrid_rrf.index.store import IndexSettings
from hybrid_rrf.lexical import analysis

_PARTIAL = "degraded result: part of the cluster did not answer, so chunks may be missing."
_SHORTENED = f"only {schema.MAX_QUERY_TERMS} of the query's terms were used."
_RECHECK_SECONDS = 60  # how soon other programs' writes can change a verdict on the model


class OpenSearchStore:
    """The cluster holds and searches everything; only the fusion happens here."""

    def __init__(self, client: Any, name: str, shards: int, replicas: int) -> None:
        if not hasattr(client, "indices") or type(client).__name__.startswith("Async"):
            raise TypeError(
                f"Give an opensearchpy.OpenSearch client, not a {type(client).__name__}."
            )
        if not name or set(name) & set("*,") or name.startswith("_"):
            raise ValueError(f"{name!r} is not the name of one index.")
        self.cluster = Cluster(client, name)
        self.meta: Json = {}
        self._shape = shards, replicas
        self._writes = 0

    def stored_settings(self) -> IndexSettings | None:
        name = self.cluster.name
        try:
            with self.cluster.reported():
                mapping, *_ = self.cluster.client.indices.get_mapping(index=name).values()
        except ClusterError as error:
            if error.status == 404:
                return None
            raise
        meta = mapping["mappings"].get("_meta", {}).get("hybrid_rrf")
        if meta is None:
            raise StoreError(f"{name!r} exists, and is not a hybrid-rrf index. Choose a new name.")
        if meta["format"] > schema.FORMAT_VERSION or meta["analysis"] > analysis.VERSION:
            raise StoreError(
                f"{name!r} has a newer format than this release reads. Upgrade hybrid-rrf."
            )
        self.meta = meta
        return IndexSettings(**meta["settings"])

    def open(self, settings: IndexSettings) -> None:
        self.analyzer = analysis.Analyzer(settings.language)
        if not self.meta:
            self._create(settings, knn=settings.model is not None)
        if (stored := self.stored_settings()) != settings:
            raise StoreError(
                f"{self.cluster.name!r} was made with {stored}, which cannot change in place. "
                f"Open a new index with {settings}, and copy_to it."
            )

    def view(self) -> "OpenSearchView":
        return OpenSearchView(self, (self._writes, time.monotonic() // _RECHECK_SECONDS))

    def find(
        self, ids: Sequence[str] | None = None, where: Filter | None = None, vectors: bool = False
    ) -> Iterator[Chunk]:
        fields = schema.source_fields(vectors)
        if ids is None:
            return map(schema.to_chunk, self.cluster.sources(to_query(where), fields))
        sources = self.cluster.get(list(dict.fromkeys(ids)), fields)
        chunks = (schema.to_chunk(source) for source in sources if source)
        return (chunk for chunk in chunks if where is None or where.matches(chunk.fields))

    def write(self, chunks: list[Chunk], replacing: Filter | None) -> None:
        if chunks and chunks[0].vector is not None:
            size = len(chunks[0].vector)
            check_dimension(
                size, self.dimension() or self._set_dimension(size), f"chunk {chunks[0].id!r}"
            )
        old = {chunk.id for chunk in self.find(None, replacing)} if replacing else set()
        self._writes += 1
        self.cluster.bulk(
            {
                "_id": schema.document_id(str(chunk.id)),
                "_source": schema.to_document(chunk, self.analyzer, self.meta["knn"]),
            }
            for chunk in chunks
        )
        self._remove(old - {chunk.id for chunk in chunks})  # last, so a failure loses nothing

    def delete(self, ids: Sequence[str] | None, where: Filter | None) -> int:
        found = {chunk.id for chunk in self.find(ids, where)}
        self._remove(found)
        return len(found)

    def count(self) -> int:
        return int(self.cluster.search({"size": 0, "track_total_hits": True})["total"]["value"])

    def refresh(self) -> None:
        self.cluster.bulk([])

    def close(self) -> None:
        pass

    def dimension(self) -> int | None:
        """The size of the vectors, which the first write by any program settles."""
        if "dimension" not in self.meta:
            self.stored_settings()
        return self.meta.get("dimension")

    def _create(self, settings: IndexSettings, knn: bool) -> None:
        meta = {"format": schema.FORMAT_VERSION, "analysis": analysis.VERSION}
        body = schema.index_body(
            settings, *self._shape, meta | {"settings": asdict(settings), "knn": knn}
        )
        try:
            with self.cluster.reported():
                self.cluster.client.indices.create(index=self.cluster.name, body=body)
        except ClusterError as error:
            # Asking for the plugin needs no right to inspect the cluster, as listing plugins would.
            if knn and "unknown setting [index.knn]" in str(error):
                self._create(settings, knn=False)
            elif "resource_already_exists" not in str(error):
                raise

    def _set_dimension(self, size: int) -> int:
        meta = self.meta | {"dimension": size}
        body = {
            "_meta": {"hybrid_rrf": meta},
            "properties": schema.vector_field(size) if meta["knn"] else {},
        }
        with self.cluster.reported():
            self.cluster.client.indices.put_mapping(index=self.cluster.name, body=body)
        self.meta = meta
        return size

    def _remove(self, ids: set[str | None]) -> None:
        if ids:
            self._writes += 1
            self.cluster.bulk(
                {"_op_type": "delete", "_id": schema.document_id(str(i))} for i in ids
            )


class OpenSearchView(Remote):
    """Searches give ids alone. The few chunks that are returned are fetched afterwards."""

    def __init__(self, store: OpenSearchStore, version: object) -> None:
        self._store, self._cluster = store, store.cluster
        self.analyzer, self.version = store.analyzer, version
        super().__init__(store.find)

    def lexical(self, terms: Sequence[str], request: Request) -> tuple[Ranking, set[str]]:
        if not terms:
            return Ranking.stored(self, [], []), set()
        ranking = self._rank(
            schema.lexical_query(terms, to_query(request.filter)), request, "bm25", float
        )
        if len(set(terms)) > schema.MAX_QUERY_TERMS:
            ranking.notes = [*ranking.notes, _SHORTENED]
        best = ranking.load(range(min(1, len(ranking.ids))))
        return ranking, {
            term for chunk in best if chunk for term in self.analyzer.document(chunk.text)
        }

    def semantic(self, vector: Array, request: Request) -> Ranking:
        dimension, knn = self._store.dimension(), self._store.meta["knn"]
        if dimension is None:
            return Ranking.stored(self, [], [])
        check_dimension(len(vector), dimension, "the query")
        query = schema.semantic_query(vector, request.depth, to_query(request.filter), knn)
        return self._rank(query, request, "cosine", lambda score: schema.cosine(score, knn))

    def sample(self, term: str, count: int) -> tuple[list[str], int]:
        body = {"query": schema.term_query(term), "size": count, "sort": ["shuffle", "id"]}
        hits = self._cluster.search(body | {"stored_fields": "_none_", "track_total_hits": True})
        return [hit["sort"][1] for hit in hits["hits"]], hits["total"]["value"]

    def _rank(
        self, query: Json, request: Request, kind: str, convert: Callable[[float], float]
    ) -> Ranking:
        body = {
            "query": query,
            "size": request.depth,
            "sort": ["_score", "id"],
            "stored_fields": "_none_",
            "track_total_hits": False,
        }
        notes = []
        try:
            hits = self._cluster.search(body, global_idf=kind == "bm25")["hits"]
        except ClusterError as error:
            # The strict search comes first, because a partial one does not always admit to it.
            if not request.allow_partial or (error.status or 0) < 500:
                raise
            hits = self._cluster.search(body, global_idf=kind == "bm25", partial=True)["hits"]
            notes = [_PARTIAL]
        ids, scores = [hit["sort"][1] for hit in hits], [convert(hit["sort"][0]) for hit in hits]
        return Ranking.stored(self, ids, scores, score_kind=kind, notes=notes, filtered=True)
