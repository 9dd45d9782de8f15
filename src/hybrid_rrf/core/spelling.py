"""The many ways to type one text, its stop words, and the codes and phrases in a query."""

import re
import unicodedata

import regex

_LISTS = {
    "english": """
        a an the this that these those some any each every either neither both such i me my mine
        myself we us our ours ourselves you your yours yourself he him his himself she her hers
        herself it its itself they them their theirs themselves what which who whom whose when
        where why how whether am is are was were be been being have has had having do does did
        doing can could may might must shall should will would aren isn wasn weren don doesn didn
        hasn haven hadn couldn shouldn wouldn ll ve about above after against along among around
        as at before below between by during for from in into of off on onto out over per through
        to toward towards under until up upon via with within without and but or nor so if then
        than because although though while whereas however therefore thus not no there here also
        too very just only quite rather again ever even still yet all many much more most other
        own same please
    """,
    "russian": """
        и а но или да ли же бы не ни если чтобы то также тоже в во на с со к ко у о об от до из за
        по при для над под про без через между я ты он она оно мы вы они его ее их ему ей им себя
        свой это этот эта эти тот та те кто что чем чего кого кому кем где куда откуда когда
        почему зачем как сколько какой какая какое какие какого каком каких какую каким который
        которая которое которые быть был была было были есть будет
    """,
    "arabic": """
        في من الى على عن مع حتى بين بعد قبل عند خلال و او ثم ان لا لم لن قد اذا هو هي هم هذا هذه
        ذلك تلك الذي التي الذين كان كانت يكون تم ما ماذا متى اين كيف كم لماذا هل اي
    """,
}
STOP_WORDS = {language: frozenset(words.split()) for language, words in _LISTS.items()}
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
_AMPERSAND = re.compile(r"&(?:(?<=\b[A-Za-z]&)|(?<=\b[A-Za-z]{2}&))(?=[A-Za-z]{1,2}\b)")  # R&D
_THOUSANDS = r"(?<=\d.)(?=(?:\d\d,)?\d{3}(?!\d))"
_THOUSANDS_COMMA = re.compile(f",{_THOUSANDS}")
_THOUSANDS_MARK = re.compile(rf"[,'’\xa0\u2009\u202f\u066c]{_THOUSANDS}")

# Unicode's other hyphens, a minus, an en dash, and the half space of Persian.
_HYPHEN = re.compile(r"[\u2010-\u2013\u2212\ufe63]|\u200c(?<=[\u0600-\u06ff].)")
_IGNORED = regex.compile(r"[\p{Cf}\u0640--\u200b]|['’]s\b", regex.V1)  # 0640 only stretches Arabic
_POSSESSIVE = re.compile(r"'s\b")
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
_CODE = regex.compile(
    r"(?<!\d)_|_(?!\d)|::|\+\+|#|@|^[./]|/.+/|\p{Ll}\p{Lu}|\w\w\.\w|\w\.\w\w"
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
# A letter that would be dropped as a stop word, where it names a kind: vitamin A, World War I.
_LETTER_NAME = re.compile(r"\b(\w{3,}) (?:A(?![\w-]| [A-Z])|[aI](?=\W{0,3}$))")
_SHORT_LETTER_NAME = re.compile(r"\b(\w{3,}) (?:[AI](?![\w\'’-])|a$)")  # in up to four words
DOT_NAME = re.compile(r"(?<![\w.)\]])\.[A-Za-z]+\b")  # .env, and not the end of process.env
_VERSION = re.compile(r"v\d+\.\d|\d+\.\d+\.\d")

# A separator may be added or left out between two words, and between a letter and a digit.
_GAP = re.compile(r"\s+|(?<=\d)[-_./]?(?=[^\W\d_])|(?<=[^\W\d_])[-_./]?(?=\d)")
_ANY_GAP = r"(?:[-_/*`\s]|\.(?!\s))*"
# A match must not go on as a longer word or number, in the scripts that put spaces between words.
_GOES_ON = regex.compile(r"[\p{Cased}\d_+#]|[.-]\d")
_BEGAN_BEFORE = regex.compile(r"(?<=[\p{Cased}\d_])[\w.]|(?<=\d\.)\d")


def rejoined(text: str, thousands: str = "_") -> str:
    """Mend what would break apart: a word at a line's end, R&D, and groups of digits."""
    if "&" in text:
        text = _AMPERSAND.sub("_", text)
    if "\n" in text and ("-" in text or not text.isascii()):
        text = _LINE_END_HYPHEN.sub("-", text)
    is_usual = text.isascii() and "'" not in text
    return (_THOUSANDS_COMMA if is_usual else _THOUSANDS_MARK).sub(thousands, text)


def normalized(text: str) -> str:
    """The text with one form of each letter, digit and hyphen, and with nothing invisible."""
    if text.isascii():
        return _POSSESSIVE.sub("", text) if "'" in text else text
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
    if word.isalpha():
        return word.islower() or word.isupper() or word.istitle()
    return word.isdigit()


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
    """What a text puts in a pair of quotation marks, or else its names that end in a letter."""
    quoted = [phrase for phrase in _QUOTED.findall(text) if any(map(str.isalnum, phrase))]
    names = (_SHORT_LETTER_NAME if text.count(" ") < 4 else _LETTER_NAME).finditer(text)
    return quoted or [name[0] for name in names if name[1].lower() not in STOP_WORDS["english"]]


class Exact:
    """A code or a phrase, to be found in texts with its parts in the same order."""

    def __init__(self, wanted: str, importance: float = 1) -> None:
        self.importance = min(importance, 1)
        dot = "." if DOT_NAME.fullmatch(wanted) else ""
        self.text = text = dot + _comparable(wanted).strip(" .,?!")
        mark, text = ("v?", text.lstrip("v")) if _VERSION.match(text) else ("", text)
        self._pattern = re.compile(mark + _ANY_GAP.join(map(re.escape, _GAP.split(text))))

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
    dotted = DOT_NAME.findall(text)
    return [f".{token}" if f".{token}" in dotted else token for _, token in TOKEN.findall(text)]


def _comparable(text: str) -> str:
    return unaccented(normalized(rejoined(text, thousands=""))).replace("\\", "/")
