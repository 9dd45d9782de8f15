"""Real documents for the notebooks, taken from the Python that runs them.

The text is the Python Software Foundation's, under the PSF License:
https://docs.python.org/3/license.html
"""

import importlib
import inspect
from pathlib import Path
from pydoc_data.topics import topics

TOPICS = ["assert", "booleans", "break", "class", "context-managers", "continue", "del"]
TOPICS += ["exceptions", "for", "function", "global", "import", "lambda", "nonlocal", "raise"]
TOPICS += ["return", "truth", "try", "while", "with", "yield"]
MODULES = ["atexit", "contextlib", "copy", "functools", "glob", "shutil", "tempfile", "textwrap"]


def write_pages(folder: str) -> None:
    """Write pages of the language reference to language/, and modules' docstrings to library/."""
    sections = {
        "language": {topic: topics[topic] for topic in TOPICS},
        "library": {module: _docstrings(module) for module in MODULES},
    }
    for section, pages in sections.items():
        Path(folder, section).mkdir()
        for name, text in pages.items():
            Path(folder, section, f"{name}.txt").write_text(text, "utf-8")


def _docstrings(module: str) -> str:
    members = inspect.getmembers(importlib.import_module(module), callable)
    return "\n\n".join(
        f"{module}.{name}: {inspect.getdoc(member)}"
        for name, member in members
        if member.__doc__ and member.__module__ == module and not name.startswith("_")
    )
