"""Makes vectors: of stored turns in the background, and of a new message while its turn waits."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from chatsvc import metrics
from chatsvc.concurrency import Cancellation, Cancelled, DeadlineExceeded
from chatsvc.domain.errors import ModelError, ModelTimeout
from chatsvc.domain.jobs import Job, RunAgain
from chatsvc.domain.quotes import SIDES
from chatsvc.domain.sessions import Session
from chatsvc.domain.spending import Spending
from chatsvc.domain.turns import Usage
from chatsvc.logs import log
from chatsvc.models.backend import PromptRefused
from chatsvc.models.embedding import EmbeddingModel
from chatsvc.models.pricing import spending
from chatsvc.profiles import Profiles
from chatsvc.storage.ledger import Ledger
from chatsvc.storage.recall import QuotableTurn, TurnId
from chatsvc.storage.search.passages import unpack
from chatsvc.storage.stores import Stores
from chatsvc.storage.vectors import Unembedded

TURNS_PER_STEP, PASSAGES_PER_STEP = 64, 256
PASSAGES_PER_REQUEST = 32
# After this many failures in a row, turns are sent one by one, so that a refused one cannot hold up the others.
FAILURES_BEFORE_SINGLY = 2
# After a failure, turns go without the model for this long, so that they do not each wait for it.
REST_SECONDS = 10
# A stored vector has length 1, and is scaled by this to fit bytes. Few dimensions are ever above a half.
SCALE = 254


class Payer(NamedTuple):
    """Whom the ledger charges for vectors."""

    user: str
    session_key: int | None
    profile: str

    @classmethod
    def of(cls, session: Session) -> "Payer":
        """A session's owner."""
        return cls(session.user, session.key, session.profile)


@dataclass
class QueryEmbedder:
    """Embeds new messages. It never raises: without a vector, recall goes by words alone."""

    charge: Callable[[str, int | None, Spending], None]  # see `Ledger.add`
    _resting_until: dict[str, float] = field(default_factory=dict)

    def embed(self, payer: Payer, model: EmbeddingModel, text: str, seconds: float) -> NDArray[np.float32] | None:
        """The vector of a query, or None if the model fails or takes longer than `seconds`."""
        if time.monotonic() >= self._resting_until.get(model.key, 0):
            try:
                vectors, tokens = model.embed_query(text, Cancellation(seconds))
            except (ModelError, DeadlineExceeded) as error:
                self._resting_until[model.key] = time.monotonic() + REST_SECONDS
                log.warning(
                    "recall_by_words_alone", model=model.key, cause=str(error) or f"It took over {seconds:g} s."
                )
            else:
                _charge(self.charge, payer, model, tokens)
                return vectors.ravel()
        metrics.missed_embeddings.inc()
        return None


@dataclass(frozen=True)
class TurnEmbedder:
    """The job that gives vectors to the turns that a session's recall searches, newest first."""

    stores: Stores
    profiles: Profiles

    def run(self, job: Job, cancellation: Cancellation) -> RunAgain | None:
        """One step of the job."""
        session = self.stores.sessions.get(job.session_id)
        if not (profile := self.profiles.get(session.profile)) or not (model := profile.embedding_model):
            return None
        if wait := self.stores.budgets.seconds_to_wait(session.user, session.profile):
            return RunAgain(wait)
        of_all = profile.settings.recall_scope == "user"
        missing = self.stores.vectors.missing(session, model.name, TURNS_PER_STEP, of_all_sessions=of_all)
        if unindexed := next((turn for turn in missing if turn.passages is None), None):
            self.stores.indexer.index_session(unindexed.session_key, 1, time.monotonic() + 1)
            return RunAgain()
        stored = self.stores.recall.quotable(session.user, [(turn.session_key, turn.number) for turn in missing])
        texts = _passage_texts(missing, stored)

        def require_nothing_erased() -> None:
            # These turns may be of other sessions, whose erasure does not cancel this job.
            if self.stores.recall.quotable(session.user, stored.keys()) != stored:
                raise Cancelled

        with cancellation.requiring(require_nothing_erased):
            embedded = self._embed_turns(session, model, texts, job.failures, cancellation)
        if embedded:
            self.stores.vectors.add(model.name, embedded)
        return RunAgain() if len(texts) < len(missing) or len(missing) == TURNS_PER_STEP else None

    def _embed_turns(
        self,
        session: Session,
        model: EmbeddingModel,
        texts: Mapping[Unembedded, list[str]],
        failures: int,
        cancellation: Cancellation,
    ) -> list[tuple[Unembedded, bytes]]:
        try:
            rows = iter(self._embed(session, model, [text for it in texts.values() for text in it], cancellation))
            return [(turn, b"".join(next(rows) for _ in its_texts)) for turn, its_texts in texts.items()]
        except ModelError:
            if failures < FAILURES_BEFORE_SINGLY:
                raise
            return [(turn, self._embed_unless_refused(session, model, it, cancellation)) for turn, it in texts.items()]

    def _embed_unless_refused(
        self, session: Session, model: EmbeddingModel, texts: list[str], cancellation: Cancellation
    ) -> bytes:
        """One turn's vectors. There are none if the model fails on its texts, and not on a harmless one."""
        try:
            return b"".join(self._embed(session, model, texts, cancellation))
        except ModelError as error:
            self._embed(session, model, ["hello"], cancellation)
            log.warning("turn_left_without_vectors", model=model.key, cause=error.message)
            return b""

    def _embed(
        self, session: Session, model: EmbeddingModel, texts: list[str], cancellation: Cancellation
    ) -> list[bytes]:
        return embed_passages(self.stores.ledger, Payer.of(session), model, texts, cancellation)


def embed_passages(
    ledger: Ledger, payer: Payer, model: EmbeddingModel, texts: list[str], cancellation: Cancellation
) -> list[bytes]:
    """Each text's vector, as stored. Servers differ in how many they take at once, so a refused batch is halved."""
    rows, size = list[bytes](), PASSAGES_PER_REQUEST
    while batch := texts[len(rows) : len(rows) + size]:
        cancellation.restart_clock(model.settings.timeout_seconds)
        cancellation.confirm()
        try:
            vectors, tokens = model.embed_passages(batch, cancellation)
        except PromptRefused:
            if not (size := len(batch) // 2):
                raise
            continue
        except DeadlineExceeded:
            raise ModelTimeout(f"models.{model.key} did not answer within its timeout_seconds.") from None
        _charge(ledger.add, payer, model, tokens)
        rows += map(bytes, np.clip(np.rint(vectors * SCALE), -127, 127).astype(np.int8))
    return rows


def _passage_texts(missing: list[Unembedded], stored: Mapping[TurnId, QuotableTurn]) -> dict[Unembedded, list[str]]:
    texts: dict[Unembedded, list[str]] = {}
    for turn in missing:
        if turn.passages and (found := stored.get((turn.session_key, turn.number))):
            sides = [getattr(found.turn, side) for side in SIDES]
            spans = unpack([turn.passages]).spans.tolist()
            texts[turn] = [sides[side][start:end] or "-" for side, start, end, _ in spans]
        if sum(map(len, texts.values())) >= PASSAGES_PER_STEP:
            break
    return texts


def _charge(add: Callable[[str, int | None, Spending], None], payer: Payer, model: EmbeddingModel, tokens: int) -> None:
    spent = spending(model.settings, model.hosted, payer.profile, "embedding", Usage(tokens))
    add(payer.user, payer.session_key, spent)
