"""Join chunks that stood side by side in their source."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeVar

from hybrid_rrf.core.chunks import ANNOTATION_KEYS, PARENT, SOURCE, Chunk, revised, to_chunk
from hybrid_rrf.core.identity import DEFAULT_PLACE_KEYS, PlaceKeys

T = TypeVar("T")

# Splitters strip the space between chunks, which is at most a blank line with Windows line ends.
# Within a sentence, so wide a gap could be a word.
_GAP_AFTER_SENTENCE, _GAP = 4, 2
_OF_ONE_CHUNK = re.compile(r"(?i)chunk|hash|^_?(uu)?id$")


def merge_adjacent(results: Iterable[T], keys: PlaceKeys = DEFAULT_PLACE_KEYS) -> list[T]:
    """Join results of one source, version and page whose text touches or overlaps.

    A joined passage takes the position, id and annotation of its best member, and its notes
    list the others. The results may be documents, nodes or hits; they are not changed.
    """
    items = list(results)
    chunks = [to_chunk(item) for item in items]
    pages: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for position, chunk in enumerate(chunks):
        source, version, page, start = keys.of(chunk.fields)
        if source is not None and isinstance(start, int) and start >= 0:
            pages[repr((source, version, page, _section(chunk, keys)))].append((start, position))

    merged = {position: revised(item, chunks[position]) for position, item in enumerate(items)}
    for members in pages.values():
        for run in _runs(sorted(members), chunks):
            best, *others = sorted(run.positions)
            if others:
                ids = [chunks[position].id for position in run.positions]
                merged[best] = _passage(items[best], run.start, "".join(run.pieces), ids, keys)
                for position in others:
                    del merged[position]
    return list(merged.values())


def _section(chunk: Chunk, keys: PlaceKeys) -> Any:
    """What tells apart the parts of a source whose offsets each start at 0, such as headings."""
    skipped = {*ANNOTATION_KEYS, *(key for names in keys.parts for key in names)}
    labels = [
        (key, value)
        for key, value in chunk.metadata.items()
        if isinstance(value, str)
        and value != chunk.id
        and key not in skipped
        and not _OF_ONE_CHUNK.search(str(key))
    ]
    return sorted(labels), keys.owner_of(chunk.fields), chunk.linked(PARENT) or chunk.linked(SOURCE)


class _Run:
    """Chunks that touch or overlap, added in the order of their starts."""

    def __init__(self, start: int, text: str, position: int) -> None:
        self.start, self.pieces, self.positions = start, [text], [position]
        self._last = start, text  # the chunk that reaches furthest: later ones can only overlap it

    def extend(self, start: int, text: str, position: int) -> bool:
        """Add a chunk if it continues the run, and say whether it did."""
        last_start, last_text = self._last
        gap = start - last_start - len(last_text)
        widest = _GAP_AFTER_SENTENCE if last_text.endswith(tuple(".!?。")) else _GAP
        overlap = last_text[start - last_start : start - last_start + len(text)]
        # An overlap that reads differently means that the offsets are not of one text.
        if gap > widest or not text.startswith(overlap):
            return False
        self.positions.append(position)
        if len(text) > len(overlap):
            self.pieces += [" " if gap == 1 else "\n" * gap, text[len(overlap) :]]
            self._last = start, text
        return True


def _runs(members: list[tuple[int, int]], chunks: list[Chunk]) -> list[_Run]:
    runs: list[_Run] = []
    for start, position in members:
        member = start, chunks[position].text, position
        if not (runs and runs[-1].extend(*member)):
            runs.append(_Run(*member))
    return runs


def _passage(item: T, start: int, text: str, ids: list[str | None], keys: PlaceKeys) -> T:
    chunk = to_chunk(item)
    metadata: dict[str, Any] = chunk.metadata | {
        key: start for key in keys.start if key in chunk.metadata
    }
    note = f"Joined from the adjacent chunks {ids}; the score is that of {chunk.id!r} alone."
    metadata["rrf_notes"] = [*metadata.get("rrf_notes", ()), note]
    passage: T = revised(item, replace(chunk, text=text, metadata=metadata))
    joined = to_chunk(passage)
    if isinstance(joined.node, dict):
        joined.node = joined.node | {"start_char_idx": start, "end_char_idx": start + len(text)}
    elif getattr(joined.node, "start_char_idx", None) is not None:
        joined.node.start_char_idx, joined.node.end_char_idx = start, start + len(text)
    if joined.node is not None and not isinstance(joined.node, dict):
        joined.node.excluded_llm_metadata_keys.append("rrf_notes")
        joined.node.excluded_embed_metadata_keys.append("rrf_notes")
    return passage
