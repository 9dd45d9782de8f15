"""Codes and quoted phrases: what a query asks for to the letter, and whether a text holds it."""

import re

import regex

from hybrid_rrf.core.spelling import TOKEN, is_plain, normalized, rejoined, unaccented

_CODE = regex.compile(
    r"(?<!\d)_|_(?!\d)|::|\+\+|#|@|^/|/.+/|\p{Ll}\p{Lu}|\w\w\.\w|\w\.\w\w"
    r"|\p{L}-?\d|\d(?!(?:st|nd|rd|th|s)\b)\p{L}|\d[.:-]\d+[.:-]\d"
)
# These are names only where they stand alone, as a query or a heading: ENOENT, 404, save-exact.
_NAME = regex.compile(rf"{_CODE.pattern}|[-/:_]|^\p{{Lu}}{{3,}}$|^\d{{3,}}$")
# A number with a prefix or a unit, or in groups: RT 450, 24 V, 12 500.
SPACED_CODE = regex.compile(
    r"(?<!\S)(?:\p{Lu}{1,4} \d+(?: \p{Lu}{1,2})?|\d[\d.]* \p{L}{1,3}|\d{1,3}(?: \d{3})+)\b"
)
_LONGEST_LOOKUP = 3
_MOST_WANTED = 4
_LONGEST_WANTED = 300
_QUOTED = re.compile(r'["“„«「]([^"“”„«»「」]+)["”“»」]')

# A separator may be added or left out between two words, and between a letter and a digit.
_GAP = re.compile(r"\s+|(?<=\d)[-_./]?(?=[^\W\d_])|(?<=[^\W\d_])[-_./]?(?=\d)")
_ANY_GAP = r"(?:[-_/*`\s]|\.(?!\s))*"
# A match must not go on as a longer word or number, in the scripts that put spaces between words.
_GOES_ON = regex.compile(r"[\p{Cased}\d_+#]|[.-]\d")
_BEGAN_BEFORE = regex.compile(r"(?<=[\p{Cased}\d_])\w|(?<=\d\.)\d")


def codes_in(text: str) -> list[str]:
    """The codes in a text, as they are written: ERR_STALE, readFile, fs.open, K-7, /api/users."""
    unusual = [word for word in text.split() if not is_plain(word.rstrip(".,?"))]
    return [token for token in _tokens(unusual) if _CODE.search(token)] if unusual else []


def only_names(text: str) -> list[str]:
    """The words of a text that is nothing but a few codes, or else none."""
    words = text.split(maxsplit=_LONGEST_LOOKUP)
    if len(words) > _LONGEST_LOOKUP or any(word[-1].islower() and is_plain(word) for word in words):
        return []
    tokens = _tokens(words)
    is_name = (_NAME if len(tokens) == 1 else _CODE).search
    return tokens if len(tokens) <= _LONGEST_LOOKUP and all(map(is_name, tokens)) else []


def phrases_in(text: str) -> list[str]:
    """What a text puts in quotation marks. A mark without a partner is ignored."""
    return [phrase for phrase in _QUOTED.findall(text) if any(map(str.isalnum, phrase))]


class Exact:
    """A code or a phrase, to be found in texts with its parts in the same order."""

    def __init__(self, wanted: str, importance: float = 1) -> None:
        self.importance = min(importance, 1)
        parts = _GAP.split(_comparable(wanted).strip(" .,?!"))
        self._pattern = re.compile(_ANY_GAP.join(map(re.escape, parts)))

    def is_in(self, text: str) -> bool:
        """Whether the text holds it whole: K-7 is in "seal k7", and is not in "K-70"."""
        text = _comparable(text)
        return any(
            not _BEGAN_BEFORE.match(text, found.start()) and not _GOES_ON.match(text, found.end())
            for found in self._pattern.finditer(text)
        )


def exact_among(query: str, phrases: list[str], codes: list[str]) -> list[Exact]:
    """What is worth looking for. Many codes mean a pasted text, in which none stands out.

    A phrase has full importance if it is a quarter of the query, and a code if it is half.
    """
    wanted, full = dict.fromkeys(phrases or codes), len(query) / (4 if phrases else 2)
    if len(wanted) > _MOST_WANTED:
        return []
    return [Exact(text, len(text) / full) for text in wanted if len(text) <= _LONGEST_WANTED]


def _tokens(words: list[str]) -> list[str]:
    text = normalized(rejoined(" ".join(words))).replace("\\", "/")
    return [token for _, token in TOKEN.findall(text)]


def _comparable(text: str) -> str:
    return unaccented(normalized(rejoined(text, thousands=""))).replace("\\", "/")
