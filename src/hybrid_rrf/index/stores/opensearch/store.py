"""An OpenSearch index as a store.

Each document records how its terms were made. A document with another signature is stale: it is
rewritten from its text and metadata before any search is answered.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from hybrid_rrf.backends.opensearch_cluster import Cluster, ClusterError
from hybrid_rrf.core.chunks import Chunk, searched_text
from hybrid_rrf.core.concurrency import ForkSafeLock, once
from hybrid_rrf.core.fusion import holds_one_word
from hybrid_rrf.core.legs import Ranking, Remote, Request
from hybrid_rrf.errors import BulkError, StoreError
from hybrid_rrf.filters.tree import EVERYTHING, Filter, passes
from hybrid_rrf.index.protocol import Ids, IndexSettings, Replacing, Store, Where
from hybrid_rrf.index.stores.opensearch import schema
from hybrid_rrf.index.stores.opensearch.filter_terms import Json, any_value, join, negate, wider
from hybrid_rrf.lexical import analysis
from hybrid_rrf.lexical.bm25 import exact_first
from hybrid_rrf.utils.arrays import Array, check_dimension

_IDS_BY_SCORE = {"sort": ["_score", "id"], "stored_fields": "_none_", "track_total_hits": False}
_PARTIAL = "degraded result: part of the cluster did not answer, so chunks may be missing."
_SHORTENED = f"only {schema.MAX_QUERY_TERMS} of the query's terms were used."


class OpenSearchStore(Store):
    """The cluster holds and searches everything; only the fusion happens here."""

    def __init__(self, client: Any, name: str, shards: int, replicas: int, reanalyze: bool) -> None:
        if not hasattr(client, "indices") or type(client).__name__.startswith("Async"):
            raise TypeError(f"Give an opensearchpy.OpenSearch client, not {type(client).__name__}.")
        if not name or set(name) & set("*,") or name.startswith("_"):
            raise ValueError(f"{name!r} is not the name of one index.")
        self.cluster = Cluster(client, name)
        self.meta: Json = {}
        self._shape, self._reanalyze = (shards, replicas), reanalyze
        self._rewriting = ForkSafeLock()

    def stored_settings(self) -> IndexSettings | None:
        try:
            return IndexSettings(**self._read_meta()["settings"])
        except ClusterError as error:
            if error.status == 404:
                return None
            raise

    def open(self, settings: IndexSettings) -> None:
        self.analyzer = analysis.Analyzer(settings.language)
        self.search_metadata = settings.search_metadata
        versions = {"format": schema.FORMAT_VERSION, "analysis": analysis.VERSION}
        self._analysis = versions | {"signature": analysis.signature()}
        if not self.meta:
            self._create(settings, knn=settings.model is not None)
        stored = self.stored_settings()
        if stored and replace(stored, place_keys=settings.place_keys) != settings:
            raise StoreError(
                f"{self.cluster.name!r} was made with {stored}, which cannot change in place. "
                f"Open a new index with {settings}, and copy_to it."
            )
        if stored != settings:
            self._write_meta({"settings": asdict(settings)})
        # It covers the settings, as `_reindex` may bring documents from an index with others.
        made_by = [settings.language, self.meta["knn"], *settings.search_metadata]
        self._signature = repr([*self._analysis.values(), *made_by])
        self._stale = {"bool": {"must_not": {"term": {"derived.signature": self._signature}}}}
        if self._reanalyze:
            self._write_meta(self._analysis)
        with suppress(StoreError):  # `get` and `copy_to` need no terms, and a search tries again
            self.rewrite_stale()

    def view(self) -> "OpenSearchView":
        return OpenSearchView(self)

    def find(self, ids: Ids = None, where: Where = None, vectors: bool = False) -> Iterator[Chunk]:
        fields = schema.FIELDS_WITH_VECTOR if vectors else schema.FIELDS
        chunks = map(schema.to_chunk, self._candidates(ids, where, fields))
        return (chunk for chunk in chunks if passes(where, chunk.fields))

    def write(self, chunks: list[Chunk], replacing: Replacing | None) -> None:
        self._require_analysis()
        if chunks and chunks[0].vector is not None:
            check_dimension(chunks[0].vector, self.dimension(), chunks[0].id)
            self._write_meta({"dimension": len(chunks[0].vector)})
        replaced = set(replacing()) - {chunk.id for chunk in chunks} if replacing else set()
        old = {chunk.id: repr(chunk.fields) for chunk in self.find(list(replaced))}
        self.cluster.bulk(map(self._index_action, chunks))
        # Last, so that a failure loses nothing. A chunk may have changed hands meanwhile.
        self._delete(list(replaced), None, lambda chunk: old.get(chunk.id) == repr(chunk.fields))

    def delete(self, ids: Ids, where: Where) -> int:
        return self._delete(ids, where, lambda chunk: passes(where, chunk.fields))

    def count(self) -> int:
        return int(self.cluster.search({"size": 0, "track_total_hits": True})["total"]["value"])

    def refresh(self) -> None:
        self.cluster.call("indices.refresh")

    def terms_of(self, chunk: Chunk) -> list[str]:
        return self.analyzer.document(searched_text(chunk, self.search_metadata))

    def dimension(self) -> int | None:
        """The size of the vectors, or None until some program has stored one."""
        if size := self.meta.get("dimension") or self._read_meta().get("dimension"):
            return int(size)
        # `_reindex` copies the documents, but not what the mapping says about them.
        hits = self.cluster.search({"size": 1, "_source": schema.FIELDS_WITH_VECTOR})["hits"]
        vector = schema.to_chunk(hits[0]).vector if hits else None
        return None if vector is None else len(vector)

    def rewrite_stale(self) -> None:
        """Bring every document's terms up to date, or raise. It may stop and resume anywhere."""
        # The cluster caches this count until the next write. A lost shard gives no hits anyway.
        count = {"query": self._stale, "size": 0, "track_total_hits": 1}
        if not self.cluster.search(count, partial=True)["total"]["value"]:
            return
        fields = schema.FIELDS_WITH_VECTOR
        try:
            with self._rewriting:
                self._require_analysis()
                self._write_meta({"dimension": self.dimension()})
                stale = self.cluster.scan(self._stale, fields)
                self.cluster.change(stale, fields, lambda d: self._index_action(schema.to_chunk(d)))
        except (ClusterError, BulkError) as error:
            raise StoreError(
                f"The search terms in {self.cluster.name!r} are out of date, and could not be "
                f"rewritten. Open it once with a client that may write. {error}"
            ) from None

    def _delete(self, ids: Ids, where: Where, goes: Callable[[Chunk], bool]) -> int:
        def action(document: Json) -> Json | None:
            return {"_op_type": "delete"} if goes(schema.to_chunk(document)) else None

        found = self._candidates(ids, where, schema.FIELDS)
        return self.cluster.change(found, schema.FIELDS, action)

    def _candidates(self, ids: Ids, where: Where, fields: list[str]) -> Iterator[Json]:
        """The documents that may pass. Only their metadata can settle it."""
        if ids is not None:
            return self.cluster.get(map(schema.document_id, dict.fromkeys(ids)), fields)
        either = [wider(where or EVERYTHING).query, self._stale]
        return self.cluster.scan({"bool": {"should": either}}, fields)

    def _index_action(self, chunk: Chunk) -> Json:
        terms = self.terms_of(chunk)
        document = schema.to_document(chunk, terms, self._signature, self.meta["knn"])
        return {"_id": schema.document_id(str(chunk.id)), "_source": document}

    def _require_analysis(self) -> None:
        """Upgrade the mapping of an older release, and refuse an index that another stemmer owns.

        If each program rewrote the terms for its own stemmer, they would undo each other's work.
        """
        meta = self._read_meta()
        if meta["format"] < schema.FORMAT_VERSION or meta["analysis"] < analysis.VERSION:
            self._write_meta(self._analysis)
        elif meta["signature"] != self._analysis["signature"]:
            raise StoreError(
                f"{self.cluster.name!r} was written with another stemmer version: its analysis is "
                f"{meta['signature']}, and this program's is {self._analysis['signature']}. "
                "Install the same PyStemmer everywhere, or open it once with reanalyze=True."
            )

    def _read_meta(self) -> Json:
        name = self.cluster.name
        mapping, *_ = self.cluster.call("indices.get_mapping").values()
        meta: Json | None = mapping["mappings"].get("_meta", {}).get("hybrid_rrf")
        if meta is None:
            raise StoreError(
                f"{name!r} exists, and is not a hybrid-rrf index. Choose a new name. "
                "To `_reindex`, first create the target with from_opensearch."
            )
        if meta["format"] > schema.FORMAT_VERSION or meta["analysis"] > analysis.VERSION:
            raise StoreError(f"{name!r} has a newer format than we read. Upgrade hybrid-rrf.")
        self.meta = meta
        return meta

    def _write_meta(self, changes: Json) -> None:
        if any(self.meta.get(key) != value for key, value in changes.items()):
            self.cluster.call("indices.put_mapping", body=schema.mappings(self.meta | changes))
            self.meta = self.meta | changes

    def _create(self, settings: IndexSettings, knn: bool) -> None:
        meta = self._analysis | {"settings": asdict(settings), "knn": knn}
        body = schema.index_body(settings, *self._shape, meta)
        try:
            self.cluster.call("indices.create", body=body)
        except ClusterError as error:
            # Asking for the plugin needs no right to inspect the cluster, as listing plugins would.
            if knn and "unknown setting [index.knn]" in str(error):
                self._create(settings, knn=False)
            elif "resource_already_exists" not in str(error):
                raise


class OpenSearchView(Remote):
    """Searches give ids alone. The few chunks that are returned are fetched afterwards."""

    def __init__(self, store: OpenSearchStore) -> None:
        self._store, self._cluster = store, store.cluster
        super().__init__(store.find)

    def lexical(self, request: Request) -> Ranking:
        store = self._store
        return exact_first(self._by_terms, store.analyzer, request, store.search_metadata)

    def _by_terms(self, terms: Sequence[str], request: Request) -> Ranking:
        if not terms:
            return Ranking([], source=self)
        query = schema.lexical_query(terms, self._eligible(request.filter))
        ranking = self._rank(query, request, "bm25")
        if len(set(terms)) > schema.MAX_QUERY_TERMS:
            ranking.notes = [*ranking.notes, _SHORTENED]
        for best in filter(None, ranking.chunks(1)):
            ranking.one_word = holds_one_word(terms, self._store.terms_of(best))
        return ranking

    def semantic(self, vector: Array, request: Request) -> Ranking:
        dimension, knn = self._store.dimension(), self._store.meta["knn"]
        if dimension is None:
            return Ranking([], source=self)
        check_dimension(vector, dimension)
        query = schema.semantic_query(vector, request.depth, self._eligible(request.filter), knn)
        ranking = self._rank(query, request, "cosine")
        return replace(ranking, scores=[schema.cosine(s, knn) for s in ranking.scores or ()])

    def _eligible(self, where: Where) -> Json:
        """A query for exactly the chunks that pass. The first leg to ask makes it for both."""
        once((self, "rewritten"), self._store.rewrite_stale)
        return once((self, where), lambda: self._exact_query(where or EVERYTHING))

    def _exact_query(self, where: Filter) -> Json:
        """The chunks that the cluster cannot judge are judged here, and then named by id."""
        may_pass = wider(where)
        if may_pass.exact:
            return may_pass.query
        may_fail = wider(where, negated=True)
        undecided = join(True, [may_pass, may_fail]).query
        chunks = map(schema.to_chunk, self._cluster.scan(undecided, schema.FIELDS))
        passing = [str(chunk.id) for chunk in chunks if where.matches(chunk.fields)]
        return join(False, [negate(may_fail), any_value("id", passing)]).query

    def _rank(self, query: Json, request: Request, kind: str) -> Ranking:
        body, notes = _IDS_BY_SCORE | {"query": query, "size": request.depth}, []
        try:
            hits = self._cluster.search(body, global_idf=kind == "bm25")["hits"]
        except ClusterError as error:
            # The strict search comes first, because a partial one does not always admit to it.
            if not request.allow_partial or (error.status or 0) < 500:
                raise
            hits = self._cluster.search(body, global_idf=kind == "bm25", partial=True)["hits"]
            notes = [_PARTIAL]
        ids, scores = [hit["sort"][1] for hit in hits], [float(hit["sort"][0]) for hit in hits]
        return Ranking(ids, scores, kind, source=self, notes=notes, filtered=True)
