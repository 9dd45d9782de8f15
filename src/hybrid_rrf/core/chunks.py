"""A chunk, and how to read one from a document, a node or a store's row."""

import copy
import json
import uuid
import weakref
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from hybrid_rrf.filters.tree import look_up

Metadata = dict[str, Any]

# LlamaIndex's stores file the id of a node's source document under each of these keys.
SOURCE_DOCUMENT_KEYS = ("ref_doc_id", "doc_id", "document_id")
SOURCE, PARENT = "1", "4"  # LlamaIndex's names for these links between nodes
# What a search adds to a hit's metadata. They say nothing about which chunk it is.
ANNOTATION_KEYS = (
    "rrf_notice",
    "rrf_id",
    "rrf_rank",
    "rrf_score",
    "rrf_rule",
    "rrf_legs",
    "rrf_notes",
)
_CONTAINERS = (list, dict, set)
_RECORD_KEYS = ("id", "text", "metadata", "vector", "embedding")
_NODE_KEYS = frozenset({"_node_content", "_node_type", *SOURCE_DOCUMENT_KEYS})
# Flattening a node writes over these keys, so a store's value for them may not be the user's.
OVERWRITTEN_KEYS = frozenset({*SOURCE_DOCUMENT_KEYS, "node_id", "start_char_idx"})
_KEPT_IN_CHUNK = frozenset({"id_", "text", "text_resource", "metadata", "embedding"})
# The retrievers and query engines that stored IndexNodes stand for. No file can hold those.
_live_objects: dict[str, Any] = {}


@dataclass(slots=True)
class Chunk:
    """A piece of text with its id and metadata."""

    id: str | None
    text: str
    metadata: Metadata = field(default_factory=dict)
    # The LlamaIndex node behind the chunk: the object itself, or its fields as a store keeps them.
    node: Any = field(default=None, repr=False, compare=False)
    vector: Any = field(default=None, repr=False, compare=False)

    @property
    def fields(self) -> Metadata:
        """What filters and identity read: the metadata, and the place that a node keeps apart."""
        if self.node is None:
            return self.metadata
        source, start = self.linked(SOURCE), _read(self.node, "start_char_idx")
        implied = dict.fromkeys(SOURCE_DOCUMENT_KEYS, source) if source else {}
        if start is not None:
            implied["start_char_idx"] = start
        return implied | self.metadata

    def linked(self, kind: str) -> Any:
        """The id of the node to which this chunk's node has a link of some kind, if any."""
        return _read((_read(self.node, "relationships") or {}).get(kind), "node_id")


def _read(part: Any, name: str, default: Any = None) -> Any:
    """A field of a node, or of a part of one, whether it is an object or was stored."""
    return part.get(name, default) if isinstance(part, dict) else getattr(part, name, default)


def copy_metadata(metadata: Metadata) -> Metadata:
    """A copy that shares no list or dict with the original."""
    shared = {key: value for key, value in metadata.items() if isinstance(value, _CONTAINERS)}
    return {**metadata, **copy.deepcopy(shared)} if shared else dict(metadata)


def to_chunk(item: Any) -> Chunk:
    """View a LangChain document, LlamaIndex node, hit, record or string as a chunk."""
    # Asking a pydantic model for an attribute that it lacks is slow, so the usual node skips that.
    node = item.node if type(item).__name__ == "NodeWithScore" else None
    if node is None and hasattr(item, "page_content"):
        return Chunk(item.id or None, item.page_content, item.metadata)
    if node is not None or hasattr(item, "node_id"):
        node = node or getattr(item, "node", item)
        return Chunk(node.id_, node.get_content(), node.metadata, node, node.embedding)
    if isinstance(item, Chunk):
        return item
    if isinstance(item, str):
        return Chunk(None, item)
    if isinstance(item, (dict, Mapping)):  # dict is much quicker to test for
        return _from_record(item)
    raise TypeError(
        f"A {type(item).__name__} is not a chunk. Pass LangChain documents, LlamaIndex nodes, "
        'strings, or records such as {"id": "a", "text": "...", "metadata": {}}.'
    )


def _from_record(record: Mapping[str, Any]) -> Chunk:
    if "text" not in record or record.keys() - _RECORD_KEYS:
        raise ValueError(
            f"A record has the keys {list(record)}. It needs 'text', and may have 'id', "
            "'metadata' and 'vector'. Put anything else inside 'metadata'."
        )
    id_ = None if record.get("id") in (None, "") else str(record["id"])
    vector = record.get("vector", record.get("embedding"))
    return Chunk(id_, record["text"], record.get("metadata") or {}, vector=vector)


def revised(item: Any, chunk: Chunk) -> Any:
    """A copy of `item`, of its own type, with the id, text and metadata of `chunk`."""
    metadata = copy_metadata(chunk.metadata)
    if isinstance(item, Chunk):
        clone = copy.copy(item)
        clone.id, clone.text, clone.metadata = chunk.id, chunk.text, metadata
        return clone
    if isinstance(item, str | Mapping):
        record = {} if isinstance(item, str) else item
        return {**record, "id": chunk.id, "text": chunk.text, "metadata": metadata}
    if hasattr(item, "page_content"):
        changes = {"id": chunk.id, "page_content": chunk.text, "metadata": metadata}
        return item.model_copy(update=changes)
    if hasattr(item, "node"):
        return item.model_copy(update={"node": revised(item.node, chunk)})
    return revised_node(item, chunk.id, chunk.text, metadata)


def revised_node(original: Any, id_: str | None, text: str, metadata: Metadata) -> Any:
    """A copy of a LlamaIndex node that keeps its class and relationships."""
    node = original.model_copy(
        update={
            "id_": id_,
            "metadata": metadata,
            "relationships": copy.deepcopy(original.relationships),
            "excluded_llm_metadata_keys": list(original.excluded_llm_metadata_keys),
            "excluded_embed_metadata_keys": list(original.excluded_embed_metadata_keys),
        }
    )
    if node.get_content() != text:
        node.set_content(text)
        node.embedding = None
        if getattr(node, "start_char_idx", None) is not None:
            node.end_char_idx = node.start_char_idx + len(text)
    return node


def searched_text(chunk: Chunk, search_metadata: Sequence[str]) -> str:
    """A stored chunk's text, after the values of these keys and what LlamaIndex would embed."""
    if chunk.node is None and not search_metadata:
        return chunk.text
    text, shown = chunk.text, {}
    if (node := chunk.node) is not None:
        hidden = _read(node, "excluded_embed_metadata_keys", ())
        shown = {key: value for key, value in chunk.metadata.items() if key not in hidden}
        with suppress(LookupError, ValueError):  # one bad template must not close a whole index
            text = _as_llama_index_embeds(node, shown, text)
    values = (look_up(chunk.metadata, key) for key in search_metadata if key not in shown)
    lists = (v if isinstance(v, list) else [v] for v in values if v not in (None, "", []))
    lines = [", ".join(map(str, members)) for members in lists]
    return repaired("\n".join([*lines, text]))


def is_blank(chunk: Chunk, search_metadata: Sequence[str] = ()) -> bool:
    """Whether a chunk gives a model nothing to read: no text, searched metadata or image."""
    has_content = chunk.text.strip() or hasattr(chunk.node, "resolve_image")
    return not (has_content or searched_text(chunk, search_metadata).strip())


def _as_llama_index_embeds(node: Any, metadata: dict[str, Any], text: str) -> str:
    """Fill in the node's own templates. An index can be read without LlamaIndex installed."""
    line = _read(node, "metadata_template", "{key}: {value}")
    lines = [line.format(key=key, value=str(value)) for key, value in metadata.items()]
    header = _read(node, "metadata_separator", "\n").join(lines).strip()
    template: str = _read(node, "text_template", "{metadata_str}\n\n{content}")
    return template.format(content=text, metadata_str=header).strip() if header else text


def repaired(text: str) -> str:
    """The text with split pairs joined, and U+FFFD in place of each half that stands alone."""
    if text.isascii():
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def encodable(value: Any) -> Any:
    """A name, or metadata, with each surrogate spelled out, so that two names never become one."""
    if isinstance(value, str):
        return value if value.isascii() else value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {encodable(key): encodable(item) for key, item in value.items()}
    return list(map(encodable, value)) if isinstance(value, list) else value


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
