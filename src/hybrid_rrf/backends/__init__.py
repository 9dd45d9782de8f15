"""One backend for each vector database, and what a new one is made of."""

from hybrid_rrf.backends.protocol import (
    COSINE,
    EUCLIDEAN,
    INNER_PRODUCT,
    Assisting,
    Backend,
    Metric,
    TextSearch,
    Watched,
    Writable,
)
from hybrid_rrf.backends.pushdown import Dialect
from hybrid_rrf.backends.registry import backend_for
from hybrid_rrf.filters.translation import translate

__all__ = [
    "COSINE",
    "EUCLIDEAN",
    "INNER_PRODUCT",
    "Assisting",
    "Backend",
    "Dialect",
    "Metric",
    "TextSearch",
    "Watched",
    "Writable",
    "backend_for",
    "translate",
]
