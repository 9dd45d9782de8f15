"""Chroma, through a chromadb collection or either framework's store."""

import json
import math
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import numpy as np
from chromadb.api.types import validate_where

from hybrid_rrf.backends.metrics import COSINE, EUCLIDEAN, INNER_PRODUCT, Metric
from hybrid_rrf.backends.protocol import Assisting, Backend, Watched, Writable
from hybrid_rrf.backends.pushdown import Dialect, is_sendable
from hybrid_rrf.backends.search import ranking_by_id
from hybrid_rrf.core.chunks import (
    OVERWRITTEN_KEYS,
    SOURCE_DOCUMENT_KEYS,
    Chunk,
    Metadata,
    encodable,
    from_flat,
    node_fields,
)
from hybrid_rrf.core.legs import Ranking
from hybrid_rrf.filters.syntax import join_dictionaries, joined, translate
from hybrid_rrf.filters.tree import COMPARISONS, Condition, Filter, conditions_of
from hybrid_rrf.utils.arrays import Array, pages
from hybrid_rrf.utils.introspection import after_fork, memo, recent

T = TypeVar("T")
Where = dict[str, Any] | None


class Limits(NamedTuple):
    """What one request may hold."""

    rows: int
    predicates: int


# A server does not say which it has, so the second is tried when the first is refused.
_LOCAL, _CLOUD = Limits(5000, 200), Limits(300, 8)
_SECONDS_AT_CLOUD_LIMITS = 60  # the refusal may have been a passing fault
_MOST_VALUES = 1000  # in one predicate
_RESERVED_PREFIXES = ("#", "$", "chroma:")
_SMALL_COLLECTION = 2000
# Each space's metric, and how much distance makes one unit of score.
_SPACES = {"cosine": (COSINE, 1), "ip": (INNER_PRODUCT, 1), "l2": (EUCLIDEAN, 2)}


class ChromaBackend(Assisting, Watched, Writable):
    """Searches give ids alone, since reading text costs Chroma the most."""

    filters_slowly = True

    def __init__(self, store: Any, scores_as_llama_index: bool) -> None:
        self._store, self._exponential = store, scores_as_llama_index
        self.dialect = Dialect(
            restricting={"filter", "where", "where_document", "ids", "node_ids"},
            filter_argument="where" if hasattr(store, "stores_text") else "filter",
            takes_filter=_is_valid,
            negation_keeps_missing=True,
        )
        self.embedding = getattr(store, "embeddings", None) or _own_function(self._collection)
        if session := getattr(self._collection._client, "_session", None):  # on a server
            self.shows_edits = False
            after_fork(session, lambda http: http._transport.close())

    @property
    def metric(self) -> Metric:  # type: ignore[override]
        metric, scale = self._space()
        if not self._exponential:
            return metric
        return Metric("exp(-distance)", lambda *pair: np.exp(scale * (metric.scores(*pair) - 1)))

    def nearest(self, vector: Array, count: int, where: Filter | None) -> Ranking:
        def search(limits: Limits) -> Ranking:
            clauses, ids = self._clauses(where, limits), list[str]()
            if self._listed_ids() is None:  # a query raises if a listed id is gone
                most = min(count, limits.rows)
                found = self._collection.query(
                    query_embeddings=[vector], n_results=most, include=["distances"], **clauses
                )
                ids, distances = found["ids"][0], np.array(found["distances"][0])
                linear = 1 - distances / self._space()[1]
                scores = np.exp(-distances) if self._exponential else linear
            if len(ids) < count:  # Chroma's graph does not lead to every chunk
                passing = [id_ for rows in self._read(None, [], where) for id_ in rows["ids"]]
                if not (ids and set(passing) <= set(ids)):
                    return self.nearest_among(vector, count, passing)
            return ranking_by_id(self, ids, scores.tolist())

        return self._within_limits(search)

    def nearest_among(self, vector: Array, count: int, ids: Sequence[str]) -> Ranking:
        found, scores = [], []
        for rows in self._read(ids, ["embeddings"]):
            found += rows["ids"]
            scores += self.metric.scores(np.asarray(rows["embeddings"]), vector).tolist()
        return ranking_by_id(self, found, scores).first(count)

    def get(self, ids: Sequence[str], vectors: bool = False) -> Iterator[Chunk]:
        return self._chunks(ids, None, vectors)

    def scan(self, where: Filter | None = None, vectors: bool = False) -> Iterator[Chunk]:
        return self._chunks(None, where, vectors)

    def version(self) -> Hashable:
        return None if self.shows_edits else self._collection.count()

    def stamps(self) -> Mapping[str, Hashable] | None:
        ids = (id_ for rows in self._read(None, [], self.scope) for id_ in rows["ids"])
        return None if self.shows_edits else dict.fromkeys(ids)

    def written_filter(self) -> Filter | None:
        where = super().written_filter()
        operands = [v for c in (conditions_of(where) if where else ()) for _, v in c.operands]
        return None if any(map(_is_fraction, operands)) else where  # Chroma truncates those

    def search_arguments(self, where: Filter | None) -> Mapping[str, Any]:
        clause = self._clauses(where, _CLOUD)["where"]
        return {**self.arguments, self.dialect.filter_argument: clause}

    def upsert(self, chunks: Sequence[Chunk]) -> None:
        metadata = {chunk.id: _holdable(chunk) for chunk in chunks}  # checks all before any write

        def write(limits: Limits) -> None:
            for page in pages(chunks, limits.rows):
                ids = [str(chunk.id) for chunk in page]
                old: dict[str, Any] = {}
                for rows in self._read(ids, ["metadatas"]):
                    old |= dict(zip(rows["ids"], rows["metadatas"], strict=True))
                self._collection.upsert(
                    ids=ids,
                    documents=[chunk.text for chunk in page],
                    embeddings=[chunk.vector for chunk in page],
                    # Chroma merges metadata unless a key is None, and rejects an empty dictionary.
                    metadatas=[dict.fromkeys(old.get(i) or ()) | metadata[i] or None for i in ids],
                )

        self._within_limits(write)

    def delete(self, ids: Sequence[str]) -> None:
        for page in pages(ids, _CLOUD.rows):
            self._collection.delete(ids=page)

    @property
    def _collection(self) -> Any:
        return getattr(self._store, "_collection", self._store)

    def _space(self) -> tuple[Metric, int]:
        configuration = self._collection.configuration_json or {}
        index = configuration.get("hnsw") or configuration.get("spann") or {}
        metadata = self._collection.metadata or {}
        return _SPACES[index.get("space") or metadata.get("hnsw:space", "l2")]

    def _within_limits(self, request: Callable[[Limits], T]) -> T:
        known = memo(self._store)
        if time.monotonic() >= known.get("cloud limits until", 0):
            with suppress(Exception):  # an error that is not about size comes again below
                return request(_LOCAL)
        answer = request(_CLOUD)
        known["cloud limits until"] = time.monotonic() + _SECONDS_AT_CLOUD_LIMITS
        return answer

    def _listed_ids(self) -> list[str] | None:
        ids = self.arguments.get("ids", self.arguments.get("node_ids"))
        return [ids] if isinstance(ids, str) else ids

    def _chunks(
        self, ids: Sequence[str] | None, where: Filter | None, vectors: bool
    ) -> Iterator[Chunk]:
        include = ["documents", "metadatas", *(["embeddings"] if vectors else [])]
        for rows in self._read(ids, include, where):
            for at, id_ in enumerate(rows["ids"]):
                chunk = from_flat(id_, rows["documents"][at], rows["metadatas"][at])
                chunk.vector = rows["embeddings"][at].astype("<f4") if vectors else None
                yield chunk

    def _read(
        self, ids: Sequence[str] | None, include: list[str], where: Filter | None = None
    ) -> Iterator[Any]:
        """Chroma's answers, page by page. None of them is empty."""

        def get(**page: Any) -> Any:
            return self._within_limits(
                lambda limits: self._collection.get(
                    include=include,
                    **self._clauses(where, limits),
                    **page | ({} if "ids" in page else {"limit": limits.rows}),
                )
            )

        if (listed := self._listed_ids()) is not None:
            ids = listed if ids is None else list(set(ids).intersection(listed))
        if ids is not None:
            answers = (get(ids=page) for page in pages(dict.fromkeys(ids), _CLOUD.rows))
            yield from (rows for rows in answers if rows["ids"])
            return
        offset = 0
        while (rows := get(offset=offset))["ids"]:
            yield rows
            offset += len(rows["ids"])
            if len(rows["ids"]) < _CLOUD.rows:  # a longer page may have been cut by a quota
                return

    def _clauses(self, where: Filter | None, limits: Limits) -> dict[str, Any]:
        own = self.arguments.get(self.dialect.filter_argument)
        ours = translate(where, self._predicate, join_dictionaries)
        if _count_predicates(own) + _count_predicates(ours) > limits.predicates:
            ours = None
        both = joined(True, [own, ours], join_dictionaries)
        return {"where": both, "where_document": self.arguments.get("where_document")}

    def _predicate(self, condition: Condition, negated: bool) -> Where:
        key, op, values = condition.key, condition.op, [value for _, value in condition.operands]
        if not key or key in OVERWRITTEN_KEYS or key.startswith(_RESERVED_PREFIXES):
            return None
        if (
            condition.instants
            or len(values) > _MOST_VALUES
            or not all(map(_is_exact, [key, *values]))
        ):
            return None
        if negated:
            # Excluding 1.5 would exclude a stored 1 too, and LlamaIndex stores None as "".
            values = [v for v in values if op == "$in" and v != "" and not _is_fraction(v)]
            return joined(True, _by_type(key, "$nin", values), join_dictionaries)
        if op in ("$in", "$contains"):
            # Chroma's equality does not look into lists, and it keeps 1 and 1.0 apart in them.
            members = [{key: {"$contains": form}} for value in values for form in _forms(value)]
            return joined(False, [*_by_type(key, "$in", values), *members], join_dictionaries)
        if op not in COMPARISONS or isinstance(values[0], str) or self._may_hold_lists(key):
            return None
        if not _is_fraction(values[0]):
            return {key: {op: int(values[0])}}
        # Chroma truncates a fraction when it compares integers, so only whole bounds are sent.
        upwards = op in ("$gt", "$gte")
        return {key: {"$gt": math.floor(values[0])} if upwards else {"$lt": math.ceil(values[0])}}

    def _may_hold_lists(self, key: str) -> bool:
        """Chroma's ranges miss lists, and it cannot be asked for them, so we look for any."""

        def keys_with_lists() -> set[str]:
            answers = self.restricted({})._read(None, ["metadatas"])
            rows = (row or {} for answer in answers for row in answer["metadatas"])
            return {name for row in rows for name, value in row.items() if isinstance(value, list)}

        if (size := self._collection.count()) <= _SMALL_COLLECTION:
            return True  # narrowing afterwards is cheap enough
        size_then, keys = recent(self._store, "lists", lambda: (size, keys_with_lists()))
        return key in keys or size != size_then


def attach(store: Any, index: Any) -> Backend:
    """The backend for a collection, or for a framework's store over one."""
    return ChromaBackend(store, scores_as_llama_index=index is not None)


def _own_function(collection: Any) -> Any:
    """Every collection has Chroma's default function, which is thus no evidence of anything."""
    given = collection._embedding_function
    if given is None or type(given).__name__ == "DefaultEmbeddingFunction":
        given = collection.configuration.get("embedding_function")
    return None if type(given).__name__ == "DefaultEmbeddingFunction" else given


def _is_valid(clause: Any) -> bool:
    try:
        validate_where(clause)
    except ValueError:
        return False
    return True


def _by_type(key: str, op: str, values: list[Any]) -> list[Where]:
    """One predicate for each type, as Chroma takes no mixed list."""
    kinds = {type(value) for value in values}
    return [{key: {op: [value for value in values if type(value) is kind]}} for kind in kinds]


def _forms(value: Any) -> list[Any]:
    return [int(value), float(value)] if type(value) in (int, float) else [value]


def _count_predicates(clause: Where) -> int:
    parts = clause and (clause.get("$and") or clause.get("$or"))
    return sum(map(_count_predicates, parts)) if parts else len(clause or ())


def _is_exact(value: Any) -> bool:
    if isinstance(value, str):
        return is_sendable(value)
    return isinstance(value, int | float) and abs(value) < 2**53


def _is_fraction(value: Any) -> bool:
    return isinstance(value, float) and not value.is_integer()


def _holdable(chunk: Chunk) -> Metadata:
    flat = {key: value for key, value in _to_flat(chunk).items() if value is not None}
    for key, value in flat.items():
        items = value if isinstance(value, list) else [value]
        if not key or key.startswith(_RESERVED_PREFIXES):
            problem = f"a key may not be empty or start with one of {_RESERVED_PREFIXES}"
        elif len({type(item) for item in items}) != 1 or not all(map(_is_scalar, items)):
            problem = (
                "a value must be a string, a boolean, a finite 64-bit number, or a non-empty list "
                "of one of those types. Flatten it, or store it as a JSON string"
            )
        else:
            continue
        raise ValueError(
            f"Chroma cannot hold the metadata key {key!r} of chunk {chunk.id!r}: {problem}. "
            "Nothing was written."
        )
    return flat


def _is_scalar(value: Any) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    return isinstance(value, str) or (isinstance(value, int) and -(2**63) <= value < 2**63)


def _to_flat(chunk: Chunk) -> Metadata:
    """The metadata under which LlamaIndex's own stores would file the chunk."""
    node = node_fields(chunk.node)
    metadata: Metadata = encodable(chunk.metadata)
    if node is None:
        return metadata
    content = node | {"id_": chunk.id, "text": "", "metadata": metadata}
    return {
        **dict.fromkeys(SOURCE_DOCUMENT_KEYS, chunk.fields.get("ref_doc_id", "None")),
        **metadata,
        "_node_content": json.dumps(content),
        "_node_type": node["class_name"],
    }
