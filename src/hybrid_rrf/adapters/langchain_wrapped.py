"""A retriever behind `configurable_fields`, `bind` or `with_config`, which can hide a filter."""

from collections.abc import Sequence
from typing import Any

from langchain_core.runnables import RunnableBinding, RunnableConfig, ensure_config
from langchain_core.runnables.config import merge_configs, set_config_context
from langchain_core.runnables.configurable import DynamicRunnable

from hybrid_rrf.adapters import registry
from hybrid_rrf.adapters.inspection import altered
from hybrid_rrf.core.filters import Filter
from hybrid_rrf.core.legs import Leg, OpaqueFilter, Ranking, Request


class WrappedLeg(Leg):
    """Works out, for each call's config, which retriever is really being asked."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper
        self._default, _ = _unwrap(wrapper, {})
        self._default_leg = registry.adapt(self._default)
        self.traced_by = self._default_leg.traced_by

    def search(self, request: Request) -> Ranking:
        leg, config = self._resolve()
        with set_config_context(config) as context:
            return context.run(leg.search, request)

    def own_filters(self) -> Sequence[Filter | OpaqueFilter]:
        return self._resolve()[0].own_filters()

    def _resolve(self) -> tuple[Leg, RunnableConfig]:
        retriever, config = _unwrap(self._wrapper, ensure_config())
        leg = self._default_leg if retriever is self._default else registry.adapt(retriever)
        return leg, config


def adapt(retriever: Any) -> Leg | None:
    """Wrappers that we can see through."""
    return WrappedLeg(retriever) if _can_unwrap(retriever) else None


def _can_unwrap(runnable: Any) -> bool:
    if type(runnable) is RunnableBinding and not runnable.config_factories:
        return not runnable.kwargs or hasattr(runnable.bound, "search_kwargs")
    return isinstance(runnable, DynamicRunnable)


def _unwrap(runnable: Any, config: RunnableConfig) -> tuple[Any, RunnableConfig]:
    while _can_unwrap(runnable):
        if isinstance(runnable, DynamicRunnable):
            runnable, config = runnable.prepare(config)
            continue
        bound, config = runnable.bound, merge_configs(runnable.config, config)
        if runnable.kwargs:
            bound = altered(bound, search_kwargs=bound.search_kwargs | runnable.kwargs)
        runnable = bound
    return runnable, config
