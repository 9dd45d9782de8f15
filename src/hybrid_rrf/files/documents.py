"""A file as chunks: prose is split, and each row of a table is one chunk."""

import re
from pathlib import Path
from typing import Any

from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.files.tables import DELIMITED, TABLES, FileError, column_name, read_rows, take

MARKDOWN, PLAIN = (".md", ".markdown", ".mdx"), (".txt", ".rst")
SUFFIXES = (*MARKDOWN, *PLAIN, *TABLES)
# In characters. The largest is about what the default model reads of a text.
_CHUNK_SIZE = (300, 1000)
_IDS, _TITLES, _TEXTS = ("id", "_id"), ("title",), ("text", "content", "page_content", "body")
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d+)?")  # not 007, which is a label


def read_chunks(path: Path, text: str, source: str, version: str) -> list[Chunk]:
    """The chunks of a file's text. Each has its source and version, and prose its offsets."""
    place = {"source": source, "version": version}
    if path.suffix.lower() in (*MARKDOWN, *PLAIN):
        from semantic_text_splitter import MarkdownSplitter, TextSplitter

        splitter = (MarkdownSplitter if path.suffix.lower() in MARKDOWN else TextSplitter)(
            _CHUNK_SIZE
        )
        return [
            Chunk(
                f"{source}#{number}",
                piece,
                place | {"start_index": start, "end_index": start + len(piece)},
            )
            for number, (start, piece) in enumerate(splitter.chunk_indices(text), 1)
        ]

    chunks: dict[str | None, Chunk] = {}
    for number, (line, row) in enumerate(read_rows(path, text, (*_IDS, *_TITLES, *_TEXTS)), 1):
        try:
            chunk = _record(row, path.suffix.lower() in DELIMITED)
        except ValueError as error:
            raise FileError(path, error, line) from None
        chunk.id, chunk.metadata = chunk.id or f"{source}#{number}", place | chunk.metadata
        if chunks.setdefault(chunk.id, chunk) != chunk:
            raise FileError(path, f"an earlier, different row has the id {chunk.id!r}.", line)
    return list(chunks.values())


def _record(row: dict[str, Any], from_csv: bool) -> Chunk:
    has_text = any(column_name(name) in _TEXTS for name in row)
    row = {name: value for name, value in row.items() if value is not None}
    id_, title, text = take(row, _IDS), take(row, _TITLES), take(row, _TEXTS)
    metadata = row.pop("metadata") if isinstance(row.get("metadata"), dict) else {}
    if text is None and from_csv:
        text = "" if has_text else "\n".join(f"{name}: {value}" for name, value in row.items())
    if not isinstance(text, str):
        raise ValueError(f"the record has no text. Put a string under one of {_TEXTS}.")
    if from_csv:
        row = {name: _number_or_text(name, value) for name, value in row.items()}
    if title:
        text, row["title"] = f"{title}\n{text}".strip(), title
    return Chunk(None if id_ is None else str(id_), text, row | metadata)


def _number_or_text(column: str, cell: str) -> Any:
    if "version" in column.casefold():  # 1.10 is not 1.1
        return cell
    match = _NUMBER.fullmatch(cell)
    return cell if not match else float(cell) if match[2] else int(cell)
