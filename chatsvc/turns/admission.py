"""The first step of a turn: every check that can be made before anything is stored."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

from chatsvc.domain.callers import Caller, Scope
from chatsvc.domain.errors import Forbidden, InvalidRequest, NotFound, SessionBusy
from chatsvc.domain.files import File
from chatsvc.domain.parts import files_of
from chatsvc.domain.requests import AfterTurn, NewSession, TurnOptions, TurnOverrides, TurnRequest, TurnTarget
from chatsvc.domain.sessions import Session
from chatsvc.domain.text import repair_text, require_length
from chatsvc.domain.turns import Turn
from chatsvc.memory.window import WindowLoader
from chatsvc.profiles import Profile, Profiles
from chatsvc.prompts.assembly import Assembler
from chatsvc.prompts.inputs import PromptInputs
from chatsvc.prompts.json_schema import JsonSchema
from chatsvc.settings import Settings
from chatsvc.storage.stores import Stores
from chatsvc.tools.catalog import ToolCatalog, Toolset
from chatsvc.turns.attachments import attach


@dataclass(frozen=True)
class AdmittedTurn:
    """A turn that has passed the checks, with what was worked out for it on the way."""

    profile: Profile
    options: TurnOptions
    tools: Toolset
    schema: JsonSchema | None
    assembler: Assembler
    question: PromptInputs  # the new message with its files, and no history yet


class Admission:
    """Checks who may ask for what, and that the message fits. It writes nothing."""

    def __init__(
        self, stores: Stores, settings: Settings, profiles: Profiles, windows: WindowLoader, tools: ToolCatalog
    ) -> None:
        self._stores = stores
        self._settings = settings
        self._profiles = profiles
        self._windows = windows
        self._tools = tools

    def find_session(self, caller: Caller, target: TurnTarget) -> Session | None:
        """The caller's session that a request is for, or None if it asks for a new one. Raises NotFound."""
        if isinstance(target, NewSession):
            return None
        session = self._stores.sessions.get_owned(caller.user, target.session_id)
        if isinstance(target, AfterTurn) and self._stores.turns.get(session, target.number).is_under_way:
            raise SessionBusy.with_turn(session.id, target.number)
        return session

    def admit(self, caller: Caller, session: Session | None, request: TurnRequest) -> AdmittedTurn:
        """Check a request for the session that `find_session` gave. Raises the error that refuses it, if any."""
        profile = self._choose_profile(caller, session, request)
        _require_allowed(caller, profile, request.overrides)
        limit = self._settings.limits.message_chars
        require_length("instructions", request.overrides.instructions or "", limit)
        require_length("message", request.message, limit)
        if not (request.message.strip() or request.attachments):
            raise InvalidRequest("message: it is empty.")
        claims = {name: caller.claims[name] for name in profile.settings.claims if name in caller.claims}
        claims = json.loads(repair_text(json.dumps(claims, ensure_ascii=False))) if claims else {}  # they may be stored
        is_opening = not request.history and self._is_opening(session, profile, request.replaces)
        admitted = self._prepare(
            profile, TurnOptions(request.overrides, claims), PromptInputs(request.message, is_opening)
        )
        if request.attachments:
            files = self._find_files(caller, request.attachments)
            question = attach(admitted.question, files, self._stores.files, profile, admitted.assembler)
            admitted = replace(admitted, question=question)
        admitted.assembler.require_fit(admitted.question)
        return admitted

    def readmit(self, session: Session, turn: Turn) -> AdmittedTurn:
        """Prepare to take a stored turn further, under today's settings. Its caller was checked when it was stored."""
        if not (profile := self._profiles.get(turn.profile)):
            raise InvalidRequest(f"The turn's profile, '{turn.profile}', does not exist any more.")
        is_opening = self._is_opening(session, profile, None) if turn.status == "queued" else turn.opening
        question = PromptInputs(turn.message, is_opening, content=tuple(files_of(turn.content)))
        return self._prepare(profile, self._stores.pending.options(session, turn.number), question)

    def _prepare(self, profile: Profile, options: TurnOptions, question: PromptInputs) -> AdmittedTurn:
        overrides, schema = options.overrides, profile.schema
        if overrides.tools and not profile.model.settings.takes_tools:
            raise InvalidRequest(
                f"tools: the model of the profile '{profile.name}' cannot call tools. "
                f"See models.{profile.model.key}.tools in the settings."
            )
        if overrides.reply_schema is not None:
            if schema:
                raise InvalidRequest(f"reply_schema: the profile '{profile.name}' has a schema of its own.")
            try:
                schema = JsonSchema.of_request(overrides.reply_schema)
            except ValueError as error:
                raise InvalidRequest(f"reply_schema: it {error}.") from None
        tools = self._tools.toolset(profile.settings.tools, overrides.tools or ())
        today = self._stores.clock().astimezone(self._settings.timezone).date()
        assembler = profile.assembler(options.claims, today, overrides, [tool.definition for tool in tools.values()])
        return AdmittedTurn(profile, options, tools, schema, assembler, question)

    def _choose_profile(self, caller: Caller, session: Session | None, request: TurnRequest) -> Profile:
        if isinstance(request.target, NewSession):
            return self._profiles.choose(caller, request.target.profile)
        assert session
        profile = self._profiles.choose(caller, request.profile or session.profile)
        # After the first turn, a change would let a user carry one profile's replies into another.
        if profile.name != session.profile and session.turn_count and not caller.has_scope(Scope.DEVELOPER):
            raise InvalidRequest(f"model: this session's profile is '{session.profile}', and it cannot be changed.")
        return profile

    def _is_opening(self, session: Session | None, profile: Profile, replaces: int | None) -> bool:
        return bool(profile.settings.task) and (not session or self._windows.is_opening(session, profile, replaces))

    def _find_files(self, caller: Caller, file_ids: Sequence[str]) -> list[File]:
        try:
            return [self._stores.files.get_owned(caller.user, file_id) for file_id in dict.fromkeys(file_ids)]
        except NotFound:
            raise NotFound("attachments: there is no such file. An upload that is not used expires.") from None


def _require_allowed(caller: Caller, profile: Profile, overrides: TurnOverrides) -> None:
    supplied = {
        "instructions": overrides.instructions is not None,
        "sampling": (overrides.temperature, overrides.top_p, overrides.reply_tokens) != (None, None, None),
        "tools": bool(overrides.tools),
    }
    for name, is_supplied in supplied.items():
        if is_supplied and name not in profile.settings.allow and not caller.has_scope(Scope.DEVELOPER):
            raise Forbidden(
                f"Supplying {'sampling values' if name == 'sampling' else name} needs a token with the 'developer' "
                f"scope, or '{name}' in the setting profiles.{profile.name}.allow."
            )
