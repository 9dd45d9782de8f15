"""LangChain's wrappers, changed so that a later filter cannot lift an earlier one.

In LangChain's own, a call's argument takes the place of a bound one of the same name, as it would
after `retriever.with_retry().bind(filter=...)`.
"""

from collections.abc import Callable
from typing import Any

from langchain_core.runnables import Runnable, RunnableBinding, RunnableConfig, RunnableSerializable
from langchain_core.runnables.configurable import RunnableConfigurableFields

from hybrid_rrf.adapters import adapt
from hybrid_rrf.filters.syntax import as_one, parse_filter
from hybrid_rrf.filters.tree import all_of, conjuncts, keys_of, pins


def _narrowing(name: str) -> Callable[..., Any]:
    """A method of `RunnableBinding`, whose `filter` argument adds to the bound one."""

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if "filter" in kwargs:
            kwargs["filter"] = as_one([self.kwargs.get("filter"), kwargs["filter"]])
        return getattr(RunnableBinding, name)(self, *args, **kwargs)

    return method


def _by_binding(name: str) -> Callable[..., Any]:
    """A method that gives a `RunnableBinding`, made to give a `FilterBinding`."""
    return lambda self, *args, **kwargs: getattr(FilterBinding(bound=self), name)(*args, **kwargs)


def _in_binding(name: str) -> Callable[..., Any]:
    """A method that gives another kind of wrapper, made to put that in a `FilterBinding`."""

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        adds_nothing = isinstance(self, FilterBinding) and self == FilterBinding(bound=self.bound)
        inner = self.bound if adds_nothing else self  # so that a chain stays one sequence
        return FilterBinding(bound=getattr(RunnableSerializable, name)(inner, *args, **kwargs))

    return method


class _Wrapping:
    """The wrappers that pass a call's arguments on, each in a `FilterBinding`."""

    __or__, pipe, map = _in_binding("__or__"), _in_binding("pipe"), _in_binding("map")
    with_fallbacks = _in_binding("with_fallbacks")
    configurable_alternatives = _in_binding("configurable_alternatives")

    def with_filter(self: Any, filter: Any) -> Any:
        """The same, under one more filter, which no later one can lift."""
        return self.bind(filter=filter)

    def refresh(self) -> None:
        """Refresh the hybrid retrievers inside."""
        adapt(self).refresh()


class Narrowing(_Wrapping):
    """A retriever of ours. However it is wrapped, its filters only narrow each other."""

    bind, with_config = _by_binding("bind"), _by_binding("with_config")
    with_listeners, with_alisteners = _by_binding("with_listeners"), _by_binding("with_alisteners")
    with_types, with_retry = _by_binding("with_types"), _in_binding("with_retry")

    def configurable_fields(self: Any, **kwargs: Any) -> RunnableSerializable[str, Any]:
        """LangChain's, except that a configured filter cannot lift the retriever's own."""
        RunnableSerializable.configurable_fields(self, **kwargs)  # checks the names
        return ConfigurableRetriever(default=self, fields=kwargs)


class FilterBinding(_Wrapping, RunnableBinding[str, Any]):
    """One of our retrievers with arguments or a config. Its own `with_` methods keep this class."""

    bind = _narrowing("bind")
    invoke, ainvoke = _narrowing("invoke"), _narrowing("ainvoke")
    batch, abatch = _narrowing("batch"), _narrowing("abatch")
    batch_as_completed = _narrowing("batch_as_completed")
    abatch_as_completed = _narrowing("abatch_as_completed")
    stream, astream = _narrowing("stream"), _narrowing("astream")
    transform, atransform = _narrowing("transform"), _narrowing("atransform")
    astream_events = _narrowing("astream_events")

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


class ConfigurableRetriever(_Wrapping, RunnableConfigurableFields):  # type: ignore[type-arg]
    """A configured filter replaces the retriever's own only on the keys that it sets to values."""

    bind, with_retry = _by_binding("bind"), _in_binding("with_retry")

    def _prepare(
        self, config: RunnableConfig | None = None
    ) -> tuple[Runnable[str, Any], RunnableConfig]:
        retriever: Any
        retriever, config = super()._prepare(config)
        default, holder = (getattr(r, "search_kwargs", vars(r)) for r in (self.default, retriever))
        if holder.get("filter") is not default.get("filter"):
            configured, own = (parse_filter(one.get("filter")) for one in (holder, default))
            kept = [p for p in conjuncts(own) if not all(pins(configured, k) for k in keys_of(p))]
            holder["filter"] = all_of(configured, *kept)
        return retriever, config
