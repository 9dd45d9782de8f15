"""Keep an index equal to a folder or a file."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.files.documents import SUFFIXES, digest, read_chunks
from hybrid_rrf.files.formats import FileError, read_file
from hybrid_rrf.files.tables import TABLES
from hybrid_rrf.index.hybrid_index import HybridIndex
from hybrid_rrf.index.records import checked
from hybrid_rrf.index.stores.folder.database import is_index

# Under this key each chunk has a tag, FOLDER/SOURCE@VERSION, for the file that it was read from.
# Its `source` and `version` would not do, because a record may bring its own.
FILE_KEY = "indexed_file"
_READER_VERSION = 2  # raise it when the same file would give other chunks, so that it is read again
_SKIPPED_FOLDERS = ("node_modules", "__pycache__", "site-packages")
_HIDDEN = (".", "~$")  # Word keeps a lock file, ~$name.docx, beside an open document

Warn = Callable[[str], None]


def is_beir(folder: Path) -> bool:
    """Whether a folder is a labelled set, whose queries and labels are not documents."""
    return (folder / "corpus.jsonl").is_file() and (folder / "queries.jsonl").is_file()


def source_in(tag: str) -> str:
    """The file's path within its folder."""
    return tag.partition("/")[2].rpartition("@")[0]


def sync(
    index: HybridIndex,
    root: Path,
    warn: Warn,
    take_over: bool = False,
    without: Collection[Path] = (),
) -> tuple[int, int]:
    """Apply new, changed and removed files in one write. An unreadable file keeps its chunks.

    Returns how many files could be read, and how many could not.
    """
    tags = {chunk.id: chunk.metadata.get(FILE_KEY) for chunk in index}
    indexed, prefix = {str(tag) for tag in tags.values() if tag}, f"{digest(str(root.resolve()))}/"
    if not take_over and not all(tag.startswith(prefix) for tag in indexed):
        raise ValueError(
            f"The index was built from another place than {root}, and those chunks would be "
            "removed. Choose a new index, or pass --replace if the files have moved."
        )
    paths, changed, unreadable, unseen = {}, {}, set(), list[Path]()
    for path, source in _files(root, without, warn, unseen):
        try:
            content, encoding = read_file(path)
            tag = f"{prefix}{source}@{digest(content)}-{_READER_VERSION}"
            if tag not in indexed:
                changed[tag] = _storable_chunks(path, content, source)
                if not changed[tag] and isinstance(content, bytes):
                    warn(f"{path} has no text. If it is a scan, run OCR on it first.")
                if encoding and not encoding.startswith("utf"):
                    warn(f"Read {path} as {encoding}. If its letters look wrong, save it as UTF-8.")
            paths[tag] = path
        except FileError as error:
            unreadable.add(f"{prefix}{source}")
            warn(f"Could not read {error} The index keeps any chunks that it had.")
    if not (paths or indexed):
        raise ValueError(f"{root} is not an index, and has no readable file: {' '.join(SUFFIXES)}")

    stale = {tag for tag in indexed - paths.keys() if tag.rpartition("@")[0] not in unreadable}
    stale -= {tag for tag in stale if any(map((root / source_in(tag)).is_relative_to, unseen))}
    if stale and stale == indexed and not (any(changed.values()) or take_over):
        raise ValueError(
            f"{root} has no text to index, as when a drive is not mounted, so the index was left "
            "as it is. To empty the index, pass --replace."
        )
    if stale or any(changed.values()):
        # Tables can share ids, so if one changed, all are read again: the first keeps an id.
        if any(map(_is_table, stale | changed.keys())):
            for tag in filter(_is_table, paths.keys() & indexed):
                content, _ = read_file(paths[tag])
                changed[tag] = _storable_chunks(paths[tag], content, source_in(tag))
        replaced, in_order = stale | changed.keys(), {tag: changed.get(tag, []) for tag in paths}
        taken = {id_ for id_, tag in tags.items() if tag not in replaced}
        index.upsert(_tagged(in_order, taken, warn), replace={FILE_KEY: {"$in": list(replaced)}})
    return len(paths), len(unreadable)


def _storable_chunks(path: Path, content: str | bytes, source: str) -> list[Chunk]:
    chunks = read_chunks(path, content, source)
    try:
        return checked(chunks)  # one bad record must not fail the write of all the other files
    except ValueError as error:
        raise FileError(path, error) from None


def _is_table(tag: str) -> bool:
    return source_in(tag).lower().endswith(TABLES)


def _tagged(files: dict[str, list[Chunk]], taken: set[str | None], warn: Warn) -> Iterator[Chunk]:
    for tag, chunks in files.items():
        source = source_in(tag)
        if not taken.isdisjoint(chunk.id for chunk in chunks):
            warn(f"{source} repeats ids of other chunks. Those become {source}#ID.")
        for chunk in chunks:
            chunk.id = f"{source}#{chunk.id}" if chunk.id in taken else chunk.id
            chunk.metadata[FILE_KEY] = tag
            taken.add(chunk.id)
            yield chunk


def _files(
    root: Path, without: Collection[Path], warn: Warn, unseen: list[Path]
) -> Iterator[tuple[Path, str]]:
    """Each file that we read, with its name in the root. Folders that fail go into `unseen`."""

    def skip(error: OSError) -> None:
        unseen.append(Path(error.filename))
        warn(f"Skipped {error}. The index keeps any chunks that it had.")

    root = root / "corpus.jsonl" if is_beir(root) else root
    ignored, left_out = set(map(os.path.realpath, without)), Counter[str]()
    for path in _walk(root, skip) if root.is_dir() else [root]:
        if os.path.realpath(path) in ignored:
            continue
        if not os.path.isfile(path):  # reading a pipe or a device would never end
            warn(f"Left out {path}: it is a broken link, or not an ordinary file.")
        elif path.suffix.lower() not in SUFFIXES or path.name.endswith(".min.js"):
            left_out[path.suffix.lower() or "without a suffix"] += 1
        else:
            yield path, path.name if path == root else path.relative_to(root).as_posix()
    if left_out:
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in left_out.most_common())
        total = left_out.total()
        warn(f"Left out files of kinds that are not read, {total:,} in all: {kinds:.300}")


def _walk(root: Path, skip: Callable[[OSError], None]) -> Iterator[Path]:
    for folder, subfolders, names in os.walk(root, onerror=skip):
        subfolders[:] = sorted(n for n in subfolders if n[0] != "." and n not in _SKIPPED_FOLDERS)
        if not is_index(Path(folder)):
            yield from (Path(folder, n) for n in sorted(names) if not n.startswith(_HIDDEN))
