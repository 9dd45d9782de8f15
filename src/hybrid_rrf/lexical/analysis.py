"""Turn text into search terms: any case, any script, and identifiers both whole and by part."""

import threading
import unicodedata
from collections import Counter
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

import regex
import Stemmer

from hybrid_rrf.lexical.stop_words import STOP_WORDS

# Raise this whenever the same text would give other terms: stored terms are then made anew.
VERSION = 1
# Marked terms stand apart from any stem, and do not count towards a chunk's length: a stop word,
# a name that the chunk defines, and the script that it is written in.
STOP, DEFINES, SCRIPT = MARKS = ("~", "^", "@")

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_LETTERS = rf"[[\p{{L}}\p{{M}}\p{{N}}_]--[{_UNSPACED}]]+"
_TOKEN = regex.compile(
    rf"([[{_UNSPACED}]&&[\p{{L}}\p{{M}}\p{{N}}]]+)|({_LETTERS}(?:(?:[.\-]|::){_LETTERS})*(?:\+\+|#(?!\w))?)",
    regex.V1,
)
_PART = regex.compile(
    r"(?<=\p{Ll})(?=\p{Lu})|(?<=[\p{Lu}\d])(?=\p{Lu}\p{Ll}{2})|(?<=\p{L}{2})(?=\d+$)"
)
_CODE = regex.compile(r"_|::|\+\+|#|\p{Ll}\p{Lu}|\w\w\.\w|\w\.\w\w|\p{L}-?\d|\d\.\d+\.\d")
# These are names where they stand alone, as a query or a heading: ENOENT, 404, save-exact.
_NAME = regex.compile(rf"{_CODE.pattern}|-|^\p{{Lu}}{{3,}}$|^\d{{3,}}$")
_VERSION_NUMBER = regex.compile(r"\d+(?:\.\d+)+")
_GRAPHEME = regex.compile(r"\X")
_IDEOGRAPH = regex.compile(r"\p{Han}")
_IGNORED = regex.compile(r"[\p{Cf}\u0640--\u200b]|['’]s\b", regex.V1)  # 0640 only stretches Arabic
_ACCENT = regex.compile(
    r"(?<=[\p{Latin}\p{Greek}\p{Arabic}\p{Hebrew}]\p{Mn}{0,3})\p{Mn}|(?<=\p{Cyrillic})\u0301"
)
_SCRIPT = regex.compile(r"(?P<russian>\p{Cyrillic})|(?P<arabic>\p{Arabic})|(?P<greek>\p{Greek})")
_HEADING = regex.compile(r"(?m)^#{1,6} +(\S+)")
_PLAIN_LETTERS = str.maketrans(
    {"ё": "е", "ø": "o", "ł": "l", "đ": "d", "ı": "i", "œ": "oe", "æ": "ae"}
)
_SEPARATORS = bytes(
    code if code > 127 or chr(code).isalnum() or chr(code) in "_.-:+#'" else ord(" ")
    for code in range(256)
)
_CACHED_FORMS = 100_000
_LONGEST_LOOKUP = 3
_WHOLE_WEIGHT = 10  # in a lookup, 0.5.4 must outweigh a chunk that is full of 0, 5 and 4
_MAX_TERM = 128  # longer tokens are encoded data; their start is enough to find them by


@dataclass(frozen=True, slots=True)
class Query:
    """A query's terms, and those among them that are whole identifiers."""

    terms: list[str]
    identifiers: frozenset[str]
    is_lookup: bool  # it is nothing but identifiers


class Analyzer:
    """`language` names the Snowball stemmer for the Latin script; others go by their script."""

    def __init__(self, language: str = "english") -> None:
        if language not in languages():
            raise ValueError(f"Unknown language {language!r}. Use one of {', '.join(languages())}.")
        self._language, self._terms = language, _terms_in(language)
        self._term = self._terms.__getitem__

    def __reduce__(self) -> tuple[Any, ...]:
        return Analyzer, (self._language,)  # its stemmers cannot be copied

    def __call__(self, text: str) -> list[str]:
        """A text's terms, stop words aside: what a BM25 library needs as its tokenizer."""
        return [term for term in self.terms(text) if term[0] != STOP]

    def terms(self, text: str) -> list[str]:
        """A text's terms, in order."""
        return [term for word in words_of(text) for term in self.terms_of(word)]

    def document(self, text: str) -> list[str]:
        """Every term under which a chunk is indexed."""
        return self.terms(text) + self.traits(text)

    def query(self, text: str) -> Query:
        """A query's terms. Stop words count only if they are all there is, or in capitals."""
        terms = self.terms(text)
        capitals = () if text.isupper() else filter(str.isupper, words_of(text))
        acronyms = {STOP + word.lower() for word in capitals if len(word) > 1}
        kept = [term for term in terms if term[0] != STOP or term in acronyms]
        looked_up = only_names(text)
        names = [self._term(name) for name in looked_up or codes_in(text)]
        extra = [DEFINES + name for name in names]
        if looked_up and len(terms) > len(names):
            extra = _WHOLE_WEIGHT * extra + (_WHOLE_WEIGHT - 1) * names
        return Query((kept or terms) + extra, frozenset(names), bool(looked_up))

    def traits(self, text: str) -> list[str]:
        """Terms for a chunk's script, and for the identifiers that open it or a heading in it."""
        openers = text.split(maxsplit=1)[:1] + (_HEADING.findall(text) if "# " in text else [])
        unusual = [word for word in openers if not _is_ordinary(word)]
        names = (name for word in unusual for name in (only_names(word) or codes_in(word))[:1])
        defined = [DEFINES + self._term(name) for name in names]
        return [*defined, SCRIPT + script_of(text)]

    def terms_of(self, word: str) -> list[str]:
        """The terms of one of `words_of` a text."""
        bare = word.strip(".-:")
        if bare.isascii() and bare.isidentifier():  # most words, and they need no tokenizing
            return [self._term(bare)] if _is_plain(bare) else self._whole_and_parts(bare)
        terms: list[str] = []
        for unspaced, token in _TOKEN.findall(_normal(word)):
            terms += _bigrams(unspaced) if unspaced else self._whole_and_parts(token)
            if not token.isascii() and (stem := self._terms.accented(token)):
                terms.append(stem)
        return terms

    def _whole_and_parts(self, token: str) -> list[str]:
        forms = [token]
        if token[0] in "vV" and _VERSION_NUMBER.fullmatch(token, 1):
            forms.append(token[1:])
        pieces = token.replace("::", ".").replace("-", ".").split(".")
        if len(pieces) > 1:
            forms += pieces
        for piece in pieces:
            parts: list[str] = []
            for part in piece.split("_"):
                parts += [part] if _is_plain(part) else _PART.split(part)
            if len(parts) > 1:
                forms += parts
        return [self._term(form) for form in forms if form.strip("_")]


def words_of(text: str) -> list[str]:
    """Cut at spaces, and at the punctuation that is never inside a term. Bytes do it fastest."""
    return text.encode(errors="replace").translate(_SEPARATORS).decode().split()


def languages() -> list[str]:
    """The names that `language` accepts."""
    return [*Stemmer.algorithms(), "none"]


def codes_in(text: str) -> list[str]:
    """The identifiers in a text, as they are written: ERR_STALE, readFile, fs.open, K-7, C++."""
    unusual = " ".join([_normal(word) for word in words_of(text) if not _is_plain(word)])
    return [token for _, token in _TOKEN.findall(unusual) if _CODE.search(token)] if unusual else []


def only_names(text: str) -> list[str]:
    """The words of a text that is nothing but a few identifiers, or else none."""
    words = words_of(text)
    if len(words) > _LONGEST_LOOKUP or any(map(_is_ordinary, words)):
        return []
    tokens = [token for _, token in _TOKEN.findall(" ".join(map(_normal, words)))]
    return tokens if all(map((_NAME if len(tokens) == 1 else _CODE).search, tokens)) else []


def script_of(text: str) -> str:
    """The name of a text's script. Any other outweighs Latin, which names and code are in."""
    if text.isascii():
        return "Latin"
    letters = [letter for letter in text[:: len(text) // 64 + 1] if letter.isalpha()]
    scripts = Counter(unicodedata.name(letter, "?").split()[0] for letter in letters)
    scripts["CJK"] += scripts.pop("HIRAGANA", 0) + scripts.pop("KATAKANA", 0)
    scripts["LATIN"] //= 4
    name, count = scripts.most_common(1)[0]
    return "Latin" if not count else name if name == "CJK" else name.title()


def signature() -> str:
    """Everything but the language that decides which terms a text gives."""
    return f"{VERSION}/{Stemmer.version()}/{unicodedata.unidata_version}"


def _normal(word: str) -> str:
    if word.isascii() and "'" not in word:
        return word
    return str(_IGNORED.sub("", unicodedata.normalize("NFKC", word)))


def _unaccented(word: str) -> str:
    if word.isascii():
        return word
    bare = _ACCENT.sub("", unicodedata.normalize("NFD", word))
    return unicodedata.normalize("NFC", bare).translate(_PLAIN_LETTERS)[:_MAX_TERM]


def _bigrams(run: str) -> list[str]:
    """Overlapping pairs stand in for words where a script has no spaces."""
    letters: list[str] = _GRAPHEME.findall(run)
    pairs = [first + second for first, second in pairwise(letters)]
    return [*pairs, *_IDEOGRAPH.findall(run)] if pairs else letters


def _is_plain(word: str) -> bool:
    """Whether a word is one part: all digits, or letters with no capital after a small one."""
    return word.isdigit() or (
        word.isalpha() and (word.islower() or word.isupper() or word.istitle())
    )


def _is_ordinary(word: str) -> bool:
    return word[-1].islower() and _is_plain(word)


class _Terms(dict[str, str]):
    """Each form's term: folded, without accents, and stemmed or marked as a stop word."""

    def __init__(self, language: str) -> None:
        self._language = language
        self._stop_words = frozenset().union(
            *(words for name, words in STOP_WORDS.items() if name != "english" or name == language)
        )
        self._stemmers = threading.local()  # Snowball's stemmers keep state

    def __missing__(self, form: str) -> str:
        if len(form) > _MAX_TERM:
            return self[form[:_MAX_TERM]]
        if len(self) >= _CACHED_FORMS:
            self.clear()
        word = _unaccented(form.casefold())
        self[form] = term = word if self._language == "none" else self._reduced(word)
        return term

    def accented(self, form: str) -> str | None:
        """A second term, if the stemmer needs the accents to see the ending, as in instalação."""
        if self._language in ("english", "none") or not form.isalpha() or _SCRIPT.match(form):
            return None
        stem = _unaccented(self._reduced(form.casefold()))
        return None if stem == self[form] else stem

    def _reduced(self, word: str) -> str:
        if word in self._stop_words:
            return STOP + word
        if word.isascii() and not word.isalpha():
            return word
        script = not word.isascii() and _SCRIPT.match(word)
        language, stemmers = script.lastgroup if script else self._language, vars(self._stemmers)
        if language not in stemmers:
            stemmers[language] = Stemmer.Stemmer(language, 0)
        return stemmers[language].stemWord(word) or word


_terms_in = cache(_Terms)
