"""HybridRRFRetriever for LangChain."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Self

from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import Runnable, RunnableConfig, ensure_config
from langchain_core.runnables.config import get_config_list, var_child_runnable_config
from langchain_core.runnables.utils import ConfigurableFieldSpec, get_unique_config_specs
from pydantic import ConfigDict, PrivateAttr

from hybrid_rrf.adapters.known import ASYNC_SEARCH, SEARCH
from hybrid_rrf.adapters.langchain.runnables import search_as_run, to_documents
from hybrid_rrf.core import pipeline
from hybrid_rrf.core.concurrency import holding, off_loop
from hybrid_rrf.core.legs import Leg, Ranking, Request
from hybrid_rrf.filters.syntax import as_one, parse_filter
from hybrid_rrf.langchain import serialization
from hybrid_rrf.langchain.binding import Narrowing
from hybrid_rrf.retriever import AdaptedLegs, HybridRetriever, split_options
from hybrid_rrf.utils.introspection import parameters

Documents = list[Document]
_MOST_IN_A_BATCH = 16


class HybridRRFRetriever(Narrowing, BaseRetriever, HybridRetriever):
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
        recheck: Check a BM25 leg against the store beside it: if it is a copy, "always", or never.
        rerank: A document compressor, a node postprocessor or a function (query, texts) -> scores.
            It ranks the best `rerank_depth` candidates, and votes with `rerank_weight`.
        id_key: A metadata key, or a function of a chunk, that gives its id.
        place_keys: The metadata keys that say where a chunk comes from.
        timeout: Seconds that the legs may take.
        max_concurrency: How many legs run at once, as in a config. With 1, on the caller's thread.
        on_error: "raise", or "degrade" to answer from the legs that did not fail.
    """

    model_config = ConfigDict(extra="forbid")

    _adapted: AdaptedLegs = PrivateAttr(default_factory=AdaptedLegs)

    def __init__(self, retrievers: Any, **arguments: Any) -> None:
        # Pydantic is not shown our options, so that both frameworks give the same errors.
        options, rest = split_options(arguments)
        super().__init__(retrievers=serialization.load_legs(retrievers), **rest)  # type: ignore[call-arg]
        self._take_options(options)

    @classmethod
    def from_documents(
        cls, documents: Iterable[Document], embedding: Any = ..., **settings: Any
    ) -> Self:
        """Index documents in memory, and search them lexically and semantically."""
        return cls._from_chunks(documents, embedding, settings)

    with_filter, refresh = HybridRetriever.with_filter, HybridRetriever.refresh

    def bind(self, **arguments: Any) -> Any:
        """`k` and `filter` give a copy. A subclass's own `invoke` is passed them instead."""
        if arguments.keys() - {"k", "filter"} or self._overrides("invoke", "ainvoke"):
            return super().bind(**arguments)
        bound = self.with_filter(arguments.get("filter"))
        bound.k = self.k if arguments.get("k") is None else arguments["k"]
        return bound

    def invoke(self, input: str, config: RunnableConfig | None = None, **kwargs: Any) -> Documents:
        call, arguments = self._for_call(kwargs, SEARCH)
        with _for_legs(config):
            return call._held(super(HybridRRFRetriever, call).invoke(input, config, **arguments))

    async def ainvoke(
        self, input: str, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Documents:
        method = ASYNC_SEARCH if self._overrides(ASYNC_SEARCH) else SEARCH
        call, arguments = self._for_call(kwargs, method)
        async with self._turn():  # before LangChain's own set-up, which also takes time
            with _for_legs(config):
                found = await super(HybridRRFRetriever, call).ainvoke(input, config, **arguments)
        return call._held(found)

    def batch(self, inputs: list[str], config: Any = None, **kwargs: Any) -> list[Documents]:
        batch, configs = self._for_batch(inputs, config)
        pairs, catches = zip(inputs, configs, strict=True), kwargs.pop("return_exceptions", False)
        if not catches and all(its["max_concurrency"] == 1 for its in configs):  # needs no thread
            return [batch.invoke(query, config and its, **kwargs) for query, its in pairs]
        return Runnable.batch(batch, inputs, configs, return_exceptions=catches, **kwargs)

    async def abatch(self, inputs: list[str], config: Any = None, **kwargs: Any) -> list[Documents]:
        batch, configs = await off_loop(partial(self._for_batch, inputs, config))
        return await super(HybridRRFRetriever, batch).abatch(inputs, configs, **kwargs)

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
        return serialization.dump_arguments(vars(self)["retrievers"], self.plan, self.rerank)

    def _get_relevant_documents(
        self, query: str, *, run_manager: Any, k: int | None = None, filter: Any = None
    ) -> Documents:
        plan = self.plan.limited((var_child_runnable_config.get() or {}).get("max_concurrency"))

        def observe(name: str, leg: Leg, request: Request) -> Ranking:
            if not run_manager.handlers:
                return leg.search(request)
            callbacks = run_manager.get_child(tag=f"retriever_{list(plan.legs).index(name) + 1}")
            callbacks.add_tags([f"leg:{name}"], inherit=False)
            return search_as_run(name, leg, request, {**ensure_config(), "callbacks": callbacks})

        return to_documents(pipeline.search(plan, query, k, filter, observe=observe))

    async def _aget_relevant_documents(
        self, query: str, *, run_manager: Any = None, **more: Any
    ) -> Documents:
        # A subclass that changes only the sync search has that change here too.
        kind = HybridRRFRetriever if self._overrides(ASYNC_SEARCH) else type(self)
        more |= {"run_manager": run_manager.get_sync()} if run_manager else {}
        return await off_loop(partial(kind._get_relevant_documents, self, query, **more))

    def _for_call(self, arguments: dict[str, Any], method: str) -> tuple[Self, dict[str, Any]]:
        """A copy with a call's `k` and `filter`, and the arguments that a method is passed.

        So they hold even though LangChain drops what a subclass's method does not declare.
        """
        arguments.pop("verbose", None)
        k, where, call = arguments.get("k"), parse_filter(arguments.get("filter")), self
        if k is not None or where:
            call = self.with_filter(where)
            call.k = self.k if k is None else k
        declared = parameters(self, method) if self._overrides(method) else {}
        if self.bound_filters and declared:  # it may key a cache by the filter, or pass that on
            arguments["filter"] = as_one([*self.bound_filters, arguments.get("filter")])
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in declared.values()):
            return call, arguments
        if unknown := sorted(arguments.keys() - {"k", "filter", "run_id", *declared}):
            raise TypeError(f"Unknown arguments {unknown}. A call takes k and filter.")
        return call, {n: value for n, value in arguments.items() if n in declared or n == "run_id"}

    def _for_batch(self, queries: list[str], config: Any) -> tuple[Self, list[RunnableConfig]]:
        """A copy whose legs have done the work that a batch can share, and each query's config."""
        plan, batch = self.plan, self
        legs = plan.legs_for_batch(list(dict.fromkeys(q for q in queries if isinstance(q, str))))
        if legs != plan.legs:
            batch = self.model_copy(update={"retrievers": legs})
            batch._adapted = AdaptedLegs()
        # If nothing waits, a second thread would only fight for the GIL, unless scans are long.
        waits = plan.reranks or any(leg.may_wait for leg in legs.values())
        threads = _MOST_IN_A_BATCH if waits else 1 + any(leg.scans_long for leg in legs.values())
        limit = RunnableConfig(max_concurrency=self.max_concurrency or threads)
        return batch, [limit | one for one in get_config_list(config, len(queries))]

    def _held(self, documents: Documents) -> Documents:
        is_changed = self._overrides(SEARCH, ASYNC_SEARCH)
        return self._held_to_bound(documents) if is_changed else documents

    def _overrides(self, *methods: str) -> bool:
        return any(getattr(type(self), m) is not getattr(HybridRRFRetriever, m) for m in methods)


def _for_legs(config: RunnableConfig | None) -> AbstractContextManager[None]:
    """LangChain hands a search no config, but configurable legs read their filters from it."""
    if not config:
        return nullcontext()
    given = ensure_config(config).items()
    inherited: Any = {name: value for name, value in given if name not in ("run_name", "run_id")}
    return holding(var_child_runnable_config, inherited)
