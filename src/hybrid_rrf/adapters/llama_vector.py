"""LlamaIndex's `VectorIndexRetriever`."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from llama_index.core.indices.vector_store.retrievers import VectorIndexRetriever
from llama_index.core.vector_stores import SimpleVectorStore

from hybrid_rrf.adapters.inspection import OwnFilters, altered, is_stock, is_within
from hybrid_rrf.adapters.llama_any import LlamaIndexLeg, bundle_of
from hybrid_rrf.chroma.reader import ChromaReader, scan
from hybrid_rrf.chroma.where import both, to_where
from hybrid_rrf.core.chunks import Chunk, is_a, to_chunk
from hybrid_rrf.core.filters import keys_of
from hybrid_rrf.core.legs import Leg, OpaqueFilter, Ranking, Request, widen
from hybrid_rrf.core.stored_nodes import OVERWRITTEN_KEYS

_CHROMA = "llama_index.vector_stores.chroma.base"


class VectorLeg(LlamaIndexLeg):
    """Over a store whose filters we do not speak."""

    def __init__(self, retriever: Any) -> None:
        super().__init__(retriever)
        # `as_retriever` lists all of the index's nodes, so only a shorter list is the user's own.
        listed, everything = retriever._node_ids, retriever._index.index_struct.nodes_dict.values()
        self._limited = bool(retriever._doc_ids or (listed and set(everything) - set(listed)))

    def own_filters(self) -> OwnFilters:
        limit = "a list of node_ids or doc_ids, as as_retriever() leaves if nodes are added later"
        return super().own_filters() + ([OpaqueFilter(limit)] if self._limited else [])


class SimpleStoreLeg(VectorLeg):
    """The store can search a list of nodes, so our evaluator makes that list."""

    def search(self, request: Request) -> Ranking:
        retriever, where = self.deepened(request.depth), request.filter
        if where is not None:
            data = retriever._vector_store.data
            ids = data.embedding_dict if retriever._node_ids is None else retriever._node_ids
            ids = [id_ for id_ in ids if id_ in data.embedding_dict]
            if data.metadata_dict and keys_of(where).isdisjoint(OVERWRITTEN_KEYS):
                fields = [data.metadata_dict[id_] for id_ in ids]
            else:
                fields = [to_chunk(node).fields for node in retriever._docstore.get_nodes(ids)]
            eligible = [id_ for id_, row in zip(ids, fields, strict=True) if where.matches(row)]
            retriever = altered(retriever, _node_ids=eligible)
            if is_within(retriever._filters, request.filter):
                retriever._filters = None  # the store's own evaluator means something else by it
        return self.ask(retriever, bundle_of(request), request)

    def scan(self, names: Sequence[str] | None) -> Iterable[Chunk]:
        ids = list(self.retriever._vector_store.data.embedding_dict)
        return map(to_chunk, self.retriever._docstore.get_nodes(ids))


class ChromaLeg(VectorLeg):
    """Pushes down as much of the filter as Chroma can evaluate."""

    def __init__(self, retriever: Any) -> None:
        super().__init__(retriever)
        self._direct = (
            is_stock(
                retriever,
                "llama_index.core.",
                "retrieve",
                "_retrieve",
                "_get_nodes_with_embeddings",
            )
            and is_stock(retriever._vector_store, _CHROMA, "query", "_query")
            and retriever._vector_store_query_mode == "default"
            and retriever._kwargs.keys() <= {"where"}
            and not (retriever.object_map or retriever._index.index_struct.nodes_dict)
        )
        self.traced_by = None if self._direct else "llama_index"

    def search(self, request: Request) -> Ranking:
        retriever, bundle = self.retriever, bundle_of(request)
        where = both(retriever._kwargs.get("where"), to_where(request.filter, OVERWRITTEN_KEYS))
        if not is_within(retriever._filters, request.filter):
            from llama_index.vector_stores.chroma.base import _to_chroma_filter

            where = both(where, _to_chroma_filter(retriever._filters))
        if self._direct and bundle.embedding_strs:
            embed = retriever._embed_model.get_agg_embedding_from_queries
            vector = embed(bundle.embedding_strs) if bundle.embedding is None else bundle.embedding
            reader = ChromaReader(retriever._vector_store.client)
            return reader.nearest(
                vector, where, request, ("exp(-distance)", lambda d: math.exp(-d))
            )
        changes = {"_filters": None, "_kwargs": retriever._kwargs | {"where": where}}
        return widen(
            lambda n: self.ask(altered(self.deepened(n), **changes), bundle, request), request
        )

    def scan(self, names: Sequence[str] | None) -> Iterable[Chunk]:
        return scan(self.retriever._vector_store.client)


def adapt(retriever: Any) -> Leg | None:
    """Vector index retrievers, with the filter pushed down where we know the store."""
    if not isinstance(retriever, VectorIndexRetriever):
        return None
    if isinstance(retriever._vector_store, SimpleVectorStore):
        return SimpleStoreLeg(retriever)
    if is_a(retriever._vector_store, _CHROMA, "ChromaVectorStore"):
        return ChromaLeg(retriever)
    return VectorLeg(retriever)
