"""Sets a stored turn up again under the candidate settings, with only what was known at its time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from chatsvc.domain.hooks import PythonHook, as_sources
from chatsvc.domain.parts import Content, files_of, sent_sources, sources_of
from chatsvc.domain.requests import OPTIONS, ExistingSession, TurnOptions, TurnOverrides, TurnRequest
from chatsvc.domain.sessions import Session
from chatsvc.domain.spending import Spending
from chatsvc.domain.turns import Turn
from chatsvc.knowledge.search import KnowledgeSearch
from chatsvc.memory.digest import Digests
from chatsvc.memory.documents import DocumentRetriever
from chatsvc.memory.embeddings import Payer, QueryEmbedder
from chatsvc.memory.index_cache import IndexCache
from chatsvc.memory.recall import Recall
from chatsvc.memory.window import WindowLoader
from chatsvc.models.catalog import load_embedding_models, load_models
from chatsvc.models.embedding import EmbeddingModel
from chatsvc.profiles import Profile, Profiles
from chatsvc.prompts.assembly import Prompt
from chatsvc.prompts.format import PromptFormat
from chatsvc.prompts.inputs import History, PromptInputs
from chatsvc.prompts.manifest import PromptManifest, window_start_of
from chatsvc.sessions.attachments import attach
from chatsvc.settings import Settings
from chatsvc.storage.stores import Stores
from chatsvc.tools.catalog import ToolCatalog
from chatsvc.turns.admission import AdmittedTurn, prepare
from chatsvc.turns.prompting import PromptBuilder

# Turns come session by session, so an index is soon of no more use.
INDEX_CACHE_BYTES = 32 * 2**20
SESSIONS_KEPT = 32
_WINDOW_SETTINGS = {"max_turns", "summary", "summary_after_turns", "summary_after_tokens", "digest_tokens", "recall"}


class Unreplayable(Exception):
    """The message says why, in words that follow "it"."""


class _Embedder(QueryEmbedder):
    is_on = False

    def embed(self, payer: Payer, model: EmbeddingModel, text: str, seconds: float) -> NDArray[np.float32] | None:
        return super().embed(payer, model, text, seconds) if self.is_on else None


@dataclass(frozen=True)
class Rerun:
    """A stored turn as the candidate would have begun it. None of its tools can be run."""

    session: Session
    original: Turn
    admitted: AdmittedTurn
    history: History
    first_prompt: Prompt

    def prompt_with(self, content: Content, *, must_answer: bool = False) -> Prompt:
        """The prompt for a later step, as in a real turn."""
        return self.admitted.assembler.reassemble(
            replace(self.first_prompt.inputs, content=content, must_answer=must_answer)
        )


class Candidate:
    """The models and profiles of the other settings, on the stores of the `current` ones. It writes to no session.

    `charge` is given what embeddings cost. None is asked for until `allow_embeddings`, so a forecast costs nothing.
    """

    def __init__(
        self,
        stores: Stores,
        current: Settings,
        settings: Settings,
        catalog: ToolCatalog,
        hooks: Sequence[PythonHook],
        charge: Callable[[Spending], None] | None,
    ) -> None:
        self._stores, self._current, self._catalog, self.settings = stores, current, catalog, settings
        self.models = load_models(settings)
        self._embedding_models = load_embedding_models(settings) if charge else {}
        no_budgets = {"budgets": type(settings.budgets)()}
        # `after_reply` checks the candidate's replies. `before_turn` only decides which sessions may be quoted.
        hooks = [it for it in hooks if not it.profiles or set(it.profiles) <= settings.profiles.keys()]
        self.profiles = Profiles(settings.model_copy(update=no_budgets), self.models, self._embedding_models, hooks)
        for profile in self.profiles:
            profile.fallbacks = ()  # so it is the profile's own model that is compared
        self._embedder = _Embedder(lambda _user, _key, spent: charge(spent) if charge else None)
        self._windows = WindowLoader(stores)
        self._starts: dict[int, tuple[int, int]] = {}  # by session, a turn's number and where its window began

    def allow_embeddings(self) -> None:
        """From now on, recall and knowledge go by meaning where the settings say so."""
        self._embedder.is_on = True

    def close(self) -> None:
        """Disconnect from the models and hooks."""
        self.profiles.close()
        for model in self.models.values():
            model.backend.close()
        for embedding_model in self._embedding_models.values():
            embedding_model.encoder.close()

    def set_up(self, turn: Turn) -> Rerun:
        """Raises Unreplayable, or the ChatError with which the candidate would have refused the turn."""
        session = replace(self._stores.sessions.get(turn.session_id), as_of=turn.created_at)
        if not (profile := self.profiles.get(turn.profile)):
            raise Unreplayable(f"has the profile '{turn.profile}', which the settings lack; see `formerly`")
        if not turn.subject:
            raise Unreplayable("has no message of the user's")
        if self._stores.replays.has_lost_history(session, turn):
            raise Unreplayable("follows turns that have been edited away since")
        manifests, end = self._stores.history.manifests(session, turn.number), turn.replaces or turn.number
        if turn.replaces and manifests and manifests[0].follow_up:
            raise Unreplayable("continues a reply that was cut off, which is replayed by itself")
        admitted = self._admit(session, turn, profile, self._options(session, manifests), end)
        history = self._history(session, turn, admitted, manifests, end)
        return Rerun(
            session,
            turn,
            admitted,
            history,
            self._prompts.build_from(session, admitted, admitted.question, history, end),
        )

    @cached_property
    def _prompts(self) -> PromptBuilder:
        stores, limits = self._stores, self.settings.limits.model_copy(update={"recall_cache_bytes": INDEX_CACHE_BYTES})
        indexes = IndexCache(stores, self.settings.model_copy(update={"limits": limits}))
        digests, recall = Digests(indexes, stores.quotes), Recall(indexes, self._embedder)
        documents = DocumentRetriever(stores)
        return PromptBuilder(
            self._windows, digests, recall, stores.memories, documents, stores.files, self.settings.timezone
        )

    @cached_property
    def _knowledge(self) -> KnowledgeSearch:
        return KnowledgeSearch(self._stores, self.settings.profiles, self._embedding_models, self._embedder)

    def _options(self, session: Session, manifests: Sequence[PromptManifest]) -> TurnOptions:
        stored = self._stores.history.format_json(session, manifests[0]) if manifests else None
        supplied = stored and PromptFormat.from_json(stored).supplied
        return OPTIONS.validate_json(supplied) if supplied else TurnOptions(TurnOverrides(), {})

    def _admit(self, session: Session, turn: Turn, profile: Profile, options: TurnOptions, end: int) -> AdmittedTurn:
        is_opening = bool(profile.settings.task) and self._windows.is_first(session, turn.message, end)
        question = PromptInputs(turn.message, is_opening, content=tuple(sent_sources(turn.content)))
        admitted = prepare(
            profile, options, question, self._catalog, turn.created_at.astimezone(self.settings.timezone).date()
        )
        if file_ids := [it.file_id for it in files_of(turn.content)]:
            question = attach(question, session.user, file_ids, self._stores.files, profile, admitted.assembler)
        inert = {name: replace(tool, run=None) for name, tool in admitted.tools.items()}
        found = [it for it in sources_of(turn.content) if it.role == "tool" and not it.step]
        before = self._current.profiles.get(self._current.profile_name(turn.profile))
        if before and set(before.knowledge) != set(profile.settings.knowledge):
            request = TurnRequest(ExistingSession(session.id), turn.message, replaces=end)
            documents = self._knowledge.for_turn(session.user, session, profile.name, request)
            found = [*(() if before.knowledge else found), *as_sources(documents)]
        return replace(admitted, question=question, tools=inert).with_found(found)

    def _history(
        self, session: Session, turn: Turn, admitted: AdmittedTurn, manifests: Sequence[PromptManifest], end: int
    ) -> History:
        profile, before = admitted.profile, self._current.profiles.get(self._current.profile_name(turn.profile))
        has_same_sizes = manifests and (manifests[0].budget, manifests[0].history_tokens) == (
            admitted.assembler.budget,
            profile.sizes.history,
        )
        if (
            has_same_sizes
            and before
            and all(getattr(before, it) == getattr(profile.settings, it) for it in _WINDOW_SETTINGS)
        ):
            start = window_start_of(manifests) if manifests[0].window else end
            return self._windows.load_past(session, profile, start, end, manifests[0].summary or 0)
        start = self._simulated_start(session, admitted, end)
        written = (manifests[0].summary or 0) if manifests else 0  # any later summary did not exist yet
        return self._windows.load_past(session, profile, start, end, written if start > 1 else 0)

    def _simulated_start(self, session: Session, admitted: AdmittedTurn, end: int) -> int:
        """Where the window would begin, had the candidate trimmed it after each earlier turn."""
        reached, start = self._starts.get(session.key, (1, 1))
        reached, start = (reached, start) if reached <= end else (1, 1)
        window = []
        for turn in self._windows.iter_turns(session, admitted.profile, start, end - 1):
            window.append(turn)
            if turn.number >= reached:
                start = admitted.assembler.trim_ahead(History(start, window)).start
                window = [it for it in window if it.number >= start]
        self._starts = dict([*self._starts.items(), (session.key, (end, start))][-SESSIONS_KEPT:])
        return start
