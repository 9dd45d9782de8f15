from .backends.registry import create_text_index as create_text_index
from .core.fusion import fuse as fuse
from .core.identity import PlaceKeys as PlaceKeys
from .core.identity import assign_ids as assign_ids
from .core.neighbours import merge_adjacent as merge_adjacent
from .core.results import NOTICE as NOTICE
from .core.results import Hit as Hit
from .core.results import SearchResult as SearchResult
from .core.results import format_context as format_context
from .core.settings import Settings as Settings
from .errors import FilterError as FilterError
from .errors import LegError as LegError
from .errors import StoreError as StoreError
from .evaluation.queries import identifier_queries as identifier_queries
from .evaluation.report import evaluate as evaluate
from .evaluation.tuning import tune as tune
from .index.hybrid_index import HybridIndex as HybridIndex
from .langchain import HybridRRFRetriever as HybridRRFRetriever

__version__: str
