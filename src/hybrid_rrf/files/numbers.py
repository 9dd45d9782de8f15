"""Numbers as spreadsheets write them, such as 1,200.25, 9,50, $12 and (3.75) for a loss."""

from collections.abc import Collection

import regex

# By decimal mark. No number starts with a zero or has over 15 digits: 007 is a label.
_PATTERNS = {
    mark: regex.compile(
        rf"""(?P<minus> [-−] | \( (?=.*\)$) )? (?:\p{{Sc}}\s?)? (?P<minus>-)?
        (?P<whole> 0 | [1-9]\d{{0,14}} | [1-9]\d{{0,2}} (?:{grouping}\d{{3}}){{1,2}} )
        (?: [{mark}] (?P<fraction> \d+ (?:E[+-]\d\d)? ) )? (?:\s?\p{{Sc}})?
        (?(minus) \)? | (?P<minus>-)? )""",
        regex.VERBOSE,
    )
    for mark, grouping in {".": "[,'’]", ",": r"(?:[.\xa0\u202f]|[ ](?=.*,))"}.items()
}


def decimal_marks(cells: Collection[str]) -> set[str]:
    """The marks that some cell can only mean as a decimal mark, as in 9,50 but not in 1,200."""
    return {
        mark
        for mark, other in ((".", ","), (",", "."))
        if any(mark in c and _read(c, mark) is not None and _read(c, other) is None for c in cells)
    }


def number_or_text(cell: str, marks: set[str]) -> int | float | str:
    """A cell's number, if it has just one reading under the decimal marks in use."""
    readings = {number for mark in marks or ".," if (number := _read(cell, mark)) is not None}
    return readings.pop() if len(readings) == 1 else cell


def _read(cell: str, mark: str) -> int | float | None:
    match = _PATTERNS[mark].fullmatch(cell)
    if not match:
        return None
    whole = ("-" if match["minus"] else "") + regex.sub(r"\D", "", match["whole"])
    return float(f"{whole}.{match['fraction']}") if match["fraction"] else int(whole)
