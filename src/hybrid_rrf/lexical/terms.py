"""A token's terms: the token whole and each of its parts, folded and stemmed."""

import re
import threading
from functools import cache

import regex
import Stemmer

from hybrid_rrf.core.spelling import is_plain, unaccented
from hybrid_rrf.lexical.stop_words import STOP_WORDS

STOP = "~"
_MAX_LENGTH = 128  # longer tokens are encoded data; their start is enough to find them by
_CACHED_WORDS = 100_000
_LONGEST_JOINED = 14  # people leave out the separators of short names, and of numbers

_CAMEL_CASE = regex.compile(r"(?<=\p{Ll})(?=\p{Lu})|(?<=[\p{Lu}\d])(?=\p{Lu}\p{Ll}{2})")
_DIGITS = re.compile(r"(\d+)")
_VERSION_NUMBER = re.compile(r"v\d+(?:\.\d+)+")
_HYPHEN = re.compile(r"-(?:(?<!\d-)|(?!\d))")
# Between digits a separator stays, or 1.5 would be 15, unless it sets off a group of three or more.
_SEPARATOR = re.compile(r"[-_./:](?:(?<!\d.)|(?!\d)|(?=\d{3}(?!\d))|(?<=-)(?=\d{3})|(?<=\d{3}-))")
_SPELLED_OUT = str.maketrans({"ä": "ae", "ö": "oe", "ü": "ue", "ø": "oe", "å": "aa"})

# Each script's stemmer, and the other languages that `language` can choose for those scripts.
_SCRIPT = regex.compile(
    r"(?P<russian>\p{Cyrillic})|(?P<arabic>\p{Arabic})|(?P<greek>\p{Greek})"
    r"|(?P<hindi>\p{Devanagari})|(?P<tamil>\p{Tamil})|(?P<armenian>\p{Armenian})"
)
_SAME_SCRIPT = {"serbian": "russian", "nepali": "hindi"}


class Terms(dict[str, tuple[str, ...]]):
    """Each token's terms in one language, worked out when it is first looked up."""

    def __init__(self, language: str) -> None:
        self._language = language
        self._stop_words = frozenset().union(
            *(words for name, words in STOP_WORDS.items() if name != "english" or name == language)
        )
        self._stemmers = threading.local()  # Snowball's stemmers keep state

    def __missing__(self, token: str) -> tuple[str, ...]:
        if not is_plain(token) and (parts := _parts_of(token)) != [token]:
            terms = self.wholes(token) if parts else []
            for part in parts:
                terms += self[part]
            return tuple(terms)
        if len(self) >= _CACHED_WORDS:
            self.clear()
        word = token[:_MAX_LENGTH]
        self[word] = spellings = (self._term(word),) if word.isascii() else self._spellings(word)
        return spellings

    def _spellings(self, word: str) -> tuple[str, ...]:
        """A word's term. Accents can give more: Kühler as Kuehler, and the stem of instalação."""
        terms = [self._term(word)]
        if not _SCRIPT.match(word):
            terms.append(self._term(word.casefold().translate(_SPELLED_OUT)))
            if self._language != "english":  # other stemmers need the accents to see an ending
                terms.append(unaccented(self._stem(word.casefold())))
        return tuple(dict.fromkeys(terms))

    def wholes(self, token: str) -> list[str]:
        """A token's own term, and that of its form without separators: Vue.js is also vuejs.

        A hyphen counts only between digits, so K-7 and K7 have the same term.
        """
        whole = self._term(_HYPHEN.sub("", token) if "-" in token else token)
        if whole.isalnum() or (len(token) > _LONGEST_JOINED and not token[-1].isdigit()):
            return [whole]
        if _VERSION_NUMBER.fullmatch(whole):
            return [whole, whole[1:]]
        joined = self._term(_SEPARATOR.sub("", token) or token)
        return [whole] if joined == whole else [whole, joined]

    def _term(self, token: str) -> str:
        word = token[:_MAX_LENGTH]
        if word.isascii():
            return self._stem(word.lower()) if word.isalpha() else word.lower()
        word = unaccented(word)[:_MAX_LENGTH]
        return word if word.isascii() and not word.isalpha() else self._stem(word)

    def _stem(self, word: str) -> str:
        language = self._language
        if language == "none":
            return word
        if word in self._stop_words:
            return STOP + word
        script = not word.isascii() and _SCRIPT.match(word)
        if script and script.lastgroup != _SAME_SCRIPT.get(language):
            language = script.lastgroup
        stemmers = vars(self._stemmers)
        if language not in stemmers:
            stemmers[language] = Stemmer.Stemmer(language, 0)
        return stemmers[language].stemWord(word) or word


terms_in = cache(Terms)


def _parts_of(token: str) -> list[str]:
    """Cut a token at its widest kind of separator. Its parts are then cut in their turn."""
    if not token.isalnum():
        dotted = token.replace("::", ".")
        parts = dotted.replace("@", "/").replace(":", "/").split("/")
        if len(parts) == 1:
            parts = dotted.replace("-", ".").split(".")
        if len(parts) == 1:
            parts = token.split("_")
    elif token.islower() or token.isupper() or len(parts := _CAMEL_CASE.split(token)) == 1:
        parts = _DIGITS.split(token)
        if len(parts) > 5 or token.startswith("0x"):  # a hash or an address, whose parts are noise
            return [token]
    return list(filter(None, parts))
