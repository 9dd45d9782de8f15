"""Check what is given to an index, and turn chunks into rows and back."""

import json
from collections.abc import Iterable, Mapping
from datetime import time
from typing import Any, NamedTuple

import numpy as np

from hybrid_rrf.core.chunks import Chunk, encodable, node_fields, repaired
from hybrid_rrf.core.concurrency import giving_way
from hybrid_rrf.core.identity import DEFAULT_PLACE_KEYS, PlaceKeys, to_new_chunk, with_ids
from hybrid_rrf.filters.tree import typed
from hybrid_rrf.utils.arrays import as_vector

MAX_TEXT_LENGTH = 10_000_000
MAX_METADATA_NESTING = 64

_JSON_SCALARS = frozenset({str, int, float, bool, type(None)})

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Row(NamedTuple):
    """A chunk as stored. `number` is the store's own."""

    number: int
    id: str
    text: str
    metadata: str
    node: str | None
    vector: Any

    @classmethod
    def of(cls, chunk: Chunk) -> "Row":
        node = chunk.node and _encode(chunk.node)
        return cls(0, chunk.id or "", chunk.text, _encode(chunk.metadata), node, chunk.vector)


def checked(
    documents: Iterable[Any], keys: PlaceKeys = DEFAULT_PLACE_KEYS, store: object = None
) -> list[Chunk]:
    """Copies of the documents that `store` can hold, each once, each with an id."""
    if isinstance(documents, str | Mapping) or hasattr(documents, "metadata"):
        raise TypeError("Give a list or other iterable of chunks, such as [document].")
    chunks: dict[str | None, Chunk] = {}
    copies = (_storable(to_new_chunk(d), at, store) for at, d in enumerate(documents))
    for chunk in with_ids(giving_way(copies), keys):
        first = chunks.setdefault(chunk.id, chunk)
        if not (first is chunk or (first == chunk and np.array_equal(first.vector, chunk.vector))):
            raise ValueError(
                f"Two different chunks in this batch have the id {chunk.id!r}. Give each chunk "
                "its own id, or none, and one is derived. Nothing was written."
            )
    return list(chunks.values())


def _storable(chunk: Chunk, position: int, store: object) -> Chunk:
    name = repr(chunk.id) if chunk.id else f"number {position + 1}"
    try:
        if not isinstance(chunk.text, str):
            raise ValueError(f"its text is a {type(chunk.text).__name__}, not a string")
        if len(chunk.text) > MAX_TEXT_LENGTH:
            raise ValueError(f"it has over {MAX_TEXT_LENGTH:,} characters. Split it into chunks")
        if not isinstance(chunk.metadata, (dict, Mapping)):  # dict is much quicker to test for
            raise ValueError("its metadata is not a dictionary")
        metadata = _plain(chunk.metadata, "metadata", 0)
    except ValueError as error:
        raise ValueError(f"Cannot store chunk {name}: {error}. Nothing was written.") from None
    vector = None if chunk.vector is None else as_vector(chunk.vector, f"chunk {name}")
    node = node_fields(chunk.node, store)
    return Chunk(encodable(chunk.id), repaired(chunk.text), metadata, node, vector)


def _plain(value: Any, key: str, level: int) -> Any:
    """A copy in JSON's types. Tuples become lists, and dates, paths and UUIDs strings."""
    if type(value) in _JSON_SCALARS:
        return value
    if level > MAX_METADATA_NESTING:
        raise ValueError(f"its metadata nests over {MAX_METADATA_NESTING} levels. Flatten it")
    if isinstance(value, (dict, Mapping)):
        copy = {}
        for name, item in value.items():
            if not isinstance(name, str):
                raise ValueError(f"{key!r} has a key that is not a string. Convert it with str()")
            copy[name] = item if type(item) in _JSON_SCALARS else _plain(item, name, level + 1)
        return copy
    if isinstance(value, list | tuple):
        return [_plain(item, key, level + 1) for item in value]
    kind, plain = typed(value.isoformat() if isinstance(value, time) else value)
    if kind == "other" or not isinstance(plain, str | int | float | None):
        raise ValueError(
            f"its metadata key {key!r} holds a {type(value).__name__}. Use strings, numbers, "
            "booleans, None, dates, paths, UUIDs, lists and dictionaries"
        )
    return plain
