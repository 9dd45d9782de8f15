"""A reranker of either framework, or a function, as one more ranked list."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from hybrid_rrf.core.chunks import Chunk, copy_metadata, revised
from hybrid_rrf.core.legs import Ranking


class Reranker:
    """Wraps a document compressor, a node postprocessor, or a function of a query and texts."""

    may_wait = True

    def __init__(self, model: Any) -> None:
        self.owner_id = id(getattr(model, "__self__", model))
        if hasattr(model, "compress_documents"):
            self._rank = partial(_by_compressor, model)
        elif hasattr(model, "postprocess_nodes"):
            self._rank = partial(_by_postprocessor, model)
        elif callable(model):
            self._rank = partial(_by_function, model)
        else:
            raise TypeError(
                f"A {type(model).__name__} is not a reranker. Give a LangChain document "
                "compressor, a LlamaIndex node postprocessor, or a function of a query and texts."
            )

    def rank(self, query: str, chunks: Sequence[Chunk]) -> Ranking:
        """The model's order. Hosted ones refuse a blank text, so that gets no vote."""
        texts = [c for c in chunks if c.text.strip() or hasattr(c.node, "resolve_image")]
        if not (texts and query.strip()):
            return Ranking([])
        # A reranker only orders the candidates: whatever it adds gets no vote.
        candidates, scores = {chunk.id for chunk in texts}, dict[str, Any]()
        for id_, score in self._rank(query, texts):
            if id_ in candidates:
                scores.setdefault(id_, score)
        if None in scores.values():
            return Ranking(list(scores))
        return Ranking(list(scores), list(map(float, scores.values())), "reranker")


def _by_function(score: Any, query: str, chunks: Sequence[Chunk]) -> list[tuple[Any, Any]]:
    scores = [float(value) for value in score(query, [chunk.text for chunk in chunks])]
    if len(scores) != len(chunks) or not all(map(math.isfinite, scores)):
        raise ValueError(f"it must give one finite score for each of the {len(chunks)} texts")
    order = sorted(range(len(chunks)), key=lambda at: -scores[at])
    return [(chunks[at].id, scores[at]) for at in order]


def _by_compressor(compressor: Any, query: str, chunks: Sequence[Chunk]) -> list[tuple[Any, Any]]:
    from langchain_core.documents import Document

    # Many compressors drop a document's id, but they keep its metadata.
    documents = [
        Document(c.text, id=c.id, metadata=copy_metadata(c.metadata) | {"rrf_id": c.id})
        for c in chunks
    ]
    by_text = {chunk.text: chunk.id for chunk in reversed(chunks)}
    return [
        (d.metadata.get("rrf_id") or by_text.get(d.page_content), d.metadata.get("relevance_score"))
        for d in compressor.compress_documents(documents, query)
    ]


def _by_postprocessor(model: Any, query: str, chunks: Sequence[Chunk]) -> list[tuple[Any, Any]]:
    from llama_index.core.schema import NodeWithScore

    from hybrid_rrf.adapters.llama_index.nodes import stored_node

    nodes = [NodeWithScore(node=stored_node(revised(chunk, chunk))) for chunk in chunks]
    for chunk, hit in zip(chunks, nodes, strict=True):
        if chunk.node is None:  # a model reads a document's text alone
            hit.node.excluded_embed_metadata_keys = list(chunk.metadata)
            hit.node.excluded_llm_metadata_keys = list(chunk.metadata)
    ranked = model.postprocess_nodes(nodes, query_str=query)
    return [(node.node_id, node.score) for node in ranked]
