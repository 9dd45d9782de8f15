"""Milvus, through either framework's store. Both have a blocking client, which serves all calls."""

import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from pymilvus import MilvusException  # type: ignore[import-untyped]

from hybrid_rrf.backends.metrics import COSINE, EUCLIDEAN, INNER_PRODUCT, Metric
from hybrid_rrf.backends.protocol import Assisting, Backend, TextSearch, Watched
from hybrid_rrf.backends.pushdown import SIGNS, Dialect, accepted, is_sendable, pushable
from hybrid_rrf.core.chunks import Chunk, from_flat
from hybrid_rrf.core.legs import Ranking
from hybrid_rrf.filters.syntax import translate
from hybrid_rrf.filters.tree import Condition, Filter, typed
from hybrid_rrf.utils.arrays import Array, pages
from hybrid_rrf.utils.introspection import is_a, recent

_METRICS = {"COSINE": COSINE, "IP": INNER_PRODUCT, "L2": EUCLIDEAN}
_PAGE, _MOST_HITS, _MOST_VALUES, _FEW_ROWS = 4096, 16_384, 256, 1000
_MOST_ON_ZILLIZ = 1024  # hits, on its free and serverless clusters
_PUSHED_TYPES = {"VARCHAR": str, "INT64": int, "INT32": int, "DOUBLE": float, "BOOL": bool}
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r"})
_KEYWORDS = r"and|or|not|in|is|like|null|true|false|exists|iso|interval|threshold|random_sample"
_NAME = re.compile(rf"(?!({_KEYWORDS}|(json|array|st)_\w+|\w+_match)$)[a-z_]\w*", re.I | re.ASCII)
_INTEGER = re.compile("0|-?[1-9][0-9]*")
_EQUALITY = re.compile(r"""\s*(\w+)\s*==\s*(["'])([^"'\\]*)\2\s*""")


class Schema(NamedTuple):
    """What only the server can say about a collection."""

    primary: str
    types: Mapping[str, str]  # of the fixed fields
    vectors: set[str]
    about: Mapping[str, Any]
    distance: str
    is_flat: bool


class Milvus(Assisting, TextSearch, Watched):
    """LangChain's store, and all that LlamaIndex's shares with it."""

    EXPRESSION, PARTITIONS, PARAMETERS, TUNING = "expr", "partition_names", "param", "search_params"
    dialect = Dialect(restricting={EXPRESSION, PARTITIONS}, harmless={PARAMETERS})
    holds_nodes = False

    def __init__(self, store: Any, uri: str, text: str, vector: str, sparse: str | None) -> None:
        self.store, self._text, self._vector, self._sparse = store, text, vector, sparse
        self._is_lite = self.shows_edits = uri.endswith(".db")  # which is read again at no charge
        self._most_hits = _MOST_ON_ZILLIZ if "zilliz" in uri else _MOST_HITS
        self._list_keys: set[str] = set()  # the keys under which we have met a list
        self._short: set[Hashable] = set()  # searches that few rows pass

    @property
    def metric(self) -> Metric:  # type: ignore[override]
        return _METRICS[schema.distance] if (schema := self._schema()) else EUCLIDEAN

    @property
    def makes_ids(self) -> bool:  # type: ignore[override]
        return bool((schema := self._schema()) and schema.about["auto_id"])

    def nearest(self, vector: Array, count: int, where: Filter | None) -> Ranking:
        if not (schema := self._schema()):
            return self.ranking([], [])
        given = self.arguments.get(self.PARAMETERS) or getattr(self.store, self.TUNING) or {}
        given = given[0] if isinstance(given, list) else given  # the dense field comes first
        tuning, search = dict(given.get("params", given)), (str(self.arguments), where, count)
        if "ef" in tuning:  # a server refuses one below the count
            tuning["ef"] = max(tuning["ef"], count)
        if count <= self._most_hits and search not in self._short:
            chunks, scores = self._search(self._vector, vector.tolist(), count, where, tuning)
            if len(chunks) == count or schema.is_flat or "radius" in tuning:
                scores = 1 - scores / 2 if self.metric is EUCLIDEAN else scores
                return self.ranking(chunks, scores.tolist())
        # An approximate index gives up early, so compare every row that passes.
        chunks = [chunk for chunk in self.scan(where, vectors=True) if chunk.vector is not None]
        if len(chunks) > _FEW_ROWS or len(self._short) > _FEW_ROWS:
            self._short.clear()
        else:
            self._short.add(search)  # next time, skip the index
        return self.ranking(chunks, self.metric.of(chunks, vector)).first(count)

    def has_text_index(self) -> bool:
        return self._sparse is not None

    def matching(self, query: str, count: int, where: Filter | None) -> Ranking:
        if not self._schema():
            return Ranking.of([], [])
        function = getattr(self.store, "sparse_embedding_function", None)
        encode = getattr(function, "encode_queries", None)  # a model in place of Milvus's BM25
        asked = encode([query])[0] if encode else query.replace("\0", " ")
        chunks, scores = self._search(self._sparse, asked, min(count, self._most_hits), where, {})
        return self.ranking(chunks, abs(scores).tolist(), score_kind="sparse" if encode else "bm25")

    def get(self, ids: Sequence[str], vectors: bool = False) -> Iterator[Chunk]:
        if not ids or not (schema := self._schema()):
            return
        keys: list[Any] = list(filter(is_sendable, ids))
        if schema.types[schema.primary] != "VARCHAR":
            keys = [int(key) for key in keys if _INTEGER.fullmatch(key) and abs(int(key)) < 2**63]
        for page in pages(keys, min(_PAGE, self._most_hits)):
            rows = self._ask("query", None, _among(schema.primary, page), vectors)
            yield from (self._chunk(schema, row) for row in rows)

    def scan(self, where: Filter | None = None, vectors: bool = False) -> Iterator[Chunk]:
        if schema := self._schema():
            yield from (self._chunk(schema, row) for row in self._rows(where, vectors=vectors))

    def version(self) -> Hashable:
        if self.shows_edits or not self._schema():
            return None
        return int(self._ask("query", None, output_fields=["count(*)"])[0]["count(*)"])

    def stamps(self) -> Mapping[str, Hashable] | None:
        if self.shows_edits or not (schema := self._schema()):
            return None
        rows = self._rows(self.scope, output_fields=[schema.primary])
        return dict.fromkeys(str(row[schema.primary]) for row in rows)

    def written_filter(self) -> Filter | None:
        found = _EQUALITY.fullmatch(self.arguments.get(self.EXPRESSION, ""))
        if not found or len(self.dialect.restrictions_in(self.arguments)) > 1:
            return None
        condition, schema = Condition(found[1], "$in", frozenset([typed(found[3])])), self._schema()
        _, is_exact = pushable(condition, lambda _: True, self.holds_nodes)
        return condition if is_exact and schema and self._test(schema, condition, False) else None

    def chunk_of(self, hit: Any) -> Chunk:
        chunk, schema = super().chunk_of(hit), self._schema()
        if self.holds_nodes or not schema:
            return chunk
        return self._chunk(schema, chunk.metadata | {self._text: chunk.text})

    def _search(self, field: Any, query: Any, count: int, where: Filter | None, tuning: Any) -> Any:
        asked = {"anns_field": field, "search_params": {"params": tuning}, "limit": count}
        [hits], schema = self._ask("search", where, data=[query], **asked), self._schema()
        chunks = [self._chunk(schema, hit["entity"]) for hit in hits]
        return chunks, np.array([hit["distance"] for hit in hits])

    def _rows(self, where: Filter | None, **request: Any) -> Iterator[Any]:
        """As pymilvus's `query_iterator`, which breaks on an id with a quote or a backslash."""
        primary, size, after = self._schema().primary, min(_PAGE, self._most_hits), ""
        while True:
            page = list(self._ask("query", where, after, limit=size, iterator="True", **request))
            yield from page
            if len(page) < size // 2:  # a server drops repeated ids, so any page can be a bit short
                return
            after = f"{primary} > {_literal(max(row[primary] for row in page))}"

    def _ask(
        self, method: str, where: Filter | None, also: str = "", vectors: bool = False, **more: Any
    ) -> Any:
        """One request. An older server refuses some of the functions that look into lists."""
        schema, store = self._schema(), self.store
        outputs = [*(schema.types.keys() - schema.vectors), *([self._vector] if vectors else [])]
        options = {
            "collection_name": store.collection_name,
            "output_fields": outputs + (["$meta"] if schema.about["enable_dynamic_field"] else []),
            "partition_names": self.arguments.get(self.PARTITIONS),
            "consistency_level": store.consistency_level,
            "timeout": getattr(store, "timeout", None),
        }

        def send(method: str, request: dict[str, Any], part: Filter | None) -> Any:
            ours = translate(part, partial(self._test, schema), _join) or ""
            expression = _join(True, [*self._restrictions(), also, ours])
            return getattr(store.client, method)(filter=expression, **options | request)

        pushed, _ = pushable(where, lambda _: True, self.holds_nodes)
        ask, probe = partial(send, method, more), partial(send, "query", {"limit": 1})
        return accepted(ask, probe, pushed, (MilvusException,))[0]

    def _restrictions(self) -> list[str]:
        return [self.arguments.get(self.EXPRESSION, "")]

    def _test(self, schema: Schema, condition: Condition, negated: bool) -> str | None:
        key, op, values = condition.key, condition.op, [v for _, v in sorted(condition.operands)]
        # Versions of Milvus disagree on what a negation makes of a missing key or another type.
        if negated or not _NAME.fullmatch(key) or key in (schema.primary, self._text):
            return None
        if key == "_node_content":  # `pushable` looks for a key in a stored node
            return f"{key} like {_literal(f'%{values[0]}%')}"
        if op not in ("$in", *SIGNS) or (self._is_lite and len(values) > _MOST_VALUES):
            return None
        is_fixed = key in schema.types or not schema.about["enable_dynamic_field"]
        lists = [list(same) for _, same in groupby(values, type)]  # a list holds one type
        tests = [f"{key} {SIGNS.get(op, '==')} {_literal(value)}" for value in values]
        if op == "$in" and (is_fixed or not self._is_lite):  # Lite's `in` fails on a stored list
            tests = [_among(key, same) for same in lists]
        if is_fixed:
            type_ = _PUSHED_TYPES.get(schema.types.get(key, ""))
            return " or ".join(tests) if set(map(type, values)) == {type_} else None
        if self._is_lite and key not in self._list_keys:
            # Milvus Lite is several times slower if asked to look inside lists. So until we meet
            # one under this key, we let all lists pass, as values of the wrong type.
            tests.append(f'not ({key} like "%")' if type(values[0]) is str else f"{key} * 0 != 0")
        elif op in SIGNS:
            tests.append(f"array_length({key}) > 0")
        else:
            tests += [f"json_contains_any({key}, {_literal(same)})" for same in lists]
        return " or ".join(tests)

    def _chunk(self, schema: Schema, row: Mapping[str, Any]) -> Chunk:
        reserved = {schema.primary, self._text, *schema.vectors}
        metadata = {key: value for key, value in row.items() if key not in reserved}
        for key, value in metadata.items():
            if isinstance(value, list):
                self._list_keys.add(key)
            elif value and schema.types.get(key) == "FLOAT":
                metadata[key] = float(str(np.float32(value)))  # 0.1, and not 0.10000000149
        chunk = Chunk(str(row[schema.primary]), row.get(self._text) or "", metadata)
        if self.holds_nodes:
            chunk = from_flat(str(chunk.id), chunk.text, metadata, reserved)
        if (vector := row.get(self._vector)) is not None:
            chunk.vector = np.array(vector, np.float32)
        return chunk

    def _schema(self) -> Any:
        """None until LangChain creates the collection and notes its fields, on the first write."""
        return recent(self.store, f"schema of {getattr(self.store, 'fields', '')}", self._describe)

    def _describe(self) -> Schema | None:
        client, name = self.store.client, self.store.collection_name
        if not client.has_collection(name):
            return None
        about = client.describe_collection(name)
        index = client.describe_index(name, client.list_indexes(name, self._vector)[0])
        types = {field["name"]: field["type"].name for field in about["fields"]}
        [primary] = [field["name"] for field in about["fields"] if field.get("is_primary")]
        vectors = {field for field, type_ in types.items() if "VECTOR" in type_}
        is_flat = index["index_type"] == "FLAT"
        return Schema(primary, types, vectors, about, index["metric_type"], is_flat)


class LlamaIndexMilvus(Milvus):
    """The store drops `string_expr` beside any other restriction. We fail closed, and obey all."""

    EXPRESSION, PARTITIONS = "string_expr", "milvus_partition_names"
    PARAMETERS, TUNING = "milvus_search_config", "search_config"
    dialect = Dialect({EXPRESSION, PARTITIONS, "node_ids", "doc_ids"}, harmless={PARAMETERS})
    holds_nodes = True

    def _restrictions(self) -> list[str]:
        given, fields = self.arguments, {"node_ids": "id", "doc_ids": self.store.doc_id_field}
        listed = [_among(field, given[name]) for name, field in fields.items() if given.get(name)]
        return [*super()._restrictions(), *listed]


def _join(needs_all: bool, expressions: Iterable[str]) -> str:
    parts = [f"({expression})" for expression in sorted(expressions) if expression]
    return (" and " if needs_all else " or ").join(parts)


def _among(field: str, values: Iterable[Any]) -> str:
    return f"{field} in {_literal(list(values))}"


def _literal(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    return f'"{value.translate(_ESCAPES)}"' if isinstance(value, str) else str(value).lower()


def attach(store: Any, index: Any) -> Backend | None:
    """None unless the store has one dense vector, at most BM25 beside it, and flat metadata."""
    if not is_a(store, "langchain_milvus.vectorstores.milvus", "Milvus"):
        sparse = store.sparse_embedding_field if store.enable_sparse else None
        fields = store.text_key, store.embedding_field, sparse
        return LlamaIndexMilvus(store, store.uri, *fields) if store.enable_dense else None
    dense, made = store._vector_fields_from_embedding, store._vector_fields_from_function
    functions = [type(one).__name__ for one in store._as_list(store.builtin_func)]
    unusual = len(dense) != 1 or functions not in ([], ["BM25BuiltInFunction"]) or store._is_sparse
    if unusual or store.vector_schema or store._metadata_field:
        return None
    uri = store._connection_args.get("uri", "")
    backend = Milvus(store, uri, store._text_field, dense[0], made[0] if made else None)
    [backend.embedding] = store._as_list(store.embeddings)
    backend.mode = "hybrid" if made else "dense"
    return backend
