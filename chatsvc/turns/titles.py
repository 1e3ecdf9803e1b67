"""The background job in which a profile's `title_model` names a session after its first turn."""

from collections.abc import Mapping
from dataclasses import dataclass

from chatsvc.concurrency import Cancellation
from chatsvc.domain.errors import ModelError
from chatsvc.domain.jobs import Job, RunAgain
from chatsvc.domain.parts import subject_of
from chatsvc.domain.sessions import Session
from chatsvc.domain.text import title_from
from chatsvc.memory.background import complete_in_background
from chatsvc.memory.summary_scheduler import SummaryScheduler
from chatsvc.models.backend import Sampling
from chatsvc.models.call import ModelCall
from chatsvc.models.catalog import Model
from chatsvc.profiles import Profiles
from chatsvc.prompts.assembly import Assembler
from chatsvc.prompts.inputs import History, HistoryTurn, PromptInputs
from chatsvc.prompts.summary import TITLE_INSTRUCTIONS, truncate_to_tokens
from chatsvc.storage.stores import Stores

TITLE_JOB = "title"
TITLE_TOKENS = 32
TEMPERATURE = 0.2
MAX_TOKENS_PER_SIDE = 300
MAX_FAILURES = 3
REQUEST = (
    "The conversation:\n- user: {message}\n- assistant: {reply}\n\n"
    "Write a title of at most six words for it, in the language of the user. Answer with the title alone."
)
_DECORATION = " \t\"'“”‘’「」《》*#`.。"


@dataclass(frozen=True)
class TitleWriter:
    """It replaces only a title that was made from the first message, and never one that someone chose."""

    stores: Stores
    profiles: Profiles
    schedulers: Mapping[str, SummaryScheduler]

    def run(self, job: Job, cancellation: Cancellation) -> RunAgain | None:
        """The job's one step."""
        session = self.stores.sessions.get(job.session_id)
        profile = self.profiles.get(session.profile)
        if not (profile and profile.title_model) or job.failures >= MAX_FAILURES or session.handler == "human":
            return None
        first = next((it.turn for it in self.stores.history.iter_turns(session, 1, session.turn_count)), None)
        if not first or session.title_by_model or session.title != title_from(subject_of(first.message, first.content)):
            return None
        if (left := self.stores.quotas.tokens_left(session.user)) is not None and left <= 0:
            return None
        if self.stores.budgets.seconds_to_wait(session.user, session.profile):
            return None
        text = self._complete(session, profile.title_model, first, cancellation)
        if not (title := title_from(text.strip().partition("\n")[0].strip(_DECORATION))):
            raise ModelError("The model's title was empty.")
        self.stores.sessions.set_model_title(session, title)
        return None

    def _complete(self, session: Session, model: Model, turn: HistoryTurn, cancellation: Cancellation) -> str:
        counter, room = model.chat_format.counter, min(MAX_TOKENS_PER_SIDE, model.context_tokens // 5)
        message, reply = (
            truncate_to_tokens(it[: 10 * room], room, counter.count)
            for it in (subject_of(turn.message, turn.content), turn.reply)
        )
        prompt_format = model.chat_format.prompt_format(TITLE_INSTRUCTIONS, self.stores.clock().date())
        assembler = Assembler(prompt_format, counter, model.context_tokens - TITLE_TOKENS)
        prompt = assembler.assemble(
            assembler.plan(PromptInputs(REQUEST.format(message=message, reply=reply)), History())
        )
        allowances = model.reasoning.to_try(model.context_tokens - prompt.tokens - TITLE_TOKENS)
        calls = [ModelCall(model, prompt, Sampling(TITLE_TOKENS + it, TEMPERATURE)) for it in allowances]
        return complete_in_background(self.stores, self.schedulers[model.key], session, "title", calls, cancellation)[0]
