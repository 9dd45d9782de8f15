"""The search structures on disk, so that opening need not rebuild them. Safe to delete."""

from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hybrid_rrf.core.arrays import Array
from hybrid_rrf.index.snapshot import Snapshot
from hybrid_rrf.index.vectors import Codes
from hybrid_rrf.lexical.analysis import signature
from hybrid_rrf.lexical.bm25 import Lexicon
from hybrid_rrf.lexical.postings import Postings, Segment, Vocabulary

FILE_NAME = "search-cache.npz"


class Cache(NamedTuple):
    """Structures for the rows with these numbers, in this order."""

    numbers: Array
    lexicon: Lexicon
    codes: Codes | None


def save(folder: Path, snapshot: Snapshot) -> None:
    """Write the cache if the disk allows. The index is whole without it."""
    vocabulary, segments = snapshot.lexicon.postings
    arrays: dict[str, Any] = {
        "signature": _signature(snapshot.settings.language),
        "numbers": np.array(snapshot.table.numbers[: len(snapshot.alive)], np.int64),
        "lengths": snapshot.lexicon.lengths,
        "vocabulary": np.frombuffer("\n".join(vocabulary).encode(), np.uint8),
        "segments": len(segments),
    }
    for number, segment in enumerate(segments):
        arrays |= {f"{name}{number}": array for name, array in segment._asdict().items()}
    if codes := snapshot.vectors.codes:
        import faiss

        arrays |= codes._asdict() | {"index": faiss.serialize_index(codes.index)}
    # Two processes may garble the draft between them; the zip's checksums then reject it.
    draft = folder / f"draft-{FILE_NAME}"
    with suppress(OSError):
        try:
            np.savez(draft, **arrays)
            draft.replace(folder / FILE_NAME)
        finally:
            draft.unlink(missing_ok=True)


def load(folder: Path, language: str) -> Cache | None:
    """The cache, unless it is missing, damaged or from another analysis."""
    with suppress(Exception), (folder / FILE_NAME).open("rb") as file:
        arrays = np.load(file, allow_pickle=False)
        if arrays["signature"] != _signature(language):
            return None
        terms = arrays["vocabulary"].tobytes().decode().split("\n")
        segments = tuple(
            Segment(*(arrays[f"{name}{number}"] for name in Segment._fields))
            for number in range(arrays["segments"])
        )
        postings = Postings(Vocabulary(zip(terms, range(len(terms)), strict=True)), segments)
        codes = None
        if "index" in arrays:
            import faiss

            index = faiss.deserialize_index(arrays["index"])
            codes = Codes(index, arrays["mean"], int(arrays["trained_on"]))
        return Cache(arrays["numbers"], Lexicon(postings, arrays["lengths"]), codes)
    return None


def _signature(language: str) -> str:
    return f"{signature()}/{language}"
