"""LangChain's wrappers, changed so that a later filter cannot lift an earlier one.

In LangChain's own, a call's argument takes the place of a bound one of the same name, as it would
after `retriever.with_retry().bind(filter=...)`.
"""

from collections.abc import Callable
from typing import Any

from langchain_core.runnables import Runnable, RunnableBinding, RunnableConfig, RunnableSerializable
from langchain_core.runnables.configurable import RunnableConfigurableFields

from hybrid_rrf.filters.syntax import as_one, parse_filter
from hybrid_rrf.filters.tree import all_of, conjuncts, keys_of, pins


def _narrowing(name: str) -> Callable[..., Any]:
    """A method of `RunnableBinding`, whose `filter` argument adds to the bound one."""

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if "filter" in kwargs:
            kwargs["filter"] = as_one([self.kwargs.get("filter"), kwargs["filter"]])
        return getattr(RunnableBinding, name)(self, *args, **kwargs)

    return method


def by_binding(name: str) -> Callable[..., Any]:
    """A method that gives a `RunnableBinding`, made to give a `FilterBinding`."""
    return lambda self, *args, **kwargs: getattr(FilterBinding(bound=self), name)(*args, **kwargs)


def in_binding(name: str) -> Callable[..., Any]:
    """A method that gives another kind of wrapper, made to put that in a `FilterBinding`."""
    method = getattr(RunnableSerializable, name)
    return lambda self, *args, **kwargs: FilterBinding(bound=method(self, *args, **kwargs))


def _with_filter(self: Any, filter: Any) -> Any:
    return self.bind(filter=filter)


class FilterBinding(RunnableBinding[str, Any]):
    """A hybrid retriever with arguments or a config. Its own `with_` methods keep this class."""

    bind, with_filter = _narrowing("bind"), _with_filter
    invoke, ainvoke = _narrowing("invoke"), _narrowing("ainvoke")
    batch, abatch = _narrowing("batch"), _narrowing("abatch")
    batch_as_completed = _narrowing("batch_as_completed")
    abatch_as_completed = _narrowing("abatch_as_completed")
    stream, astream = _narrowing("stream"), _narrowing("astream")
    transform, atransform = _narrowing("transform"), _narrowing("atransform")
    astream_events = _narrowing("astream_events")
    with_fallbacks = in_binding("with_fallbacks")

    def __getattr__(self, name: str) -> Any:
        """LangChain would hand `search` on to the retriever without the bound filter."""
        where, configured = self.kwargs.get("filter"), self.config.get("configurable")
        if name not in ("search", "asearch", "plan") or not (where or configured):
            return super().__getattr__(name)
        if configured or not hasattr(type(self.bound), "plan"):
            raise AttributeError(f"Behind this wrapper, {name} would lose the filter. Use invoke.")
        return getattr(self.bound.bind(filter=where), name)

    @classmethod
    def lc_id(cls) -> list[str]:
        return RunnableBinding.lc_id()  # so that LangChain can load a dump of it


class ConfigurableRetriever(RunnableConfigurableFields):  # type: ignore[type-arg]
    """A configured filter replaces the retriever's own only on the keys that it sets to values."""

    bind, with_filter = by_binding("bind"), _with_filter
    with_retry, with_fallbacks = in_binding("with_retry"), in_binding("with_fallbacks")

    def _prepare(
        self, config: RunnableConfig | None = None
    ) -> tuple[Runnable[str, Any], RunnableConfig]:
        retriever: Any
        retriever, config = super()._prepare(config)
        default: Any = self.default
        if retriever.filter is not default.filter:
            configured, own = parse_filter(retriever.filter), parse_filter(default.filter)
            kept = [p for p in conjuncts(own) if not all(pins(configured, k) for k in keys_of(p))]
            retriever.filter = all_of(configured, *kept)
        return retriever, config
