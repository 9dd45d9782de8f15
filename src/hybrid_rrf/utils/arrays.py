"""Small helpers for vectors, NumPy arrays and long sequences."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")
Array = NDArray[Any]
VECTOR_TYPE = np.dtype("<f4")


def pages(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Lists of up to `size` items."""
    rest = iter(items)
    while page := list(islice(rest, size)):
        yield page


def unit(vectors: Array) -> Array:
    """Vectors scaled to length 1. A zero vector stays zero."""
    lengths = np.sqrt(np.vecdot(vectors, vectors))[..., None]
    scaled: Array = vectors / np.maximum(lengths, np.float32(1e-30))
    return scaled


def leaders(scores: Array, count: int) -> Array:
    """The positions of the `count` best scores and of any tied with the last."""
    least = np.partition(scores, -count)[-count] if len(scores) > count else -np.inf
    return (scores >= least).nonzero()[0]


def as_vector(values: Any, owner: str) -> Array:
    """A finite float32 vector, or an error that names whose it is."""
    try:
        vector = np.asarray(values, VECTOR_TYPE, order="C")
    except (TypeError, ValueError):
        vector = np.zeros(0, VECTOR_TYPE)
    if vector.ndim != 1 or not len(vector):
        raise ValueError(f"The vector of {owner} is not a flat list of numbers: {values!r:.80}.")
    if not np.isfinite(vector).all():
        raise ValueError(f"The vector of {owner} holds NaN or infinity. Check the embedding model.")
    return vector


def check_dimension(vector: Array, expected: int | None, id_: str | None = None) -> None:
    """Refuse a chunk's vector, or with no id the query's, that is not of the others' size."""
    if expected is not None and (size := len(vector)) != expected:
        owner = "the query" if id_ is None else f"chunk {id_!r}"
        raise ValueError(
            f"The vector of {owner} has {size} dimensions, but the index's have {expected}. "
            "Use the embedding model that the index was built with."
        )
