"""Keep an index equal to a folder or a file."""

import hashlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.files.documents import SUFFIXES, read_chunks
from hybrid_rrf.files.tables import FileError, read_text
from hybrid_rrf.index.hybrid_index import HybridIndex
from hybrid_rrf.index.records import checked
from hybrid_rrf.index.stores.database import is_index

# Which state of which file a chunk was read from. A record's source and version are its own.
FILE_KEY = "indexed_file"
_SKIPPED_FOLDERS = ("node_modules", "__pycache__", "site-packages")


def digest(text: str) -> str:
    """A short name for a path or for a file's content."""
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:12]


def is_beir(folder: Path) -> bool:
    """Whether a folder is a labelled set, whose queries and labels are not documents."""
    return (folder / "corpus.jsonl").is_file() and (folder / "queries.jsonl").is_file()


def sync(
    index: HybridIndex, root: Path, warn: Callable[[str], None], take_over: bool = False
) -> int:
    """Apply new, changed and removed files in one write. Returns how many files could be read."""
    owners = {chunk.id: chunk.metadata.get(FILE_KEY) for chunk in index}
    indexed, prefix = set(owners.values()) - {None}, f"{digest(str(root.resolve()))}/"
    if not take_over and any(not str(tag).startswith(prefix) for tag in indexed):
        raise ValueError(
            f"The index was built from another place than {root}, and those chunks would be "
            "removed. Choose a new index, or pass --replace if the files have moved."
        )
    present, changed = set(), dict[str, list[Chunk]]()
    for path, source in _files(root, warn):
        try:
            text = read_text(path)
            version = digest(text)
            tag = f"{prefix}{source}@{version}"
            if tag not in indexed:
                changed[tag] = _storable(path, read_chunks(path, text, source, version))
            present.add(tag)
        except FileError as error:
            warn(f"Skipped {error}")

    stale = indexed - present
    taken = {id_ for id_, tag in owners.items() if tag not in stale}
    for tag, chunks in changed.items():
        for chunk in chunks:
            if chunk.id in taken:  # two tables may both number their rows from 1
                chunk.id = f"{tag.removeprefix(prefix).rpartition('@')[0]}#{chunk.id}"
            chunk.metadata[FILE_KEY] = tag
        taken.update(chunk.id for chunk in chunks)
    if stale or any(changed.values()):
        new = [chunk for chunks in changed.values() for chunk in chunks]
        index.upsert(new, replace={FILE_KEY: {"$in": list(stale)}})
    return len(present)


def _storable(path: Path, chunks: list[Chunk]) -> list[Chunk]:
    """One bad record must not fail the write of all the other files."""
    try:
        return checked(chunks)
    except ValueError as error:
        raise FileError(path, error) from None


def _files(root: Path, warn: Callable[[str], None]) -> Iterator[tuple[Path, str]]:
    """Each readable kind of file, with its name relative to the root."""
    if is_beir(root):
        root /= "corpus.jsonl"
    if not root.is_dir():
        if root.suffix.lower() in SUFFIXES:
            yield root, root.name
        return
    for folder, subfolders, names in os.walk(root, onerror=lambda error: warn(f"Skipped {error}")):
        subfolders[:] = sorted(
            name
            for name in subfolders
            if not (
                name.startswith(".") or name in _SKIPPED_FOLDERS or is_index(Path(folder, name))
            )
        )
        for path in (Path(folder, name) for name in sorted(names) if not name.startswith(".")):
            # Reading a pipe or a device would never end; a broken link is reported on reading.
            if path.suffix.lower() in SUFFIXES and (path.is_file() or not path.exists()):
                yield path, path.relative_to(root).as_posix()
