"""Turn text into search terms: any case, any script, and codes both whole and by part."""

import re
import threading
from collections.abc import Sequence
from functools import cache
from operator import add
from string import punctuation
from typing import Any, NamedTuple

import regex
import Stemmer

from hybrid_rrf.core import spelling
from hybrid_rrf.core.spelling import STOP_WORDS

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
# Raise this when a chunk would give other terms, for words or for filters: all are made anew.
VERSION = 3
# Marked terms stand apart from any stem, and do not count towards a chunk's length: a stop word,
# and a name that the chunk defines.
MARKS = STOP, DEFINES = "~", "^"

# Punctuation that is never inside a term becomes a space, and a backslash becomes a slash.
_OUTSIDE_TERMS = bytes(c for c in range(128) if not chr(c).isalnum() and c not in b"_.-:/@+#'\\")
_WORD_BYTES = bytes.maketrans(_OUTSIDE_TERMS + b"\\", b" " * len(_OUTSIDE_TERMS) + b"/")
_ONE_TOKEN = re.compile(r"\w+(?:[-./@:]\w+)*", re.ASCII)
_DIGIT = re.compile(r"\d")
_GRAPHEME = regex.compile(r"\X")
# An ideograph can be a word, and so can the syllable before a Korean ending.
_SHORT_WORD = re.compile(r"[\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af]|^[가-힣]")
_HEADING = re.compile(r"(?m)^#{1,6} +(\S+)")
_WHOLE_WEIGHT = 10  # in a lookup, 0.5.4 must outweigh a chunk that is full of 0, 5 and 4


class Terms(dict[str, tuple[str, ...]]):
    """Each token's terms in one language, worked out when it is first looked up."""

    def __init__(self, language: str) -> None:
        self._language = language
        lists = (w for name, w in STOP_WORDS.items() if name != "english" or name == language)
        self._stop_words = frozenset().union(*lists)
        self._stemmers = threading.local()  # Snowball's stemmers keep state

    def __missing__(self, token: str) -> tuple[str, ...]:
        if not spelling.is_plain(token) and (parts := _parts_of(token)) != [token]:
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
                terms.append(spelling.unaccented(self._stem(word.casefold())))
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
        word = spelling.unaccented(word)[:_MAX_LENGTH]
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


class Query(NamedTuple):
    """A query's terms, and what terms cannot express: the parts that should stand in order."""

    terms: list[str]
    exact: list[spelling.Exact]
    is_quoted: bool


class Analyzer:
    """`language` names the Snowball stemmer for the Latin script; others go by their script."""

    def __init__(self, language: str = "english") -> None:
        if language not in languages():
            raise ValueError(f"Unknown language {language!r}. Use one of {', '.join(languages())}.")
        self._language, self._terms = language, terms_in(language)

    def __reduce__(self) -> tuple[Any, ...]:
        return Analyzer, (self._language,)  # its stemmers cannot be copied

    def __call__(self, text: str) -> list[str]:
        """A text's terms, stop words aside: what a BM25 library needs as its tokenizer."""
        return [term for term in self.terms(text) if term[0] != STOP]

    def terms(self, text: str) -> list[str]:
        return [term for word in words_of(text) for term in self.terms_of(word)]

    def document(self, text: str) -> list[str]:
        """Every term under which a chunk is indexed."""
        return self.terms(text) + self.definitions(text)

    def query(self, text: str) -> Query:
        """A query's terms. Stop words count only if they are all there is, or in capitals."""
        terms = self.terms(text)
        capitals = () if text.isupper() else filter(str.isupper, words_of(text))
        acronyms = {STOP + word.lower() for word in capitals if len(word) > 1}
        kept = [term for term in terms if term[0] != STOP or term in acronyms]
        looked_up = spelling.only_names(text)
        codes = looked_up or spelling.codes_in(text)
        names = [name for code in codes for name in self._terms.wholes(code.lstrip("/"))]
        names = [name for name in names if f".{name}" not in names]  # .env is not ENV
        extra = [DEFINES + name for name in names]
        if looked_up and len(terms) > len(codes):
            extra = _WHOLE_WEIGHT * extra + (_WHOLE_WEIGHT - 1) * names
        spaced = self._spaced_codes(text)
        extra += [self._terms.wholes(code.replace(" ", ""))[0] for code in spaced]
        terms, phrases = self._balanced((kept or terms) + extra, text), spelling.phrases_in(text)
        exact = spelling.exact_among(text, phrases, codes + spaced)
        return Query(terms, exact, bool(phrases and exact))

    def definitions(self, text: str) -> list[str]:
        """Terms for the codes that open a chunk, or a heading in it."""
        definitions = []
        for word in text.split(maxsplit=1)[:1] + (_HEADING.findall(text) if "# " in text else []):
            bare = word.strip(punctuation)
            if len(bare) > 1 and not (bare[-1].islower() and spelling.is_plain(bare)):
                for name in (spelling.only_names(word) or spelling.codes_in(word))[:1]:
                    whole = self._terms.wholes(name.lstrip("/."))[0]
                    definitions.append(DEFINES + whole[bool(_VERSION_NUMBER.fullmatch(whole)) :])
        return definitions

    def terms_of(self, word: str) -> Sequence[str]:
        """The terms of one of `words_of` a text."""
        bare, dotted = word.strip(".-:/@"), spelling.DOT_NAME.findall(word) if "." in word else ()
        if not dotted and ((bare.isascii() and bare.isidentifier()) or _ONE_TOKEN.fullmatch(bare)):
            return self._terms[bare]  # most words, and they need no tokenizing
        terms: list[str] = []
        for unspaced, token in spelling.TOKEN.findall(spelling.normalized(word)):
            terms += _bigrams(unspaced) if unspaced else self._terms[token.lstrip("/")]
        return terms + [DEFINES + name.lower() for name in dotted]

    def _balanced(self, terms: list[str], text: str) -> list[str]:
        """A word with two spellings has two terms, so every other term is counted twice too."""
        twofold: set[str] = set()
        for word in () if text.isascii() else words_of(spelling.normalized(text)):
            bare = word.strip(".")
            if spelling.is_plain(bare) and len(self._terms[bare]) > 1:
                twofold.update(self._terms[bare])
        return terms + [term for term in terms if term not in twofold] if twofold else terms

    def _spaced_codes(self, text: str) -> list[str]:
        """Numbers with a prefix or a unit, which a chunk may write without the space: 24 V."""
        found = _DIGIT.search(text) and spelling.SPACED_CODE.findall(spelling.normalized(text))
        return [code for code in found or () if code.isupper() or self(code.split()[-1])]


def words_of(text: str) -> list[str]:
    """Cut at spaces, and at the punctuation that is never inside a term. Bytes do it fastest."""
    spaced = spelling.rejoined(text).encode(errors="replace").translate(_WORD_BYTES)
    return spaced.decode().split()


def languages() -> list[str]:
    """The names that `language` accepts."""
    return [*Stemmer.algorithms(), "none"]


def signature() -> str:
    """Everything but the language that decides which terms a text gives."""
    # PyStemmer's releases differ in these stems, and `Stemmer.version()` does not always change.
    stems = "-".join(Stemmer.Stemmer("english").stemWords(["added", "internal", "university"]))
    return f"{VERSION}/{Stemmer.version()}/{stems}"


def _bigrams(run: str) -> list[str]:
    """Overlapping pairs stand in for words where a script has no spaces."""
    letters: list[str] = list(run) if run.isalpha() else _GRAPHEME.findall(run)
    pairs = list(map(add, letters, letters[1:]))
    return [*pairs, *_SHORT_WORD.findall(run)] if pairs else letters
