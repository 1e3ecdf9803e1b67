import time
from contextlib import suppress
from pathlib import Path

import pytest

from chatsvc.domain.errors import Overloaded
from chatsvc.domain.requests import TurnRequest
from chatsvc.domain.tools import Approval
from chatsvc.domain.turns import Turn
from chatsvc.endpoints import Endpoint
from chatsvc.memory.window import WindowLoader
from chatsvc.prompts.inputs import History
from chatsvc.sessions.retries import RetryDetector
from chatsvc.storage.approvals import ApprovalStore
from chatsvc.storage.budgets import Budgets
from chatsvc.storage.files import FileStore
from chatsvc.storage.knowledge import ArticleStore
from chatsvc.storage.memories import MemoryStore
from chatsvc.storage.quotes import QuoteStore
from chatsvc.storage.recall import RecallStore
from chatsvc.storage.redis.hot_copies import HotCopyStore
from chatsvc.tools.http import HttpEndpoint
from chatsvc.tools.tool import NoAnswer
from chatsvc.turns.handover import HandoverService
from chatsvc.turns.pipeline import TurnPipeline
from tests.faults.checker import violations
from tests.faults.deployment import Deployment, break_the_receiver
from tests.faults.script import with_everything
from tests.faults.storm import CROWD, Storm
from tests.support.api import states
from tests.support.database_faults import intercept
from tests.support.servers import eventually


@pytest.fixture
def small_storm(lite, model, shop, receiver):
    """Makes a storm for one worker in this process."""
    settings = {**with_everything(shop, model), "webhooks": [{"url": receiver.url}]}
    return lambda: Storm([lite.start(**settings)], model, shop, receiver, seed=1, rest_seconds=0.5)


def sync_in(stack):
    return lambda folder: not stack.service.knowledge.sync_in_process("help", Path(folder), None)


@pytest.mark.long
def test_nothing_is_lost_doubled_or_leaked_while_everything_breaks(lite, model, shop, receiver):
    deployment = Deployment(lite, model, shop, receiver, seed=1)
    nodes = deployment.nodes
    storm = Storm([node.api for node in nodes], model, shop, receiver, seed=1, rest_seconds=0.5, has_large_window=True)
    storm.run(
        8,
        2,
        deployment.faults(rounds=1),
        turns=600,
        real_clients=["openai", "ai, chat", "langchain.js"],
        claimants=2,
        sync=deployment.sync,
        spenders=1,
    )
    deployment.wait_for_workers()
    assert list(violations(storm)) == []
    assert (len(storm.faults), storm.turns >= 600) == (14, True)
    assert all(it.files and it.queued and it.for_staff for it in storm.customers)
    assert all(it.lost_answers and len(it.replies) > 2 for it in storm.retriers)
    assert all(len(remover.after) >= 8 for remover in storm.removers)
    assert {"interrupted", "model_error"} <= {
        it["error"]["code"] for it in nodes[0].api.admin.all("admin/turns", status="failed")
    }
    ended = {state for chat in storm.acknowledged for turn in chat.turns() for state in states(turn)}
    assert {"done", "denied", "unknown"} <= ended
    assert (bool(storm.librarians[0].answers), bool(storm.spenders[0].chats)) == (True, True)
    assert deployment.crashes == []


@pytest.mark.slow
def test_a_short_storm_on_one_worker(lite, small_storm):
    def flush_redis(storm):
        lite.flush_redis()
        storm.wait_for(10)

    (storm := small_storm()).run(
        3, 1, [flush_redis, break_the_receiver], turns=60, claimants=1, sync=sync_in(lite), spenders=1
    )
    assert list(violations(storm)) == []


@pytest.mark.long
def test_a_storm_goes_on_past_midnight(lite, small_storm):
    def pass_midnight(storm):
        lite.clock.advance(seconds=1)

    lite.base["profiles"]["default"]["system"] = "Today is {{ date }}."
    lite.clock.set("2026-03-31T23:59:59Z")
    (storm := small_storm()).run(3, 1, [pass_midnight], turns=40, real_clients=["openai"])
    assert list(violations(storm)) == []
    assert {it["created_at"][:10] for chat in storm.talkers for it in chat.turns()} == {"2026-03-31", "2026-04-01"}


def trust_any_hot_copy(patch):
    get, put = HotCopyStore.get, HotCopyStore.put
    patch.setattr(HotCopyStore, "get", lambda self, session_id, _stamp: get(self, session_id, ""))
    patch.setattr(HotCopyStore, "put", lambda self, session_id, _stamp, *history: put(self, session_id, "", *history))


def share_one_hot_key(patch):
    trust_any_hot_copy(patch)
    patch.setattr("chatsvc.storage.redis.hot_copies.session_key", lambda _, name: name)


def forget_idempotency_keys(patch):
    patch.setattr(
        "chatsvc.web.native.turn_inputs.TurnRequest", lambda target, message, **_: TurnRequest(target, message)
    )


def send_calls_again(patch):
    run = HttpEndpoint.run

    def retrying(self, *call):
        with suppress(NoAnswer):
            return run(self, *call)
        return run(self, *call)

    patch.setattr(HttpEndpoint, "run", retrying)


def approve_everything(patch):
    patch.setattr("chatsvc.domain.tools.Approval", lambda call_id, *_: Approval(call_id, True))


def trust_the_index_for_recall(patch):
    sessions_of, quotable, turns, states = RecallStore.sessions_of, RecallStore.quotable, {}, {}

    def ever_seen(self, user, *_):
        states[user] = {it.key: it for it in sessions_of(self, user) if it.turn_count} | states.get(user, {})
        return list(states[user].values())

    def ever_quoted(self, user, wanted, *_):
        turns.update(quotable(self, user, wanted))
        return {it: turns[it] for it in wanted if it in turns}

    patch.setattr(RecallStore, "sessions_of", ever_seen)
    patch.setattr(RecallStore, "quotable", ever_quoted)


def keep_what_a_digest_quoted(patch):
    read, turns = QuoteStore.read, {}

    def ever_read(self, *what, **how):
        quoted = read(self, *what, **how)
        turns.update(quoted.turns)
        return quoted._replace(turns=turns)

    patch.setattr(QuoteStore, "read", ever_read)


def forget_only_the_note(patch):
    patch.setattr(MemoryStore, "forget_turns", lambda *_: None)


def share_all_memories(patch):
    patch.setattr(MemoryStore, "of_user", lambda self, *_: [*self.iter_all(None)])
    patch.setattr(MemoryStore, "delete", lambda *_: 1)


@pytest.mark.parametrize(
    ("plant", "caught"),
    [
        (trust_any_hot_copy, "previous turn"),
        (share_one_hot_key, "crossed users"),
        (forget_idempotency_keys, "once and in order"),
        (send_calls_again, "ran twice"),
        (approve_everything, "ran unapproved"),
        (trust_the_index_for_recall, "recalled after removal"),
        (keep_what_a_digest_quoted, "recalled after removal"),
        (forget_only_the_note, "recalled after removal"),
        (share_all_memories, "crossed users"),
    ],
)
@pytest.mark.long
def test_the_checker_catches_a_planted_bug(lite, small_storm, shop, monkeypatch, plant, caught):
    def rewind_redis(storm):
        old = lite.redis(lambda redis: {key: redis.dump(key) for key in redis.keys("*window")})
        shop.hangs_up = True
        storm.wait_for(10)
        shop.hangs_up = False
        lite.redis(lambda redis: [redis.restore(key, 0, it, replace=True) for key, it in old.items() if it])

    plant(monkeypatch)
    (storm := small_storm()).run(3, 0, [rewind_redis] * 3, turns=72)
    assert caught in {kind for kind, _ in violations(storm)}


@pytest.mark.slow
def test_the_checker_catches_retries_that_are_not_recognised(small_storm, monkeypatch):
    def wait_for_a_retry(storm):
        eventually(lambda: storm.retriers[0].replies)

    monkeypatch.setattr(RetryDetector, "applies_to", lambda *_: False)
    (storm := small_storm()).run(1, 0, [wait_for_a_retry], turns=2, real_clients=["openai"])
    assert {"ran twice", "retry stored twice"} == {kind for kind, _ in violations(storm)}


def cancel_requests_at_a_message(patch):
    set_aside = Turn.set_aside
    patch.setattr(Turn, "set_aside", lambda self, _: set_aside(self, ()))


def leave_decided_requests_open(patch):
    patch.setattr(ApprovalStore, "_amend", lambda *_: None)


@pytest.mark.parametrize(
    ("plant", "caught"), [(cancel_requests_at_a_message, "approval lost"), (leave_decided_requests_open, "ran twice")]
)
@pytest.mark.long
def test_the_checker_catches_a_planted_bug_in_approvals_by_staff(small_storm, monkeypatch, plant, caught):
    plant(monkeypatch)
    (storm := small_storm()).run(1, 0, [], turns=30, claimants=3)
    assert caught in {kind for kind, _ in violations(storm)}


def start_queued_turns_without_history(patch):
    load, queued = WindowLoader.load, set()

    def note_queued(batch):
        if begun := batch.values_of("INSERT INTO turns"):
            (queued.add if begun["status"] == "queued" else queued.discard)(begun["session"])
        return batch.commit()

    intercept(patch, note_queued)
    patch.setattr(
        WindowLoader, "load", lambda self, it, *rest: History() if it.key in queued else load(self, it, *rest)
    )


def mix_up_files(patch):
    patch.setattr(FileStore, "for_model", lambda _, file_ids: dict.fromkeys(file_ids, "Another file."))


def answer_for_a_person(patch):
    patch.setattr(HandoverService, "request", lambda self, it, session_id, *_: self.stores.sessions.get(session_id))


def acknowledge_without_a_commit(patch):
    """As a worker might that gave up on a frozen database, or on a pooler."""

    def store_as_failed(batch):
        if batch.ends_a_run and batch.turn["number"] == 1:
            batch.turn.update(status="failed", error_code="interrupted", error_message="The worker stopped.")
        return batch.commit()

    intercept(patch, store_as_failed)


def drop_refused_events(patch):
    post = Endpoint.post
    patch.setattr(Endpoint, "post", lambda *call, **options: post(*call, **options)._replace(status=204))


@pytest.mark.parametrize(
    ("plant", "caught"),
    [
        (start_queued_turns_without_history, "previous turn"),
        (mix_up_files, "file"),
        (answer_for_a_person, "answered for a person"),
        (drop_refused_events, "event lost"),
        (acknowledge_without_a_commit, "once and in order"),
    ],
)
@pytest.mark.long
def test_the_checker_catches_a_planted_bug_in_what_customers_do(small_storm, monkeypatch, plant, caught):
    plant(monkeypatch)
    (storm := small_storm()).run(0, 2, [break_the_receiver] if plant is drop_refused_events else [], turns=30)
    assert caught in {kind for kind, _ in violations(storm)}


@pytest.mark.slow
def test_the_checker_catches_a_record_that_has_been_damaged(lite, small_storm):
    (storm := small_storm()).run(0, 1, [], turns=6)
    assert list(violations(storm)) == []
    lite.sql("UPDATE turns SET created_at = datetime(finished_at, '-47 seconds') WHERE number = 1")
    assert {kind for kind, _ in violations(storm)} == {"busy"}
    lite.sql(f"DELETE FROM turns WHERE message = '{storm.customers[0].queued[0][1]}'")  # as a bad migration might
    assert {"once and in order", "queued and lost", "event without cause"} <= {kind for kind, _ in violations(storm)}


@pytest.mark.slow
def test_the_checker_catches_events_that_are_missing_false_or_another_users(small_storm):
    (storm := small_storm()).run(2, 0, [], turns=12)
    assert list(violations(storm)) == []
    events = storm.events
    for caught, storm.events in {
        "event lost": [it for it in events if it["type"] != "turn.waiting"],
        "event without cause": events + [it | {"type": "turn.failed"} for it in events],
        "crossed users": [it | {"data": it["data"] | {"user": "mallory"}} for it in events],
    }.items():
        assert {kind for kind, _ in violations(storm)} == {caught}


def publish_each_article_at_once(patch):
    stage = ArticleStore.stage

    def staged_and_published(self, name, article, *rest):
        key = stage(self, name, article, *rest)
        self.publish(name, [key, *(it.key for it in self.files(name) if it.is_published and it.id != article.id)])
        time.sleep(0.5)
        return key

    patch.setattr(ArticleStore, "stage", staged_and_published)


def publish_only_the_first_sync(patch):
    publish, names = ArticleStore.publish, set()
    patch.setattr(
        ArticleStore, "publish", lambda self, name, keys: name in names or names.add(name) or publish(self, name, keys)
    )


def ignore_budgets(patch):
    patch.setattr(Budgets, "seconds_to_wait", lambda *_: 0)


def charge_budgets_twice(patch):
    statements = Budgets.statements
    patch.setattr(Budgets, "statements", lambda *charge: 2 * [*statements(*charge)])


def refuse_after_storing(patch):
    start = TurnPipeline.start

    def started_and_refused(self, caller, *rest, **options):
        handle = start(self, caller, *rest, **options)
        if caller.user == f"u{CROWD}":
            raise Overloaded("Too much.")
        return handle

    patch.setattr(TurnPipeline, "start", started_and_refused)


@pytest.mark.parametrize(
    ("plant", "caught"),
    [
        (publish_each_article_at_once, "part of a sync"),
        (publish_only_the_first_sync, "stale article"),
        (ignore_budgets, "budget passed"),
        (charge_budgets_twice, "refused within budget"),
        (refuse_after_storing, "refused and stored"),
    ],
)
@pytest.mark.long
def test_the_checker_catches_a_planted_bug_in_a_sync_a_budget_or_an_overload(
    lite, small_storm, monkeypatch, plant, caught
):
    def overload(storm):
        storm.overload(5)

    plant(monkeypatch)
    (storm := small_storm()).run(1, 0, [overload], turns=10, removers=0, sync=sync_in(lite), spenders=1)
    assert {kind for kind, _ in violations(storm)} == {caught}


@pytest.mark.long
def test_the_checker_catches_a_failover_that_loses_commits(lite, model, shop, receiver):
    def promote_a_standby_that_is_behind(storm):
        servers = deployment.servers
        servers.standby.stop()
        storm.wait_for(6)
        servers.primary.stop()
        servers.standby.start()
        servers.promote()

    deployment = Deployment(lite, model, shop, receiver, seed=1)
    storm = Storm([deployment.nodes[0].api], model, shop, receiver, seed=1)
    storm.run(1, 0, [promote_a_standby_that_is_behind], turns=20, removers=0)
    assert "once and in order" in {kind for kind, _ in violations(storm)}
