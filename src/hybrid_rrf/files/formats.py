"""The text of a file: plain text in any usual encoding, PDF, HTML and Word."""

import io
import json
import locale
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

MAX_FILE_BYTES = 1_000_000_000
_LONG_LIST = 500
_NOT_CONTENT = "nav, [role=navigation], a.headerlink, noscript, svg, template"
_MARKDOWN: dict[str, Any] = {
    "heading_style": "atx",
    "strip": ["a", "b", "em", "i", "img", "strong"],  # their marks would split a partly bold word
    "escape_asterisks": False,
    "escape_underscores": False,
    "table_infer_header": True,
}


class FileError(ValueError):
    """A file that cannot be read, named with the line where that is known."""

    def __init__(self, path: Path, problem: object, line: int | None = None) -> None:
        super().__init__(f"{path}{'' if line is None else f', line {line}'}: {problem}")


def read_file(path: Path) -> tuple[Any, str | None]:
    """The bytes of a PDF or Word file, or else text with plain newlines and its encoding."""
    from bs4.dammit import EncodingDetector, UnicodeDammit  # searching an index needs no parser

    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise FileError(path, f"it is over {MAX_FILE_BYTES:,} bytes. Split it.")
        data = path.read_bytes()
    except OSError as error:
        raise FileError(path, f"{error.strerror}.") from None
    if path.suffix.lower() in (".pdf", ".docx"):
        return data, None
    # Excel saves in the computer's own code page, which is Windows-1252 in most of the West.
    declared = EncodingDetector.find_declared_encoding(data, is_html=True) or locale.getencoding()
    decoded = UnicodeDammit(data, user_encodings=[json.detect_encoding(data), declared, "cp1252"])
    text = (decoded.unicode_markup or "").replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        raise FileError(path, "it holds binary data, not text.")
    return text, decoded.original_encoding


def pdf_pages(path: Path, data: bytes) -> list[str]:
    import pypdfium2

    with _parsing(path), pypdfium2.PdfDocument(data) as document:
        pages = (page.get_textpage().get_text_range() for page in document)
        # PDFium writes U+FFFE for a hyphen that ends a line.
        return [text.replace("\r\n", "\n").replace("\ufffe", "-\n") for text in pages]


def as_markdown(path: Path, content: str | bytes) -> str:
    """HTML, or the bytes of a Word file. Markdown keeps the headings, where chunks should start."""
    import mammoth
    from bs4 import BeautifulSoup
    from markdownify import MarkdownConverter

    with _parsing(path):
        if isinstance(content, bytes):
            content = mammoth.convert_to_html(io.BytesIO(content), convert_image=lambda _: []).value
        # Python's own parser would nest paragraphs whose end tags are left out, as HTML allows.
        page = BeautifulSoup(f"<html>{content!s}", "html5lib")
        for tag in page.select(_NOT_CONTENT):
            tag.extract()
        for numbered in page.find_all("ol"):
            if len(numbered) > _LONG_LIST:  # the converter takes quadratic time to number it
                numbered.name = "ul"
        if page.title:
            page.title.name = "p"
        return re.sub(r"\n\s*\n", "\n\n", MarkdownConverter(**_MARKDOWN).convert_soup(page))


@contextmanager
def _parsing(path: Path) -> Iterator[None]:
    """A parser can raise any error on a damaged file, and that must not stop the other files."""
    try:
        yield
    except Exception as error:
        problem = f"{error!s:.200} (is it damaged, or locked by a password?)."
        raise FileError(path, problem) from None
