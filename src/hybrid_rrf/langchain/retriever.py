"""HybridRRFRetriever for LangChain."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from contextvars import copy_context
from functools import partial
from typing import Any, Self

from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import RunnableConfig, ensure_config
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.runnables.utils import ConfigurableFieldSpec, get_unique_config_specs
from pydantic import ConfigDict, PrivateAttr

from hybrid_rrf.core.identity import DEFAULT_PLACE_KEYS, PlaceKeys
from hybrid_rrf.core.pipeline import Call, Engine
from hybrid_rrf.core.settings import DEFAULT_DEPTH, unpack_settings
from hybrid_rrf.core.threads import off_loop
from hybrid_rrf.langchain import serialization
from hybrid_rrf.langchain.documents import to_documents
from hybrid_rrf.langchain.tracing import child_runs
from hybrid_rrf.retriever import EngineCache, Facade

_BATCH_CONCURRENCY = 16


class HybridRRFRetriever(Facade, BaseRetriever):
    """Runs retrievers of either framework under one filter, and fuses their ranks by stable id.

    Args:
        retrievers: The legs, as a list or a dict by name.
        k: How many documents to return. A call may give its own.
        depth: How many candidates to ask each leg for; one number, or one for each leg.
        c: The constant in `weight / (c + rank)`. None means 60, unless the weights are "auto".
        weights: A list, a dict by leg name, or "auto". By default each leg has 1.
        method: "rrf", or "minmax" to fuse normalised scores.
        min_score: For each leg, the raw score below which its hits do not count.
        settings: A `Settings` object or TOML file with any of the above.
        filter: Binds every leg. A call's filter can only narrow it.
        share_filters: Whether a filter on one leg binds the others.
        id_key: A metadata key, or a function of a chunk, that gives its id.
        place_keys: The metadata keys that say where a chunk comes from.
        timeout: Seconds that the legs may take.
        on_error: "raise", or "degrade" to answer from the legs that did not fail.
    """

    model_config = ConfigDict(extra="forbid")

    # The engine checks these, so that both frameworks give the same errors.
    retrievers: Any
    k: Any = 10
    depth: Any = DEFAULT_DEPTH
    c: Any = None
    weights: Any = None
    method: Any = "rrf"
    min_score: Any = None
    filter: Any = None
    share_filters: bool = True
    id_key: Any = None
    place_keys: PlaceKeys = DEFAULT_PLACE_KEYS
    timeout: Any = None
    on_error: Any = "raise"

    _engines: EngineCache = PrivateAttr(default_factory=EngineCache)

    def __init__(self, retrievers: Any, **arguments: Any) -> None:
        retrievers = serialization.load_legs(retrievers)
        super().__init__(retrievers=retrievers, **unpack_settings(arguments))  # type: ignore[call-arg]
        _ = self.engine  # bad arguments fail now

    @property
    def engine(self) -> Engine:
        """The legs and the settings, made anew if a field was changed."""
        return self._engines.get(self.retrievers, self.__dict__)

    @classmethod
    def from_documents(
        cls, documents: Iterable[Document], embedding: Any = ..., **settings: Any
    ) -> Self:
        """Index documents in memory, and search them lexically and semantically."""
        return cls._from_chunks(documents, embedding, settings)

    def invoke(
        self, input: str, config: RunnableConfig | None = None, **kwargs: Any
    ) -> list[Document]:
        return super().invoke(input, config, **_with_config(kwargs, config))

    async def ainvoke(
        self, input: str, config: RunnableConfig | None = None, **kwargs: Any
    ) -> list[Document]:
        return await super().ainvoke(input, config, **_with_config(kwargs, config))

    def batch(self, inputs: list[str], config: Any = None, **kwargs: Any) -> list[list[Document]]:
        prepared = self._prepare(inputs)
        return super().batch(inputs, self._paced(config, prepared), prepared=prepared, **kwargs)

    async def abatch(
        self, inputs: list[str], config: Any = None, **kwargs: Any
    ) -> list[list[Document]]:
        prepared = await off_loop(partial(self._prepare, inputs))
        return await super().abatch(
            inputs, self._paced(config, prepared), prepared=prepared, **kwargs
        )

    @property
    def config_specs(self) -> list[ConfigurableFieldSpec]:
        legs = self.retrievers.values() if isinstance(self.retrievers, Mapping) else self.retrievers
        return get_unique_config_specs(s for leg in legs for s in getattr(leg, "config_specs", ()))

    @classmethod
    def is_lc_serializable(cls) -> bool:
        return True

    @classmethod
    def get_lc_namespace(cls) -> list[str]:
        return ["hybrid_rrf", "langchain"]

    @property
    def lc_attributes(self) -> dict[str, Any]:
        return serialization.dump_arguments(self.retrievers, self.place_keys)

    def _get_relevant_documents(
        self, query: str, *, run_manager: Any, **call: Any
    ) -> list[Document]:
        return copy_context().run(self._answer, query, run_manager, None, **call)

    async def _aget_relevant_documents(
        self, query: str, *, run_manager: Any, **call: Any
    ) -> list[Document]:
        loop = asyncio.get_running_loop()
        return await off_loop(partial(self._answer, query, run_manager, loop, **call))

    def _answer(
        self,
        query: str,
        run_manager: Any,
        loop: asyncio.AbstractEventLoop | None,
        *,
        k: int | None = None,
        filter: Any = None,
        parent_config: RunnableConfig | None = None,
        prepared: Mapping[str, dict[Any, Any]] | None = None,
        verbose: bool = False,
        **unknown: Any,
    ) -> list[Document]:
        if unknown:
            raise TypeError(f"Unknown arguments {sorted(unknown)}. A call takes k and filter.")
        engine, config = self.engine, RunnableConfig()
        call = Call(loop=loop, traced=bool(run_manager.handlers))
        if prepared:
            call.shared = dict(prepared.get(query, {}))
        if parent_config or call.traced:
            # Configurable legs read their settings, and so their filters, from the context.
            config = ensure_config(parent_config)
            config.pop("run_name", None)
            config.pop("run_id", None)
            var_child_runnable_config.set(config)
        if call.traced:
            call.observe = child_runs(run_manager, list(engine.legs), config)
        return to_documents(engine.search(query, k, filter, call))

    def _prepare(self, queries: Sequence[str]) -> dict[str, dict[Any, Any]]:
        distinct = list(dict.fromkeys(query for query in queries if isinstance(query, str)))
        return dict(zip(distinct, self.engine.prepare(distinct), strict=True))

    def _paced(self, config: Any, prepared: dict[str, dict[Any, Any]]) -> Any:
        """Queries that only compute run one by one: many threads would only fight for the GIL."""
        if isinstance(config, Sequence):
            return config
        legs = self.engine.active.values()
        waits = any(leg.blocks(shared) for leg in legs for shared in prepared.values())
        return {"max_concurrency": _BATCH_CONCURRENCY if waits else 1, **(config or {})}


def _with_config(arguments: dict[str, Any], config: RunnableConfig | None) -> dict[str, Any]:
    """LangChain hands a retriever its callbacks, but not the rest of the config."""
    return arguments | {"parent_config": config}
