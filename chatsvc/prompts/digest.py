"""Fits the digest into its room."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from chatsvc.concurrency import cooperatively
from chatsvc.domain.text import digest as hashed
from chatsvc.prompts.counting import MESSAGE_OVERHEAD, TokenCounter
from chatsvc.prompts.format import PromptFormat
from chatsvc.prompts.inputs import Digest, Passage


@dataclass(frozen=True)
class DigestWriter:
    """Renders and counts digests of up to `room` tokens, for one model."""

    format: PromptFormat
    counter: TokenCounter
    room: int

    def choose(self, ranked: Iterable[tuple[tuple[int, ...], Passage]], before: int) -> Digest:
        """The digest of the first passages that fit. Each comes with a key that sorts them as they were said."""
        count, chosen, headings = self.counter.count, list[tuple[tuple[int, ...], int, Passage]](), set[str]()
        left = self.room - MESSAGE_OVERHEAD
        for rank, (when, passage) in enumerate(cooperatively(ranked)):
            fence = self.format.digest_fence if passage.side == "message" else self.format.staff_fence
            day = f"{passage.side} {passage.day}"
            opening = ("" if fence in headings else f"\n\n{fence}") + ("" if day in headings else f"[{passage.day}]\n")
            if (cost := count(f"{opening}{self.format.digest_line(passage)}\n")) <= left:
                chosen.append((when, rank, passage))
                headings |= {fence, day}
                left -= cost
        chosen.sort()
        digest = Digest(before, self.room, [it for *_, it in chosen], [rank for _, rank, _ in chosen])
        return self._written(digest, self.room - left if chosen else 0)

    def write(self, digest: Digest) -> Digest:
        """A digest whose passages have changed, or that was written for another model."""
        text = self.format.digest_text(digest.passages)
        return self._written(digest, MESSAGE_OVERHEAD + self.counter.count(text) if text else 0)

    def shortened(self, digest: Digest) -> Digest:
        """As much of a digest as fits into this writer's room."""
        ranked = sorted(zip(digest.ranks, enumerate(digest.passages), strict=True))
        return self.choose((((position,), passage) for _, (position, passage) in ranked), digest.before)

    def _written(self, digest: Digest, tokens: int) -> Digest:
        others = [it.reference for it in digest.passages if it.session_id]
        places = "".join(f"{it.session_id} {it.number} {it.side} {it.start} {it.end};" for it in digest.passages)
        text, name = self.format.digest_text(digest.passages), hashed(places)[:12] if places else ""
        return replace(digest, references=others, text=text, tokens=tokens, id=name, recorded_in=None)
