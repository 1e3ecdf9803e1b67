"""Redis may do anything, and prompts stay right."""

import pytest

from chatsvc.models.tokenizers import Estimate
from chatsvc.storage.sql.statements import Statement
from tests.support.api import ok, refusal
from tests.support.database_faults import intercept
from tests.support.model import Held, refuses, says
from tests.support.servers import PostgreSQL, eventually
from tests.support.statements import recorded_statements, start_without_background_work


def window_reads(statements):
    return [it for it in statements if it.startswith("SELECT") and "turns.reply" in it]


@pytest.mark.parametrize("flushed", [False, True])
def test_with_room_for_two_turns_the_prompt_has_the_last_two(stack, model, flushed):
    profile = {"reply_tokens": 100, "summary": False, "recall": False}  # all the room is the window's
    chat = stack.start(model={"context_tokens": 300}, profile=profile).session()
    model.default = says("word " * 25)
    for number in range(1, 7):
        if flushed:
            stack.flush_redis()
        chat.say(f"{number} {'word ' * 24}")
    assert [text[0] for text in model.said[::2]] == ["4", "5", "6"]


def test_a_hot_session_reads_no_window_from_sql(stack, chat):
    chat.say("one")
    with recorded_statements(stack) as hot:
        chat.say("two")
    stack.flush_redis()
    with recorded_statements(stack) as cold:
        chat.say("three")
    assert not window_reads(hot)
    assert window_reads(cold)


def test_a_flush_in_mid_reply_loses_none_of_the_window(stack, chat, model):
    chat.say("one")
    held = model.script(Held())
    with chat.stream("two") as events:
        assert held.reached.wait(10)
        stack.flush_redis()
        held.release()
        list(events)
    chat.say("three")
    assert model.said[::2] == ["one", "two", "three"]


def test_the_ttl_slides_and_expiry_loses_nothing(stack, model):
    chat = stack.start(sessions={"hot_ttl_seconds": 500}).session()
    chat.say("one")
    [key] = stack.redis(lambda redis: redis.keys())
    stack.redis(lambda redis: redis.expire(key, 100))
    chat.preview("two")
    assert stack.redis(lambda redis: redis.ttl(key)) > 400
    stack.redis(lambda redis: redis.pexpire(key, 1))
    eventually(lambda: not stack.redis(lambda redis: redis.exists(key)))
    chat.say("two")
    assert model.said[::2] == ["one", "two"]


@pytest.mark.parametrize("value", ["stale", "junk", "a turn short", "a turn twice"])
def test_a_replayed_or_damaged_copy_is_a_miss(stack, chat, model, value):
    chat.say("one")
    [key] = stack.redis(lambda redis: redis.keys())
    stale = stack.redis(lambda redis: redis.lrange(key, 0, -1))
    chat.say("two")
    *head, one, two, last = stack.redis(lambda redis: redis.lrange(key, 0, -1))
    damaged = {"junk": [*head, one, b"\xff{", last], "a turn short": [*head, two, last], "stale": stale}
    stack.redis(lambda redis: redis.delete(key) and redis.rpush(key, *damaged.get(value, [*head, one, two, two, last])))
    chat.say("three")
    assert model.said[::2] == ["one", "two", "three"]


def test_a_turn_sends_redis_only_itself(stack, monkeypatch):
    chat = stack.start(model={"context_tokens": 128_000}).session().add(*[("question", "answer " * 100)] * 100)
    chat.say("one")
    link, sent = stack.service.stores.redis, []
    monkeypatch.setattr(link, "pipeline", lambda *all, send=link.pipeline: sent.extend(all) or send(*all))
    chat.say("two")
    assert len(str(sent)) < 1000
    assert chat.preview("three")["window"] == [*range(1, 103)]


def test_a_write_that_redis_runs_twice_leaves_one_copy(full, model, monkeypatch):
    chat = full.start().session()
    link, once = full.service.stores.redis, full.service.stores.redis.call
    monkeypatch.setattr(link, "call", lambda command: (once(command), once(command))[1])
    for message in ("one", "two", "three"):
        chat.say(message)
    assert model.said[::2] == ["one", "two", "three"]


def test_every_key_has_a_ttl_and_its_sessions_hash_tag(full, model):
    api, other = full.start(), full.start()
    chat = api.session()
    chat.say("completed")
    model.script(refuses(500), Held())
    chat.send("failed")
    with chat.stream("abandoned"), chat.through(other).follow(3) as events:
        next(event for event in events if event.name == "delta")
        ttls = full.redis(lambda redis: {key.decode(): redis.ttl(key) for key in redis.scan_iter()})
    assert -1 not in ttls.values()
    assert {key for key in ttls if ":worker:" not in key} == {
        f"chatsvc:{{{chat.id}}}:{it}" for it in ("window", "parts")
    }


@pytest.mark.parametrize("fault", ["stop", "freeze"])
def test_turns_go_on_while_redis_is_down(full, own_redis, model, fault):
    chat = full.start().session()
    chat.say("one")
    failures = chat.api.metric("chatsvc_redis_failures_total")
    getattr(own_redis, fault)()
    for message in ("two", "three", "four"):
        chat.say(message)
    assert model.said[::2] == ["one", "two", "three", "four"]
    assert ok(chat.api.get("/readyz")) == {"status": "ok", "redis": "down"}
    assert 0 < chat.api.metric("chatsvc_redis_failures_total") - failures < 7, "each call paid for the outage"


def test_an_old_snapshot_brings_back_no_old_window_and_no_deleted_session(full, own_redis, model):
    api = full.start()
    chat, deleted = api.session(), api.session()
    chat.say("one")
    deleted.say("private")
    own_redis.client.save()
    chat.say("two")
    api.delete(deleted.path)
    own_redis.stop()
    own_redis.start()
    assert own_redis.client.dbsize() == 2
    chat.say("three")
    assert model.said[::2] == ["one", "two", "three"]
    assert deleted.send("hello").status_code == 404


def test_a_turn_that_ends_while_postgresql_restarts_is_stored(lite, model):
    server = lite.cleanup.enter_context(PostgreSQL())
    chat, held = lite.start(database_url=server.url()).session(), model.script(Held())
    with chat.stream("one") as events:
        assert held.reached.wait(10)
        server.stop()
        held.release()
        for response in (chat.api.get("/readyz"), chat.api.get("sessions")):
            assert (refusal(response)[:2], response.headers["Retry-After"]) == ((503, "storage_unavailable"), "2")
        assert chat.api.get("/healthz").is_success
        server.start()
        assert list(events)[-1].data == chat.turn(1)
    assert chat.turn(1)["status"] == "completed"
    server.stop()
    server.start()
    assert chat.say("two")["number"] == 2


def test_a_rollback_in_mid_reply_leaves_the_connection_fit_to_finish_it(full, model):
    api = full.start(database_pool_size=1, limits={"turns_per_minute": 9, "tokens_per_day": 9999})
    held = model.script(Held())
    with api.session().stream("hi") as events:
        for _ in range(10):  # often enough for the driver to prepare the query, if it may
            api.all("sessions")
        assert api.admin.get("admin/export").text
        held.release()
        assert [*events][-1].data["status"] == "completed"


def test_a_small_pool_serves_more_streams_than_it_has_connections(stack, model):
    api, held = stack.start(database_pool_size=2), Held()
    model.default = held
    streams = [stack.cleanup.enter_context(api.session().stream("hi")) for _ in range(6)]
    eventually(lambda: len(model.requests) == 6)
    assert [session["running_turn"] for session in api.all("sessions")] == [1] * 6
    held.release()
    assert [list(events)[-1].data["status"] for events in streams] == ["completed"] * 6


def cold_turn_work(stack, monkeypatch):
    """The texts that a cold turn counts and the statements that it runs, after 100 earlier turns and after 1,000."""
    counted, count = [], Estimate.count
    monkeypatch.setattr(Estimate, "count", lambda self, text: counted.append(text) or count(self, text))
    # A worker reads a session's whole index for recall once. The tests of recall cover what follows that.
    api = start_without_background_work(stack, monkeypatch, profile={"summary": False, "recall": False})
    for length in (100, 1000):
        chat = api.session().add(*[("word " * 20, "word " * 80)] * length)
        counted.clear()
        with recorded_statements(stack) as statements:
            chat.say("Where is the parcel?")
        yield list(counted), statements


def test_the_work_of_a_cold_turn_does_not_grow_with_the_session(stack, monkeypatch):
    (short_counted, short_statements), (counted, statements) = cold_turn_work(stack, monkeypatch)
    assert len(counted) <= len(short_counted)
    assert len(counted) < 15
    assert len(statements) <= len(short_statements)
    assert any(it.startswith("INSERT INTO turns") for it in statements), "batched statements were not recorded"
    assert all("LIMIT" in it for it in window_reads(statements))


def test_that_measure_notices_a_batch_that_grows_with_the_session(stack, monkeypatch):
    def lengthen(batch):
        if batch.ends_a_run:
            batch.statements += [Statement("SELECT 1").bind()] * ((batch.turn["number"] - 1) // 100)
        return batch.commit()

    intercept(monkeypatch, lengthen)
    (_, short_statements), (_, statements) = cold_turn_work(stack, monkeypatch)
    assert len(statements) == len(short_statements) + 9


def test_a_relayed_reply_in_an_earlier_versions_format_is_a_miss(full, model):
    running, following, held = full.start(), full.start(), model.script(Held())
    chat = running.session()
    with chat.stream("one"):
        held.reached.wait(10)
        [(worker,)] = full.sql("SELECT worker FROM turns")
        full.redis(lambda redis: redis.set(f"chatsvc:{{{chat.id}}}:reply", f"{worker} 1 Once upon"))
        with chat.through(following).follow(1) as events:
            next(event for event in events if event.name == "delta")
            held.release()
            assert [*events][-1].data["reply"] == "Once upon a time."
