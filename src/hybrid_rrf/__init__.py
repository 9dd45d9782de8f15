"""Hybrid retrieval by reciprocal rank fusion. Names load on first use, so importing is free."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hybrid_rrf.core.fusion import fuse as fuse
    from hybrid_rrf.core.identity import PlaceKeys as PlaceKeys
    from hybrid_rrf.core.identity import assign_ids as assign_ids
    from hybrid_rrf.core.neighbours import merge_adjacent as merge_adjacent
    from hybrid_rrf.core.results import NOTICE as NOTICE
    from hybrid_rrf.core.results import Hit as Hit
    from hybrid_rrf.core.results import SearchResult as SearchResult
    from hybrid_rrf.core.results import format_context as format_context
    from hybrid_rrf.core.settings import Settings as Settings
    from hybrid_rrf.errors import FilterError as FilterError
    from hybrid_rrf.errors import LegError as LegError
    from hybrid_rrf.errors import StoreError as StoreError
    from hybrid_rrf.evaluation.queries import identifier_queries as identifier_queries
    from hybrid_rrf.evaluation.report import evaluate as evaluate
    from hybrid_rrf.evaluation.tuning import tune as tune
    from hybrid_rrf.index.hybrid_index import HybridIndex as HybridIndex
    from hybrid_rrf.langchain import HybridRRFRetriever as HybridRRFRetriever

__version__ = "0.2.0"

_HOMES = {
    "FilterError": "errors",
    "Hit": "core.results",
    "HybridIndex": "index.hybrid_index",
    "HybridRRFRetriever": "langchain",
    "LegError": "errors",
    "NOTICE": "core.results",
    "PlaceKeys": "core.identity",
    "SearchResult": "core.results",
    "Settings": "core.settings",
    "StoreError": "errors",
    "assign_ids": "core.identity",
    "evaluate": "evaluation.report",
    "format_context": "core.results",
    "fuse": "core.fusion",
    "identifier_queries": "evaluation.queries",
    "merge_adjacent": "core.neighbours",
    "tune": "evaluation.tuning",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
