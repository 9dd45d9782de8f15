"""What the two framework classes have in common."""

import copy
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import MISSING, fields
from operator import itemgetter
from typing import Any, Self

from hybrid_rrf.adapters import named_legs
from hybrid_rrf.core.pipeline import Engine
from hybrid_rrf.core.results import SearchResult
from hybrid_rrf.core.settings import SETTING_NAMES, Settings

# Every argument of a retriever but its legs, with its default.
OPTIONS = vars(Settings()) | {f.name: f.default for f in fields(Engine) if f.default is not MISSING}
_read_options = itemgetter(*OPTIONS)
_INDEX_OPTIONS = ("language", "k1", "b")


class EngineCache:
    """A retriever's engine, made anew when the user has changed an attribute, even in place."""

    def __init__(self) -> None:
        self._built: tuple[Any, Any, Engine] | None = None

    def get(self, retrievers: Any, attributes: Mapping[str, Any]) -> Engine:
        """The engine for these legs and a retriever's attributes."""
        options, built = _read_options(attributes), self._built
        # The engine reads the filter at each call, so that need only be the same object.
        state = (_identities(retrievers), id(attributes["filter"]), options)
        with suppress(ValueError):  # NumPy will not say whether two arrays are equal
            if built is not None and built[0] == state:
                return built[2]
        rest = dict(zip(OPTIONS, options, strict=True))
        engine = Engine(named_legs(retrievers), Settings(**_take(rest, SETTING_NAMES)), **rest)
        frozen = tuple(
            option.copy() if type(option) in (list, dict) else option for option in options
        )
        # The legs are held too, so that no other object can take one of their identities.
        self._built = (*state[:2], frozen), copy.copy(retrievers), engine
        return engine

    def __eq__(self, other: object) -> bool:
        return isinstance(other, EngineCache)

    def __reduce__(self) -> tuple[Any, ...]:
        return EngineCache, ()  # a deep copy of a retriever builds its own engine


class Facade:
    """The framework-free methods of a HybridRRFRetriever."""

    @property
    def engine(self) -> Engine:
        """The legs and the settings."""
        raise NotImplementedError

    def search(self, query: str, k: int | None = None, filter: Any = None) -> SearchResult:
        """The top hits, with the whole candidate pool and each leg's list as attributes."""
        return self.engine.search(query, k, filter)

    def refresh(self) -> None:
        """Have the legs that mirror a Chroma collection take in other programs' writes now."""
        for leg in self.engine.legs.values():
            leg.refresh()

    @classmethod
    def from_chroma(cls, store: Any, embedding: Any = ..., **settings: Any) -> Self:
        """Hybrid search on a Chroma collection as it is. See `HybridIndex.from_chroma`."""
        from hybrid_rrf.index.hybrid_index import HybridIndex

        options = _take(settings, (*_INDEX_OPTIONS, "max_staleness"))
        index = HybridIndex.from_chroma(store, embedding, **options)
        return cls._over(index, settings)

    @classmethod
    def _from_chunks(cls, chunks: Iterable[Any], embedding: Any, settings: dict[str, Any]) -> Self:
        from hybrid_rrf.index.hybrid_index import HybridIndex

        index = HybridIndex(None, embedding, **_take(settings, _INDEX_OPTIONS))
        retriever = cls._over(index, settings)  # a bad setting fails before embedding
        index.upsert(chunks)
        return retriever

    @classmethod
    def _over(cls, index: Any, settings: dict[str, Any]) -> Self:
        from hybrid_rrf.index.hybrid_index import with_auto_default

        return cls(**{"retrievers": dict(index.legs), **with_auto_default(settings)})


def _identities(retrievers: Any) -> Any:
    if isinstance(retrievers, (list, tuple)):
        return list(map(id, retrievers))
    return isinstance(retrievers, Mapping) and [*retrievers, *map(id, retrievers.values())]


def _take(arguments: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: arguments.pop(name) for name in names if name in arguments}
