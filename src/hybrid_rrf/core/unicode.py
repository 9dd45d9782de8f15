"""Text that UTF-8 can encode. PDF readers and file names can give half of a surrogate pair."""

from typing import Any


def repaired(text: str) -> str:
    """The text with split pairs joined, and U+FFFD in place of each half that stands alone."""
    if text.isascii():
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def encodable(value: Any) -> Any:
    """A name, or metadata, with each surrogate spelled out, so that two names never become one."""
    if isinstance(value, str):
        return value if value.isascii() else value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {encodable(key): encodable(item) for key, item in value.items()}
    return list(map(encodable, value)) if isinstance(value, list) else value
