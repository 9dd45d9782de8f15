"""A file as chunks: prose and code are split, and each row of a table is one chunk."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hybrid_rrf.core.chunks import Chunk, Metadata
from hybrid_rrf.files import formats
from hybrid_rrf.files.formats import FileError
from hybrid_rrf.files.tables import (
    DELIMITED,
    TABLES,
    column_name,
    decimal_marks,
    find_header,
    number_or_text,
    read_rows,
    take,
)

_MARKDOWN, _HTML = (".md", ".markdown", ".mdx"), (".html", ".htm", ".xhtml")
_CODE = (
    *(".c", ".h", ".cc", ".cpp", ".hpp", ".cs", ".go", ".rs", ".swift", ".dart", ".java", ".kt"),
    *(".scala", ".js", ".jsx", ".mjs", ".ts", ".tsx", ".vue", ".py", ".rb", ".php", ".pl", ".lua"),
    *(".r", ".jl", ".hs", ".ex", ".sh", ".ps1", ".sql", ".proto", ".tf", ".toml", ".yaml", ".yml"),
)
SUFFIXES = (".txt", ".rst", ".adoc", ".tex", ".pdf", ".docx", *_MARKDOWN, *_HTML, *_CODE, *TABLES)
# In characters. The largest chunk is about what the default model reads at once.
_FRAGMENT, _CHUNK_SIZE, _LONG_LINE, _LONG_BLOCK = 100, (300, 1000), 5_000, 200_000
_IDS, _TITLES, _TEXTS = ("id", "_id"), ("title",), ("text", "content", "page_content", "body")


def digest(content: str | bytes) -> str:
    """A short name for a path or for a file's content."""
    data = content.encode(errors="surrogatepass") if isinstance(content, str) else content
    return hashlib.sha256(data).hexdigest()[:12]


def read_chunks(path: Path, content: Any, source: str) -> list[Chunk]:
    """The chunks of a file's content. Each has its source and version, and prose its offsets."""
    suffix, place = path.suffix.lower(), {"source": source, "version": digest(content)}
    if suffix in TABLES:
        return _records(path, content, place)
    if suffix == ".pdf":
        pages = formats.pdf_pages(path, content)
    elif suffix in (*_HTML, ".docx"):
        pages = [formats.as_markdown(path, content)]
    else:
        pages = [content]

    chunks: list[Chunk] = []
    number = 0
    for page, text in enumerate(pages, 1):
        on_page = place | ({"page": page} if suffix == ".pdf" else {})
        is_fragment = False
        for start, end in _split(text, suffix):
            if is_fragment:  # a lone heading goes with the text below it
                start = chunks.pop().metadata["start_index"]
            number, is_fragment = number + 1, end - start < _FRAGMENT
            offsets = {"start_index": start, "end_index": end}
            chunks.append(Chunk(f"{source}#{number}", text[start:end], on_page | offsets))
    return chunks


def _split(text: str, suffix: str) -> Iterator[tuple[int, int]]:
    from semantic_text_splitter import MarkdownSplitter, TextSplitter

    has_headings = suffix in (*_MARKDOWN, *_HTML, ".docx")
    splitter = (MarkdownSplitter if has_headings else TextSplitter)(_CHUNK_SIZE)
    # The lines of a PDF end at the margin, so it is split at sentences instead.
    for offset, block in _blocks(text.replace("\n", " ") if suffix == ".pdf" else text):
        for start, piece in splitter.chunk_indices(block):
            yield offset + start, offset + start + len(piece)


def _blocks(text: str) -> Iterator[tuple[int, str]]:
    """Cut very long lines and texts beforehand, since the splitter takes quadratic time on them."""
    start = 0
    for end in range(_LONG_LINE, len(text), _LONG_LINE):
        window = text[end - _LONG_LINE : end]
        if "\n" not in window or end - start > _LONG_BLOCK:
            gap = next((gap for gap in ("\n\n", "\n", ". ", "。", " ") if gap in window), "")
            cut = end - _LONG_LINE + window.rfind(gap) + len(gap)
            yield start, text[start:cut]
            start = cut
    yield start, text[start:]


def _records(path: Path, text: str, place: Metadata) -> list[Chunk]:
    known, marks = (*_IDS, *_TITLES, *_TEXTS), set()
    rows, from_csv = list(read_rows(path, text, known)), path.suffix.lower() in DELIMITED
    if from_csv:
        marks = decimal_marks({cell for _, row in rows for cell in row.values() if cell})
        if find_header(text, known)[0] == ",":  # Excel then writes a decimal point
            marks.add(".")
    chunks: dict[str | None, Chunk] = {}
    for number, (line, row) in enumerate(rows, 1):
        try:
            chunk = _record(row, from_csv, marks)
        except ValueError as error:
            raise FileError(path, error, line) from None
        chunk.id, chunk.metadata = chunk.id or f"{place['source']}#{number}", place | chunk.metadata
        if chunks.setdefault(chunk.id, chunk) != chunk:
            raise FileError(path, f"an earlier, different row has the id {chunk.id!r}.", line)
    return list(chunks.values())


def _record(row: dict[str, Any], from_csv: bool, marks: set[str]) -> Chunk:
    has_text = any(column_name(name) in _TEXTS for name in row)
    row = {name: value for name, value in row.items() if value is not None}
    id_, title, text = take(row, _IDS), take(row, _TITLES), take(row, _TEXTS)
    metadata = row.pop("metadata") if isinstance(row.get("metadata"), dict) else {}
    if text is None and from_csv:
        text = "" if has_text else "\n".join(f"{name}: {value}" for name, value in row.items())
    if not isinstance(text, str):
        raise ValueError(f"the record has no text. Put a string under one of {_TEXTS}.")
    for name, cell in row.items():
        if from_csv and "version" not in name.casefold():  # version 1.10 is not 1.1
            row[name] = number_or_text(cell, marks)
    if title:
        text, row["title"] = f"{title}\n{text}".strip(), title
    return Chunk(None if id_ is None else str(id_), text, row | metadata)
