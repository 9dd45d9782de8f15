"""Show results as HTML or in a terminal. Users' text stays text in both."""

import re
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import jinja2

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def render(template: str, **values: Any) -> str:
    """Fill one of the package's templates, escaping every value."""
    return _templates().get_template(template).render(**values)


def printable(text: object) -> str:
    """Text without the control characters that would command a terminal."""
    return _CONTROL.sub("\ufffd", str(text))


@cache
def _templates() -> "jinja2.Environment":
    import jinja2

    return jinja2.Environment(
        loader=jinja2.PackageLoader("hybrid_rrf"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
