"""The keys that say what a result is, and how its score came about."""

from collections.abc import Iterable
from typing import Any

from hybrid_rrf.core.chunks import to_chunk

NOTICE = "ranking, not verification"
ANNOTATION_KEYS = (
    "rrf_notice",
    "rrf_id",
    "rrf_rank",
    "rrf_score",
    "rrf_rule",
    "rrf_legs",
    "rrf_notes",
)
EXPLANATION = (
    f"These passages are a {NOTICE}: a high rank does not show that a passage is true, "
    "current or an answer to the question."
)


class AnnotatedMetadata(dict[str, Any]):
    """Metadata whose annotation does not count in `==`, so that one chunk is always one chunk."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, dict) and _unannotated(self) == _unannotated(other)

    def __ne__(self, other: object) -> bool:
        return not self == other


def _unannotated(metadata: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in metadata.items() if key not in ANNOTATION_KEYS}


def format_context(results: Iterable[Any]) -> str:
    """Write documents, nodes or hits as a model's context, with the notice and each chunk's id."""
    chunks = [to_chunk(result) for result in results]
    # Some rerankers drop a document's id, but they keep its metadata.
    passages = [f"[id: {c.id or c.metadata.get('rrf_id')}]\n{c.text}" for c in chunks]
    return "\n\n".join([EXPLANATION, *(passages or ["No passage was found."])])
