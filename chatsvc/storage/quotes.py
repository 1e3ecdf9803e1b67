"""Reads again what a prompt quotes by reference: saved memories, and passages that can be erased without it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import sqlalchemy as sa

from chatsvc.domain.lifecycle import HAS_QUOTABLE_REPLY, IS_IN_PROMPTS, IS_REMEMBERED
from chatsvc.domain.quotes import Reference
from chatsvc.prompts.inputs import Passage, PromptInputs
from chatsvc.prompts.quotations import Quoted, references_in
from chatsvc.storage.recall import history_turn
from chatsvc.storage.sql.database import Database
from chatsvc.storage.sql.schema import memories, sessions
from chatsvc.storage.sql.statements import Statement, given_rows

# CROSS JOIN makes SQLite start from the given rows.
_TURNS = f"""SELECT sessions.id, number, message,
        CASE WHEN given.whole = 1 AND {HAS_QUOTABLE_REPLY} THEN reply ELSE '' END AS reply,
        CASE WHEN given.whole = 1 AND {HAS_QUOTABLE_REPLY} THEN parts END AS parts
    FROM {{given}} CROSS JOIN sessions CROSS JOIN turns
    WHERE sessions.id = given.session AND sessions.user_id = :user AND (deleted_at IS NULL OR sessions.id = :own)
        AND session_key = sessions.key AND number = given.turn AND {IS_REMEMBERED}"""
_GIVEN = {"session": "text", "turn": "int", "whole": "int"}
_ANY_VERSION, _CURRENT = Statement(_TURNS, _GIVEN), Statement(f"{_TURNS} AND {IS_IN_PROMPTS}", _GIVEN)


class QuoteStore:
    """It only ever reads one user's data."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def read(
        self,
        user: str,
        references: Iterable[Reference],
        memory_ids: Sequence[str] = (),
        *,
        own: str = "",
        only_current: bool = False,
    ) -> Quoted:
        """Whatever the user still has of these. The session `own` is read even if it is hidden.

        With `only_current`, turns that have been edited away count as gone.
        """
        found, is_whole = Quoted({}, {}), dict[tuple[str | None, int], bool]()
        for it in references:
            is_whole[it.session_id, it.number] = it.side != "message" or is_whole.get((it.session_id, it.number), False)
        if is_whole:
            given = given_rows({"session": it[0], "turn": it[1], "whole": int(whole)} for it, whole in is_whole.items())
            query = (_CURRENT if only_current else _ANY_VERSION).bind(rows=given, user=user, own=own)
            found.turns.update({(row[0], row[1]): history_turn(*row[1:]) for row in self._database.fetch(query)})
        if memory_ids:
            kept = sa.select(*memories.c["id", "text"]).outerjoin(sessions, sessions.c.key == memories.c.session_key)
            kept = kept.where(memories.c.user_id == user, sessions.c.deleted_at.is_(None))
            with self._database.read() as connection:
                rows = connection.execute(kept.where(memories.c.id.in_(memory_ids)))
                found.memories.update({row.id: row.text for row in rows})
        return found

    def up_to_date(self, user: str, inputs: PromptInputs) -> PromptInputs:
        """`inputs` less what has been erased or changed since they were read, and with the text of searches' results.

        If that changes nothing, it is the same object. A digest that has changed must be written again.
        """
        digest = inputs.digest
        references = [
            *(it.reference for it in inputs.passages if it.session_id),
            *(digest.references if digest else ()),
            *references_in(inputs.content),
        ]
        if not (references or inputs.memories):
            return inputs
        left = self.read(user, references, [it.id for it in inputs.memories])

        def remaining(passages: Sequence[Passage]) -> list[Passage]:
            return [it for it in passages if not it.session_id or it.text == left.text(it.reference)]

        passages, content = remaining(inputs.passages), left.with_results(inputs.content)
        saved = [it for it in inputs.memories if it.text == left.memories.get(it.id)]
        if digest and len(kept := remaining(digest.passages)) < len(digest.passages):
            digest = digest.with_only(kept)
        is_same = (len(passages), len(saved), content) == (len(inputs.passages), len(inputs.memories), inputs.content)
        if is_same and digest is inputs.digest:
            return inputs
        return replace(inputs, passages=passages, memories=saved, content=content, digest=digest)
