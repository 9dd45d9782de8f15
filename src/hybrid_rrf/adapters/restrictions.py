"""Read what a user has restricted a leg to, so that it can bind the other legs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from hybrid_rrf.backends.pushdown import Dialect
from hybrid_rrf.core.legs import Leg, OpaqueFilter, Ranking, Request, Restriction, StoreFilter
from hybrid_rrf.core.plan import check_required, written_filter
from hybrid_rrf.errors import FilterError
from hybrid_rrf.filters.syntax import parse_filter
from hybrid_rrf.filters.tree import Filter, all_of

FILTER_NAMES = frozenset(
    {"filter", "filters", "where", "expr", "pre_filter", "search_filter", "extra_filters"}
    | {"metadata_filter", "metadata_filters"}
)
WRITTEN_BY_LLM = OpaqueFilter("an LLM writes it; make that retriever a leg, with no wrapper")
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


class FilteredLeg(Leg):
    """A leg that keeps a filter and its required keys, in whichever retriever it is put."""

    def __init__(self, leg: Leg, where: Filter | None, required: Sequence[str] = ()) -> None:
        self._leg, self._where, self._required = leg, where, required
        self.name, self.owner, self.may_wait = leg.name, leg.owner or leg, leg.may_wait

    def search(self, request: Request) -> Ranking:
        where = all_of(request.filter, self._where)
        check_required(self._required, where)
        ranking = self._leg.search(replace(request, filter=where))
        return ranking if where == request.filter else ranking.passing(where)

    def own_filters(self) -> Sequence[Restriction]:
        return [*self._leg.own_filters(), *filter(None, [self._where])]

    def parts(self) -> Sequence[Leg]:
        return [self._leg]


class RewrittenLeg(FilteredLeg):
    """The search that an LLM wrote for a self-querying retriever, under the user's own filter."""

    def __init__(self, writer: Leg, leg: Leg, query: str) -> None:
        self._own = [r for r in writer.own_filters() if r is not WRITTEN_BY_LLM]
        super().__init__(leg, written_filter(self._own))
        self._query = query.strip()

    def search(self, request: Request) -> Ranking:
        return super().search(replace(request, query=self._query or request.query, bundle=None))

    def own_filters(self) -> Sequence[Restriction]:
        # The LLM's filter is made unreadable, so that it never passes for a required one.
        its = super().own_filters()
        hidden = [replace(r, written=[r.written]) if isinstance(r, StoreFilter) else r for r in its]
        return [*self._own, *hidden]
