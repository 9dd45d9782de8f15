"""The searches that one query makes on a cluster."""

import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from hybrid_rrf.core.fusion import holds_one_word
from hybrid_rrf.core.legs import Ranking, Remote, Request
from hybrid_rrf.filters.tree import EVERYTHING, Filter
from hybrid_rrf.index.stores.opensearch import schema
from hybrid_rrf.index.stores.opensearch.cluster import ClusterError
from hybrid_rrf.index.stores.opensearch.filter_terms import Json, any_value, join, negate, wider
from hybrid_rrf.lexical.bm25 import exact_first
from hybrid_rrf.utils.arrays import Array, check_dimension

if TYPE_CHECKING:
    from hybrid_rrf.index.stores.opensearch.store import OpenSearchStore

_PARTIAL = "degraded result: part of the cluster did not answer, so chunks may be missing."
_SHORTENED = f"only {schema.MAX_QUERY_TERMS} of the query's terms were used."


class OpenSearchView(Remote):
    """Searches give ids alone. The few chunks that are returned are fetched afterwards."""

    def __init__(self, store: "OpenSearchStore") -> None:
        self._store, self._cluster = store, store.cluster
        self._queries: dict[Filter, Json] = {}
        self._translating = threading.Lock()
        super().__init__(store.find)

    def lexical(self, request: Request) -> Ranking:
        return exact_first(
            self._by_terms, self._store.analyzer, request, self._store.search_metadata
        )

    def _by_terms(self, terms: Sequence[str], request: Request) -> Ranking:
        if not terms:
            return Ranking([], source=self)
        query = schema.lexical_query(terms, self._eligible(request.filter))
        ranking = self._rank(query, request, "bm25", float)
        if len(set(terms)) > schema.MAX_QUERY_TERMS:
            ranking.notes = [*ranking.notes, _SHORTENED]
        for best in filter(None, ranking.chunks(1)):
            ranking.one_word = holds_one_word(terms, self._store.terms_of(best))
        return ranking

    def semantic(self, vector: Array, request: Request) -> Ranking:
        dimension, knn = self._store.dimension(), self._store.meta["knn"]
        if dimension is None:
            return Ranking([], source=self)
        check_dimension(len(vector), dimension, "the query")
        query = schema.semantic_query(vector, request.depth, self._eligible(request.filter), knn)
        return self._rank(query, request, "cosine", lambda score: schema.cosine(score, knn))

    def _eligible(self, where: Filter | None) -> Json:
        """A query for exactly the chunks that pass. The first leg to ask makes it for both."""
        where = where or EVERYTHING
        with self._translating:
            if not self._queries:
                self._store.rewrite_stale()
            if where not in self._queries:
                self._queries[where] = self._exact_query(where)
            return self._queries[where]

    def _exact_query(self, where: Filter) -> Json:
        """The chunks that the cluster cannot judge are judged here, and then named by id."""
        may_pass = wider(where)
        if may_pass.exact:
            return may_pass.query
        may_fail = wider(where, negated=True)
        undecided = join(True, [may_pass, may_fail]).query
        documents = self._cluster.scan(undecided, schema.source_fields(vectors=False))
        chunks = (schema.to_chunk(document["_source"]) for document in documents)
        passing = [str(chunk.id) for chunk in chunks if where.matches(chunk.fields)]
        return join(False, [negate(may_fail), any_value("id", passing)]).query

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
        return Ranking(ids, scores, kind, source=self, notes=notes, filtered=True)
