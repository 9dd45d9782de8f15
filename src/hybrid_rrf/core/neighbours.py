"""Join chunks that stood side by side in their source."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeVar

from hybrid_rrf.core.chunks import ANNOTATION_KEYS, PARENT, SOURCE, Chunk, revised, to_chunk
from hybrid_rrf.core.identity import DEFAULT_PLACE_KEYS, PlaceKeys

T = TypeVar("T")
_Run = tuple[int, list[str], list[int]]  # its start, its text in pieces, and its members' positions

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
        for start, pieces, positions in _runs(sorted(members), chunks):
            best, *others = sorted(positions)
            if others:
                ids = [chunks[position].id for position in positions]
                merged[best] = _passage(items[best], start, "".join(pieces), ids, keys)
                for position in others:
                    del merged[position]
    return list(merged.values())


def _section(chunk: Chunk, keys: PlaceKeys) -> Any:
    """What tells apart the parts of a source whose offsets each start at 0, such as headings."""
    skipped = {*ANNOTATION_KEYS, *(key for names in keys.parts for key in names)}
    skipped.update(key for key in chunk.metadata if _OF_ONE_CHUNK.search(str(key)))
    texts = ((key, value) for key, value in chunk.metadata.items() if isinstance(value, str))
    labels = [(key, value) for key, value in texts if key not in skipped and value != chunk.id]
    return sorted(labels), keys.owner_of(chunk.fields), chunk.linked(PARENT) or chunk.linked(SOURCE)


def _runs(members: list[tuple[int, int]], chunks: list[Chunk]) -> list[_Run]:
    """Chunks that touch or overlap. `members` are their starts and positions, in order."""
    runs: list[_Run] = []
    last_start, last_text = 0, ""  # the chunk that reaches furthest: later ones can only overlap it
    for start, position in members:
        text, gap = chunks[position].text, start - last_start - len(last_text)
        widest = _GAP_AFTER_SENTENCE if last_text.endswith(tuple(".!?。")) else _GAP
        overlap = last_text[start - last_start : start - last_start + len(text)]
        # An overlap that reads differently means that the offsets are not of one text.
        if not runs or gap > widest or not text.startswith(overlap):
            runs.append((start, [], []))
            gap, overlap, last_start, last_text = 0, "", start, ""
        _, pieces, positions = runs[-1]
        positions.append(position)
        if len(text) > len(overlap):
            pieces += [" " if gap == 1 else "\n" * gap, text[len(overlap) :]]
            last_start, last_text = start, text
    return runs


def _passage(item: T, start: int, text: str, ids: list[str | None], keys: PlaceKeys) -> T:
    chunk = to_chunk(item)
    changes: dict[str, Any] = {key: start for key in keys.start if key in chunk.metadata}
    note = f"Joined from the adjacent chunks {ids}; the score is that of {chunk.id!r} alone."
    changes["rrf_notes"] = [*chunk.metadata.get("rrf_notes", ()), note]
    passage: T = revised(item, replace(chunk, text=text, metadata=chunk.metadata | changes))
    joined = to_chunk(passage)
    if isinstance(joined.node, dict):
        joined.node = joined.node | {"start_char_idx": start, "end_char_idx": start + len(text)}
    elif joined.node is not None:
        if getattr(joined.node, "start_char_idx", None) is not None:
            joined.node.start_char_idx, joined.node.end_char_idx = start, start + len(text)
        joined.node.excluded_llm_metadata_keys.append("rrf_notes")
        joined.node.excluded_embed_metadata_keys.append("rrf_notes")
    return passage
