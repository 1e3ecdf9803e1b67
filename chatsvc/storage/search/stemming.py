"""Reduces a word to the forms that it shares with its other spellings and inflections.

A word's script chooses its stemmer. Many languages share the Latin script, so there a word gets its English stem, and
also a stem in the language that its text appears to be in. A search is too short to tell its language, so it tries all.
"""

import re
import unicodedata
from functools import cache, lru_cache

import Stemmer

from chatsvc.storage.search.languages import likely_languages
from chatsvc.storage.search.words import OPTIONAL_MARKS

STEM_MARK = "°"
_BY_SCRIPT = {
    "LATIN": "english",
    "CYRILLIC": "russian",
    "GREEK": "greek",
    "ARABIC": "arabic",
    "DEVANAGARI": "hindi",
    "TAMIL": "tamil",
    "ARMENIAN": "armenian",
}
# By ISO 639-1 code, which both the detector and the stemmers use.
_LATIN_LANGUAGES = "ca cs da de es et eu fi fr ga hu id it lt nl no pl pt ro sr sv tr".split()  # noqa: SIM905
_SAME_STEMMER = {"hr": "sr", "bs": "sr", "ms": "id", "nn": "no", "gl": "pt", "sk": "cs"}
_MARKS = re.compile(f"[{OPTIONAL_MARKS}]")
# These letters have a stroke or lack a dot, which Unicode does not count as an accent.
_PLAIN_LETTERS = str.maketrans({"ı": "i", "ł": "l", "ø": "o", "đ": "d", "æ": "ae", "œ": "oe"})


def fold(word: str) -> str:
    """The word without accents or vowel points. It is empty if those were all that it had."""
    if word.isascii():
        return word
    return unicodedata.normalize("NFC", _MARKS.sub("", unicodedata.normalize("NFD", word))).translate(_PLAIN_LETTERS)


@lru_cache(maxsize=10_000)
def stem(word: str) -> str:
    """The folded stem of a word, by its script. A code, which has a digit, is only folded."""
    folded = fold(word)
    if not (language := _language_of_script(folded)):
        return folded
    # The Russian stemmer needs `й`, which folding turns into `и`.
    return fold(stem_in(language, word if language == "russian" else folded)) or folded


def language_stem(word: str, language: str | None) -> str | None:
    """The stem of a Latin word in a language other than English, marked with that language."""
    if language and _language_of_script(fold(word)) == "english":
        return f"{language}{STEM_MARK}{fold(stem_in(language, word))}"
    return None


@lru_cache(maxsize=2000)
def all_language_stems(word: str) -> tuple[str, ...]:
    """The word's `language_stem` in each language."""
    return tuple(found for language in _LATIN_LANGUAGES if (found := language_stem(word, language)))


def detect_language(*texts: str) -> str | None:
    """The language of these texts, if it is written in Latin letters, is not English and has a stemmer."""
    codes = (_SAME_STEMMER.get(code, code) for code in likely_languages(*texts))
    return next((str(code) for code in codes if code in _LATIN_LANGUAGES), None)


def stem_in(language: str, word: str) -> str:
    """What the Snowball stemmer of this language makes of a word."""
    return str(_stemmer(language).stemWord(word))


def _language_of_script(word: str) -> str | None:
    if not word or any(map(str.isdigit, word)):
        return None
    return _BY_SCRIPT.get(unicodedata.name(word[0], "").partition(" ")[0])


@cache
def _stemmer(language: str) -> Stemmer.Stemmer:
    return Stemmer.Stemmer(language, 0)
