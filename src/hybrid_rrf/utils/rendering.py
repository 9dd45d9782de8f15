"""Show results as HTML or in a terminal. Users' text stays text in both."""

import io
import re
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def render(template: str, **values: Any) -> str:
    """Fill one of the package's templates, escaping every value."""
    return str(_templates().get_template(template).render(**values))


def plain_table(
    header: Sequence[str], rows: Iterable[Sequence[str]], lines: Iterable[str], labels: int
) -> str:
    """A table whose first `labels` columns are words and the rest numbers, with lines below."""
    from rich import box, console, table, text

    grid = table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for at, name in enumerate(header):
        grid.add_column(name, justify="left" if at < labels else "right", overflow="fold")
    for row in rows:
        grid.add_row(*(text.Text(printable(cell)) for cell in row))
    buffer = io.StringIO()
    console.Console(file=buffer, width=110, color_system=None, force_jupyter=False).print(grid)
    return "\n".join([buffer.getvalue(), *map(printable, lines)])


def printable(text: object) -> str:
    """Text without the control characters that would command a terminal."""
    return _CONTROL.sub("\ufffd", str(text))


@cache
def _templates() -> Any:
    import jinja2

    return jinja2.Environment(
        loader=jinja2.PackageLoader("hybrid_rrf"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
