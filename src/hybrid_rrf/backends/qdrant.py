"""Qdrant, in either framework, through a sync or an async client."""

import inspect
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any
from uuid import UUID

import numpy as np
from grpc import RpcError  # type: ignore[import-untyped]
from qdrant_client import QdrantClient, models
from qdrant_client.http.exceptions import UnexpectedResponse

from hybrid_rrf.backends.metrics import COSINE, EUCLIDEAN, INNER_PRODUCT, Metric
from hybrid_rrf.backends.protocol import Assisting, Backend, TextSearch, Watched
from hybrid_rrf.backends.pushdown import Dialect, accepted, pushable
from hybrid_rrf.core.chunks import Chunk, from_flat
from hybrid_rrf.core.concurrency import wait_for
from hybrid_rrf.core.legs import Ranking
from hybrid_rrf.filters.syntax import joined, translate
from hybrid_rrf.filters.tree import COMPARISONS, Condition, Filter, all_of, typed
from hybrid_rrf.utils.arrays import Array, pages
from hybrid_rrf.utils.introspection import after_fork

_PAGE, _REFUSALS = 2000, (UnexpectedResponse, RpcError)
# For each distance, its metric and the score for a value that Qdrant gives.
_METRICS: dict[str, tuple[Metric, Callable[[float], float]]] = {
    "Cosine": (COSINE, float),
    "Dot": (INNER_PRODUCT, float),
    "Euclid": (EUCLIDEAN, lambda distance: 1 - distance**2 / 2),
    "Manhattan": (Metric("-l1", lambda rows, query: -abs(rows - query).sum(1)), lambda l1: -l1),
}


class QdrantBackend(Assisting, TextSearch, Watched):
    """LangChain nests the metadata in the payload, and LlamaIndex flattens a node into it."""

    dialect = Dialect(
        restricting={"filter", "shard_key_selector"}  # LangChain's
        | {"qdrant_filters", "shard_identifier", "node_ids", "doc_ids"},  # LlamaIndex's
        harmless={"search_params", "score_threshold", "consistency", "timeout"},
        matches_in_lists=True,
    )

    def __init__(self, store: Any) -> None:
        self._store, self._client = store, store.client or store._aclient
        self._holds_nodes = hasattr(store, "stores_text")
        self._prefix = "" if self._holds_nodes else f"{store.metadata_payload_key}."
        self._vector = cache(self._describe_vector)  # shared with the views that `restricted` makes
        self.mode = getattr(store, "retrieval_mode", "dense")
        self.embedding = None if self.mode == "sparse" else getattr(store, "embeddings", None)
        # In process, the client tests a filter on every point, in Python.
        options = self._client.init_options
        self.filters_slowly = options.get("location") == ":memory:" or bool(options.get("path"))
        if not (store.client or self.filters_slowly or options.get("auth_token_provider")):
            # An async client's connections work only on the user's loop, which may be blocked.
            self._client = QdrantClient(**options | {"check_compatibility": False})
        self.shows_edits = self.filters_slowly  # in process, it is read again at no charge
        if rest := getattr(getattr(self._client, "_client", None), "openapi_client", None):
            after_fork(rest.client._client, lambda http: http._transport.close())

    @property
    def metric(self) -> Metric:  # type: ignore[override]
        return _METRICS[self._vector()[1]][0]

    def nearest(self, vector: Array, count: int, where: Filter | None) -> Ranking:
        if not self._exists():
            return Ranking.of([], [])
        name, distance = self._vector()
        query = {"query": vector.tolist(), "using": name, "limit": count}
        query["score_threshold"] = self.arguments.get("score_threshold")
        if params := self.arguments.get("search_params"):  # LlamaIndex takes a dictionary too
            query["search_params"] = models.SearchParams.model_validate(params)
        chunks, values, exact = self._search(query, where)
        return self.ranking(chunks, list(map(_METRICS[distance][1], values)), filtered=exact)

    def has_text_index(self) -> bool:
        return bool(self._store.enable_hybrid if self._holds_nodes else self.mode != "dense")

    def matching(self, query: str, count: int, where: Filter | None) -> Ranking:
        store = self._store
        if self._holds_nodes:
            [indices], [values] = store._sparse_query_fn([query])
        else:
            encoded = store.sparse_embeddings.embed_query(query)
            indices, values = encoded.indices, encoded.values
        if not (len(indices) and self._exists()):
            return Ranking.of([], [])
        vector = models.SparseVector(indices=indices, values=values)
        asked = {"query": vector, "using": store.sparse_vector_name, "limit": count}
        chunks, scores, exact = self._search(asked, where)
        # The encoder may be BM25 or a model: either matches words.
        return self.ranking(chunks, scores, score_kind="sparse", filtered=exact)

    def nearest_among(self, vector: Array, count: int, ids: Sequence[str]) -> Ranking:
        if not ids or "score_threshold" not in self.arguments:
            return super().nearest_among(vector, count, ids)
        listed = {"node_ids": list(map(_point_id, ids))}
        return self.restricted({**self.arguments, **listed}).nearest(vector, count, None)

    def get(self, ids: Sequence[str], vectors: bool = False) -> Iterator[Chunk]:
        asked = {point: id_ for id_ in ids if (point := _point_id(id_)) is not None}
        for page in pages(asked if self._exists() else (), _PAGE):
            if self._clause() is None:
                points = self._points("retrieve", ids=page, with_vectors=vectors)
            else:
                clause = self._clause(models.HasIdCondition(has_id=page))
                points, _ = self._scroll(clause, with_vectors=vectors)
            yield from (replace(self._chunk(point), id=asked[point.id]) for point in points)

    def scan(self, where: Filter | None = None, vectors: bool = False) -> Iterator[Chunk]:
        return map(self._chunk, self._scrolled(where, with_vectors=vectors))

    def version(self) -> Hashable:
        return None if self.shows_edits or not self._exists() else self._call("count").count

    def stamps(self) -> Mapping[str, Hashable] | None:
        points = self._scrolled(self.scope, with_payload=False)
        return None if self.shows_edits else dict.fromkeys(str(point.id) for point in points)

    def written_filter(self) -> Filter | None:
        """Only for `must` over matches on text: to Qdrant 1 is not 1.0."""
        own, *others = self.dialect.restrictions_in(self.arguments).values()
        if others or not isinstance(own, models.Filter) or own != models.Filter(must=own.must):
            return None
        parts = []
        for test in own.must if isinstance(own.must, list) else [own.must]:
            match = getattr(test, "match", None)
            values = getattr(match, "any", None) or [getattr(match, "value", None)]
            key = getattr(test, "key", "").removeprefix(self._prefix)
            parts.append(Condition(key, "$in", frozenset(map(typed, values))))
            is_text = all(isinstance(value, str) for value in values)
            if not is_text or test != models.FieldCondition(key=self._prefix + key, match=match):
                return None
        return all_of(*parts) if pushable(all_of(*parts), _can_test, self._holds_nodes)[1] else None

    def search_arguments(self, where: Filter | None) -> Mapping[str, Any]:
        # The framework would not try again after a refusal, so find what the server takes.
        _, clause, _ = self._sent(self._probe, where)
        return {**self.arguments, "qdrant_filters" if self._holds_nodes else "filter": clause}

    def chunk_of(self, hit: Any) -> Chunk:
        metadata = {k: v for k, v in hit.metadata.items() if k not in ("_id", "_collection_name")}
        return Chunk(str(hit.metadata["_id"]), hit.page_content, metadata)

    def _exists(self) -> bool:
        """LlamaIndex creates the collection with the first node. Once seen, it is not asked for."""
        was_seen = self._vector.cache_info().currsize > 0
        if not (was_seen or self._call("collection_exists")):
            return False
        self._vector()  # which marks it as seen
        return True

    def _call(self, method: str, **arguments: Any) -> Any:
        answer = getattr(self._client, method)(self._store.collection_name, **arguments)
        return wait_for(answer) if inspect.iscoroutine(answer) else answer

    def _points(self, method: str, **arguments: Any) -> Any:
        own = {n: self.arguments.get(n) for n in ("shard_key_selector", "consistency", "timeout")}
        if (shard := self.arguments.get("shard_identifier")) is not None:
            own["shard_key_selector"] = self._store._generate_shard_key_selector(shard)
        return self._call(method, **own, **arguments)

    def _search(self, query: dict[str, Any], where: Filter | None) -> tuple[list[Chunk], Any, bool]:
        search = partial(self._points, "query_points", **query)
        answer, _, exact = self._sent(lambda clause: search(query_filter=clause), where)
        return list(map(self._chunk, answer.points)), [p.score for p in answer.points], exact

    def _scrolled(self, where: Filter | None, **parts: bool) -> Iterator[Any]:
        if self._call("collection_exists"):
            (points, offset), clause, _ = self._sent(partial(self._scroll, **parts), where)
            yield from points
            while offset is not None:
                points, offset = self._scroll(clause, offset=offset, **parts)
                yield from points

    def _scroll(self, clause: Any, **page: Any) -> Any:
        return self._points("scroll", scroll_filter=clause, limit=_PAGE, **page)

    def _probe(self, clause: Any) -> Any:
        return self._points("scroll", scroll_filter=clause, limit=1)

    def _describe_vector(self) -> tuple[str, str]:
        """Its name and distance. LlamaIndex too falls back on the vector without a name."""
        name = self._store.dense_vector_name if self._holds_nodes else self._store.vector_name
        vectors = self._call("get_collection").config.params.vectors
        vectors = vectors if isinstance(vectors, dict) else {"": vectors}
        name = name if name in vectors else ""
        return name, vectors[name].distance.value if name in vectors else "Dot"  # all are sparse

    def _chunk(self, point: Any) -> Chunk:
        store, payload, vector = self._store, point.payload, point.vector
        if self._holds_nodes:
            text = None if "_node_content" in payload else payload.get(store.text_key)
            chunk = from_flat(str(point.id), text, payload)
        else:
            text = payload.get(store.content_payload_key) or ""
            chunk = Chunk(str(point.id), text, payload.get(store.metadata_payload_key) or {})
        vector = vector.get(self._vector()[0]) if isinstance(vector, dict) else vector
        chunk.vector = vector and np.array(vector, np.float32)
        return chunk

    def _sent(self, ask: Callable[[Any], Any], where: Filter | None) -> tuple[Any, Any, bool]:
        """The answer, the clause that the server took, and whether that says all of `where`."""
        pushed, exact = pushable(where, _can_test, self._holds_nodes)

        def clause(sent: Filter | None) -> Any:
            return self._clause(translate(sent, partial(_test, self._prefix), _join))

        # In strict mode a server refuses a condition on a key that has no index.
        whole, probe = (lambda part: ask(clause(part))), (lambda part: self._probe(clause(part)))
        answer, sent = accepted(whole, probe, pushed, _REFUSALS)
        return answer, clause(sent), exact and sent == pushed

    def _clause(self, test: Any = None) -> Any:
        """A test together with the leg's own restrictions, or None if there is neither."""
        tests = [test, self.arguments.get("filter"), self.arguments.get("qdrant_filters")]
        if ids := self.arguments.get("node_ids"):
            tests.append(models.HasIdCondition(has_id=ids))
        if ids := self.arguments.get("doc_ids"):
            tests.append(models.FieldCondition(key="doc_id", match=models.MatchAny(any=ids)))
        given = [test for test in tests if test is not None]
        return _join(True, given) if given else None


def _point_id(id_: str) -> models.ExtendedPointId | None:
    """An id as Qdrant spells it. It holds only UUIDs and integers from 0."""
    if re.fullmatch("0|[1-9][0-9]{0,19}", id_):
        return int(id_) if int(id_) < 2**64 else None
    with suppress(ValueError):
        return str(UUID(id_))
    return None


def _can_test(condition: Condition) -> bool:
    """Qdrant reads any key but the plainest as a path, and orders only numbers.

    Its 1 is not 1.0, so each number in an `$in` needs a range, and many would be slow.
    """
    numbers = sum(kind == "number" for kind, _ in condition.operands)
    if not re.fullmatch(r"[\w-]+", condition.key, re.ASCII):
        return False
    return numbers == 1 if condition.op in COMPARISONS else condition.op == "$in" and numbers < 64


def _test(prefix: str, condition: Condition, negated: bool) -> Any:
    field = partial(models.FieldCondition, key=prefix + condition.key)
    if not _can_test(condition):
        return None
    texts = sorted(value for kind, value in condition.operands if kind == "string")
    tests: list[Any] = [field(match=models.MatchAny(any=texts))] if texts else []
    for kind, value in condition.operands:
        if kind == "number" and float(value) == value:
            bounds = ["gte", "lte"] if condition.op == "$in" else [condition.op.lstrip("$")]
            tests.append(field(range=models.Range(**dict.fromkeys(bounds, value))))
        elif kind != "string":
            tests.append(field(match=models.MatchValue(value=value)))
    return models.Filter(must_not=tests) if negated else joined(False, tests, _join)


def _join(needs_all: bool, clauses: list[Any]) -> Any:
    return models.Filter(must=clauses) if needs_all else models.Filter(should=clauses)


def attach(store: Any, index: Any) -> Backend:
    return QdrantBackend(store)
