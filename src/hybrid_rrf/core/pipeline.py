"""One hybrid search, from the query to the annotated result. Both framework classes call this."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hybrid_rrf.core.ballot import Ballot
from hybrid_rrf.core.candidates import Candidates, IdKey
from hybrid_rrf.core.errors import FilterError, leg_failure
from hybrid_rrf.core.filter_syntax import parse_filter
from hybrid_rrf.core.filters import Filter, all_of
from hybrid_rrf.core.identity import DEFAULT_PLACE_KEYS, PlaceKeys
from hybrid_rrf.core.legs import Leg, OpaqueFilter, Request, shareable
from hybrid_rrf.core.results import SearchResult
from hybrid_rrf.core.running import Observer, run_legs, unobserved
from hybrid_rrf.core.settings import Settings, check_count, is_number

MAX_QUERY_LENGTH = 100_000
_REMEDY = (
    "Move the filter to the hybrid retriever, where it binds every leg, "
    "or pass share_filters=False if the legs are meant to differ."
)


@dataclass(slots=True)
class Call:
    """What a framework knows about one call, beyond the query."""

    observe: Observer = unobserved
    bundle: Any = None
    loop: asyncio.AbstractEventLoop | None = None
    traced: bool = True
    shared: dict[Any, Any] = field(default_factory=dict)


@dataclass
class Engine:
    """Named legs, and how to fuse them."""

    legs: Mapping[str, Leg]
    settings: Settings
    filter: Any = None
    share_filters: bool = True
    id_key: IdKey = None
    place_keys: PlaceKeys = DEFAULT_PLACE_KEYS
    timeout: float | None = None
    on_error: str = "raise"

    def __post_init__(self) -> None:
        if not self.legs:
            raise ValueError("retrievers is empty. Give at least one retriever as a leg.")
        if self.on_error not in ("raise", "degrade"):
            raise ValueError(f'on_error must be "raise" or "degrade", not {self.on_error!r}.')
        if self.timeout is not None and not (is_number(self.timeout) and self.timeout > 0):
            raise ValueError(f"timeout must be a positive number of seconds, not {self.timeout!r}.")
        if not (self.id_key is None or isinstance(self.id_key, str) or callable(self.id_key)):
            raise ValueError(f"id_key must be a metadata key or a function, not {self.id_key!r}.")
        names = list(self.legs)
        self.weights = self.settings.leg_weights(names)
        self.depths = self.settings.leg_depths(names)
        self.min_scores = self.settings.leg_min_scores(names)
        self.active = {name: leg for name, leg in self.legs.items() if self.weights[name]}
        self.standing_filter()

    def search(
        self, query: str, k: int | None = None, filter: Any = None, call: Call | None = None
    ) -> SearchResult:
        """Run the legs under one filter, and fuse what they return."""
        check_query(query)
        if k is None:
            k = self.settings.k
        else:
            check_count("k", k)
        call = call or Call()
        where = all_of(self.standing_filter(), parse_filter(filter))
        depths = {name: max(self.depths[name], k) for name in self.active}
        calls = {
            name: (leg, self._request(query, depths[name], where, call))
            for name, leg in self.active.items()
        }
        rankings, seconds, failures = run_legs(
            calls, self.timeout, call.observe, self.settings.auto
        )

        candidates = Candidates(rankings)
        if failures:
            if self.on_error == "raise" or not rankings:
                raise leg_failure(failures) from next(iter(failures.values()))
            candidates.notes.append(f"Degraded result. {leg_failure(failures)}")
        candidates.identify(self.id_key, self.place_keys)
        # Fetching the top hits can show that a store changed after it answered. Then all
        # candidates are checked, and those that are left are fused again.
        for everywhere in (False, True):
            candidates.admit(where, everywhere)
            candidates.cut(depths, self.min_scores)
            ballot = Ballot(candidates.rankings, self.settings, self.weights)
            result = SearchResult(query, k, where, candidates, ballot, seconds)
            if not result.overtaken:
                break
        return result

    def prepare(self, queries: Sequence[str]) -> list[dict[Any, Any]]:
        """Let the legs do what a batch can share. Gives one `Call.shared` for each query."""
        shared: list[dict[Any, Any]] = [{} for _ in queries]
        if self.timeout is not None or len(queries) < 2:
            return shared  # joint work would run outside each query's deadline
        try:
            for query in queries:
                check_query(query)
            for leg in self.active.values():
                for mine, theirs in zip(shared, leg.prepare(queries), strict=True):
                    mine |= theirs
        except Exception:
            pass
        return shared

    def standing_filter(self) -> Filter | None:
        """The filter on every call: our own, and what the user put on any leg.

        It is read anew each time, since users change a retriever's filter between calls.
        """
        own = parse_filter(self.filter)
        if not self.share_filters:
            return own
        carried = {name: found for name, leg in self.legs.items() if (found := leg.own_filters())}
        if not carried:
            return own
        readable = {name: where for name, found in carried.items() if (where := shareable(found))}
        if len(set(readable.values())) > 1:
            raise FilterError(f"The legs {list(readable)} carry different filters. {_REMEDY}")
        where = all_of(own, *readable.values())
        for name, found in carried.items():
            for opaque in (f for f in found if isinstance(f, OpaqueFilter)):
                if len(self.legs) > 1 and not (where and opaque.follows_from(where)):
                    raise FilterError(
                        f"The leg {name!r} has a filter that cannot be applied to the other legs "
                        f"({opaque.description}). {_REMEDY}"
                    )
        return where

    def _request(self, query: str, depth: int, where: Filter | None, call: Call) -> Request:
        return Request(
            query,
            depth,
            where,
            bundle=call.bundle,
            loop=call.loop,
            timeout=self.timeout,
            on_error=self.on_error,
            traced=call.traced,
            shared=call.shared,
        )


def check_query(query: Any) -> None:
    """Refuse what is not a query."""
    if not isinstance(query, str):
        raise TypeError(f"The query must be a string, not a {type(query).__name__}.")
    if len(query) > MAX_QUERY_LENGTH:
        raise ValueError(
            f"The query has {len(query):,} characters, and the limit is {MAX_QUERY_LENGTH:,}. "
            "Search for a part or a summary of it."
        )
