"""Keep an index equal to a folder or a file."""

import hashlib
import os
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path

from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.files.documents import SUFFIXES, read_chunks
from hybrid_rrf.files.tables import TABLES, FileError, read_text
from hybrid_rrf.index.embedded.database import is_index
from hybrid_rrf.index.hybrid_index import HybridIndex
from hybrid_rrf.index.records import checked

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
    index: HybridIndex,
    root: Path,
    warn: Callable[[str], None],
    take_over: bool = False,
    without: Path | None = None,
) -> int:
    """Apply new, changed and removed files in one write. Returns how many files could be read."""
    owners = {chunk.id: chunk.metadata.get(FILE_KEY) for chunk in index}
    indexed, prefix = set(owners.values()) - {None}, f"{digest(str(root.resolve()))}/"
    if not take_over and any(not str(tag).startswith(prefix) for tag in indexed):
        raise ValueError(
            f"The index was built from another place than {root}, and those chunks would be "
            "removed. Choose a new index, or pass --replace if the files have moved."
        )
    files: dict[str, _File] = {}
    for path, source in _files(root, warn):
        try:
            if without is None or path.resolve() != without.resolve():
                file = _File(path, source, read_text(path))
                tag = f"{prefix}{source}@{file.version}"
                if tag not in indexed:
                    _ = file.chunks  # a file that cannot be parsed fails here, and is skipped
                files[tag] = file
        except FileError as error:
            had_chunks = any(str(tag).startswith(f"{prefix}{source}@") for tag in indexed)
            loss = " Its chunks leave the index until it is mended." if had_chunks else ""
            warn(f"Skipped {error}{loss}")
    if not files:  # perhaps a drive that is not mounted
        raise ValueError(
            f"{root} is not an index, and has no readable file ({', '.join(SUFFIXES)})."
        )

    stale = indexed - files.keys()
    if stale or any(file.chunks for tag, file in files.items() if tag not in indexed):
        # Tables can share ids, so if one changed, all are read again: the first keeps an id.
        again = any(map(_is_table, indexed ^ files.keys()))
        read = {
            tag: f for tag, f in files.items() if tag not in indexed or (again and _is_table(tag))
        }
        replaced = stale | read.keys()
        taken = {id_ for id_, tag in owners.items() if tag not in replaced}
        index.upsert(_tagged(read, taken, warn), replace={FILE_KEY: {"$in": list(replaced)}})
    return len(files)


class _File:
    def __init__(self, path: Path, source: str, text: str) -> None:
        self.path, self.source, self._text, self.version = path, source, text, digest(text)

    @cached_property
    def chunks(self) -> list[Chunk]:
        chunks = read_chunks(self.path, self._text, self.source, self.version)
        try:
            return checked(chunks)  # one bad record must not fail the write of all the other files
        except ValueError as error:
            raise FileError(self.path, error) from None


def _is_table(tag: object) -> bool:
    return str(tag).rpartition("@")[0].lower().endswith(TABLES)


def _tagged(
    files: dict[str, _File], taken: set[str | None], warn: Callable[[str], None]
) -> Iterator[Chunk]:
    for tag, file in files.items():
        if not taken.isdisjoint(chunk.id for chunk in file.chunks):
            warn(f"{file.path} repeats ids of other chunks. Those become {file.source}#ID.")
        for chunk in file.chunks:
            chunk.id = f"{file.source}#{chunk.id}" if chunk.id in taken else chunk.id
            chunk.metadata[FILE_KEY] = tag
            taken.add(chunk.id)
            yield chunk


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
