"""The analysed text on disk, so that no process need analyse it again. Safe to delete."""

import unicodedata
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hybrid_rrf.index.protocol import IndexSettings
from hybrid_rrf.lexical.analysis import signature
from hybrid_rrf.lexical.bm25 import Lexicon
from hybrid_rrf.lexical.postings import Postings, Segment, Vocabulary
from hybrid_rrf.utils.arrays import Array

FILE_NAME = "search-cache.npz"
_DRAFT_NAME = f"draft-{FILE_NAME}"


class Cache(NamedTuple):
    """The lexicon of the rows with these numbers, which rise."""

    numbers: Array
    lexicon: Lexicon


def save(folder: Path, settings: IndexSettings, cache: Cache) -> None:
    """Write the cache if the disk allows. The index is whole without it."""
    vocabulary, segments = cache.lexicon.postings
    arrays: dict[str, Any] = {
        "signature": _signature(settings),
        "numbers": cache.numbers,
        "lengths": cache.lexicon.lengths,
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


def load(folder: Path, settings: IndexSettings) -> Cache | None:
    """The cache, unless it is missing, damaged or from another analysis."""
    with suppress(Exception), (folder / FILE_NAME).open("rb") as file:
        arrays = np.load(file, allow_pickle=False)
        if arrays["signature"] != _signature(settings):
            return None
        terms = arrays["vocabulary"].tobytes().decode().split("\n")
        segments = tuple(
            Segment(*(arrays[f"{name}{number}"] for name in Segment._fields))
            for number in range(arrays["segments"])
        )
        postings = Postings(Vocabulary(terms), segments)
        return Cache(arrays["numbers"], Lexicon(postings, arrays["lengths"]))
    return None


def keep_only(folder: Path, settings: IndexSettings, living: Array) -> None:
    """Remove the words of every row whose number is not among the living."""
    (folder / _DRAFT_NAME).unlink(missing_ok=True)  # left by a crash
    cache = load(folder, settings)
    if cache and np.isin(cache.numbers, living).all():
        return
    (folder / FILE_NAME).unlink(missing_ok=True)
    if cache:
        kept = np.isin(cache.numbers, living)
        save(folder, settings, Cache(cache.numbers[kept], cache.lexicon.only(kept)))


def _signature(settings: IndexSettings) -> str:
    analysis = f"{signature()}/{unicodedata.unidata_version}/{settings.language}"
    return f"{analysis}/{settings.search_metadata}"
