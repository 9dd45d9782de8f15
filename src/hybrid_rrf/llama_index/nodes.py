"""Hits as LlamaIndex nodes."""

from functools import cache
from typing import Any

from llama_index.core.schema import BaseNode, NodeWithScore, TextNode

from hybrid_rrf.core.annotation import ANNOTATION_KEYS
from hybrid_rrf.core.chunks import revised_node
from hybrid_rrf.core.results import Hit

_HIDDEN_FROM_MODEL = [key for key in ANNOTATION_KEYS if key != "rrf_notice"]


def to_node(hit: Hit) -> NodeWithScore:
    """A node of its original class. The model sees the notice alone, and embeddings nothing."""
    node: BaseNode
    if hit.node is None:
        node = TextNode(
            id_=hit.id,
            text=hit.text,
            metadata=hit.metadata,
            excluded_llm_metadata_keys=_HIDDEN_FROM_MODEL,
            excluded_embed_metadata_keys=ANNOTATION_KEYS,
        )
        return NodeWithScore(node=node, score=hit.score)
    if isinstance(hit.node, dict):
        fields: dict[str, Any] = hit.node | {"id_": hit.id, "metadata": hit.metadata}
        kind = _node_class(fields.pop("python_class", None), fields.pop("class_name", None))
        if "text" in kind.model_fields:
            node = kind(**fields, text=hit.text)
        else:
            node = kind(**fields)
            node.set_content(hit.text)
    else:
        node = revised_node(hit.node, hit.id, hit.text, hit.metadata)
    for excluded, keys in (
        (node.excluded_llm_metadata_keys, _HIDDEN_FROM_MODEL),
        (node.excluded_embed_metadata_keys, ANNOTATION_KEYS),
    ):
        excluded += [key for key in keys if key not in excluded]
    return NodeWithScore(node=node, score=hit.score)


@cache
def _node_class(python_name: str | None, stored_name: str | None) -> Any:
    """Look among the classes that are loaded: stored data never makes us import anything."""
    classes: list[type] = [BaseNode]
    for known in classes:
        classes += known.__subclasses__()
    by_name = {kind.__qualname__: kind for kind in reversed(classes)}
    return by_name.get(python_name or "") or by_name.get(stored_name or "") or TextNode
