"""Hits as LlamaIndex nodes."""

from typing import Any

from llama_index.core.postprocessor.types import BaseNodePostprocessor
from llama_index.core.schema import NodeWithScore, QueryBundle

from hybrid_rrf.adapters.llama_index.retrievers import stored_node
from hybrid_rrf.core.chunks import ANNOTATION_KEYS
from hybrid_rrf.core.results import NOTICE, Hit

_HIDDEN_FROM_MODEL = [key for key in ANNOTATION_KEYS if key != "rrf_notice"]


def to_node(hit: Hit) -> NodeWithScore:
    """A node of its original class. The model sees the notice alone, and embeddings nothing."""
    node = stored_node(hit)
    for excluded, keys in (
        (node.excluded_llm_metadata_keys, _HIDDEN_FROM_MODEL),
        (node.excluded_embed_metadata_keys, ANNOTATION_KEYS),
    ):
        excluded += [key for key in keys if key not in excluded]
    return NodeWithScore(node=node, score=hit.score)


def annotated_like(hit: NodeWithScore, node: NodeWithScore) -> NodeWithScore:
    """A copy of a node, with the annotation and the score of the hit that led to it."""
    annotation = {key: hit.metadata[key] for key in ANNOTATION_KEYS if key in hit.metadata}
    return _annotated(node, annotation | {"rrf_id": node.node_id}, hit.score)


class KeepNotice(BaseNodePostprocessor):
    """Puts the notice on nodes that LlamaIndex brings in later, such as auto-merged parents."""

    def _postprocess_nodes(
        self, nodes: list[NodeWithScore], query_bundle: QueryBundle | None = None
    ) -> list[NodeWithScore]:
        return [_annotated(node, {"rrf_notice": NOTICE}, node.score) for node in nodes]


def _annotated(node: NodeWithScore, annotation: dict[str, Any], score: Any) -> NodeWithScore:
    metadata = node.metadata | annotation
    return to_node(Hit(node.node_id, node.get_content(), metadata, node.node, score=score))
