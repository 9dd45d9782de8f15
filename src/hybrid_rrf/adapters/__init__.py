"""How to ask each kind of retriever for a depth and a filter, and what an adapter is made of."""

from hybrid_rrf.adapters.depth import as_leg as as_leg
from hybrid_rrf.adapters.registry import adapt as adapt
from hybrid_rrf.adapters.registry import named_legs as named_legs
from hybrid_rrf.core.chunks import Chunk as Chunk
from hybrid_rrf.core.chunks import to_chunk as to_chunk
from hybrid_rrf.core.legs import Leg as Leg
from hybrid_rrf.core.legs import OpaqueFilter as OpaqueFilter
from hybrid_rrf.core.legs import Ranking as Ranking
from hybrid_rrf.core.legs import Request as Request
from hybrid_rrf.core.legs import widen as widen
from hybrid_rrf.filters.syntax import parse_filter as parse_filter
from hybrid_rrf.filters.tree import Condition as Condition
from hybrid_rrf.filters.tree import Filter as Filter
from hybrid_rrf.filters.tree import Group as Group
from hybrid_rrf.filters.tree import Not as Not
