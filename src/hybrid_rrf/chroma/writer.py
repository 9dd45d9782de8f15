"""Write to a collection so that a chunk is replaced, where Chroma would merge."""

import math
from collections.abc import Sequence
from typing import Any

from hybrid_rrf.chroma.reader import PAGE
from hybrid_rrf.chroma.where import RESERVED_PREFIXES
from hybrid_rrf.core.arrays import pages
from hybrid_rrf.core.chunks import Chunk, Metadata
from hybrid_rrf.core.stored_nodes import to_flat


def upsert(collection: Any, chunks: Sequence[Chunk]) -> None:
    """Check every chunk, then write them in batches that Chroma accepts."""
    rows = [(chunk, _holdable(chunk)) for chunk in chunks]
    for page in pages(rows, _batch_size(collection)):
        ids = [chunk.id for chunk, _ in page]
        stored = collection.get(ids=ids, include=["metadatas"])
        old = dict(zip(stored["ids"], stored["metadatas"], strict=True))
        collection.upsert(
            ids=ids,
            documents=[chunk.text for chunk, _ in page],
            embeddings=[chunk.vector for chunk, _ in page],
            # None removes a key, and Chroma rejects an empty dictionary.
            metadatas=[dict.fromkeys(old.get(c.id) or ()) | flat or None for c, flat in page],
        )


def delete(collection: Any, ids: Sequence[str]) -> None:
    """Remove ids in batches that Chroma accepts."""
    for page in pages(ids, _batch_size(collection)):
        collection.delete(ids=page)


def _batch_size(collection: Any) -> int:
    return min(PAGE, int(collection._client.get_max_batch_size()))


def _holdable(chunk: Chunk) -> Metadata:
    flat = {key: value for key, value in to_flat(chunk).items() if value is not None}
    for key, value in flat.items():
        items = value if isinstance(value, list) else [value]
        if not key or key.startswith(RESERVED_PREFIXES):
            problem = f"a key may not be empty or start with one of {RESERVED_PREFIXES}"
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
