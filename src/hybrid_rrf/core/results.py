"""What a search returns: annotated copies of the best chunks, and all that lay behind them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, overload

from hybrid_rrf.core.annotation import NOTICE
from hybrid_rrf.core.ballot import Ballot
from hybrid_rrf.core.candidates import Candidates
from hybrid_rrf.core.chunks import Chunk, copy_metadata
from hybrid_rrf.core.errors import leg_failure
from hybrid_rrf.core.filters import Filter
from hybrid_rrf.core.fusion import best_first

_PAIRED = "Matched across legs by fingerprint, as their ids differ. assign_ids gives stable ones."
_TEXTS_DIFFER = "The legs hold different texts under this id; this is the longest. Re-index both."


@dataclass(slots=True)
class Hit(Chunk):
    """A result. Its metadata holds the annotation."""

    id: str
    score: float = 0.0
    rank: int = 0


class SearchResult(Sequence[Hit]):
    """The top k hits, best first.

    `pool` has every candidate in fused order, `legs` each leg's ids in its own order, `seconds`
    each leg's time, and `notes` what applies to the whole search, even if it found nothing.
    """

    notice = NOTICE

    def __init__(
        self,
        query: str,
        k: int,
        where: Filter | None,
        candidates: Candidates,
        ballot: Ballot,
        seconds: dict[str, float],
    ) -> None:
        self.query, self.filter, self.ballot, self.seconds = query, where, ballot, seconds
        self._paired, self.unnamed = candidates.paired, candidates.unnamed
        leg_notes = [
            f"{name}: {note}" for name, ranking in ballot.rankings.items() for note in ranking.notes
        ]
        self.notes = [*candidates.notes, *leg_notes, *ballot.notes]
        wanted = best_first(ballot.totals, k)
        self._hits = self._annotate(wanted)
        self.overtaken = len(self._hits) < len(wanted)  # by a write since the legs answered

    @cached_property
    def pool(self) -> list[Hit]:
        """Every candidate that any leg returned, in fused order."""
        return self._annotate(best_first(self.ballot.totals))

    @property
    def legs(self) -> dict[str, list[str]]:
        """Each leg's ids, best first."""
        return {name: list(ids) for name, ids in self.ballot.lists.items()}

    def all_notes(self) -> list[str]:
        """The notes on the search and on any of its hits, each once."""
        on_hits = (note for hit in self for note in hit.metadata.get("rrf_notes", ()))
        return list(dict.fromkeys([*self.notes, *on_hits]))

    @overload
    def __getitem__(self, index: int) -> Hit: ...
    @overload
    def __getitem__(self, index: slice) -> list[Hit]: ...
    def __getitem__(self, index: int | slice) -> Hit | list[Hit]:
        return self._hits[index]

    def __len__(self) -> int:
        return len(self._hits)

    def __iter__(self) -> Iterator[Hit]:
        return iter(self._hits)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SearchResult | list) and self._hits == list(other)

    def __repr__(self) -> str:
        return f"SearchResult({[hit.id for hit in self]}, {NOTICE!r})"

    def _repr_html_(self) -> str:
        from hybrid_rrf.core.rendering import render  # only notebooks pay for the import

        return render("search.html", result=self)

    def _annotate(self, ids: list[str]) -> list[Hit]:
        legs = self.ballot.explain(ids)
        hits, where, totals, rule = [], self.filter, self.ballot.totals, self.ballot.rule
        for rank, (id_, loaded) in enumerate(self._copies(legs).items(), 1):
            copies = [c for c in loaded if c and (where is None or where.matches(c.fields))]
            if len(copies) < len(loaded):
                continue
            chunk, notes = copies[0], self.notes.copy()
            if id_ in self._paired:
                notes.append(_PAIRED)
            for other in copies[1:]:
                if other.text != chunk.text and _TEXTS_DIFFER not in notes:
                    notes.append(_TEXTS_DIFFER)
                chunk = _fuller(chunk, other)
            metadata = copy_metadata(chunk.metadata)
            metadata.pop("rrf_notes", None)
            metadata["rrf_notice"], metadata["rrf_id"], metadata["rrf_rank"] = NOTICE, id_, rank
            metadata["rrf_score"], metadata["rrf_rule"] = totals[id_], rule
            metadata["rrf_legs"] = legs[id_]
            if notes:
                metadata["rrf_notes"] = notes
            hits.append(Hit(id_, chunk.text, metadata, chunk.node, None, totals[id_], rank))
        return hits

    def _copies(self, legs: dict[str, dict[str, Any]]) -> dict[str, list[Chunk | None]]:
        """Each id's chunk from each store that returned it, or None; one request a store."""
        copies: dict[str, list[Chunk | None]] = {id_: [] for id_ in legs}
        rankings = self.ballot.rankings
        by_store: dict[int, list[str]] = {}
        for name, ranking in rankings.items():
            by_store.setdefault(ranking.origin, []).append(name)
        for names in by_store.values():
            name, ranking = names[0], rankings[names[0]]
            ids = list({id_: None for one in names for id_ in legs if one in legs[id_]})
            try:
                if ranking.store is None:
                    chunks = ranking.load([legs[id_][name]["rank"] - 1 for id_ in ids])
                else:
                    chunks = ranking.store.fetch(ids)
            except Exception as error:
                raise leg_failure(dict.fromkeys(names, error)) from error
            for id_, chunk in zip(ids, chunks, strict=True):
                copies[id_].append(chunk)
        return copies


def _fuller(first: Chunk, second: Chunk) -> Chunk:
    """The copy to return, chosen so that the order of the legs cannot matter."""
    if first.text != second.text or first.metadata != second.metadata:
        first, second = sorted((first, second), key=_fullest_first)
    if first.node is None and second.node is not None:
        return Chunk(first.id, first.text, first.metadata, second.node)
    return first


def _fullest_first(chunk: Chunk) -> tuple[Any, ...]:
    entries = sorted(map(repr, chunk.metadata.items()))
    return -len(chunk.text), chunk.text, -len(entries), entries
