"""The analysed text on disk, so that no process need analyse it again. Safe to delete."""

import unicodedata
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from hybrid_rrf.index.protocol import IndexSettings
from hybrid_rrf.lexical.analysis import signature
from hybrid_rrf.lexical.bm25 import Lexicon
from hybrid_rrf.lexical.postings import Postings, Segment, Vocabulary
from hybrid_rrf.utils.arrays import Array

FILE_NAME = "search-cache.npz"
_DRAFT_NAME = f"draft-{FILE_NAME}"


def save(folder: Path, settings: IndexSettings, numbers: Array, lexicon: Lexicon) -> None:
    """Keep the lexicon of the rows with these numbers, which rise, if the disk allows."""
    vocabulary, segments = lexicon.postings
    arrays: dict[str, Any] = {
        "signature": _signature(settings),
        "numbers": numbers,
        "lengths": lexicon.lengths,
        "vocabulary": np.frombuffer("\n".join(vocabulary).encode(), np.uint8),
        "segments": len(segments),
    }
    for number, segment in enumerate(segments):
        arrays |= {f"{name}{number}": array for name, array in segment._asdict().items()}
    # Two processes may garble the draft between them; the zip's checksums then reject it.
    draft = folder / _DRAFT_NAME
    with suppress(OSError):
        try:
            np.savez(draft, **arrays)
            draft.replace(folder / FILE_NAME)
        finally:
            draft.unlink(missing_ok=True)


def load(folder: Path, settings: IndexSettings) -> tuple[Array, Lexicon]:
    """What was saved, or no rows if that is missing, damaged or from another analysis."""
    with suppress(Exception), (folder / FILE_NAME).open("rb") as file:
        arrays = np.load(file, allow_pickle=False)
        if arrays["signature"] == _signature(settings):
            vocabulary = Vocabulary(arrays["vocabulary"].tobytes().decode().split("\n"))
            segments = tuple(
                Segment(*(arrays[f"{name}{number}"] for name in Segment._fields))
                for number in range(arrays["segments"])
            )
            return arrays["numbers"], Lexicon(Postings(vocabulary, segments), arrays["lengths"])
    return np.zeros(0, np.int64), Lexicon.empty()


def keep_only(folder: Path, settings: IndexSettings, living: Array) -> None:
    """Remove the words of every row whose number is not among the living."""
    (folder / _DRAFT_NAME).unlink(missing_ok=True)  # left by a crash
    numbers, lexicon = load(folder, settings)
    kept = np.isin(numbers, living)
    if not (kept.any() and kept.all()):  # one that cannot be read may hold such words too
        (folder / FILE_NAME).unlink(missing_ok=True)
        if kept.any():
            save(folder, settings, numbers[kept], lexicon.only(kept))


def _signature(settings: IndexSettings) -> str:
    analysis = f"{signature()}/{unicodedata.unidata_version}/{settings.language}"
    return f"{analysis}/{settings.search_metadata}"
