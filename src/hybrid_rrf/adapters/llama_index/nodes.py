"""Chunks and hits as LlamaIndex nodes."""

from functools import cache
from typing import Any

from llama_index.core.postprocessor.types import BaseNodePostprocessor
from llama_index.core.schema import BaseNode, NodeWithScore, QueryBundle, TextNode

from hybrid_rrf.core.chunks import ANNOTATION_KEYS, Chunk, live_object, revised_node
from hybrid_rrf.core.results import NOTICE, AnnotatedMetadata, Hit

_HIDDEN_FROM_MODEL = [key for key in ANNOTATION_KEYS if key != "rrf_notice"]


class _NodeMetadata(AnnotatedMetadata):
    """LlamaIndex tells nodes apart by `str(metadata)`, and the annotation differs by query."""

    def __str__(self) -> str:
        return str({key: value for key, value in self.items() if key not in ANNOTATION_KEYS})


def stored_node(chunk: Chunk) -> Any:
    """A chunk as the node that it was, or else as a `TextNode`."""
    if chunk.node is None:
        return TextNode(id_=chunk.id, text=chunk.text, metadata=chunk.metadata)
    if not isinstance(chunk.node, dict):
        return revised_node(chunk.node, chunk.id, chunk.text, chunk.metadata)
    fields = {**chunk.node, "id_": chunk.id, "text": chunk.text, "metadata": chunk.metadata}
    kind = _node_class(fields.pop("python_class", None), fields.pop("class_name", None))
    node = kind.from_dict(fields)
    node.set_content(chunk.text)  # some classes have no field called `text`
    target = live_object(fields)
    return node if target is None else node.model_copy(update={"obj": target})


@cache
def _node_class(python_name: str | None, stored_name: str | None) -> Any:
    """Look among the classes that are loaded: stored data never makes us import anything."""
    classes: list[type] = [BaseNode]
    for known in classes:
        classes += known.__subclasses__()
    by_name = {kind.__qualname__: kind for kind in reversed(classes)}
    return by_name.get(python_name or "") or by_name.get(stored_name or "") or TextNode


def to_node(hit: Hit) -> NodeWithScore:
    """A node of its original class. The model sees the notice alone, and embeddings nothing."""
    node = stored_node(hit)
    vars(node)["metadata"] = _NodeMetadata(node.metadata)  # pydantic would make it a plain dict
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
