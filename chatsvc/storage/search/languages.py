"""Tells which language a text is in."""

import re

import pycld2

SAMPLE_CHARS = 400
# A Chinese character says about as much as this many letters.
LETTERS_PER_CHARACTER = 3
_LETTERS = re.compile(r"[^\W\d_]+")
_HAN = re.compile(r"[\u3400-\u9fff]")
_KANA_OR_HANGUL = re.compile(r"[\u3040-\u30ff\uac00-\ud7af]")


def language_of(text: str) -> str | None:
    """Its ISO 639-1 code, or None if the text is too short to be sure."""
    sample = _sample(text)
    han = len(_HAN.findall(sample))
    if han and han * (LETTERS_PER_CHARACTER + 1) >= len(sample.replace(" ", "")) and not _KANA_OR_HANGUL.search(sample):
        return "zh"
    is_reliable, _, guesses = pycld2.detect(sample, isPlainText=True)
    return str(guesses[0][1]).partition("-")[0] if is_reliable else None


def likely_languages(*texts: str) -> list[str]:
    """The codes of the languages that these texts may be in, however short they are, the likeliest first."""
    return [code for _, code, *_ in pycld2.detect(_sample(*texts), isPlainText=True, bestEffort=True)[2]]


def _sample(*texts: str) -> str:
    return " ".join(_LETTERS.findall(" ".join(text[:SAMPLE_CHARS] for text in texts)))
