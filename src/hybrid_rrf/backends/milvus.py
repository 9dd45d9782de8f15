"""Milvus, through either framework's store. Both have a blocking client, which serves all calls."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from hybrid_rrf.backends.facts import recent
from hybrid_rrf.backends.protocol import (
    COSINE,
    EUCLIDEAN,
    INNER_PRODUCT,
    Assisting,
    Backend,
    Metric,
)
from hybrid_rrf.backends.pushdown import SIGNS, Dialect, is_sendable, pushable
from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.core.legs import Ranking
from hybrid_rrf.core.nodes import from_flat
from hybrid_rrf.filters.translation import translate
from hybrid_rrf.filters.tree import Condition, Filter, typed
from hybrid_rrf.utils.arrays import Array, pages
from hybrid_rrf.utils.introspection import is_a

_METRICS = {"COSINE": COSINE, "IP": INNER_PRODUCT, "L2": EUCLIDEAN}
_PAGE, _MOST_HITS, _MOST_VALUES, _FEW_ROWS = 4096, 16_384, 256, 1000
_PUSHED_TYPES = {"VARCHAR": str, "INT64": int, "INT32": int, "DOUBLE": float, "BOOL": bool}
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r"})
_KEYWORDS = r"and|or|not|in|is|like|null|true|false|exists|iso|interval|threshold|random_sample"
_NAME = re.compile(rf"(?!({_KEYWORDS}|(json|array|st)_\w+|\w+_match)$)[a-z_]\w*", re.I | re.ASCII)
_EQUALITY = re.compile(r"""\s*(\w+)\s*==\s*(["'])([^"'\\]*)\2\s*""")


@dataclass(frozen=True)
class Schema:
    """What only the server can say about a collection."""

    primary: str
    types: Mapping[str, str]  # of the fixed fields
    vectors: set[str]
    about: Mapping[str, Any]
    index: Mapping[str, Any]
    is_lite: bool


class Milvus(Assisting):
    """LangChain's store, and all that LlamaIndex's shares with it."""

    EXPRESSION, PARTITIONS, PARAMETERS = "expr", "partition_names", "param"
    dialect = Dialect(restricting={EXPRESSION, PARTITIONS}, harmless={PARAMETERS})
    holds_nodes = False

    def __init__(self, store: Any, text: str, vector: str, parameters: str) -> None:
        self.store, self._text, self._vector, self._parameters = store, text, vector, parameters
        self.embedding = getattr(store, "embeddings", None)
        self._list_keys: set[str] = set()  # the keys under which we have met a list
        self._short: set[tuple[str, int]] = set()  # searches that few rows pass

    @property
    def metric(self) -> Metric:  # type: ignore[override]
        return _METRICS[schema.index["metric_type"]] if (schema := self._schema()) else EUCLIDEAN

    @property
    def makes_ids(self) -> bool:  # type: ignore[override]
        return bool((schema := self._schema()) and schema.about["auto_id"])

    def nearest(self, vector: Array, count: int, where: Filter | None) -> Ranking:
        if not (schema := self._schema()):
            return self.ranking([], [])
        expression = self._expression(schema, where)
        given = self.arguments.get(self.PARAMETERS) or getattr(self.store, self._parameters) or {}
        tuning = dict(given.get("params", given))
        if "ef" in tuning:  # a server refuses one below the count
            tuning["ef"] = max(tuning["ef"], count)
        if count <= _MOST_HITS and (expression, count) not in self._short:
            options = self._options(schema, expression) | {"limit": count}
            options |= {"anns_field": self._vector, "search_params": {"params": tuning}}
            [hits] = self.store.client.search(data=[vector.tolist()], **options)
            if len(hits) == count or schema.index["index_type"] == "FLAT" or "radius" in tuning:
                scores = np.array([hit["distance"] for hit in hits])
                scores = 1 - scores / 2 if self.metric is EUCLIDEAN else scores
                return self.ranking(
                    [self._chunk(schema, h["entity"]) for h in hits], scores.tolist()
                )
        # An approximate index gives up early, so compare every row that passes.
        chunks = [chunk for chunk in self.scan(where, vectors=True) if chunk.vector is not None]
        if len(chunks) > _FEW_ROWS or len(self._short) > _FEW_ROWS:
            self._short.clear()
        else:
            self._short.add((expression, count))  # next time, skip the index
        return self.ranking(chunks, self.metric.of(chunks, vector)).first(count)

    def get(self, ids: Sequence[str], vectors: bool = False) -> Iterator[Chunk]:
        if not ids or not (schema := self._schema()):
            return
        keys: list[Any] = list(filter(is_sendable, ids))
        if schema.types[schema.primary] != "VARCHAR":
            keys = [
                int(k) for k in keys if re.fullmatch("0|-?[1-9][0-9]*", k) and abs(int(k)) < 2**63
            ]
        for page in pages(keys, _PAGE):
            expression = _join(True, [self._expression(schema, None), _among(schema.primary, page)])
            rows = self.store.client.query(**self._options(schema, expression, vectors))
            yield from (self._chunk(schema, row) for row in rows)

    def scan(self, where: Filter | None = None, vectors: bool = False) -> Iterator[Chunk]:
        # As pymilvus's `query_iterator`, which breaks on an id with a quote or a backslash.
        after = ""
        while schema := self._schema():
            expression = _join(True, [after, self._expression(schema, where)])
            options = self._options(schema, expression, vectors)
            page = list(self.store.client.query(limit=_PAGE, iterator="True", **options))
            yield from (self._chunk(schema, row) for row in page)
            # A server drops repeated ids, so any page can be a bit short.
            if len(page) < _PAGE // 2:
                return
            after = f"{schema.primary} > {_literal(max(row[schema.primary] for row in page))}"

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

    def _restrictions(self) -> list[str]:
        return [self.arguments.get(self.EXPRESSION, "")]

    def _expression(self, schema: Schema, where: Filter | None) -> str:
        pushed, _ = pushable(where, lambda _: True, self.holds_nodes)
        ours = translate(pushed, partial(self._test, schema), _join)
        return _join(True, [*self._restrictions(), ours or ""])

    def _test(self, schema: Schema, condition: Condition, negated: bool) -> str | None:
        key, op, values = condition.key, condition.op, [v for _, v in sorted(condition.operands)]
        # Versions of Milvus disagree on what a negation makes of a missing key or another type.
        if negated or not _NAME.fullmatch(key) or key in (schema.primary, self._text):
            return None
        if key == "_node_content":  # `pushable` looks for a key in a stored node
            return f"{key} like {_literal(f'%{values[0]}%')}"
        if (op != "$in" and op not in SIGNS) or len(values) > _MOST_VALUES:
            return None
        tests = [f"{key} {SIGNS.get(op, '==')} {_literal(value)}" for value in values]
        if key in schema.types or not schema.about["enable_dynamic_field"]:
            fits = {type(value) for value in values} == {
                _PUSHED_TYPES.get(schema.types.get(key, ""))
            }
            return " or ".join(tests) if fits else None
        if schema.is_lite and key not in self._list_keys:
            # Milvus Lite is several times slower if asked to look inside lists. So until we meet
            # one under this key, we let all lists pass, as values of the wrong type.
            tests.append(f'not ({key} like "%")' if type(values[0]) is str else f"{key} * 0 != 0")
        elif op in SIGNS:
            tests.append(f"array_length({key}) > 0")
        else:
            tests += [f"json_contains_any({key}, [{_literal(value)}])" for value in values]
        return " or ".join(tests)

    def _options(self, schema: Schema, expression: str, vectors: bool = False) -> dict[str, Any]:
        outputs = [*(schema.types.keys() - schema.vectors), *([self._vector] if vectors else [])]
        return {
            "collection_name": self.store.collection_name,
            "filter": expression,
            "output_fields": outputs + (["$meta"] if schema.about["enable_dynamic_field"] else []),
            "partition_names": self.arguments.get(self.PARTITIONS),
            "consistency_level": self.store.consistency_level,
            "timeout": getattr(self.store, "timeout", None),
        }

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

    def _schema(self) -> Schema | None:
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
        is_lite = client.get_server_version().startswith("milvus_lite-")
        return Schema(primary, types, vectors, about, index, is_lite)


class LlamaIndexMilvus(Milvus):
    """The store drops `string_expr` beside any other restriction. We fail closed, and obey all."""

    EXPRESSION, PARTITIONS = "string_expr", "milvus_partition_names"
    PARAMETERS = "milvus_search_config"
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
    return f"{field} in [{', '.join(map(_literal, values))}]"


def _literal(value: Any) -> str:
    return f'"{value.translate(_ESCAPES)}"' if isinstance(value, str) else str(value).lower()


def attach(store: Any, index: Any) -> Backend | None:
    """None unless the store searches one field of dense vectors, and has metadata beside it."""
    if not is_a(store, "langchain_milvus.vectorstores.milvus", "Milvus"):
        backend = LlamaIndexMilvus(store, store.text_key, store.embedding_field, "search_config")
        return backend if store.enable_dense else None
    unusual = store._is_multi_vector or store._is_sparse or store.builtin_func
    if unusual or store.vector_schema or store._metadata_field:
        return None
    return Milvus(store, store._text_field, store._vector_field, "search_params")
