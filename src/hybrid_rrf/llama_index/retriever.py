"""HybridRRFRetriever for LlamaIndex."""

from collections.abc import Iterable
from functools import partial
from operator import attrgetter
from typing import Any, Self, cast

from llama_index.core import Settings
from llama_index.core.base.base_retriever import BaseRetriever
from llama_index.core.callbacks import CallbackManager
from llama_index.core.instrumentation.span_handlers import NullSpanHandler
from llama_index.core.schema import BaseNode, IndexNode, NodeWithScore, QueryBundle
from llama_index_instrumentation import get_dispatcher

from hybrid_rrf.adapters.llama_index.legs import LlamaIndexLeg
from hybrid_rrf.adapters.llama_index.nodes import annotated_like, to_node
from hybrid_rrf.core import pipeline
from hybrid_rrf.core.chunks import to_chunk
from hybrid_rrf.core.concurrency import off_loop
from hybrid_rrf.core.legs import Leg, Ranking, Request
from hybrid_rrf.core.plan import OPTION_NAMES, scope_of
from hybrid_rrf.index.legs import IndexLeg
from hybrid_rrf.retriever import AdaptedLegs, HybridRetriever, split_options
from hybrid_rrf.utils.introspection import definer

Nodes = list[NodeWithScore]
_REMOTE_DEFAULT = "text-embedding-ada-002"
_dispatcher = get_dispatcher(__name__)


def _alias(name: str) -> Any:
    """LlamaIndex's name for one of our options."""
    return property(attrgetter(name), lambda self, value: setattr(self, name, value))


class _TakesTurns:
    """LlamaIndex's own set-up for many calls at once would stall the event loop.

    This is a class apart, because an override in the retriever would be traced as a second span.
    """

    async def aretrieve(self, str_or_query_bundle: str | QueryBundle) -> Nodes:
        async with cast("HybridRetriever", self)._turn():
            return await cast("BaseRetriever", super()).aretrieve(str_or_query_bundle)


class HybridRRFRetriever(_TakesTurns, BaseRetriever, HybridRetriever):
    """Runs retrievers of either framework under one filter, and fuses their ranks by stable id.

    It takes the arguments of the LangChain class, with `similarity_top_k` for `k` and `filters`
    for `filter`. `filters` may be `MetadataFilters` or a dictionary.
    """

    similarity_top_k = _alias("k")
    filters = _alias("filter")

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
        options, unknown = split_options(settings)
        if unknown:
            raise TypeError(
                f"Unknown arguments {sorted(unknown)}. The arguments are retrievers, "
                f"similarity_top_k, filters, settings, {', '.join(OPTION_NAMES)}."
            )
        super().__init__(callback_manager, object_map, verbose=verbose)
        self.retrievers, self._adapted = retrievers, AdaptedLegs()
        self._take_options({"k": self.k} | options)

    def __repr__(self) -> str:
        # Only our own legs are shown, since another retriever's repr may hold secrets.
        legs = {n: leg if isinstance(leg, IndexLeg) else ... for n, leg in self.plan.legs.items()}
        return f"{type(self).__name__}({legs})"

    @classmethod
    def from_nodes(cls, nodes: Iterable[BaseNode], embedding: Any = ..., **settings: Any) -> Self:
        """Index nodes in memory, and search them lexically and semantically.

        With no `embedding`, it uses `Settings.embed_model` if you set one, or the built-in model.
        """
        return cls._from_chunks(nodes, _chosen(embedding), settings)

    @classmethod
    def from_vector_store(cls, store: Any, embedding: Any = ..., **settings: Any) -> Self:
        """Hybrid search on a store that is already filled. See `HybridIndex.from_vector_store`."""
        settings.setdefault("object_map", getattr(store, "_object_map", None))
        if hasattr(store, "stores_text"):  # LlamaIndex's stores do not know their model
            embedding = _chosen(embedding)
        return super().from_vector_store(store, embedding, **settings)

    def _retrieve(self, query_bundle: QueryBundle) -> Nodes:
        return self._answer(query_bundle)

    async def _aretrieve(self, query_bundle: QueryBundle) -> Nodes:
        # A subclass that changes only the sync search has that change here too.
        only_sync = definer(self, "_aretrieve") is HybridRRFRetriever
        only_sync &= definer(self, "_retrieve") is not HybridRRFRetriever
        return await off_loop(partial(self._retrieve if only_sync else self._answer, query_bundle))

    def _answer(self, bundle: QueryBundle) -> Nodes:
        result = pipeline.search(self.plan, bundle.query_str, bundle=bundle, observe=_in_span)
        return [to_node(hit) for hit in result]

    def _handle_recursive_retrieval(self, query_bundle: QueryBundle, nodes: Nodes) -> Nodes:
        resolve, nodes = super()._handle_recursive_retrieval, self._held_to_bound(nodes)
        found = [resolve(query_bundle, [n]) if _is_link(n) else [n] for n in nodes]
        return self._held_to_filter(nodes, found)

    async def _ahandle_recursive_retrieval(self, query_bundle: QueryBundle, nodes: Nodes) -> Nodes:
        resolve, nodes = super()._ahandle_recursive_retrieval, self._held_to_bound(nodes)
        if not any(map(_is_link, nodes)):
            return nodes
        found = [await resolve(query_bundle, [node]) for node in nodes]
        return await off_loop(partial(self._held_to_filter, nodes, found))

    def _held_to_filter(self, hits: Nodes, found: list[Nodes]) -> Nodes:
        """What an `IndexNode` stands for must pass the filter too, and takes its annotation."""
        kept: dict[str, NodeWithScore] = {}
        for hit, nodes in zip(hits, found, strict=True):
            for node in nodes:
                if node is hit:
                    kept.setdefault(node.node_id, node)
                elif scope_of(self.plan).allows(to_chunk(node)):
                    kept.setdefault(node.node_id, annotated_like(hit, node))
        return list(kept.values())


def _is_link(hit: NodeWithScore) -> bool:
    return isinstance(hit.node, IndexNode)


def _chosen(embedding: Any) -> Any:
    """The model that was given, or else the one that the user has put in LlamaIndex's settings."""
    # Reading the public attribute would choose LlamaIndex's default, which is a paid service.
    model = Settings._embed_model
    is_set = model and model.model_name != _REMOTE_DEFAULT
    return model if embedding is ... and is_set else embedding


def _is_traced() -> bool:
    dispatcher = _dispatcher
    while all(isinstance(handler, NullSpanHandler) for handler in dispatcher.span_handlers):
        if not dispatcher.propagate or dispatcher.name == dispatcher.root_name:
            return False
        dispatcher = dispatcher.parent
    return True


def _in_span(name: str, leg: Leg, request: Request) -> Ranking:
    """A leg that does not go through LlamaIndex gets its span from us."""
    if isinstance(leg, LlamaIndexLeg) or not _is_traced():
        return leg.search(request)
    rankings = []

    def retrieve(query: str) -> Any:
        rankings.append(leg.search(request))
        return rankings[0].ids

    retrieve.__qualname__ = f"{name}.retrieve"  # a span is named after its function
    _dispatcher.span(retrieve)(request.query)
    return rankings[0]
