"""Any LangChain retriever or runnable, and those that `bind` or a config has changed."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import Runnable, RunnableBinding, RunnableConfig, RunnableLambda
from langchain_core.runnables.config import (
    ensure_config,
    get_callback_manager_for_config,
    merge_configs,
    set_config_context,
)
from langchain_core.runnables.configurable import DynamicRunnable

from hybrid_rrf.adapters.known import ASYNC_SEARCH, SEARCH, Kind, kind_of, wrapped_in
from hybrid_rrf.adapters.restrictions import FILTER_NAMES, FilteredLeg, RewrittenLeg, read_arguments
from hybrid_rrf.adapters.retriever import Adapt, RetrieverLeg, ranking_of
from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.core.concurrency import called_from_async, off_loop, wait_for
from hybrid_rrf.core.legs import Leg, Ranking, Request, Restriction
from hybrid_rrf.core.plan import written_filter
from hybrid_rrf.core.results import AnnotatedMetadata
from hybrid_rrf.errors import FilterError
from hybrid_rrf.filters.syntax import as_one, parse_filter
from hybrid_rrf.utils.introspection import altered, definer, parameters


class LangChainLeg(RetrieverLeg):
    """Calls the retriever as LangChain would. The config reaches it through the context."""

    def __init__(self, retriever: Any, adapt: Adapt, /, **bound: Any) -> None:
        super().__init__(retriever, adapt)
        declares_k, self.bound = "k" in parameters(retriever, SEARCH), bound
        self.takes_count = declares_k or "k" in bound
        self.rewritten = self._rewritten if self.kind is Kind.SELF_QUERY else None
        self._has_async = _has_async_code(retriever)
        self._has_async &= not declares_k or "k" in parameters(retriever, ASYNC_SEARCH)

    def ask(self, retriever: Any, request: Request, count: int | None) -> Ranking:
        arguments = {**self.bound, "k": count} if self.takes_count and count else self.bound
        if self._has_async and called_from_async():
            with suppress(NotImplementedError):
                return ranking_of(wait_for(retriever.ainvoke(request.query, **arguments)))
        return ranking_of(retriever.invoke(request.query, **arguments))

    def _rewritten(self, query: str) -> Leg:
        own = self.retriever
        query, given = own._prepare_query(query, own.query_constructor.invoke({"query": query}))
        written = own.vectorstore.as_retriever(search_type=own.search_type, search_kwargs=given)
        return RewrittenLeg(self, self.adapt(written), query)

    def stand_in(self, part: Any, request: Request, answers: list[Ranking]) -> Any:
        return _StandIn(self, part, request, answers)


@dataclass(eq=False)
class _StandIn(Runnable[Any, list[Document]]):
    outer: LangChainLeg
    part: Any
    request: Request
    answers: list[Ranking]

    def invoke(self, input: Any, config: RunnableConfig | None = None, **arguments: Any) -> Any:
        leg = self.outer.leg_of(self.part.bind(**arguments) if arguments else self.part)
        request = replace(self.request, query=input, bundle=None)
        ranking = search_as_run(self.part.get_name(), leg, request, ensure_config(config))
        self.answers.append(ranking)
        return to_documents(ranking.passing(request.filter).chunks(request.depth))

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **more: Any) -> Any:
        return await off_loop(partial(self.invoke, input, config, **more))

    def __getattr__(self, name: str) -> Any:  # a wrapper's subclass may read its retriever's fields
        return getattr(vars(self).get("part"), name)


class BoundLeg(Leg):
    """Works out, for each call's config, which retriever is really being asked."""

    def __init__(self, wrapper: Any, adapt: Adapt) -> None:
        self._wrapper, self._adapt = wrapper, adapt
        self._default, arguments, _ = _unwrap(wrapper, {})
        self._default_leg = self._leg_for(self._default, arguments)

    def search(self, request: Request) -> Ranking:
        retriever, _, config = _unwrap(self._wrapper, ensure_config())
        return search_as_run(type(retriever).__name__, self.parts()[0], request, config)

    def own_filters(self) -> Sequence[Restriction]:
        [leg] = self.parts()
        with set_config_context(_unwrap(self._wrapper, ensure_config())[2]) as context:
            found = context.run(leg.own_filters)  # a retriever inside may be configurable too
        if not found and leg is not self._default_leg and self._default_leg.own_filters():
            raise FilterError(
                "The call's config removes the filter that a leg has by default, which would let "
                "every chunk through. Configure a filter, or leave that setting out."
            )
        return found

    def parts(self) -> Sequence[Leg]:
        retriever, arguments, _ = _unwrap(self._wrapper, ensure_config())
        is_default = retriever is self._default and not arguments
        return [self._default_leg if is_default else self._leg_for(retriever, arguments)]

    def _leg_for(self, retriever: Any, arguments: dict[str, Any]) -> Leg:
        kind, asked = kind_of(retriever), arguments.keys() - {"k"}
        if arguments and kind is Kind.VECTOR_STORE:
            merged = _merged(retriever.search_kwargs, arguments)
            return self._adapt(altered(retriever, search_kwargs=merged))
        if not arguments or (kind in (Kind.HYBRID, Kind.BM25) and asked <= {"filter"}):
            leg, where = self._adapt(retriever), parse_filter(arguments.get("filter"))
        else:  # LangChain drops an argument that a retriever does not declare, so we apply it
            leg = LangChainLeg(retriever, self._adapt, **arguments)
            dropped = {name: arguments[name] for name in asked - {*parameters(retriever, SEARCH)}}
            where = written_filter(read_arguments(dropped))
        return FilteredLeg(leg, where) if where else leg


def is_bound(runnable: Any) -> bool:
    """Whether it only adds arguments or a config to what it wraps."""
    is_binding = isinstance(runnable, RunnableBinding) and not runnable.config_factories
    return (is_binding or isinstance(runnable, DynamicRunnable)) and kind_of(runnable) is not None


def search_as_run(name: str, leg: Leg, request: Request, config: RunnableConfig) -> Ranking:
    """Search under a config. A leg that does not go through LangChain gets its run from us."""
    run = None
    if not isinstance(leg, LangChainLeg | BoundLeg):
        manager = get_callback_manager_for_config(config)
        if manager.handlers:
            run = manager.on_retriever_start(None, request.query, name=config.get("run_name", name))
            config = {"configurable": config.get("configurable", {}), "callbacks": run.get_child()}
    with set_config_context(config) as context:
        if run is None:
            return context.run(leg.search, request)
        try:
            ranking = context.run(leg.search, request)
            documents = to_documents(ranking.passing(request.filter).chunks())
        except Exception as error:
            run.on_retriever_error(error)
            raise
    run.on_retriever_end(documents)
    return ranking


def to_documents(chunks: Iterable[Chunk | None]) -> list[Document]:
    documents = [Document(c.text, id=c.id, metadata=c.metadata) for c in chunks if c is not None]
    for document in documents:
        if "rrf_notice" in document.metadata:  # the constructor would make it a plain dictionary
            vars(document)["metadata"] = AnnotatedMetadata(document.metadata)
    return documents


def _unwrap(runnable: Any, config: RunnableConfig) -> tuple[Any, dict[str, Any], RunnableConfig]:
    """The retriever, and the arguments and config with which the wrappers would call it."""
    arguments: dict[str, Any] = {}
    while is_bound(runnable):
        if isinstance(runnable, DynamicRunnable):
            runnable, config = runnable.prepare(config)
        else:
            arguments = _merged(runnable.kwargs, arguments)
            runnable, config = runnable.bound, merge_configs(runnable.config, config)
    return runnable, arguments, config


def _merged(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    """Arguments as LangChain merges them, except that a later filter narrows an earlier one."""
    both = [n for n in FILTER_NAMES if earlier.get(n) and later.get(n, earlier[n]) != earlier[n]]
    try:
        return earlier | later | {name: as_one([earlier[name], later[name]]) for name in both}
    except FilterError as error:
        raise FilterError(f"A leg has two filters that we cannot join. Give one. {error}") from None


def _has_async_code(runnable: Any) -> bool:
    """Otherwise `ainvoke` uses the loop's few threads, which one slow or hung leg would fill."""
    if isinstance(runnable, BaseRetriever):
        return definer(runnable, ASYNC_SEARCH) is not BaseRetriever
    if isinstance(runnable, RunnableLambda):
        return hasattr(runnable, "afunc")
    if kind_of(runnable):
        return any(map(_has_async_code, wrapped_in(runnable)))
    return definer(runnable, "ainvoke") is not Runnable
