"""Read what a user has restricted a leg to, so that it can bind the other legs."""

from collections.abc import Iterable, Mapping
from typing import Any

from hybrid_rrf.backends.pushdown import Dialect
from hybrid_rrf.core.legs import OpaqueFilter, Restriction, StoreFilter
from hybrid_rrf.core.plan import written_filter
from hybrid_rrf.errors import FilterError
from hybrid_rrf.filters.syntax import parse_filter
from hybrid_rrf.filters.tree import Filter, all_of

FILTER_NAMES = frozenset(
    {"filter", "filters", "where", "expr", "pre_filter", "search_filter", "extra_filters"}
    | {"metadata_filter", "metadata_filters"}
)
# These say how to search or what to return, in every store that has them.
_HARMLESS_ARGUMENTS = frozenset(
    {"k", "top_k", "fetch_k", "lambda_mult", "score_threshold", "distance_threshold"}
    | {"mmr_threshold", "mmr_prefetch_factor", "mmr_prefetch_k", "alpha", "rerank"}
    | {"ef", "ef_search", "efs", "hnsw_ef", "nprobe", "nprobes", "refine_factor", "search_k"}
    | {"num_candidates", "oversampling_factor", "search_params", "consistency", "timeout"}
    | {"include_scores", "include_embeddings", "return_metadata", "verbose"}
)


def read_filter(source: Any, dialect: Dialect = Dialect()) -> list[Restriction]:  # noqa: B008
    """A filter that a leg hands to its store."""
    try:
        where = parse_filter(source)
    except FilterError as error:
        return [OpaqueFilter(str(error).rstrip("."))]
    if where is None:
        return []
    # Some stores get MetadataFilters wrong, so the leg's own hits are held to them as well.
    for_owner = None if isinstance(source, Mapping) else where
    return [StoreFilter(where, dialect.meaning(where), for_owner=for_owner)]


def read_arguments(arguments: Mapping[str, Any]) -> list[Restriction]:
    """The search arguments of a store that we do not know. Any strange one may restrict."""
    arguments = given(arguments)
    filters = [r for name in FILTER_NAMES & arguments.keys() for r in read_filter(arguments[name])]
    return filters + unknown_arguments(arguments.keys() - FILTER_NAMES)


def unknown_arguments(names: set[str]) -> list[Restriction]:
    """An argument that we do not know counts as a restriction."""
    strange = sorted(names - _HARMLESS_ARGUMENTS)
    return [OpaqueFilter(f"the search argument {n!r}, which may restrict it") for n in strange]


def given(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that say something."""
    empty = {name for name, value in arguments.items() if isinstance(value, dict) and not value}
    return {n: value for n, value in arguments.items() if value is not None and n not in empty}


def unshareable(reason: str, restrictions: Iterable[Restriction]) -> list[Restriction]:
    """Restrictions that may stand only if a filter on every leg already says as much."""

    def opaque(own: Filter | None) -> OpaqueFilter:
        return OpaqueFilter(reason, lambda where: own is not None and all_of(where, own) == where)

    return [r if isinstance(r, OpaqueFilter) else opaque(written_filter([r])) for r in restrictions]
