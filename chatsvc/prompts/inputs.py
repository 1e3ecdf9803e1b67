"""The pieces of a conversation that a prompt is built from."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from typing import Literal, NamedTuple

from chatsvc.domain.parts import Content, FilePart, author_of, files_of, for_prompts, quotable_tools
from chatsvc.domain.quotes import Reference, Side, checksum
from chatsvc.domain.sessions import Summary
from chatsvc.domain.turns import Omitted, Turn

RefusedReasoning = Literal["none", "earlier", "all"]
USUAL_BYTES_PER_IMAGE_TOKEN = 600  # for an image whose size was not recorded


class HistoryTurn(NamedTuple):
    """An earlier turn, as prompts use it. `tokens` counts what it holds, without the template's markers.

    It is a tuple because each request makes a whole window of them.
    """

    number: int
    message: str
    reply: str
    opening: bool = False
    tokens: int = 0
    content: Content = ()  # empty unless the turn has files or tool calls, or is by staff; see `for_prompts`
    is_abridged: bool = False  # to make room, its images are only named and its tools' results are shortened
    is_unanswered: bool = False  # it failed with no call, so only its message is left
    verbatim_in: str = ""  # see `PromptFormat.wording`

    @classmethod
    def of(cls, turn: Turn) -> "HistoryTurn":
        """A turn that has just ended. Its tokens are not counted yet."""
        return cls(turn.number, turn.message, turn.reply, turn.opening, content=for_prompts(turn.content))

    @property
    def tools(self) -> str:
        """The turn's tool calls and their results, as text."""
        return quotable_tools(self.content)

    @property
    def is_by_staff(self) -> bool:
        """Whether a member of staff wrote its reply."""
        return bool(self.content and author_of(self.content))


class Passage(NamedTuple):
    """A quoted piece of an earlier turn: characters `start` to `end` of its message, its reply or its tools."""

    number: int
    side: Side
    start: int
    end: int
    day: date
    text: str
    session_id: str | None = None  # set if it is from another of the user's sessions

    @property
    def reference(self) -> Reference:
        """What is stored in its place."""
        return Reference(self.session_id, self.number, self.side, self.start, self.end, self.day, checksum(self.text))


@dataclass(frozen=True)
class Digest:
    """The user's own words from outside the window, and those of staff, which are the passages of replies.

    The fields from `references` on follow from the passages. `DigestWriter` fills them in.
    """

    before: int = 0  # it was chosen for a window that begins with this turn
    room: int = 0  # and to fit this many tokens
    passages: Sequence[Passage] = ()  # in the order that they were said
    ranks: Sequence[int] = ()  # of each passage. The lowest is the last to go.
    references: Sequence[Reference] = ()  # of the passages that are from other sessions
    text: str = ""
    tokens: int = 0
    id: str = ""
    recorded_in: int | None = None  # the turn whose manifests list its passages

    @property
    def is_written(self) -> bool:
        """Whether it has its text."""
        return bool(self.text or not self.passages)

    def with_only(self, kept: Sequence[Passage]) -> "Digest":
        """The digest with only some of its passages. It has to be written again."""
        rank_of = dict(zip(self.passages, self.ranks, strict=True))
        return Digest(self.before, self.room, kept, [rank_of[it] for it in kept])


@dataclass(frozen=True)
class PromptStart:
    """How a prompt began. The next one begins in the same way if it can, so that the server finds that in its cache."""

    day: date | None  # the one in its system text
    memories: tuple[str, ...]  # the IDs of those in its system message
    summary: int | None  # the last turn that its summary covers
    first_turn: int | None
    abridged_through: int
    history_tokens: int  # its profile's `Sizes.history`


@dataclass(frozen=True)
class History:
    """What a session brings to its next prompt: the turns from number `start` on, and a summary of earlier ones.

    `turns` may begin before `start`, with turns that have been trimmed and that the summary does not cover yet.
    """

    start: int = 1
    turns: Sequence[HistoryTurn] = ()
    summary: Summary | None = None
    earlier: Omitted = field(default_factory=Omitted)  # all that came before `turns`
    previous: PromptStart | None = None
    digest: Digest | None = None  # that of the previous prompt
    copy_id: str | None = field(default=None, compare=False)  # of the hot copy that it was read from

    @property
    def summarised(self) -> int:
        """The number of the last turn that the summary covers, or 0."""
        return self.summary.through if self.summary else 0

    @property
    def trimmed(self) -> int:
        """How many of `turns` come before `start`."""
        return bisect_left(self.turns, self.start, key=lambda turn: turn.number)

    def without_attempts_at(self, question: "PromptInputs") -> "History":
        """The history without its last turns, if they failed and `question` is their message again."""
        turns, asked = self.turns, (question.message, files_of(question.content))
        while turns and turns[-1].is_unanswered and (turns[-1].message, files_of(turns[-1].content)) == asked:
            turns = turns[:-1]
        return self if len(turns) == len(self.turns) else replace(self, turns=turns)

    def with_last(self, kept: Sequence[HistoryTurn]) -> "History":
        """The history with only its last turns, which `kept` gives as they are to be."""
        dropped = self.turns[: len(self.turns) - len(kept)]
        files = tuple(file.file_id for turn in dropped for file in files_of(turn.content))
        return replace(self, turns=kept, earlier=self.earlier + Omitted(len(dropped), files))


@dataclass(frozen=True)
class SavedMemory:
    """One of the user's saved memories, as a prompt holds it."""

    id: str
    text: str
    day: date | None = None  # when it was saved


class ExcerptLabel(NamedTuple):
    """What a prompt says of an excerpt besides its text."""

    heading: str = ""  # see `Section`
    order: int = 0  # of its document, among those that are quoted
    note: str = ""  # about its document


@dataclass(frozen=True)
class Excerpt:
    """A piece of a document that the prompt does not hold whole: characters `start` to `end` of its text."""

    file_id: str
    name: str
    start: int
    end: int
    text: str
    label: ExcerptLabel


@dataclass(frozen=True)
class FollowUp:
    """What a second request for the same step adds to the prompt: the reply so far, and what to do about it.

    With no `request`, a text prompt ends with `reply`, and the model continues from there.
    """

    reply: str
    request: str | None


@dataclass(frozen=True)
class PromptInputs:
    """Everything in a prompt that comes from the conversation."""

    message: str
    opening: bool = False  # the message is the input of the profile's `task`
    summary: Summary | None = None
    window: Sequence[HistoryTurn] = ()
    passages: Sequence[Passage] = ()
    follow_up: FollowUp | None = None
    content: Content = ()  # the message's files, and the steps that this turn has taken so far
    max_result_bytes: int | None = None  # the results of those steps are shortened to this
    reasoning_from: int = 0  # the steps before this one go without their reasoning
    must_answer: bool = False  # it is the turn's last step, so the model may call no tool
    excerpts: Sequence[Excerpt] = ()
    memories: Sequence[SavedMemory] = ()
    files: Mapping[str, str] = field(default_factory=dict)  # `FileContent.for_model` of `whole_files` and scans, by ID
    # These two keep the system message as it was. Today's date and these memories then go with the new message.
    system_day: date | None = None
    late_memories: tuple[str, ...] = ()  # IDs
    refused_reasoning: RefusedReasoning = "none"  # whose the server would not take back: earlier turns', or any
    digest: Digest | None = None
    hides_scans: bool = False  # the server would not take the pictures of scanned pages

    @property
    def without_history(self) -> "PromptInputs":
        """Only what belongs to the new message."""
        return replace(self, summary=None, digest=None, window=(), passages=())

    @property
    def whole_files(self) -> list[FilePart]:
        """The attachments that the prompt holds in full."""
        attached = ((file, turn.is_abridged) for turn in self.window if turn.content for file in files_of(turn.content))
        earlier = (file for file, is_abridged in attached if not (is_abridged and file.is_image))
        return [file for file in (*earlier, *files_of(self.content)) if not file.in_excerpts]

    @property
    def scanned_files(self) -> list[FilePart]:
        """The attachments whose scanned pages the prompt holds as pictures, if the model reads those."""
        contents = [*(turn.content for turn in self.window if turn.content and not turn.is_abridged), self.content]
        return [] if self.hides_scans else [file for content in contents for file in files_of(content) if file.scans]

    @property
    def early_memories(self) -> list[SavedMemory]:
        """The saved memories that go in the system message."""
        return [memory for memory in self.memories if memory.id not in self.late_memories]


def image_bytes(content: Content) -> int:
    """What the images among these parts take of a request."""
    images = (file for file in files_of(content) if file.image_ids)
    return sum(file.sent_bytes or file.image_tokens * USUAL_BYTES_PER_IMAGE_TOKEN for file in images)
