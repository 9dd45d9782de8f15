"""LlamaIndex nodes as plain data: read and written without importing LlamaIndex."""

import json
import uuid
import weakref
from collections.abc import Container, Mapping
from typing import Any

from hybrid_rrf.core.chunks import SOURCE_DOCUMENT_KEYS, Chunk

_NODE_KEYS = frozenset({"_node_content", "_node_type", *SOURCE_DOCUMENT_KEYS})
# Flattening a node writes over these keys, so a store's value for them may not be the user's.
OVERWRITTEN_KEYS = frozenset({*SOURCE_DOCUMENT_KEYS, "node_id", "start_char_idx"})
_KEPT_IN_CHUNK = frozenset({"id_", "text", "text_resource", "metadata", "embedding"})
# The retrievers and query engines that stored IndexNodes stand for. No file can hold those.
_live_objects: dict[str, Any] = {}


def node_fields(node: Any, store: object = None) -> dict[str, Any] | None:
    """What a node holds beyond its id, text, metadata and vector.

    An IndexNode's object, unless it is a node, is kept in this process for as long as `store` is.
    """
    if node is None or isinstance(node, dict):
        return node
    extra = {"python_class": type(node).__qualname__}
    target = getattr(node, "obj", None)
    if target is not None and not hasattr(target, "as_related_node_info"):
        node = node.model_copy(update={"obj": None})
        if store is not None:
            token = extra["live_object"] = uuid.uuid4().hex
            _live_objects[token] = target
            weakref.finalize(store, _live_objects.pop, token)
    fields: dict[str, Any] = node.model_dump(mode="json", exclude=set(_KEPT_IN_CHUNK))
    return fields | extra


def live_object(fields: Mapping[str, Any]) -> Any:
    """The object of a stored IndexNode, if this process has it."""
    return _live_objects.get(fields.get("live_object", ""))


def from_flat(
    id_: str, text: str | None, flat: Mapping[str, Any] | None, reserved: Container[str] = ()
) -> Chunk:
    """Read a store's row, which may be a node that LlamaIndex flattened into metadata.

    `reserved` names the store's own fields, which were written over metadata keys of those names.
    """
    if not flat or "_node_content" not in flat:
        return Chunk(id_, text or "", dict(flat or {}))
    content = json.loads(flat["_node_content"])
    original = content.get("metadata", {})
    kept = flat.keys() - _NODE_KEYS
    # The flat keys win: they are what the store filters on, and what other programs edit.
    # Their order is the node's, in which they were embedded.
    metadata = {key: flat[key] for key in original | dict(flat) if key in kept}
    for key, value in original.items():
        is_lost = key in OVERWRITTEN_KEYS or key in reserved
        if is_lost or (value is None and metadata.get(key, "") == ""):
            metadata[key] = value
    if text is None:
        text = content.get("text") or (content.get("text_resource") or {}).get("text")
    node = {key: value for key, value in content.items() if key not in _KEPT_IN_CHUNK}
    return Chunk(id_, text or "", metadata, {"class_name": flat.get("_node_type"), **node})
