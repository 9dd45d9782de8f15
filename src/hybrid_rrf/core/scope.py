"""One set of eligible chunks: the call's filter, the retriever's, and those on any leg."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.core.errors import FilterError
from hybrid_rrf.core.filter_syntax import parse_filter
from hybrid_rrf.core.filters import Filter, all_of, passes, pins
from hybrid_rrf.core.legs import OpaqueFilter, Restriction, StoreFilter
from hybrid_rrf.core.plan import Plan

StoreCheck = Callable[[Sequence[Chunk]], Sequence[bool]]
_REMEDY = (
    "Move the filter to the hybrid retriever, where it binds every leg. "
    "Only if the legs are meant to see different chunks, pass share_filters=False."
)


@dataclass(frozen=True, slots=True)
class Scope:
    """What one search may return."""

    filter: Filter | None  # all that can be written as a filter
    filters: Mapping[str, Filter | None]  # what each leg's hits must pass
    store_checks: Mapping[str, Sequence[StoreCheck]]  # other legs' stores that must admit them

    def allows(self, chunk: Chunk) -> bool:
        """Whether a chunk that no leg returned passes all that any leg is held to."""
        checks = [check for own in self.store_checks.values() for check in own]
        filters = [self.filter, *self.filters.values()]
        return all(passes(f, chunk.fields) for f in filters) and all(c([chunk])[0] for c in checks)


def scope_of(plan: Plan, call_filter: Any = None) -> Scope:
    """Read the filters anew, since users change a retriever's filter between calls."""
    common = all_of(parse_filter(plan.options.filter), parse_filter(call_filter))
    shared = plan.options.share_filters
    carried = {name: leg.own_filters() if shared else () for name, leg in plan.legs.items()}
    readable = {name: where for name, own in carried.items() if (where := written_filter(own))}
    if len(set(readable.values())) > 1:
        raise FilterError(f"The legs {list(readable)} carry different filters. {_REMEDY}")
    whole = all_of(common, *readable.values())

    everyones = [restriction for own in carried.values() for restriction in own]
    common = all_of(common, *(r for r in everyones if isinstance(r, Filter)))
    filters, checks = {}, {}
    for name, own in carried.items():
        for opaque in (r for r in own if isinstance(r, OpaqueFilter) and len(carried) > 1):
            if not (whole and opaque.follows_from(whole)):
                raise FilterError(
                    f"The leg {name!r} has a filter that cannot be applied to the other legs "
                    f"({opaque.description}). {_REMEDY}"
                )
        applied = [r for r in own if isinstance(r, StoreFilter)]
        written = [r.written for r in applied]
        others = [r for r in everyones if isinstance(r, StoreFilter) and r.written not in written]
        filters[name] = all_of(
            common, *(r.for_owner for r in applied), *(r.for_others for r in others)
        )
        checks[name] = [r.admits for r in others if r.admits]
    return Scope(whole, filters, checks)


def check_required(plan: Plan, scope: Scope) -> None:
    """Refuse a search that does not name its tenant, or whatever else `require_filter` lists."""
    keys = plan.options.require_filter or ()
    for key in [keys] if isinstance(keys, str) else keys:
        if not pins(scope.filter, key):
            raise FilterError(
                f"This retriever requires a filter on {key!r}, and this search could pass chunks "
                f'with any value of it. Give filter={{{key!r}: value}}, or a list under "$in".'
            )


def written_filter(restrictions: Iterable[Restriction]) -> Filter | None:
    """Those of a leg's restrictions that can be read as filters, as one."""
    written = (r.written if isinstance(r, StoreFilter) else r for r in restrictions)
    return all_of(*(where for where in written if isinstance(where, Filter)))
