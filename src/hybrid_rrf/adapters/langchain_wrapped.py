"""A retriever behind `configurable_fields`, `bind` or `with_config`, which can hide a filter."""

from collections.abc import Sequence
from typing import Any

from langchain_core.runnables import RunnableConfig, ensure_config
from langchain_core.runnables.config import merge_configs, set_config_context
from langchain_core.runnables.configurable import DynamicRunnable

from hybrid_rrf.adapters import registry
from hybrid_rrf.adapters.langchain_any import LangChainLeg
from hybrid_rrf.adapters.langchain_runs import search_as_run
from hybrid_rrf.core.capabilities import Wraps
from hybrid_rrf.core.legs import Leg, Ranking, Request, Restriction
from hybrid_rrf.errors import FilterError
from hybrid_rrf.filters.syntax import parse_filter
from hybrid_rrf.filters.tree import all_of
from hybrid_rrf.utils.introspection import altered, is_stock

_BINDINGS = ("RunnableBinding", "FilterBinding")


class WrappedLeg(Leg, Wraps):
    """Works out, for each call's config, which retriever is really being asked."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper
        self._default, arguments, _ = _unwrap(wrapper, {})
        self._default_leg = _leg_for(self._default, arguments)

    def search(self, request: Request) -> Ranking:
        retriever, _, config = _unwrap(self._wrapper, ensure_config())
        return search_as_run(type(retriever).__name__, self.current(), request, config)

    def own_filters(self) -> Sequence[Restriction]:
        leg = self.current()
        with set_config_context(_unwrap(self._wrapper, ensure_config())[2]) as context:
            found = context.run(leg.own_filters)  # a retriever inside may be configurable too
        if not found and leg is not self._default_leg and self._default_leg.own_filters():
            raise FilterError(
                "The call's config removes the filter that a leg has by default, which would let "
                "every chunk through. Configure a filter, or leave that setting out."
            )
        return found

    def current(self) -> Leg:
        retriever, arguments, _ = _unwrap(self._wrapper, ensure_config())
        if retriever is self._default and not arguments:
            return self._default_leg
        return _leg_for(retriever, arguments)


def adapt(retriever: Any) -> Leg | None:
    """Wrappers that we can see through."""
    return WrappedLeg(retriever) if _can_unwrap(retriever) else None


def narrowed(hybrid: Any, filter: Any) -> Any:
    """A copy of a hybrid retriever, under one more filter."""
    return altered(hybrid, filter=all_of(parse_filter(hybrid.filter), parse_filter(filter)))


def _can_unwrap(runnable: Any) -> bool:
    plain_binding = type(runnable).__name__ in _BINDINGS and not runnable.config_factories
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
    if hasattr(type(retriever), "plan") and arguments.keys() == {"filter"}:
        return registry.adapt(narrowed(retriever, arguments["filter"]))
    return LangChainLeg(retriever.bind(**arguments))
