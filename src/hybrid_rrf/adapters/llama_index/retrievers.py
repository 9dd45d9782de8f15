"""Any LlamaIndex retriever as a leg, and a chunk as a node."""

from dataclasses import replace
from functools import cache, partial
from itertools import repeat
from typing import Any

from llama_index.core.base.base_retriever import BaseRetriever
from llama_index.core.schema import BaseNode, NodeWithScore, QueryBundle, TextNode
from llama_index.core.vector_stores.types import BasePydanticVectorStore

from hybrid_rrf.adapters.depth import ranking_of
from hybrid_rrf.adapters.retriever import Adapt, RetrieverLeg
from hybrid_rrf.core.chunks import Chunk, revised_node
from hybrid_rrf.core.concurrency import called_from_async, off_loop, once, wait_for
from hybrid_rrf.core.legs import Leg, OpaqueFilter, Ranking, Request, Restriction
from hybrid_rrf.core.nodes import live_object
from hybrid_rrf.utils.introspection import definer


class LlamaIndexLeg(RetrieverLeg):
    """Calls the retriever as LlamaIndex would."""

    def __init__(self, retriever: Any, adapt: Adapt) -> None:
        super().__init__(retriever, adapt)
        # The inherited async methods block the loop, so those retrievers run on our thread.
        store = getattr(retriever, "_vector_store", None)
        self._has_async = definer(retriever, "_aretrieve") is not BaseRetriever
        self._has_async &= definer(store, "aquery") is not BasePydanticVectorStore

    def stand_in(self, part: Any, request: Request, answers: list[Ranking]) -> Any:
        return _StandIn(self.leg_of(part), request, answers)

    def ask(self, retriever: Any, request: Request, count: int | None) -> Ranking:
        bundle = once((self, request.query), lambda: self.bundle_for(request))
        if self._has_async and called_from_async():
            return ranking_of(wait_for(retriever.aretrieve(bundle)))
        return ranking_of(retriever.retrieve(bundle))

    def bundle_for(self, request: Request) -> QueryBundle:
        """A bundle for this leg alone: a vector retriever writes its model's embedding into it."""
        if request.bundle is None:
            return QueryBundle(request.query)
        bundle: QueryBundle = replace(request.bundle, query_str=request.query)
        return bundle

    def own_filters(self) -> list[Restriction]:
        masked = getattr(self.retriever, "corpus_weight_mask", None)
        return super().own_filters() + ([OpaqueFilter("a mask over its corpus")] if masked else [])


class _StandIn(BaseRetriever):
    def __init__(self, leg: Leg, request: Request, answers: list[Ranking]) -> None:
        super().__init__()
        self._leg, self._request, self._answers = leg, request, answers

    def _retrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        request = replace(self._request, query=query_bundle.query_str, bundle=query_bundle)
        ranking = self._leg.search(request).passing(request.filter).first(request.depth)
        self._answers.append(ranking)
        hits = zip(ranking.chunks(), ranking.scores or repeat(None), strict=False)
        return [
            NodeWithScore(node=stored_node(chunk), score=score) for chunk, score in hits if chunk
        ]

    async def _aretrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        return await off_loop(partial(self._retrieve, query_bundle))


def stored_node(chunk: Chunk) -> BaseNode:
    """A chunk as the node that it was, or else as a `TextNode`."""
    node: BaseNode
    if chunk.node is None:
        node = TextNode(id_=chunk.id, text=chunk.text, metadata=chunk.metadata)
    elif not isinstance(chunk.node, dict):
        node = revised_node(chunk.node, chunk.id, chunk.text, chunk.metadata)
    else:
        fields: dict[str, Any] = chunk.node | {"id_": chunk.id, "metadata": chunk.metadata}
        kind = _node_class(fields.pop("python_class", None), fields.pop("class_name", None))
        if "text" in kind.model_fields:
            node = kind.from_dict(fields, text=chunk.text)
        else:
            node = kind.from_dict(fields)
            node.set_content(chunk.text)
        if (target := live_object(fields)) is not None:
            node = node.model_copy(update={"obj": target})
    return node


@cache
def _node_class(python_name: str | None, stored_name: str | None) -> Any:
    """Look among the classes that are loaded: stored data never makes us import anything."""
    classes: list[type] = [BaseNode]
    for known in classes:
        classes += known.__subclasses__()
    by_name = {kind.__qualname__: kind for kind in reversed(classes)}
    return by_name.get(python_name or "") or by_name.get(stored_name or "") or TextNode
