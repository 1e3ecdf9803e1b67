"""Builds the service from its settings. This is the only place where the parts are put together."""

from collections.abc import Mapping, Sequence

from chatsvc.archive.inbox import InboxWatcher
from chatsvc.archive.retention import Retention
from chatsvc.archive.service import ArchiveService
from chatsvc.auth.guests import Guests
from chatsvc.auth.keys import ApiKeys
from chatsvc.auth.tokens import Tokens
from chatsvc.concurrency import PeriodicTask
from chatsvc.domain.callers import Caller
from chatsvc.domain.clock import Clock, utc_now
from chatsvc.domain.hooks import PythonHook
from chatsvc.domain.memories import REMEMBER
from chatsvc.domain.sessions import HAND_OVER
from chatsvc.files.service import FileService
from chatsvc.jobs import JobRunner
from chatsvc.knowledge.search import KnowledgeSearch
from chatsvc.knowledge.service import KnowledgeService
from chatsvc.limiter import CostlyRequestLimiter
from chatsvc.logs import log
from chatsvc.memory.digest import Digests
from chatsvc.memory.documents import DocumentRetriever
from chatsvc.memory.embeddings import QueryEmbedder, TurnEmbedder
from chatsvc.memory.explanation import Explainer
from chatsvc.memory.history_search import HistorySearch
from chatsvc.memory.index_cache import IndexCache
from chatsvc.memory.recall import Recall
from chatsvc.memory.saved import SavedMemories
from chatsvc.memory.summaries import SUMMARY_JOB, Summariser
from chatsvc.memory.summary_scheduler import SummaryScheduler
from chatsvc.memory.window import WindowLoader
from chatsvc.models.catalog import load_embedding_models, load_models
from chatsvc.profiles import Profiles
from chatsvc.replay.service import ReplayService
from chatsvc.sessions.editing import TranscriptEditor
from chatsvc.sessions.erasing import ItemEraser
from chatsvc.sessions.listening import SessionListeners
from chatsvc.sessions.matching import HistoryMatcher
from chatsvc.sessions.own_data import OwnData
from chatsvc.sessions.retries import RetryDetector
from chatsvc.sessions.screening import MessageScreen
from chatsvc.sessions.service import SessionService
from chatsvc.sessions.supplied_turns import SuppliedTurns
from chatsvc.settings import Settings
from chatsvc.storage.indexing import INDEX_JOB
from chatsvc.storage.sql.migration import Progress, log_progress, migrate
from chatsvc.storage.stores import Stores
from chatsvc.storage.vectors import EMBEDDING_JOB
from chatsvc.tools.built_in import (
    Run,
    forget_tool,
    hand_over_tool,
    remember_tool,
    search_history_tool,
    search_knowledge_tool,
)
from chatsvc.tools.catalog import ToolCatalog
from chatsvc.tools.python import PythonTool
from chatsvc.turns.admission import Admission
from chatsvc.turns.answer_planner import AnswerPlanner
from chatsvc.turns.handover import HandoverService
from chatsvc.turns.message_planner import MessagePlanner
from chatsvc.turns.pipeline import TurnPipeline
from chatsvc.turns.prompting import PromptBuilder
from chatsvc.turns.recorder import SqlRecorder
from chatsvc.turns.run import RunContext
from chatsvc.turns.service import TurnService
from chatsvc.turns.stream import TurnStreams
from chatsvc.turns.titles import TITLE_JOB, TitleWriter
from chatsvc.turns.unstored import UnstoredTurns
from chatsvc.turns.view import TurnView
from chatsvc.turns.worker import TurnWorker
from chatsvc.webhooks import WebhookSender
from chatsvc.wording import Wording

EXPIRE_KEYS_SECONDS = 5
POLL_SECONDS = 1  # for the turns and queues that a worker has left, and for waits that are over


def tool_catalog(settings: Settings, tools: Sequence[PythonTool], built_in: Mapping[str, Run] = {}) -> ToolCatalog:
    """All the tools. A built-in one that has no function here can only be described. Raises SetupError."""
    fixed = [remember_tool(built_in.get(REMEMBER)), hand_over_tool(built_in.get(HAND_OVER))]
    replaceable = [
        forget_tool(built_in.get("forget")),
        search_history_tool(built_in.get("search_history")),
        search_knowledge_tool(built_in.get("search_knowledge")),
    ]
    catalog = ToolCatalog(settings, [*fixed, *(tool.build() for tool in tools)], replaceable)
    for name, profile in settings.profiles.items():
        catalog.require_usable(name, profile)
    return catalog


class Service:
    """All of chatsvc except its protocols. Call `migrate` before using it, and `close` when done.

    With `own_jobs_only`, it does no background work that other processes have left, as suits a short-lived command.
    `tools` and `hooks` are the Python functions that a `ChatSvc` has registered.
    """

    def __init__(
        self,
        settings: Settings,
        clock: Clock = utc_now,
        *,
        own_jobs_only: bool = False,
        tools: Sequence[PythonTool] = (),
        hooks: Sequence[PythonHook] = (),
    ) -> None:
        self.settings = settings
        self.models = load_models(settings)
        self.embedding_models = load_embedding_models(settings)
        self.profiles = profiles = Profiles(settings, self.models, self.embedding_models, hooks)
        self.tokens = Tokens(settings)
        # This comes before any thread is started, since it finds the last of the faults that settings can have.
        built_in: dict[str, Run] = {
            REMEMBER: lambda *call: self.memories.remember(*call),
            HAND_OVER: lambda *call: self.handovers.run_tool(*call),
            "forget": lambda *call: self.memories.forget(*call),
            "search_history": lambda *call: self._history_search.run(*call),
            "search_knowledge": lambda *call: self._knowledge_search.run_tool(*call),
        }
        self.tools = tool_catalog(settings, tools, built_in)
        for unused in {it.name for it in tools}.difference(*(it.tools for it in settings.profiles.values())):
            log.warning("tool_in_no_profile", tool=unused, advice="Add its name to a profile's tools.")

        self.stores = stores = Stores(settings, clock)
        self.wording = wording = Wording(settings, stores)
        screen = MessageScreen(stores, settings.limits, self.tokens.keyed_digest)
        indexes = IndexCache(stores, settings)
        recall = Recall(indexes, QueryEmbedder(stores.ledger.add))
        self._history_search: HistorySearch = HistorySearch(stores.sessions, profiles, recall)
        self._knowledge_search: KnowledgeSearch = KnowledgeSearch(
            stores, settings.profiles, self.embedding_models, recall.embedder
        )
        self.knowledge = KnowledgeService(stores, settings, self.embedding_models)
        self.memories: SavedMemories = SavedMemories(
            stores, lambda caller, text: screen.memory(caller, profiles.offered_to(caller), text)
        )
        self.api_keys = ApiKeys(stores.api_keys)
        self.guests = Guests(settings.guests, self.tokens, stores)
        self.archive = ArchiveService(stores, settings, hooks)
        self.replays = ReplayService(stores)

        windows = WindowLoader(stores)
        schedulers = {key: SummaryScheduler(model) for key, model in self.models.items()}
        handlers = {
            SUMMARY_JOB: Summariser(stores, profiles, windows, schedulers).run,
            INDEX_JOB: stores.indexer.run_job,
            EMBEDDING_JOB: TurnEmbedder(stores, profiles).run,
            TITLE_JOB: TitleWriter(stores, profiles, schedulers).run,
        }
        self.jobs = JobRunner(stores.jobs, handlers, own_jobs_only=own_jobs_only)
        self._webhooks = [] if own_jobs_only else [WebhookSender(it, settings, stores) for it in settings.webhooks]

        self.worker = worker = TurnWorker(stores, settings.limits.running_turns)
        # Costly requests get only half of the connections, so that turns and their leases always find one.
        self.limiter = CostlyRequestLimiter(settings.limits.costly_requests, max(1, settings.database_pool_size // 2))
        supplied = SuppliedTurns(stores.files, settings.limits, clock)
        matcher = HistoryMatcher(stores, wording.desk_notices())
        retries = RetryDetector(stores, self.tools.idempotence, screen.has_fingerprint)
        self.sessions = SessionService(stores, settings, profiles, supplied, screen, retries, self.limiter, worker.stop)
        keep_deleted = settings.sessions.keep_deleted
        self.editor = TranscriptEditor(stores, profiles, supplied, screen, matcher, retries, self.limiter)
        self.eraser = ItemEraser(stores, self.limiter, keep_deleted)
        self.own_data = OwnData(stores, self.sessions, keep_deleted)
        self.listeners = SessionListeners(stores, settings.limits.listeners, lambda: worker.is_draining)
        self.inbox = InboxWatcher(stores, lambda: worker.is_draining)
        self.files = FileService(stores, settings)
        admission = Admission(
            stores, settings, profiles, windows, self.tools, screen, matcher, self._knowledge_search, wording
        )
        digests, documents = Digests(indexes, stores.quotes), DocumentRetriever(stores)
        prompts = PromptBuilder(windows, digests, recall, stores.memories, documents, stores.files, settings.timezone)
        explainer = Explainer(stores, settings, hooks)
        self.turns = TurnService(stores, explainer, worker, admission, prompts, self.limiter)
        streams, context = (
            TurnStreams(stores, worker),
            RunContext(schedulers, wording, settings.limits.tool_result_chars),
        )
        answer_planner = AnswerPlanner(stores.turns, clock)
        self.pipeline = TurnPipeline(
            stores,
            admission,
            retries,
            MessagePlanner(stores.turns, stores.branches, profiles, matcher, streams, answer_planner),
            answer_planner,
            self.sessions,
            worker,
            streams,
            SqlRecorder(stores, prompts, windows, self.jobs),
            context,
        )
        self.handovers: HandoverService = HandoverService(
            stores, settings, profiles, screen, worker, self.pipeline, wording
        )
        self.unstored = UnstoredTurns(admission, supplied, matcher, worker, prompts, stores, context)

        retention = Retention(stores, settings.sessions.delete_after_days)
        maintenance = [
            (EXPIRE_KEYS_SECONDS, stores.redis.expire_keys),
            (EXPIRE_KEYS_SECONDS, indexes.evict),
            (retention.sweep_interval_seconds, retention.sweep),
        ]
        if not own_jobs_only:
            maintenance += [
                (POLL_SECONDS, stores.turn_writes.expire),
                (POLL_SECONDS, self.pipeline.advance_stalled_queues),
                (POLL_SECONDS, self.pipeline.expire_requests),
                (POLL_SECONDS, self.handovers.end_overdue_waits),
            ]
        self._periodic_tasks = [PeriodicTask(seconds, task) for seconds, task in maintenance]

    def view(self, caller: Caller) -> TurnView:
        """Shows turns to their user."""
        return TurnView(self.profiles, self.wording, caller)

    def migrate(self, progress: Progress = log_progress) -> list[str]:
        """Bring the database up to this version, and return the names of the migrations that were applied."""
        return migrate(self.stores.database, progress)

    def close(self) -> None:
        """Interrupt any running turns, and release everything. To let them finish first, call `worker.drain`."""
        self.worker.drain(0)
        self.listeners.close()
        self.jobs.close()
        for sender in self._webhooks:
            sender.close()
        self.worker.close()
        for task in self._periodic_tasks:
            task.close()
        for model in self.models.values():
            model.backend.close()
        for embedding_model in self.embedding_models.values():
            embedding_model.encoder.close()
        self.profiles.close()
        self.tools.close()
        self.stores.close()
