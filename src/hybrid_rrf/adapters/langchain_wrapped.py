"""A retriever behind `configurable_fields`, `bind` or `with_config`, which can hide a filter."""

from collections.abc import Sequence
from typing import Any

from langchain_core.runnables import RunnableBinding, RunnableConfig, ensure_config
from langchain_core.runnables.config import merge_configs, set_config_context
from langchain_core.runnables.configurable import DynamicRunnable

from hybrid_rrf.adapters import registry
from hybrid_rrf.adapters.inspection import altered, is_stock
from hybrid_rrf.adapters.langchain_any import LangChainLeg
from hybrid_rrf.core.filters import Filter
from hybrid_rrf.core.legs import Leg, OpaqueFilter, Ranking, Request


class WrappedLeg(Leg):
    """Works out, for each call's config, which retriever is really being asked."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper
        self._default, arguments, _ = _unwrap(wrapper, {})
        self._default_leg = _leg_for(self._default, arguments)
        self.traced_by = self._default_leg.traced_by

    def search(self, request: Request) -> Ranking:
        leg, config = self._resolve()
        with set_config_context(config) as context:
            return context.run(leg.search, request)

    def own_filters(self) -> Sequence[Filter | OpaqueFilter]:
        return self._resolve()[0].own_filters()

    def _resolve(self) -> tuple[Leg, RunnableConfig]:
        retriever, arguments, config = _unwrap(self._wrapper, ensure_config())
        unchanged = retriever is self._default and not arguments
        return self._default_leg if unchanged else _leg_for(retriever, arguments), config


def adapt(retriever: Any) -> Leg | None:
    """Wrappers that we can see through."""
    return WrappedLeg(retriever) if _can_unwrap(retriever) else None


def _can_unwrap(runnable: Any) -> bool:
    plain_binding = type(runnable) is RunnableBinding and not runnable.config_factories
    return plain_binding or isinstance(runnable, DynamicRunnable)


def _unwrap(runnable: Any, config: RunnableConfig) -> tuple[Any, dict[str, Any], RunnableConfig]:
    """The retriever, and the arguments and config with which the wrappers would call it."""
    arguments: dict[str, Any] = {}
    while _can_unwrap(runnable):
        if isinstance(runnable, DynamicRunnable):
            runnable, config = runnable.prepare(config)
        else:
            arguments, config = runnable.kwargs | arguments, merge_configs(runnable.config, config)
            runnable = runnable.bound
    return runnable, arguments, config


def _leg_for(retriever: Any, arguments: dict[str, Any]) -> Leg:
    if not arguments:
        return registry.adapt(retriever)
    if is_stock(retriever, "langchain_core.vectorstores", "_get_relevant_documents"):
        return registry.adapt(altered(retriever, search_kwargs=retriever.search_kwargs | arguments))
    return LangChainLeg(retriever.bind(**arguments))
