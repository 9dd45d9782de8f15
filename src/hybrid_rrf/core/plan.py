"""A retriever's legs and options, checked, and the one set of chunks that a search may return."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

from hybrid_rrf.core import settings
from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.core.fusion import AUTO_C, Fusion, IdSet, Lists, auto_weights, fuse_lists
from hybrid_rrf.core.identity import DEFAULT_PLACE_KEYS, PlaceKeys, as_place_keys
from hybrid_rrf.core.legs import Leg, OpaqueFilter, Restriction, StoreFilter
from hybrid_rrf.core.pairing import IdKey
from hybrid_rrf.core.settings import RERANK, FusionOptions, Settings, by_leg, expect, is_number
from hybrid_rrf.errors import FilterError
from hybrid_rrf.filters.syntax import parse_filter
from hybrid_rrf.filters.tree import Filter, all_of, passes, pins

StoreCheck = Callable[[Sequence[Chunk]], Sequence[bool]]
_MINMAX = "minmax: sum(weight * (score - min) / (max - min))"
_REMEDY = (
    "Move the filter to the hybrid retriever, where it binds every leg. "
    "Only if the legs are meant to see different chunks, pass share_filters=False."
)


@dataclass(eq=False)
class Options(FusionOptions):
    """Every argument of a retriever but its legs. Both framework classes inherit these."""

    filter: Any = None  # a dictionary or LlamaIndex's MetadataFilters
    bound_filters: Sequence[Any] = ()  # those that `with_filter` added
    share_filters: bool = True
    require_filter: Sequence[str] = ()
    recheck: bool | Literal["always"] = True
    rerank: Any = None  # a document compressor, a node postprocessor or a function
    id_key: IdKey = None
    place_keys: PlaceKeys = DEFAULT_PLACE_KEYS
    timeout: float | None = None
    max_concurrency: int | None = None
    on_error: Literal["raise", "degrade"] = "raise"


OPTION_NAMES = tuple(field.name for field in fields(Options))


class Plan:
    """Named legs, and how to fuse them."""

    def __init__(self, legs: Mapping[str, Leg], options: Options) -> None:
        _check(legs, options)
        self.legs, self.options, keys = legs, options, options.place_keys
        self.keys = keys if isinstance(keys, PlaceKeys) else as_place_keys(keys)
        self.settings = given = Settings(**{n: getattr(options, n) for n in settings.SETTING_NAMES})
        self.weights = given.leg_weights(names := list(legs))
        self.active = {name: leg for name, leg in legs.items() if self.weights[name]}
        depths = by_leg("depth", given.depth, names, settings.DEFAULT_DEPTH)
        self.depths = {name: int(depth) for name, depth in depths.items()}
        self.min_scores = by_leg("min_score", given.min_score, names, None)
        self.reranks = options.rerank is not None and given.rerank_weight > 0
        self.filter = all_of(*map(parse_filter, [options.filter, *options.bound_filters]))
        self.c = given.c or (AUTO_C if given.auto else settings.DEFAULT_C)
        # The formula, as the annotation shows it.
        self.rule = _MINMAX if given.method == "minmax" else f"sum(weight / ({self.c:.15g} + rank))"
        self.rule += ", auto weights" if given.auto else ""

    def fuse(self, query: str, lists: Lists, last: IdSet = ()) -> tuple[Fusion, list[str]]:
        """Weigh the lists and fuse them. Also gives the notes on the weights."""
        legs = {name: listed for name, listed in lists.items() if name in self.legs}
        weights, notes = auto_weights(query, legs) if self.settings.auto else (self.weights, [])
        if len(legs) < len(lists):
            weights = weights | {RERANK: float(self.settings.rerank_weight)}
        return fuse_lists(lists, weights, self.c, self.settings.method, last), notes

    def limited(self, legs: int | None) -> "Plan":
        """This plan, which then runs no more than so many legs at once."""
        if legs:
            self.options.max_concurrency = min(self.options.max_concurrency or legs, legs)
        return self

    def with_settings(self, other: Settings) -> "Plan":
        return Plan(self.legs, replace(self.options, **vars(other)))

    def legs_for_batch(self, queries: Sequence[str]) -> Mapping[str, Leg]:
        """The legs, with the work that a batch can share already done."""
        legs = dict(self.legs)
        # Joint work would run outside each query's timeout.
        if self.options.timeout is None and len(queries) > 1:
            for name, leg in self.active.items():
                with suppress(Exception):  # each query then meets the error, and reports it
                    legs[name] = leg.for_batch(queries)
        return legs


def _check(legs: Mapping[str, Leg], options: Options) -> None:
    timeout, id_key, on_error = options.timeout, options.id_key, options.on_error
    if not legs:
        raise ValueError("retrievers is empty. Give at least one retriever as a leg.")
    expect("on_error", on_error, '"raise" or "degrade"', on_error in ("raise", "degrade"))
    is_time = timeout is None or (is_number(timeout) and timeout > 0)
    expect("timeout", timeout, "a positive number of seconds", is_time)
    if options.max_concurrency is not None:
        settings.check_count("max_concurrency", options.max_concurrency)
    is_key = id_key is None or isinstance(id_key, str) or callable(id_key)
    expect("id_key", id_key, "a metadata key or a function", is_key)
    if options.share_filters not in (True, False) or options.recheck not in (True, False, "always"):
        raise TypeError('share_filters must be True or False, and recheck those or "always".')
    if options.rerank is not None and RERANK in legs:
        raise ValueError(f"The reranker votes as {RERANK!r}. Give that leg another name.")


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
    common = all_of(plan.filter, parse_filter(call_filter))
    carried = {  # a search replaces a leg that is `rewritten` before it comes here
        name: leg.own_filters() if plan.options.share_filters and not leg.rewritten else ()
        for name, leg in plan.legs.items()
    }
    if not any(carried.values()):
        return Scope(common, dict.fromkeys(carried, common), dict.fromkeys(carried, ()))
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
        binding = [r.for_owner for r in applied] + [r.for_others for r in others]
        filters[name] = all_of(common, *binding)
        checks[name] = [r.admits for r in others if r.admits]
    return Scope(whole, filters, checks)


def check_required(keys: Sequence[str] | None, where: Filter | None) -> None:
    """Refuse a search that does not name its tenant, or whatever else `require_filter` lists."""
    for key in [keys] if isinstance(keys, str) else keys or ():
        if not pins(where, key):
            raise FilterError(
                f"This retriever requires a filter on {key!r}, and this search could pass chunks "
                f'with any value of it. Give filter={{{key!r}: value}}, or a list under "$in".'
            )


def written_filter(restrictions: Iterable[Restriction]) -> Filter | None:
    """Those of a leg's restrictions that can be read as filters, as one."""
    written = (r.written if isinstance(r, StoreFilter) else r for r in restrictions)
    return all_of(*(where for where in written if isinstance(where, Filter)))
