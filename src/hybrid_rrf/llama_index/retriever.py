"""HybridRRFRetriever for LlamaIndex."""

import asyncio
from collections.abc import Iterable
from functools import partial
from typing import Any, Self

from llama_index.core.base.base_retriever import BaseRetriever
from llama_index.core.callbacks import CallbackManager
from llama_index.core.instrumentation.span_handlers import NullSpanHandler
from llama_index.core.schema import BaseNode, NodeWithScore, QueryBundle
from llama_index_instrumentation import get_dispatcher

from hybrid_rrf.core.legs import Leg, Ranking, Request
from hybrid_rrf.core.pipeline import Call, Engine
from hybrid_rrf.core.settings import unpack_settings
from hybrid_rrf.core.threads import off_loop
from hybrid_rrf.llama_index.nodes import to_node
from hybrid_rrf.retriever import OPTIONS, EngineCache, Facade

_dispatcher = get_dispatcher(__name__)


class HybridRRFRetriever(Facade, BaseRetriever):
    """Runs retrievers of either framework under one filter, and fuses their ranks by stable id.

    It takes the arguments of the LangChain class, with `similarity_top_k` for `k` and `filters`
    for `filter`. `filters` may be `MetadataFilters` or a dictionary.
    """

    def __init__(
        self,
        retrievers: Any,
        similarity_top_k: int | None = None,
        filters: Any = None,
        *,
        callback_manager: CallbackManager | None = None,
        object_map: dict[str, Any] | None = None,
        verbose: bool = False,
        **settings: Any,
    ) -> None:
        for name, value in (("k", similarity_top_k), ("filter", filters)):
            if value is not None and settings.setdefault(name, value) is not value:
                raise TypeError(f"{name} was given under two names. Give one of them.")
        options = OPTIONS | unpack_settings(settings)
        if unknown := options.keys() - OPTIONS.keys():
            raise TypeError(
                f"Unknown arguments {sorted(unknown)}. The arguments are retrievers, "
                f"similarity_top_k, filters, settings, {', '.join(OPTIONS)}."
            )
        super().__init__(callback_manager, object_map, verbose=verbose)
        self.retrievers = retrievers
        self.similarity_top_k, self.filters = options.pop("k"), options.pop("filter")
        vars(self).update(options)
        self._engines = EngineCache()
        _ = self.engine

    @property
    def engine(self) -> Engine:
        """The legs and the settings, made anew if an attribute was changed."""
        renamed = {"k": self.similarity_top_k, "filter": self.filters}
        return self._engines.get(self.retrievers, vars(self) | renamed)

    @classmethod
    def from_nodes(cls, nodes: Iterable[BaseNode], embedding: Any = ..., **settings: Any) -> Self:
        """Index nodes in memory, and search them lexically and semantically."""
        return cls._from_chunks(nodes, embedding, settings)

    def _retrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        return self._answer(query_bundle, None)

    async def _aretrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        return await off_loop(partial(self._answer, query_bundle, asyncio.get_running_loop()))

    def _answer(
        self, bundle: QueryBundle, loop: asyncio.AbstractEventLoop | None
    ) -> list[NodeWithScore]:
        call = Call(bundle=bundle, loop=loop)
        if _is_traced():
            call.observe = _in_span
        return [to_node(hit) for hit in self.engine.search(bundle.query_str, call=call)]


def _is_traced() -> bool:
    dispatcher = _dispatcher
    while all(isinstance(handler, NullSpanHandler) for handler in dispatcher.span_handlers):
        if not dispatcher.propagate or dispatcher.name == dispatcher.root_name:
            return False
        dispatcher = dispatcher.parent
    return True


def _in_span(name: str, leg: Leg, request: Request) -> Ranking:
    if leg.traced_by == "llama_index":
        return leg.search(request)
    rankings = []

    def retrieve(query: str) -> Any:
        rankings.append(leg.search(request))
        return rankings[0].ids

    retrieve.__qualname__ = f"{name}.retrieve"  # a span is named after its function
    _dispatcher.span(retrieve)(request.query)
    return rankings[0]
