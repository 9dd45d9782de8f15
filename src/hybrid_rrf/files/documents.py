"""A file as chunks: prose and code are split, and each row of a table is one chunk."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.files import formats
from hybrid_rrf.files.tables import TABLES, read_records

_MARKDOWN, _HTML = (".md", ".markdown", ".mdx"), (".html", ".htm", ".xhtml")
_CODE = (
    *(".c", ".h", ".cc", ".cpp", ".hpp", ".cs", ".go", ".rs", ".swift", ".dart", ".java", ".kt"),
    *(".scala", ".js", ".jsx", ".mjs", ".ts", ".tsx", ".vue", ".py", ".rb", ".php", ".pl", ".lua"),
    *(".r", ".jl", ".hs", ".ex", ".sh", ".ps1", ".sql", ".proto", ".tf", ".toml", ".yaml", ".yml"),
)
SUFFIXES = (".txt", ".rst", ".adoc", ".tex", ".pdf", ".docx", *_MARKDOWN, *_HTML, *_CODE, *TABLES)
# In characters. The largest chunk is about what the default model reads at once.
_FRAGMENT, _CHUNK_SIZE, _LONG_LINE, _LONG_BLOCK = 100, (300, 1000), 5_000, 200_000


def digest(content: str | bytes) -> str:
    """A short name for a path or for a file's content."""
    data = content.encode(errors="surrogatepass") if isinstance(content, str) else content
    return hashlib.sha256(data).hexdigest()[:12]


def read_chunks(path: Path, content: Any, source: str) -> list[Chunk]:
    """The chunks of a file's content. Each has its source and version, and prose its offsets."""
    suffix, place = path.suffix.lower(), {"source": source, "version": digest(content)}
    if suffix in TABLES:
        return read_records(path, content, place)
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
