"""Which passages a chunk holds, however the two were cut and formatted."""

import unicodedata

import regex

_NOT_LETTER_OR_DIGIT = regex.compile(r"[^\p{L}\p{M}\p{N}]+")
_SHORTEST_PART = 30  # a shorter chunk, such as a heading, is too little of a long passage


def comparable(text: str) -> str:
    """Letters and digits alone, because loaders change spaces, line breaks, quotes and markup."""
    return str(_NOT_LETTER_OR_DIGIT.sub("", unicodedata.normalize("NFKC", text).casefold()))


def held_by(chunk: str, passages: dict[str, str]) -> list[str]:
    """The labels of the comparable passages that overlap a chunk by half of the shorter text.

    They must agree until one of them ends. A text that differs in the middle, if only by a product
    code, is another text.
    """
    text, held = comparable(chunk) if passages else "", []
    for label, passage in passages.items():
        needed = min((len(passage) + 1) // 2, max(len(text) // 2, _SHORTEST_PART))
        if _starts_within(text, passage, needed) or _starts_within(passage, text, needed):
            held.append(label)
    return held


def _starts_within(outer: str, inner: str, needed: int) -> bool:
    opening = inner[:needed]
    at = outer.find(opening) if len(opening) == needed else -1
    while at >= 0 and not inner.startswith(outer[at : at + len(inner)]):
        at = outer.find(opening, at + 1)
    return at >= 0
