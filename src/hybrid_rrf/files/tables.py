"""JSON Lines and CSV as people save them: rows with their line numbers, and rows as chunks."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from itertools import islice, zip_longest
from operator import itemgetter
from pathlib import Path
from statistics import median_low
from typing import Any

import regex

from hybrid_rrf.core.chunks import Chunk, Metadata
from hybrid_rrf.files.formats import FileError

JSON_LINES, DELIMITED = (".jsonl", ".ndjson"), (".csv", ".tsv")
TABLES = (*JSON_LINES, *DELIMITED)
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 30
_IDS, _TITLES, _TEXTS = ("id", "_id"), ("title",), ("text", "content", "page_content", "body")

Rows = Iterator[tuple[int, dict[str, Any]]]
# Numbers as spreadsheets write them, by decimal mark: 1,200.25, 9,50, $12, and (3.75) for a loss.
# No number starts with a zero or has over 15 digits: 007 is a label.
_NUMBERS = {
    mark: regex.compile(
        rf"""(?P<minus> [-−] | \( (?=.*\)$) )? (?:\p{{Sc}}\s?)? (?P<minus>-)?
        (?P<whole> 0 | [1-9]\d{{0,14}} | [1-9]\d{{0,2}} (?:{grouping}\d{{3}}){{1,2}} )
        (?: [{mark}] (?P<fraction> \d+ (?:E[+-]\d\d)? ) )? (?:\s?\p{{Sc}})?
        (?(minus) \)? | (?P<minus>-)? )""",
        regex.VERBOSE,
    )
    for mark, grouping in {".": "[,'’]", ",": r"(?:[.\xa0\u202f]|[ ](?=.*,))"}.items()
}


@lru_cache(1024)  # every row asks about the same few names, several times
def column_name(name: str) -> str:
    """A name as we compare it, whatever its case and spacing."""
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def take(row: dict[str, Any], names: Sequence[str]) -> Any:
    """Remove and return a row's value under the first of these names that holds one."""
    keys = {column_name(str(key)): key for key, value in row.items() if value is not None}
    return next((row.pop(keys[name]) for name in names if name in keys), None)


def read_rows(path: Path, text: str, expected: Collection[str]) -> Rows:
    """The rows of a JSON Lines or CSV file, with None for an empty cell.

    `expected` names columns that mark the header.
    """
    if path.suffix.lower() in JSON_LINES:
        return _json_rows(path, text)
    # A cell may hold a whole page. The limit is the whole process's, so it is put back at once.
    limit = csv.field_size_limit(max(len(text), csv.field_size_limit()))
    try:
        return iter(list(_csv_rows(path, text, expected)))
    finally:
        csv.field_size_limit(limit)


def _json_rows(path: Path, text: str) -> Rows:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                row = json.loads(line)
            except (ValueError, RecursionError) as error:
                problem = f"not JSON ({getattr(error, 'msg', 'nested too deeply')})"
                raise FileError(path, f"{problem}. Put one object on each line.", number) from None
            if not isinstance(row, dict):
                raise FileError(path, "not a JSON object. Put one object on each line.", number)
            yield number, row


def _csv_rows(path: Path, text: str, expected: Collection[str]) -> Rows:
    delimiter, (header_at, *rivals) = _find_header(text, expected)
    if rivals:
        raise FileError(
            path,
            f"row {header_at + 1} or row {rivals[0] + 1} could be the header. If it is the first, "
            "name its columns 'id' and 'text'. If it is the second, put an empty row above it.",
        )
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True, skipinitialspace=True)
    line = 0
    try:
        header = [name.strip() for name in next(islice(reader, header_at, None), [])]
        named = [column_name(name) for name in header if name]
        if len(set(named)) < len(named):
            raise FileError(path, "two columns have the same name. Rename one.", reader.line_num)
        line = reader.line_num
        for raw in reader:
            cells, start, line = [cell.strip() for cell in raw], line + 1, reader.line_num
            if any(cells[len(header) :]):
                problem = f"more cells than the header has. Quote cells that hold {delimiter!r}."
                raise FileError(path, problem, start)
            if any(cells) and cells not in (header, ["```"]):  # a fence ends a pasted table
                pairs = zip_longest(header, cells)
                yield start, {name: cell or None for name, cell in pairs if name}
    except csv.Error as error:
        raise FileError(path, f"{error}. Check the quotation marks.", line + 1) from None


def _find_header(text: str, expected: Collection[str]) -> tuple[str, list[int]]:
    """The separator with the most expected names, then the most regular rows; and the header."""
    found = []
    for delimiter in _DELIMITERS:
        reader = csv.reader(io.StringIO(text[:100_000]), delimiter=delimiter, skipinitialspace=True)
        rows = list(islice(reader, _HEADER_WITHIN)) or [[]]
        known = [len({column_name(cell) for cell in row}.intersection(expected)) for row in rows]
        widths = [max((n for n, c in enumerate(row, 1) if c.strip()), default=0) for row in rows]
        *_, at = headers = _header_rows(rows, known, widths)
        alike = sum(len(row) == len(rows[at]) for row in rows) if widths[at] > 1 else 0
        found.append(((known[at], alike, widths[at]), delimiter, headers))
    return max(found, key=itemgetter(0))[1:]


def _header_rows(rows: list[list[str]], known: list[int], widths: list[int]) -> list[int]:
    """The first row as wide as the table, for those above it are titles; or one of known names.

    Both, if nothing tells which is the header.
    """
    filled = [at for at, width in enumerate(widths) if width] or [0]
    usual = median_low(max(widths[at], min(len(rows[at]), 2)) for at in filled)
    first = next((at for at in filled if widths[at] >= usual), filled[0])
    named = known.index(max(known))
    if known[named] > 1:
        # Under two rows as wide as itself, "title,text" may be data, or they may be notes.
        in_table = widths[first:named][-2:] == [widths[named]] * 2
        return [first, named] if in_table else [named]
    # One cell that happens to read "title" or "content" does not make a row of data the header.
    is_title = usual == 1 or any(cell[:1].isdigit() for cell in rows[first])
    follows_title = is_title and named in filled[:2]
    convincing = named < first or widths[named] > widths[first] or follows_title
    return [named if known[named] and convincing else first]


def read_records(path: Path, text: str, place: Metadata) -> list[Chunk]:
    """Each row as one chunk, with `place` in its metadata."""
    known, marks = (*_IDS, *_TITLES, *_TEXTS), set()
    rows, from_csv = list(read_rows(path, text, known)), path.suffix.lower() in DELIMITED
    if from_csv:
        cells = {cell for _, row in rows for cell in row.values() if cell}
        marks = {mark for mark in _NUMBERS if any(_is_decimal_mark(mark, cell) for cell in cells)}
        if _find_header(text, known)[0] == ",":  # Excel then writes a decimal point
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
            row[name] = _number_or_text(cell, marks)
    if title:
        text, row["title"] = f"{title}\n{text}".strip(), title
    return Chunk(None if id_ is None else str(id_), text, row | metadata)


def _is_decimal_mark(mark: str, cell: str) -> bool:
    """Whether a cell can only mean the mark as a decimal mark, as in 9,50 but not in 1,200."""
    return mark in cell and [m for m, form in _NUMBERS.items() if form.fullmatch(cell)] == [mark]


def _number_or_text(cell: str, marks: set[str]) -> int | float | str:
    """A cell's number, if it has just one reading under the decimal marks in use."""
    readings = set[int | float]()
    for mark in marks or _NUMBERS:
        if match := _NUMBERS[mark].fullmatch(cell):
            whole = ("-" if match["minus"] else "") + regex.sub(r"\D", "", match["whole"])
            readings.add(float(f"{whole}.{match['fraction']}") if match["fraction"] else int(whole))
    return readings.pop() if len(readings) == 1 else cell
