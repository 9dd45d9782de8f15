"""One backend for each vector database, and what a new one is made of."""

from hybrid_rrf.backends.metrics import COSINE, EUCLIDEAN, INNER_PRODUCT, Metric
from hybrid_rrf.backends.protocol import Assisting, Backend, TextSearch, Watched, Writable
from hybrid_rrf.backends.pushdown import Dialect
from hybrid_rrf.backends.registry import backend_for
from hybrid_rrf.filters.syntax import translate

__all__ = ["Assisting", "Backend", "TextSearch", "Watched", "Writable"]
__all__ += ["COSINE", "EUCLIDEAN", "INNER_PRODUCT", "Dialect", "Metric", "backend_for", "translate"]
