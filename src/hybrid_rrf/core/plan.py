"""A retriever's legs and options, checked and ready for a search."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

from hybrid_rrf.core.capabilities import Local
from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.core.fusion import Fusion, RankedList, fuse_lists
from hybrid_rrf.core.identity import DEFAULT_PLACE_KEYS, PlaceKeys
from hybrid_rrf.core.legs import Leg
from hybrid_rrf.core.settings import (
    DEFAULT_C,
    RERANK,
    SETTING_NAMES,
    FusionOptions,
    Settings,
    is_number,
)
from hybrid_rrf.core.weighing import AUTO_C, auto_weights

IdKey = str | Callable[[Chunk], Any] | None
Reranker = Callable[[str, Sequence[Chunk]], RankedList]


@dataclass(eq=False)
class Options(FusionOptions):
    """Every argument of a retriever but its legs. Both framework classes inherit these."""

    filter: Any = None  # a dictionary or LlamaIndex's MetadataFilters
    share_filters: bool = True
    require_filter: Sequence[str] = ()
    recheck: bool = True
    rerank: Any = None  # a document compressor, a node postprocessor or a function
    id_key: IdKey = None
    place_keys: PlaceKeys = DEFAULT_PLACE_KEYS
    timeout: float | None = None
    on_error: Literal["raise", "degrade"] = "raise"


OPTION_NAMES = tuple(field.name for field in fields(Options))


class Plan:
    """Named legs, and how to fuse them."""

    def __init__(self, legs: Mapping[str, Leg], options: Options) -> None:
        _check(legs, options)
        self.legs, self.options = legs, options
        self.settings = Settings(**{name: getattr(options, name) for name in SETTING_NAMES})
        names = list(legs)
        self.weights = self.settings.leg_weights(names)
        self.depths = self.settings.leg_depths(names)
        self.min_scores = self.settings.leg_min_scores(names)
        self.active = {name: leg for name, leg in legs.items() if self.weights[name]}

    @property
    def c(self) -> float:
        """The constant of the formula."""
        return self.settings.c or (AUTO_C if self.settings.auto else DEFAULT_C)

    @property
    def rule(self) -> str:
        """The formula, as the annotation shows it."""
        if self.settings.method == "minmax":
            rule = "minmax: sum(weight * (score - min) / (max - min))"
        else:
            rule = f"sum(weight / ({self.c:.15g} + rank))"
        return f"{rule}, auto weights" if self.settings.auto else rule

    def fuse(self, lists: Mapping[str, RankedList]) -> tuple[Fusion, list[str]]:
        """Weigh the lists and fuse them. Also gives the notes on the weights."""
        legs = {name: listed for name, listed in lists.items() if name in self.legs}
        weights, notes = auto_weights(legs) if self.settings.auto else (self.weights, [])
        if len(legs) < len(lists):
            weights = weights | {RERANK: float(self.settings.rerank_weight)}
        return fuse_lists(lists, weights, self.c, self.settings.method), notes

    def with_settings(self, settings: Settings) -> "Plan":
        """The same legs under other settings."""
        return Plan(self.legs, replace(self.options, **vars(settings)))

    def legs_for_batch(self, queries: Sequence[str]) -> Mapping[str, Leg]:
        """The legs, with the work that a batch can share already done."""
        legs = dict(self.legs)
        # Joint work would run outside each query's timeout.
        if self.options.timeout is None and len(queries) > 1:
            for name, leg in self.active.items():
                if isinstance(leg, Local):
                    with suppress(Exception):  # each query then meets the error, and reports it
                        legs[name] = leg.for_batch(queries)
        return legs


def _check(legs: Mapping[str, Leg], options: Options) -> None:
    timeout, id_key = options.timeout, options.id_key
    if not legs:
        raise ValueError("retrievers is empty. Give at least one retriever as a leg.")
    if options.on_error not in ("raise", "degrade"):
        raise ValueError(f'on_error must be "raise" or "degrade", not {options.on_error!r}.')
    if timeout is not None and not (is_number(timeout) and timeout > 0):
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    if not (id_key is None or isinstance(id_key, str) or callable(id_key)):
        raise ValueError(f"id_key must be a metadata key or a function, not {id_key!r}.")
    if not isinstance(options.place_keys, PlaceKeys):
        raise TypeError(f"place_keys must be a PlaceKeys, not {options.place_keys!r}.")
    if not {options.share_filters, options.recheck} <= {True, False}:
        raise TypeError("share_filters and recheck must each be True or False.")
    if options.rerank is not None and RERANK in legs:
        raise ValueError(f"The reranker votes as {RERANK!r}. Give that leg another name.")
