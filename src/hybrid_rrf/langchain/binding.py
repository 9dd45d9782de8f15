"""`bind` and `configurable_fields`, in which a later filter cannot lift an earlier one.

LangChain lets a call's argument replace a bound one of the same name. So each bound filter gets
a name of its own, and the retriever applies them all.
"""

from collections.abc import Callable
from typing import Any
from uuid import uuid4

from langchain_core.runnables import Runnable, RunnableBinding, RunnableConfig
from langchain_core.runnables.configurable import RunnableConfigurableFields

from hybrid_rrf.adapters.langchain_wrapped import BOUND_FILTER, narrowed
from hybrid_rrf.core.filter_syntax import parse_filter
from hybrid_rrf.core.filters import all_of, conjuncts, keys_of, pins


class FilterBinding(RunnableBinding[str, Any]):
    """A hybrid retriever with arguments or a config. Its own `with_` methods keep this class."""

    def bind(self, **kwargs: Any) -> Runnable[str, Any]:
        if "filter" in kwargs:
            kwargs[BOUND_FILTER + uuid4().hex] = kwargs.pop("filter")
        return super().bind(**kwargs)

    def __getattr__(self, name: str) -> Any:
        """LangChain would hand `search` on to the retriever without the bound filters."""
        filters = [value for key, value in self.kwargs.items() if key.startswith(BOUND_FILTER)]
        if not (filters and name in ("search", "asearch", "plan")):
            return super().__getattr__(name)
        if not hasattr(type(self.bound), "plan"):
            raise AttributeError(f"Behind this wrapper, {name} would lose the filter. Use invoke.")
        return getattr(narrowed(self.bound, filters), name)

    @classmethod
    def lc_id(cls) -> list[str]:
        return RunnableBinding.lc_id()  # so that LangChain can load a dump of it


def through_binding(name: str) -> Callable[..., Any]:
    """A method of `Runnable`, done by a `FilterBinding`."""
    return lambda self, *args, **kwargs: getattr(FilterBinding(bound=self), name)(*args, **kwargs)


class ConfigurableRetriever(RunnableConfigurableFields):  # type: ignore[type-arg]
    """A configured filter replaces the retriever's own only on the keys that it sets to values."""

    bind = through_binding("bind")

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
