"""How to ask each kind of retriever for a depth and a filter, and what an adapter is made of."""

from hybrid_rrf.adapters.registry import adapt, named_legs
from hybrid_rrf.adapters.retriever import as_leg
from hybrid_rrf.core.chunks import Chunk, to_chunk
from hybrid_rrf.core.legs import Leg, OpaqueFilter, Ranking, Request, widen
from hybrid_rrf.filters.syntax import parse_filter
from hybrid_rrf.filters.tree import Condition, Filter, Group, Not

__all__ = ["Chunk", "Leg", "Ranking", "Request", "adapt", "as_leg", "named_legs", "to_chunk"]
__all__ += ["Condition", "Filter", "Group", "Not", "OpaqueFilter", "parse_filter", "widen"]
