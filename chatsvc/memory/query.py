"""Reads what a message is looking for: its words, the dates that it names, and whether it is a direct question."""

import heapq
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date

from chatsvc.concurrency import cooperatively
from chatsvc.prompts.inputs import HistoryTurn
from chatsvc.storage.search.keywords import WORD_LISTS, is_stop_word, listed_words
from chatsvc.storage.search.words import all_words, pieces

MAX_WORDS = 48
# A follow-up is at most this long, and takes its subject from at most this many messages back.
FOLLOW_UP_BYTES, FOLLOW_UP_REACH = 60, 3
# A borrowed word weighs this much. Those of a long message weigh less, so that they do not drown the new ones.
BORROWED_WEIGHT, MAX_BORROWED_TOTAL = 0.7, 3
DIRECT_QUESTION_BYTES = 300
# An embedding model reads only so much, so a longer message gives this many characters from each end.
TEXT_CHARS = 400

_COURTESY_WORDS = listed_words("courtesy")
_FOLLOW_UP_WORDS = frozenset([*WORD_LISTS["follow_up"].split(), *WORD_LISTS["follow_up_characters"]])
_FOLLOW_UP_OPENINGS = tuple(WORD_LISTS["follow_up_openings"].split(", "))
_QUESTION_MARKS = "?？؟"
_SENTENCE_END = re.compile(rf"[.!](?=\s)|[。！\n{_QUESTION_MARKS}]")
_YEAR = re.compile(r"(?<![A-Za-z0-9_#/.-])(?:19|20)[0-9]{2}(?![A-Za-z0-9])")
_ENGLISH_MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905
_CHINESE_MONTHS = [*"一二三四五六七八九十", "十一", "十二"]
# "May" and "March" are verbs too, so a name counts only if it has a capital letter in the middle of a sentence.
_MONTH = re.compile(rf"(?<=[\w,] )({'|'.join(_ENGLISH_MONTHS)})\b|(十[一二]|[一二三四五六七八九十]|[0-9]{{1,2}}) ?月")
_MONTH_NUMBERS = {
    name: number
    for number, names in enumerate(zip(_ENGLISH_MONTHS, _CHINESE_MONTHS, strict=True), 1)
    for name in (*names, str(number), f"{number:02}")
}


@dataclass(frozen=True)
class Query:
    """What to look for."""

    text: str  # for an embedding model
    words: dict[str, float]  # each with its weight
    years: frozenset[int]
    months: frozenset[int]
    is_direct_question: bool  # it is short, and is one sentence or begins with a question
    days: tuple[date, date] | None = None  # a search that the model makes has the first and the last day to cover

    @property
    def is_follow_up(self) -> bool:
        """Whether it has borrowed words from the message before."""
        return any(weight < 1 for weight in self.words.values())


def read_query(message: str, earlier: Sequence[HistoryTurn] = (), *, may_be_fragment: bool = False) -> Query | None:
    """The query for a message, or None if it has nothing to look for. `earlier` are the turns before it.

    With `may_be_fragment`, a short question with one subject or none, such as "laptops?", is a follow-up too.
    """
    words, text = dict.fromkeys(_search_words(message), 1.0), _ends(message)
    asked = message
    for before in (turn.message for turn in reversed(earlier[-FOLLOW_UP_REACH:])):
        if not (is_follow_up(asked) or (may_be_fragment and _is_fragment(asked))):
            break
        if borrowed := _search_words(before):
            own = {word: weight for word, weight in words.items() if word not in _FOLLOW_UP_WORDS}
            words = dict.fromkeys(borrowed, min(BORROWED_WEIGHT, MAX_BORROWED_TOTAL / len(borrowed))) | own
        text, asked = f"{_ends(before)}\n{text}", before
    if not words:
        return None
    months = (_MONTH_NUMBERS.get(english or chinese) for english, chinese in _MONTH.findall(text))
    years = frozenset(map(int, _YEAR.findall(text)))
    return Query(text, words, years, frozenset(filter(None, months)), _is_direct_question(message.strip()))


def _search_words(message: str) -> list[str]:
    """If there are too many, identifiers are kept first, and then the words nearest to either end of the message."""
    useful = [word for word in cooperatively(_distinct_words(message)) if not is_stop_word(word)]
    if _COURTESY_WORDS.issuperset(useful):
        return []
    ranked = ((word.isalpha(), min(index, len(useful) - 1 - index), index) for index, word in enumerate(useful))
    return [useful[index] for *_, index in heapq.nsmallest(MAX_WORDS, cooperatively(ranked))]


def _distinct_words(message: str) -> dict[str, None]:
    return dict.fromkeys(word for piece in pieces(message) for word in all_words(piece))


def is_short(message: str) -> bool:
    """Whether it is short enough to be a follow-up."""
    return len(message.encode()) <= FOLLOW_UP_BYTES


def _is_fragment(message: str) -> bool:
    is_question = is_short(message) and message.rstrip().endswith(tuple(_QUESTION_MARKS))
    return is_question and len(_search_words(message)) <= 1


def is_follow_up(message: str) -> bool:
    """Whether it is short, points back at something, and asks for more: "that's it, thanks" does not."""
    if not is_short(message):
        return False
    if _FOLLOW_UP_WORDS.isdisjoint(_distinct_words(message)) and not message.lower().startswith(_FOLLOW_UP_OPENINGS):
        return False
    return any(mark in message for mark in _QUESTION_MARKS) or bool(_search_words(message))


def _is_direct_question(message: str) -> bool:
    if len(message.encode()) > DIRECT_QUESTION_BYTES:
        return False
    first_end = _SENTENCE_END.search(message)
    return not first_end or first_end[0] in _QUESTION_MARKS or first_end.end() == len(message)


def _ends(message: str) -> str:
    return message if len(message) <= 2 * TEXT_CHARS else f"{message[:TEXT_CHARS]} … {message[-TEXT_CHARS:]}"
