"""Sends the events in the outbox to their receivers."""

from contextlib import suppress

from chatsvc import metrics
from chatsvc.concurrency import Cancellation, Cancelled, DeadlineExceeded, PeriodicTask
from chatsvc.domain.jobs import Job, RunAgain
from chatsvc.domain.webhooks import Delivery
from chatsvc.endpoints import Endpoint
from chatsvc.http_client import NetworkError, retry_after_seconds
from chatsvc.jobs import JobRunner
from chatsvc.logs import log
from chatsvc.settings import Settings
from chatsvc.settings.webhooks import WebhookSettings
from chatsvc.storage.outbox import Pause, webhook_job
from chatsvc.storage.stores import Stores

POLL_SECONDS, ANNOUNCEMENT_SECONDS = 0.5, 1
FIRST_WAIT_SECONDS, MAX_WAIT_SECONDS = 2, 3600
MAX_PAUSE_SECONDS = 86_400
GONE = "The receiver answered 410, so it wants no more events."
MAX_ANSWER_BYTES = 2**14


class WebhookSender:
    """Serves one receiver. It has threads of its own, so a receiver that is down holds up no other work."""

    def __init__(self, receiver: WebhookSettings, settings: Settings, stores: Stores) -> None:
        self._receiver = receiver
        self._stores = stores
        self._endpoint = Endpoint(receiver.url, receiver.headers, settings.signing_secrets)
        self._runner = JobRunner(stores.jobs, {webhook_job(receiver.key): self._step}, poll_seconds=POLL_SECONDS)
        self._announcing = Cancellation(receiver.timeout_seconds)
        self._announcer = PeriodicTask(ANNOUNCEMENT_SECONDS, self._announce)

    def close(self) -> None:
        """Stop sending. What is pending stays in SQL for any worker."""
        self._announcing.cancel()
        self._announcer.close()
        self._runner.close()
        self._endpoint.close()

    def _step(self, job: Job, cancellation: Cancellation) -> RunAgain | None:
        """Attempt the session's next delivery, if that is due."""
        outbox = self._stores.outbox
        if not (upcoming := outbox.upcoming(job.session_key, self._receiver.key)):
            return None
        delivery = upcoming[0]
        assert delivery.next_attempt_at
        pause, due_in = outbox.pause_of(self._receiver.key), delivery.next_attempt_at - self._stores.clock()
        if (wait := max(due_in.total_seconds(), 0 if pause.is_gone else pause.seconds)) > 0:
            return RunAgain(wait)
        return None if self._deliver(delivery, pause, cancellation) and not upcoming[1:] else RunAgain()

    def _announce(self) -> None:
        """Send the events that belong to no session."""
        receiver, outbox = self._receiver, self._stores.outbox
        with suppress(Cancelled):
            while delivery := outbox.take_announcement(receiver.key, 2 * receiver.timeout_seconds):
                if (pause := outbox.pause_of(receiver.key)).is_gone or not pause.seconds:
                    self._deliver(delivery, pause, self._announcing)

    def _deliver(self, delivery: Delivery, pause: Pause, cancellation: Cancellation) -> bool:
        outbox = self._stores.outbox
        if not (error := GONE if pause.is_gone else self._attempt(delivery, cancellation)):
            outbox.remove(delivery)
            metrics.webhook_attempts.labels("delivered").inc()
            return True
        is_last = error == GONE or delivery.attempts + 1 >= self._receiver.attempts
        backoff = min(FIRST_WAIT_SECONDS * 2 ** min(delivery.attempts, 20), MAX_WAIT_SECONDS)
        outbox.note_failure(
            delivery, error, None if is_last else max(backoff, outbox.pause_of(delivery.receiver).seconds)
        )
        metrics.webhook_attempts.labels("gave_up" if is_last else "failed").inc()
        log.warning("webhook_failed", delivery=delivery.id, attempt=delivery.attempts + 1, cause=error, gave_up=is_last)
        return False

    def _attempt(self, delivery: Delivery, cancellation: Cancellation) -> str | None:
        """Returns what went wrong, if anything did."""
        cancellation.restart_clock(seconds := self._receiver.timeout_seconds)
        try:
            answer = self._endpoint.post(delivery.id, delivery.body.encode(), cancellation, MAX_ANSWER_BYTES)
        except NetworkError as error:
            return f"The connection failed ({error.kind})."
        except DeadlineExceeded:
            return f"The receiver did not answer within {seconds:g} seconds."
        if 200 <= answer.status < 300:
            return None
        is_gone = answer.status == 410
        if wait := MAX_PAUSE_SECONDS if is_gone else retry_after_seconds(answer.retry_after):
            self._stores.outbox.pause(self._receiver.key, Pause(min(wait, MAX_PAUSE_SECONDS), is_gone))
        return GONE if is_gone else f"The receiver answered {answer.status}."
