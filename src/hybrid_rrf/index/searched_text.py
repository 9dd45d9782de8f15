"""The text by which a chunk is found, in both legs. A result still has the text as it was given."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from hybrid_rrf.core.chunks import Chunk, repaired
from hybrid_rrf.core.nodes import node_fields
from hybrid_rrf.filters.tree import look_up


def searched_text(chunk: Chunk, search_metadata: Sequence[str]) -> str:
    """A stored chunk's text, after the values of these keys and what LlamaIndex would embed."""
    if chunk.node is None and not search_metadata:
        return chunk.text
    text, shown = chunk.text, {}
    if (node := node_fields(chunk.node)) is not None:
        hidden = node.get("excluded_embed_metadata_keys", ())
        shown = {key: value for key, value in chunk.metadata.items() if key not in hidden}
        with suppress(LookupError, ValueError):  # one bad template must not close a whole index
            text = _as_llama_index_embeds(node, shown, text)
    values = (look_up(chunk.metadata, key) for key in search_metadata if key not in shown)
    lines = [
        ", ".join(map(str, value)) if isinstance(value, list) else str(value)
        for value in values
        if value not in (None, "", [])
    ]
    return repaired("\n".join([*lines, text]))


def _as_llama_index_embeds(node: dict[str, Any], metadata: dict[str, Any], text: str) -> str:
    """Fill in the node's own templates. An index can be read without LlamaIndex installed."""
    line = node.get("metadata_template", "{key}: {value}")
    lines = [line.format(key=key, value=str(value)) for key, value in metadata.items()]
    header = node.get("metadata_separator", "\n").join(lines).strip()
    template: str = node.get("text_template", "{metadata_str}\n\n{content}")
    return template.format(content=text, metadata_str=header).strip() if header else text
