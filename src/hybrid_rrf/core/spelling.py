"""One spelling for the many ways in which the same text can be typed, and its tokens."""

import re
import unicodedata

import regex

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_LETTERS = rf"[[\p{{L}}\p{{M}}\p{{N}}_]--[{_UNSPACED}]]+"
# Either a run of a script without spaces, or a word with the separators inside it: a.b/c-7, C++.
TOKEN = regex.compile(
    rf"([[{_UNSPACED}]&&[\p{{L}}\p{{M}}\p{{N}}]]+)"
    rf"|(/?{_LETTERS}(?:(?:::|[.\-/@:]){_LETTERS})*(?:\+\+|#(?!\w))?)",
    regex.V1,
)
# Each starts with the character that it replaces, which makes a search several times faster.
_LINE_END_HYPHEN = re.compile(r"[-\xad\u2010](?<=\w.)[ \t\r]*\n[ \t]*(?=\w)")
_THOUSANDS = r"(?<=\d.)(?=(?:\d\d,)?\d{3}(?!\d))"
_THOUSANDS_COMMA = re.compile(f",{_THOUSANDS}")
_THOUSANDS_MARK = re.compile(rf"[,'’\xa0\u2009\u202f\u066c]{_THOUSANDS}")

# Unicode's other hyphens, a minus, an en dash, and the half space of Persian.
_HYPHEN = re.compile(r"[\u2010-\u2013\u2212\ufe63]|\u200c(?<=[\u0600-\u06ff].)")
_IGNORED = regex.compile(r"[\p{Cf}\u0640--\u200b]|['’]s\b", regex.V1)  # 0640 only stretches Arabic
# Normalizing takes quadratic time in the marks on one letter, and no language stacks this many.
_STACKED_MARKS = regex.compile(r"([\p{M}\uff9e\uff9f]{8})[\p{M}\uff9e\uff9f]+")
# All but the commonest Latin, Cyrillic and Chinese characters, for which NFKC is enough.
_NEEDS_CARE = re.compile(r"[^ -&(-~À-ɏЀ-ҁ“”、。，：；（）\u4e00-\u9fff]")
_OTHER_DIGIT = re.compile(r"[^\D0-9]")
_ACCENT = regex.compile(
    r"(?<=[\p{Latin}\p{Greek}\p{Arabic}\p{Hebrew}]\p{Mn}{0,3})\p{Mn}|(?<=\p{Cyrillic})\u0301"
)
_PLAIN_LETTERS = str.maketrans(
    {"ё": "е", "ø": "o", "ł": "l", "đ": "d", "ı": "i", "œ": "oe", "æ": "ae"}
)
_KATAKANA_AS_HIRAGANA = {code: code - 0x60 for code in range(ord("ァ"), ord("ヶ") + 1)}
_SAME_LETTERS = _KATAKANA_AS_HIRAGANA | str.maketrans("کی", "كي")  # Persian kaf and yeh


def rejoined(text: str, thousands: str = "_") -> str:
    """Mend what layout breaks apart: a word at a line's end, and a number in groups of digits."""
    if "\n" in text:
        text = _LINE_END_HYPHEN.sub("-", text)
    is_usual = text.isascii() and "'" not in text
    return (_THOUSANDS_COMMA if is_usual else _THOUSANDS_MARK).sub(thousands, text)


def normalized(text: str) -> str:
    """The text with one form of each letter, digit and hyphen, and with nothing invisible."""
    if text.isascii() and "'" not in text:
        return text
    if not _NEEDS_CARE.search(text):
        return unicodedata.normalize("NFKC", text)
    text = _IGNORED.sub("", _HYPHEN.sub("-", text))
    text = unicodedata.normalize("NFKC", _STACKED_MARKS.sub(r"\1", text))
    return _OTHER_DIGIT.sub(lambda digit: str(int(digit[0])), text).translate(_SAME_LETTERS)


def unaccented(text: str) -> str:
    """A normalized text in small letters, without the accents that people leave out."""
    if text.isascii():
        return text.lower()
    bare = _ACCENT.sub("", unicodedata.normalize("NFD", text.casefold()))
    return unicodedata.normalize("NFC", bare).translate(_PLAIN_LETTERS)


def is_plain(word: str) -> bool:
    """Whether a word is one part: all digits, or letters with no capital after a small one."""
    return word.isdigit() or (
        word.isalpha() and (word.islower() or word.isupper() or word.istitle())
    )
