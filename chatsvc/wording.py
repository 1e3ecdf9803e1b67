"""Chooses the language in which the service speaks to a user."""

from collections.abc import Iterator
from contextlib import suppress

from chatsvc.domain.errors import NotFound, StorageUnavailable
from chatsvc.domain.languages import Localised, best_match, in_language, primary
from chatsvc.domain.notices import NOTICES, SHOWN_AS_REPLIES, NoticeCode
from chatsvc.settings import Settings
from chatsvc.storage.search.languages import language_of
from chatsvc.storage.stores import Stores

RECENT_MESSAGES = 5


class Wording:
    """What the user writes counts most. Then comes the language of their session, and last the setting `language`."""

    def __init__(self, settings: Settings, stores: Stores) -> None:
        self._stores = stores
        self._default = settings.language
        self.notices = {code: _merged(shipped, settings.notices.get(code, {})) for code, shipped in NOTICES.items()}

    def desk_notices(self) -> list[str]:
        """Every wording of the notices that a client may show, and so send back, as the assistant's message."""
        return [text for code in SHOWN_AS_REPLIES for text in self.notices[code].values()]

    def say(self, code: NoticeCode, session_id: str | None, message: str = "") -> str:
        """A notice for the user of this session, whose latest message may not be stored yet."""
        return self.localised(self.notices[code], session_id, message)

    def localised(self, text: Localised, session_id: str | None, message: str = "") -> str:
        """The same, for any text. The database is asked only if the message does not settle the language."""
        if isinstance(text, str):
            return text
        written = language_of(message)
        if len(alike := [tag for tag in text if primary(tag) == written]) == 1:
            return text[alike[0]]
        clues = [*filter(None, [written]), *self._languages_of(session_id), self._default]
        chosen = best_match(clues, text)
        # Writing tells only the language, so a region comes from the first tag that has one.
        return in_language(text, [it for it in clues if chosen and primary(it) == primary(chosen) != it] + clues)

    def _languages_of(self, session_id: str | None) -> Iterator[str]:
        with suppress(NotFound, StorageUnavailable):
            session = self._stores.sessions.get(session_id or "")
            recent = self._stores.turns.last_messages(session, RECENT_MESSAGES, session.turn_count)
            yield from filter(None, [*map(language_of, reversed(recent)), session.language])


def _merged(shipped: dict[str, str], own: dict[str, str]) -> dict[str, str]:
    """The operator's `zh` or `zh_cn` replaces the shipped `zh-CN`, and their `zh-TW` stands beside it."""
    replacing = {tag.lower().replace("_", "-") for tag in own}
    return {tag: it for tag, it in shipped.items() if replacing.isdisjoint({tag.lower(), primary(tag)})} | own
