"""What a search returns: annotated copies of the best chunks, and all that lay behind them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from hybrid_rrf.core.chunks import ANNOTATION_KEYS, Chunk, copy_metadata, to_chunk
from hybrid_rrf.core.fusion import Fused, Fusion
from hybrid_rrf.filters.tree import Filter
from hybrid_rrf.utils.rendering import render

NOTICE = "ranking, not verification"
EXPLANATION = (
    f"These passages are a {NOTICE}: a high rank does not show that a passage is true, "
    "current or an answer to the question."
)


@dataclass(slots=True)
class Hit(Chunk):
    """A result. Its metadata holds the annotation."""

    id: str
    score: float = 0.0
    rank: int = 0


def annotate(fused: Fused, chunk: Chunk, fusion: Fusion, rule: str, notes: Sequence[str]) -> Hit:
    """A copy of a chunk that says what it is, and how its score came about."""
    legs = {}
    for name, vote in fused.legs.items():
        listed = fusion.lists[name]
        score = listed.scores[vote["rank"] - 1] if listed.scores else None
        legs[name] = vote | {"score": score, "score_kind": listed.score_kind}
        legs[name] |= {"searched_in": listed.searched_in} if listed.searched_in else {}
    metadata = copy_metadata(chunk.metadata)
    metadata.pop("rrf_notes", None)
    metadata |= {"rrf_notice": NOTICE, "rrf_id": fused.id, "rrf_rank": fused.rank}
    metadata |= {"rrf_score": fused.score, "rrf_rule": rule, "rrf_legs": legs}
    if notes:
        metadata["rrf_notes"] = list(notes)
    return Hit(fused.id, chunk.text, metadata, chunk.node, None, fused.score, fused.rank)


@dataclass(eq=False, repr=False)
class SearchResult(list[Hit]):
    """The top k hits, best first. Later writes to a store do not change it."""

    query: str
    filter: Filter | None
    fusion: Fusion  # each leg's list and weight, and every candidate's id in fused order
    rule: str
    seconds: Mapping[str, float]  # each leg's time
    notes: list[str]  # what applies to the whole search, even if it found nothing
    unnamed: set[str]  # the ids that are only fingerprints, as no leg gave one
    _annotate_pool: Callable[[], list[Hit]]

    notice = NOTICE

    @cached_property
    def pool(self) -> list[Hit]:
        """Every candidate that any leg returned, in fused order."""
        return self._annotate_pool()

    @property
    def legs(self) -> dict[str, list[str]]:
        """Each leg's ids, best first."""
        return {name: list(listed.ids) for name, listed in self.fusion.lists.items()}

    @property
    def lexical(self) -> str | None:
        """Where `from_vector_store` searched the words: "store" or "memory"."""
        return next((r.searched_in for r in self.fusion.lists.values() if r.searched_in), None)

    def all_notes(self) -> list[str]:
        """The notes on the search and on any of its hits, each once."""
        on_hits = (note for hit in self for note in hit.metadata.get("rrf_notes", ()))
        return list(dict.fromkeys([*self.notes, *on_hits]))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"pool": self.pool, "_annotate_pool": list}

    def __repr__(self) -> str:
        where = f", lexical={self.lexical!r}" if self.lexical else ""
        return f"SearchResult({[hit.id for hit in self]}, {NOTICE!r}{where})"

    def _repr_html_(self) -> str:
        return render("search.html", result=self)


class AnnotatedMetadata(dict[str, Any]):
    """Metadata whose annotation does not count in `==`, so that one chunk is always one chunk."""

    def __eq__(self, other: object) -> bool:
        blank = dict.fromkeys(ANNOTATION_KEYS)
        return isinstance(other, dict) and {**self, **blank} == {**other, **blank}

    def __ne__(self, other: object) -> bool:
        return not self == other


def format_context(results: Iterable[Any]) -> str:
    """Write documents, nodes or hits as a model's context, with the notice and each chunk's id."""
    chunks = [to_chunk(result) for result in results]
    # Some rerankers drop a document's id, but they keep its metadata.
    passages = [f"[id: {c.id or c.metadata.get('rrf_id')}]\n{c.text}" for c in chunks]
    return "\n\n".join([EXPLANATION, *(passages or ["No passage was found."])])
