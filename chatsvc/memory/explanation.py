"""Answers "why did it forget?": where the earlier passages with a phrase went when a turn's prompt was built."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import partial
from itertools import chain, islice
from typing import Literal
from zoneinfo import ZoneInfo

from chatsvc.concurrency import cooperatively
from chatsvc.domain import lifecycle
from chatsvc.domain.errors import InvalidRequest
from chatsvc.domain.hooks import PythonHook
from chatsvc.domain.lifecycle import Forgotten
from chatsvc.domain.paging import iter_pages
from chatsvc.domain.quotes import SIDES, Side
from chatsvc.domain.sessions import Session
from chatsvc.domain.turns import Turn
from chatsvc.hooks import screened_alike
from chatsvc.memory.query import read_query
from chatsvc.prompts.assembly import Prompt
from chatsvc.prompts.inputs import HistoryTurn, Passage
from chatsvc.prompts.quotations import references_in
from chatsvc.settings import Settings
from chatsvc.storage.archive.queries import Filters
from chatsvc.storage.search.index import MAX_TOOL_CHARS
from chatsvc.storage.search.passages import passage_spans
from chatsvc.storage.search.terms import Search, is_found, loose_search
from chatsvc.storage.stores import Stores

MAX_PASSAGES, MAX_TURNS_READ = 50, 200

# Where a passage went, from the best place to the worst, with what each means.
Place = Literal[
    "window", "digest", "recalled", "searched", "shortened", "outranked", "edited_away", "failed", "forgotten",
    "other_session",
]  # fmt: skip
MEANINGS: dict[Place | Literal["never_said"], str] = {
    "window": "The model had it, in the window.",
    "digest": "The model had it, in the digest.",
    "recalled": "The model had it, as a recalled passage.",
    "searched": "The model found it with search_history.",
    "shortened": "Its turn was in the window, but that turn's tool results were shortened to make room.",
    "outranked": "It was outside the window, and neither the digest nor recall chose it.",
    "edited_away": "An edit had taken it out of the conversation.",
    "failed": "Its turn had failed or been withdrawn.",
    "forgotten": "It is not quoted, since it was forgotten on request or with a deleted memory.",
    "other_session": "It is in another session, which this profile does not quote.",
    "never_said": "No earlier turn that is still stored has these words. Attached files are not searched.",
}


@dataclass(frozen=True)
class Finding:
    """One earlier passage that has the phrase."""

    session_id: str
    turn: int
    side: Side
    day: date
    text: str
    place: Place
    shared_words: list[str]  # with the turn's message. Recall by words needs some.


@dataclass(frozen=True)
class Explanation:
    """`verdict` is the best place that any of the passages had."""

    verdict: Place | Literal["never_said"]
    items: list[Finding]
    has_more: bool
    in_summary: bool
    in_memories: bool


@dataclass(frozen=True)
class Explainer:
    """A turn's prompts are the record of what the model had, so nothing is ranked again."""

    stores: Stores
    settings: Settings
    hooks: Sequence[PythonHook]

    def explain(self, session: Session, turn: Turn, prompts: Sequence[Prompt], phrase: str) -> Explanation:
        """The passages that have the words of `phrase`, in the turns that a search of the archive finds."""
        name = self.settings.profile_name(turn.profile)
        profile, profiles = self.settings.profiles.get(name), self.stores.recall.profiles_of(session.user)
        quoted = set[str]()
        if profile and profile.recall_scope == "user":
            quoted.update(screened_alike(name, self.settings, self.hooks) or profiles.values())
        in_scope = {session_id: it in quoted for session_id, it in profiles.items()}
        return _Inquiry(self.stores, self.settings.timezone, session, turn, prompts, in_scope).explain(phrase)


@dataclass(frozen=True)
class _Inquiry:
    """The question about one turn."""

    stores: Stores
    timezone: ZoneInfo
    session: Session
    turn: Turn
    prompts: Sequence[Prompt]
    in_scope: Mapping[str, bool]  # for each session that the user has not deleted, whether the profile quotes it

    def explain(self, phrase: str) -> Explanation:
        if not (search := loose_search(phrase)):
            raise InvalidRequest("phrase: it has no word to look for.")
        has_phrase, inputs = partial(is_found, search), self.prompts[0].inputs
        earlier = list(islice(self._earlier_turns(phrase), MAX_TURNS_READ + 1))
        branch = set(self.stores.branches.tree(self.session).path_to(self.turn.number))
        forgotten = self.stores.memories.forgotten_turns(self.session.user)
        placed = [
            (self._place_in_prompts(passage) or self._why_not(turn, passage, branch, forgotten), passage)
            for turn in cooperatively(earlier)
            for passage in _with_phrase(list(self._passages(turn)), search)
        ]
        order = list(MEANINGS)
        placed.sort(key=lambda it: (order.index(it[0]), it[1].side, -it[1].day.toordinal(), -it[1].number))
        return Explanation(
            placed[0][0] if placed else "never_said",
            [self._finding(*it) for it in placed[:MAX_PASSAGES]],
            has_more=len(placed) > MAX_PASSAGES or len(earlier) > MAX_TURNS_READ,
            in_summary=bool(inputs.summary and has_phrase(inputs.summary.text)),
            in_memories=any(has_phrase(memory.text) for memory in inputs.memories),
        )

    def _earlier_turns(self, phrase: str) -> Iterator[Turn]:
        """This session's, and then those of the user's other sessions that they have not deleted."""
        session, archive = self.session, self.stores.archive
        own, others = (
            chain.from_iterable(iter_pages(partial(archive.turns, filters), MAX_TURNS_READ))
            for filters in (
                Filters(q=phrase, session_id=session.id),
                Filters.model_construct(q=phrase, user=session.user, until=self.turn.created_at),
            )
        )
        yield from (turn for turn in cooperatively(own) if turn.number < self.turn.number)
        visible = self.in_scope.keys() - {session.id}
        yield from (turn for turn in cooperatively(others) if turn.session_id in visible)

    def _passages(self, turn: Turn) -> Iterator[Passage]:
        day, quotable = turn.created_at.astimezone(self.timezone).date(), HistoryTurn.of(turn)
        session_id = None if turn.session_id == self.session.id else turn.session_id
        for side, text in zip(SIDES, (turn.message, turn.reply, quotable.tools[:MAX_TOOL_CHARS]), strict=True):
            for start, end in passage_spans(text):
                yield Passage(turn.number, side, start, end, day, text[start:end], session_id)

    def _place_in_prompts(self, passage: Passage) -> Place | None:
        inputs = self.prompts[0].inputs
        held = None if passage.session_id else next((it for it in inputs.window if it.number == passage.number), None)
        if held and (passage.side == "message" or not held.is_unanswered):
            return "shortened" if passage.side == "tools" and held.is_abridged else "window"
        # Of passages with the same text, only one is quoted.
        quoted: dict[Place, Sequence[Passage]] = {
            "digest": inputs.digest.passages if inputs.digest else (),
            "recalled": inputs.passages,
        }
        for place, passages in quoted.items():
            if any(it.text == passage.text or self._overlaps(it, passage) for it in passages):
                return place
        found = (Passage(*it[1:6], "", it.session_id) for it in references_in(self.prompts[-1].inputs.content))
        return "searched" if any(self._overlaps(it, passage) for it in found) else None

    def _overlaps(self, one: Passage, other: Passage) -> bool:
        texts = {(it.session_id or self.session.id, it.number, it.side) for it in (one, other)}
        return len(texts) == 1 and one.start < other.end and other.start < one.end

    def _why_not(
        self, turn: Turn, passage: Passage, branch: set[int], forgotten: Mapping[tuple[str, int], Forgotten]
    ) -> Place:
        is_own, is_message = turn.session_id == self.session.id, passage.side == "message"
        if not (lifecycle.took_effect(turn) or (is_message and turn.status == "failed" and turn.message_stays)):
            return "failed"
        if turn.number not in branch if is_own else turn.superseded_by:
            return "edited_away"
        if (how_much := forgotten.get((turn.session_id, turn.number))) and (how_much == "turn" or not is_message):
            return "forgotten"
        return "outranked" if is_own or self.in_scope[turn.session_id] else "other_session"

    def _finding(self, place: Place, passage: Passage) -> Finding:
        query = read_query(self.turn.message, self.prompts[0].inputs.window)
        shared = [word for word in (query.words if query else ()) if is_found(loose_search(word), passage.text)]
        session_id = passage.session_id or self.session.id
        return Finding(session_id, passage.number, passage.side, passage.day, passage.text, place, shared)


def _with_phrase(passages: Sequence[Passage], search: Search) -> list[Passage]:
    """Those of a turn's passages that have all the words. If the turn has them only apart, those that have any."""
    if whole := [it for it in passages if is_found(search, it.text)]:
        return whole
    if not is_found(search, " ".join(it.text for it in passages)):
        return []
    return [it for it in passages if is_found([[word] for reading in search for word in reading], it.text)]
