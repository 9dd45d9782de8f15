"""HybridRRFRetriever for LangChain."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, Self

from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import Runnable, RunnableConfig, RunnableSerializable, ensure_config
from langchain_core.runnables.config import get_config_list, set_config_context
from langchain_core.runnables.utils import ConfigurableFieldSpec, get_unique_config_specs
from pydantic import ConfigDict, PrivateAttr

from hybrid_rrf.adapters.langchain.runnables import (
    ASYNC_SEARCH,
    SEARCH,
    search_as_run,
    to_documents,
)
from hybrid_rrf.core import pipeline
from hybrid_rrf.core.concurrency import holding, off_loop
from hybrid_rrf.core.legs import Leg, Ranking, Request
from hybrid_rrf.core.plan import Options
from hybrid_rrf.filters.syntax import parse_filter
from hybrid_rrf.filters.tree import Filter, all_of
from hybrid_rrf.langchain import serialization
from hybrid_rrf.langchain.binding import (
    ConfigurableRetriever,
    FilterBinding,
    by_binding,
    in_binding,
)
from hybrid_rrf.retriever import MOST_SEARCHES, AdaptedLegs, HybridRetriever, split_options
from hybrid_rrf.utils.introspection import parameters


class _Call(NamedTuple):
    """What one call adds to a retriever's own options.

    It travels in the context, because LangChain drops the arguments that a subclass's
    `_get_relevant_documents` does not declare, and never hands on the config.
    """

    retriever: object = None
    k: int | None = None
    filter: Filter | None = None
    config: RunnableConfig | None = None
    legs: Mapping[str, Leg] | None = None  # as prepared for a batch


_call = ContextVar[_Call]("call")


class HybridRRFRetriever(BaseRetriever, HybridRetriever):
    """Runs retrievers of either framework under one filter, and fuses their ranks by stable id.

    Args:
        retrievers: The legs, as a list or a dict by name.
        k: How many documents to return. A call may give its own.
        depth: How many candidates to ask each leg for; one number, or one for each leg.
        c: The constant in `weight / (c + rank)`. By default 7, or 60 with fixed weights.
        weights: A list, a dict by leg name, or "auto", the default. With `c` alone, 1 each.
        method: "rrf", or "minmax" to fuse normalised scores.
        min_score: For each leg, the raw score below which its hits do not count.
        settings: A `Settings` object or TOML file with any of the above.
        filter: Binds every leg. A call's filter can only narrow it.
        share_filters: Whether a filter on one leg binds the others.
        require_filter: Keys, such as a tenant's, that every search must filter on.
        recheck: Whether a BM25 leg that copies a vector store is checked against that store.
        rerank: A document compressor, a node postprocessor or a function (query, texts) -> scores.
            It ranks the best `rerank_depth` candidates, and votes with `rerank_weight`.
        id_key: A metadata key, or a function of a chunk, that gives its id.
        place_keys: The metadata keys that say where a chunk comes from.
        timeout: Seconds that the legs may take.
        on_error: "raise", or "degrade" to answer from the legs that did not fail.
    """

    model_config = ConfigDict(extra="forbid")

    _adapted: AdaptedLegs = PrivateAttr(default_factory=AdaptedLegs)

    def __init__(self, retrievers: Any, **arguments: Any) -> None:
        # Pydantic is not shown our options, so that both frameworks give the same errors.
        options, rest = split_options(serialization.load_arguments(arguments))
        super().__init__(retrievers=serialization.load_legs(retrievers), **rest)  # type: ignore[call-arg]
        self._take_options(options)

    @classmethod
    def from_documents(
        cls, documents: Iterable[Document], embedding: Any = ..., **settings: Any
    ) -> Self:
        """Index documents in memory, and search them lexically and semantically."""
        return cls._from_chunks(documents, embedding, settings)

    def bind(self, **arguments: Any) -> Runnable[str, list[Document]]:
        """With a filter alone, this is `with_filter`."""
        bound = self.with_filter(arguments.pop("filter")) if "filter" in arguments else self
        return FilterBinding(bound=bound, kwargs=arguments) if arguments else bound

    with_config = by_binding("with_config")
    with_listeners = by_binding("with_listeners")
    with_alisteners = by_binding("with_alisteners")
    with_types = by_binding("with_types")
    with_retry, with_fallbacks = in_binding("with_retry"), in_binding("with_fallbacks")
    configurable_alternatives = in_binding("configurable_alternatives")

    def configurable_fields(self, **kwargs: Any) -> RunnableSerializable[str, list[Document]]:
        super().configurable_fields(**kwargs)  # checks the names
        return ConfigurableRetriever(default=self, fields=kwargs)

    def invoke(
        self, input: str, config: RunnableConfig | None = None, **kwargs: Any
    ) -> list[Document]:
        with self._calling(config, kwargs, SEARCH) as declared:
            return self._held_to_call(super().invoke(input, config, **declared))

    async def ainvoke(
        self, input: str, config: RunnableConfig | None = None, **kwargs: Any
    ) -> list[Document]:
        async with self._turn():  # before LangChain's own set-up, which also takes time
            with self._calling(config, kwargs, ASYNC_SEARCH) as declared:
                return self._held_to_call(await super().ainvoke(input, config, **declared))

    def batch(self, inputs: list[str], config: Any = None, **kwargs: Any) -> list[list[Document]]:
        with self._within(legs=self._legs_for(inputs)):
            return super().batch(inputs, self._batch_configs(config, len(inputs)), **kwargs)

    async def abatch(
        self, inputs: list[str], config: Any = None, **kwargs: Any
    ) -> list[list[Document]]:
        with self._within(legs=await off_loop(partial(self._legs_for, inputs))):
            return await super().abatch(inputs, self._batch_configs(config, len(inputs)), **kwargs)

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
        return serialization.dump_arguments(self.retrievers, self.place_keys, self.rerank)

    def _get_relevant_documents(
        self, query: str, *, run_manager: Any, **arguments: Any
    ) -> list[Document]:
        return self._answer(query, run_manager, **arguments)

    async def _aget_relevant_documents(
        self, query: str, *, run_manager: Any = None, **arguments: Any
    ) -> list[Document]:
        if self._overrides(ASYNC_SEARCH):
            return await off_loop(partial(self._answer, query, run_manager.get_sync(), **arguments))
        # A subclass that changes only the sync search has that change here too.
        search, declared = self._get_relevant_documents, self._declared(arguments, SEARCH)
        declared |= {"run_manager": run_manager.get_sync()} if run_manager else {}
        return await off_loop(partial(search, query, **declared))

    def _answer(
        self, query: str, run_manager: Any, k: int | None = None, filter: Any = None, **unknown: Any
    ) -> list[Document]:
        _refuse(unknown)
        plan, config = self.plan, self._current_call().config
        if not (config or run_manager.handlers):
            return to_documents(pipeline.search(plan, query, k, filter, hits_only=True))
        config = ensure_config(config)
        config.pop("run_name", None)
        config.pop("run_id", None)
        numbers = {name: number for number, name in enumerate(plan.legs, 1)}

        def observe(name: str, leg: Leg, request: Request) -> Ranking:
            if not run_manager.handlers:
                return leg.search(request)
            callbacks = run_manager.get_child(tag=f"retriever_{numbers[name]}")
            callbacks.add_tags([f"leg:{name}"], inherit=False)
            return search_as_run(name, leg, request, {**config, "callbacks": callbacks})

        # Configurable legs read their settings, and so their filters, from the context.
        with set_config_context(config) as context:
            search = partial(pipeline.search, observe=observe, hits_only=True)
            return to_documents(context.run(search, plan, query, k, filter))

    def _held_to_call(self, documents: list[Document]) -> list[Document]:
        is_ours = not self._overrides(SEARCH, ASYNC_SEARCH)
        return documents if is_ours else self._held_to(self._current_call().filter, documents)

    def _options(self) -> Options:
        """The options as they are now, narrowed by the call that is under way."""
        options, call = super()._options(), self._current_call()
        options.k = options.k if call.k is None else call.k
        options.filter = all_of(parse_filter(options.filter), call.filter)
        return options

    def _legs(self) -> Mapping[str, Leg]:
        return self._current_call().legs or self._adapted.of(self.retrievers)

    def _legs_for(self, queries: Sequence[str]) -> Mapping[str, Leg]:
        return self.plan.legs_for_batch(
            list(dict.fromkeys(q for q in queries if isinstance(q, str)))
        )

    def _batch_configs(self, config: Any, count: int) -> list[RunnableConfig]:
        """If nothing waits, a second thread would only fight the first for the GIL."""
        legs = self._legs().values()
        waits = self.rerank is not None or not all(leg.runs_inline() for leg in legs)
        limit = RunnableConfig(max_concurrency=MOST_SEARCHES if waits else 1)
        return [limit | one for one in get_config_list(config, count)]

    def _overrides(self, *methods: str) -> bool:
        return any(getattr(type(self), m) is not getattr(HybridRRFRetriever, m) for m in methods)

    def _current_call(self) -> _Call:
        call = _call.get(None)
        return call if call and call.retriever is self else _Call(self)

    def _within(self, **changes: Any) -> AbstractContextManager[None]:
        return holding(_call, self._current_call()._replace(**changes))

    @contextmanager
    def _calling(
        self, config: RunnableConfig | None, arguments: dict[str, Any], method: str
    ) -> Iterator[dict[str, Any]]:
        """Make a call's `k` and `filter` hold, and give the arguments that a method is passed."""
        arguments.pop("verbose", None)
        run_id = {"run_id": arguments.pop("run_id")} if "run_id" in arguments else {}
        where = parse_filter(arguments.get("filter"))
        if not self._expects_other_args:
            _refuse(arguments.keys() - {"k", "filter"})
        narrowed = all_of(self._current_call().filter, where)
        with self._within(k=arguments.get("k"), filter=narrowed, config=config):
            yield self._declared(arguments, method) | run_id

    def _declared(self, arguments: Mapping[str, Any], method: str) -> dict[str, Any]:
        """`k` and `filter` hold without being passed, so only a subclass that asks gets them."""
        declared = parameters(self, method) if self._overrides(SEARCH, ASYNC_SEARCH) else {}
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in declared.values())
        return {
            name: value
            for name, value in arguments.items()
            if takes_all or name in declared or name not in ("k", "filter")
        }


def _refuse(unknown: Iterable[str]) -> None:
    if names := sorted(unknown):
        raise TypeError(f"Unknown arguments {names}. A call takes k and filter.")
