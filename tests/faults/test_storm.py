from contextlib import suppress

import pytest

from chatsvc.domain.requests import TurnRequest
from chatsvc.domain.tools import Approval
from chatsvc.storage.memories import MemoryStore
from chatsvc.storage.recall import RecallStore
from chatsvc.storage.redis.hot_copies import HotCopyStore
from chatsvc.tools.http import HttpEndpoint
from chatsvc.tools.tool import NoAnswer
from tests.faults.checker import violations
from tests.faults.storm import PROFILE, Storm, all_faults
from tests.support.api import states
from tests.support.servers import PostgreSQL, Redis


def test_nothing_is_lost_doubled_or_leaked_while_everything_breaks(lite, model, shop):
    postgresql, redis = (lite.cleanup.enter_context(server) for server in (PostgreSQL(), Redis()))
    lite.base |= {"database_url": postgresql.url(), "redis_url": redis.url}
    nodes = [lite.node(profile=PROFILE, workers=1) for _ in range(2)]
    storm = Storm([node.api for node in nodes], model, shop, seed=1)
    storm.run(8, all_faults(nodes, postgresql, redis, rounds=2, seed=1), turns=600)
    for node in nodes:
        node.wait_for_workers()
    assert list(violations(storm)) == []
    assert (len(storm.faults), storm.turns >= 600) == (18, True)
    assert all(len(remover.after) >= 8 for remover in storm.removers)
    assert {"interrupted", "model_error"} <= {
        it["error"]["code"] for it in nodes[0].api.admin.all("admin/turns", status="failed")
    }
    ended = {state for chat in storm.acknowledged for turn in chat.turns() for state in states(turn)}
    assert {"done", "denied", "unknown"} <= ended
    assert [line for node in nodes for line in node.log.splitlines() if '"stack"' in line] == []


def trust_any_hot_copy(patch):
    get, put = HotCopyStore.get, HotCopyStore.put
    patch.setattr(HotCopyStore, "get", lambda self, session_id, _stamp: get(self, session_id, ""))
    patch.setattr(HotCopyStore, "put", lambda self, session_id, _stamp, history: put(self, session_id, "", history))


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

    def ever_seen(self, user):
        states[user] = {it.key: it for it in sessions_of(self, user) if it.turn_count} | states.get(user, {})
        return list(states[user].values())

    def ever_quoted(self, user, wanted):
        turns.update(quotable(self, user, wanted))
        return {it: turns[it] for it in wanted if it in turns}

    patch.setattr(RecallStore, "sessions_of", ever_seen)
    patch.setattr(RecallStore, "quotable", ever_quoted)


def share_all_memories(patch):
    patch.setattr(MemoryStore, "of_user", lambda self, _: [*self.iter_all(None)])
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
        (share_all_memories, "crossed users"),
    ],
)
@pytest.mark.slow
def test_the_checker_catches_a_planted_bug(lite, model, shop, monkeypatch, plant, caught):
    def rewind_redis(storm):
        old = lite.redis(lambda redis: {key: redis.get(key) for key in redis.keys("*history")})
        shop.hangs_up = True
        storm.wait_for(10)
        shop.hangs_up = False
        lite.redis(lambda redis: redis.mset(old))

    plant(monkeypatch)
    storm = Storm([lite.start(profile={"recall_scope": "user"})], model, shop, seed=1)
    storm.run(3, [rewind_redis] * 4, turns=120)
    assert caught in {kind for kind, _ in violations(storm)}


def test_the_checker_catches_a_session_that_stayed_busy(lite, model, shop):
    storm = Storm([lite.start(profile={"recall_scope": "user"})], model, shop, seed=1)
    storm.run(2, [], turns=5)
    assert list(violations(storm)) == []
    lite.sql("UPDATE turns SET created_at = datetime(finished_at, '-17 seconds') WHERE number = 1")
    assert {kind for kind, _ in violations(storm)} == {"busy"}
