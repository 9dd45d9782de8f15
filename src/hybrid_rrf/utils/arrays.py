"""Small helpers for NumPy arrays and long sequences."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")
Array = NDArray[Any]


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
    """The positions of the `count` best scores and of any tied with the last, best first."""
    least = np.partition(scores, -count)[-count] if len(scores) > count else -np.inf
    [kept] = (scores >= least).nonzero()
    return kept[(-scores[kept]).argsort(kind="stable")]
