"""Check what is given to an index, and turn chunks into rows and back."""

import json
from collections.abc import Iterable, Mapping
from datetime import time
from typing import Any, NamedTuple

import numpy as np

from hybrid_rrf.core.chunks import Chunk, encodable, repaired
from hybrid_rrf.core.concurrency import giving_way
from hybrid_rrf.core.identity import DEFAULT_PLACE_KEYS, PlaceKeys, to_new_chunk, with_ids
from hybrid_rrf.core.nodes import node_fields
from hybrid_rrf.filters.tree import typed
from hybrid_rrf.utils.arrays import VECTOR_TYPE, Array, as_vector

MAX_TEXT_LENGTH = 10_000_000
MAX_METADATA_NESTING = 64

_FIRST_BLOCK_ROWS, _BLOCK_BYTES = 64, 40_000_000
_JSON_SCALARS = frozenset({str, int, float, bool, type(None)})

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_decode = json.JSONDecoder().raw_decode  # `loads` takes twice as long, to look for spaces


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
        """The row for a checked chunk."""
        node = chunk.node and _encode(chunk.node)
        return cls(0, chunk.id or "", chunk.text, _encode(chunk.metadata), node, chunk.vector)


class Staging:
    """Holds a batch's vectors in large blocks, which go back to the system when they are freed.

    A small array for each vector would stay in the process's heap for good.
    """

    def __init__(self) -> None:
        self._block: Array = np.empty((0, 0), VECTOR_TYPE)
        self._used = 0

    def copy_of(self, rows: Array) -> Array:
        """A copy of some vectors, in a block."""
        count, size = rows.shape
        if self._used + count > len(self._block) or size != self._block.shape[1]:
            is_large = self._used + count > _FIRST_BLOCK_ROWS
            room = count + _BLOCK_BYTES // rows[0].nbytes if is_large else _FIRST_BLOCK_ROWS
            self._block, self._used = np.empty((room, size), VECTOR_TYPE), 0
        copy = self._block[self._used : self._used + count]
        copy[:] = rows
        self._used += count
        return copy


def decode(id_: str | None, text: str, metadata: str, node: str | None) -> Chunk:
    """The chunk for a row."""
    return Chunk(id_, text, _decode(metadata)[0], node and _decode(node)[0])


def checked(
    documents: Iterable[Any], keys: PlaceKeys = DEFAULT_PLACE_KEYS, store: object = None
) -> list[Chunk]:
    """Copies of the documents that `store` can hold, each once, each with an id."""
    if isinstance(documents, str | Mapping) or hasattr(documents, "metadata"):
        raise TypeError("Give a list or other iterable of chunks, such as [document].")
    chunks: dict[str | None, Chunk] = {}
    staging = Staging()
    copies = (_storable(to_new_chunk(d), at, staging, store) for at, d in enumerate(documents))
    for chunk in with_ids(giving_way(copies), keys):
        first = chunks.setdefault(chunk.id, chunk)
        if first is not chunk and (
            first != chunk or not np.array_equal(first.vector, chunk.vector)
        ):
            raise ValueError(
                f"Two different chunks in this batch have the id {chunk.id!r}. Give each chunk "
                "its own id, or none, and one is derived. Nothing was written."
            )
    return list(chunks.values())


def _storable(chunk: Chunk, position: int, staging: Staging, store: object) -> Chunk:
    try:
        if not isinstance(chunk.text, str):
            raise ValueError(f"its text is a {type(chunk.text).__name__}, not a string")
        if len(chunk.text) > MAX_TEXT_LENGTH:
            raise ValueError(f"it has over {MAX_TEXT_LENGTH:,} characters. Split it into chunks")
        if not isinstance(chunk.metadata, (dict, Mapping)):  # dict is much quicker to test for
            raise ValueError("its metadata is not a dictionary")
        metadata = _plain(chunk.metadata, "metadata", 0)
    except ValueError as error:
        name = repr(chunk.id) if chunk.id else f"number {position + 1}"
        raise ValueError(f"Cannot store chunk {name}: {error}. Nothing was written.") from None
    vector = chunk.vector
    if vector is not None:
        vector = as_vector(vector, f"chunk {chunk.id or position + 1!r}")
        vector = staging.copy_of(vector[None])[0]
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
