"""Events that are posted to the operator's receivers."""

import json

import pytest
from standardwebhooks import Webhook

from chatsvc.domain.errors import SetupError
from tests.support.api import ok, refusal
from tests.support.model import Held, calls, refuses
from tests.support.receiver import SIGNING_SECRET, Receiver
from tests.support.servers import eventually


def deliveries(api, **query):
    return api.admin.all("admin/webhooks/deliveries", **query)


def test_every_event_arrives_signed_and_without_the_conversations_text(stack, shop, model, receiver):
    chat = stack.start(signing_secret=SIGNING_SECRET, webhooks=[{"url": receiver.url}]).session()
    chat.say("Private")
    chat.rate(1, "down", "Private")
    model.script(refuses(500), calls(("pay", {"order": "Private"})))
    chat.send("Private")
    chat.cancel(chat.say("Private")["number"])
    chat.hand_over(reason="Private")
    ok(chat.staff_says("Private"))
    ok(chat.set_handler("bot"))
    eventually(lambda: not deliveries(chat.api))
    events = [Webhook(SIGNING_SECRET).verify(*request) for request in receiver.requests]
    assert [(it["type"], it["data"]["turn"]) for it in events] == [
        ("turn.completed", 1),
        ("feedback.given", 1),
        ("turn.failed", 2),
        ("turn.waiting", 3),
        ("turn.cancelled", 3),
        ("handover.requested", 3),
        ("handover.assigned", 3),
        ("turn.completed", 4),
        ("handover.ended", 4),
    ]
    assert {(it["data"]["session_id"], it["data"]["user"], it["timestamp"][-1]) for it in events} == {
        (chat.id, "alice", "Z")
    }
    assert [events[n]["data"][name] for n, name in [(1, "rating"), (2, "error"), (7, "author")]] == [
        "down",
        "model_error",
        "agent-1",
    ]
    assert "Private" not in json.dumps(events)


def test_a_failing_receiver_is_retried_with_back_off_and_then_by_the_operator(stack, receiver):
    receiver.answer = lambda _: 500
    settings = {"webhooks": [{"url": f"{receiver.url}?key=secret", "attempts": 3, "events": ["turn.completed"]}]}
    stack.clock.set("2026-01-01T00:00:00Z")
    chat = stack.start(**settings).session()
    chat.say("Hello")
    chat.rate(1, "up")
    for attempts, next_at in [(1, "2026-01-01T00:00:02Z"), (2, "2026-01-01T00:00:06Z"), (3, None)]:
        eventually(lambda n=attempts: deliveries(chat.api)[0]["attempts"] == n)
        [delivery] = deliveries(chat.api, status="pending" if next_at else "failed")
        assert (delivery["next_attempt_at"], len(receiver.requests)) == (next_at, attempts)
        stack.clock.set(next_at or "2026-01-02T00:00:00Z")
    assert (delivery["url"], delivery["last_error"]) == (receiver.url, "The receiver answered 500.")
    assert delivery["id"] in stack.run("webhooks", "list", "--status", "failed", **settings).stdout

    assert ok(chat.api.admin.post(f"admin/webhooks/deliveries/{delivery['id']}/retry")) == {"deliveries": 1}
    eventually(lambda: deliveries(chat.api)[0]["attempts"] == 4)
    receiver.answer = lambda _: 204
    stack.clock.fixed = None
    assert stack.run("webhooks", "retry", **settings).stdout == "deliveries due now: 1\n"
    eventually(lambda: not deliveries(chat.api))
    assert {(raw, headers["webhook-id"]) for raw, headers in receiver.requests} == {
        (receiver.requests[0][0], delivery["id"])
    }
    assert refusal(chat.api.admin.post(f"admin/webhooks/deliveries/{delivery['id']}/retry"))[0] == 404


def test_a_receiver_that_hangs_holds_up_no_turn_no_job_and_no_other_receiver(lite, receiver):
    with Receiver() as dead:
        dead.answer = dead.hang
        webhooks = [{"url": dead.url, "timeout_seconds": 200}, {"url": receiver.url}]
        api = lite.start(webhooks=webhooks, profile={"title_model": "default"})
        chats = [api.signed_in(f"user{n}").session() for n in range(6)]
        for chat in chats:
            chat.say("Hello")
        eventually(lambda: (len(dead.requests), len(receiver.requests)) == (4, 6))
        late = api.session()
        late.say("Hello")
        eventually(lambda: late.read()["title"] != "Hello")
        ok(api.admin.delete("admin/users/user0"))
        assert chats[0].id not in str(deliveries(api))


def test_an_event_that_cannot_be_recorded_undoes_its_cause(lite, receiver):
    chat = lite.start(webhooks=[{"url": receiver.url}], sessions={"lease_seconds": 1}).session()
    lite.sql("ALTER TABLE deliveries RENAME TO elsewhere")
    assert (chat.api.post(f"{chat.path}/handover").status_code, chat.read()["handler"]) == (503, "bot")
    assert chat.send("Hello").status_code == 503
    lite.sql("ALTER TABLE elsewhere RENAME TO deliveries")
    eventually(lambda: receiver.requests)
    assert ([it["type"] for it in receiver.bodies], chat.turn(1)["status"]) == (["turn.failed"], "failed")


def test_events_outlive_their_worker_and_its_lost_turn_is_reported_unasked(full, model, receiver):
    receiver.answer = receiver.hang
    settings = {"webhooks": [{"url": receiver.url}], "sessions": {"lease_seconds": 1}}
    node = full.node(**settings)
    chat = node.api.session()
    chat.say("Hello")
    held = model.script(Held())
    with chat.stream("Again"):
        eventually(lambda: held.reached.is_set() and receiver.requests)
        node.stop()
    receiver.answer = lambda _: 200
    full.start(**settings)
    eventually(lambda: len(receiver.requests) == 3)
    assert [(it["type"], it["data"]["error"]) for it in receiver.bodies[1:]] == [
        ("turn.completed", None),
        ("turn.failed", "interrupted"),
    ]


@pytest.mark.parametrize(
    ("webhooks", "cause"),
    [
        ([{"url": "http://a.test/", "events": ["turn.done"]}], "turn.completed"),
        ([{"url": "http://a.test/"}] * 2, "same url"),
    ],
)
def test_faulty_receivers_are_refused_at_start_up(lite, webhooks, cause):
    with pytest.raises(SetupError, match=cause):
        lite.start(webhooks=webhooks)


def test_a_receiver_that_is_gone_is_asked_again_only_by_the_operator(lite, receiver):
    receiver.answer, chat = lambda _: 410, lite.start(webhooks=[{"url": receiver.url}]).session()
    for count in (1, 2):
        chat.say("Hello")
        eventually(lambda n=count: len(deliveries(chat.api, status="failed")) == n)
    assert len(receiver.requests) == 1
    receiver.answer = lambda _: 204
    assert lite.run("webhooks", "retry", webhooks=[{"url": receiver.url}]).exit_code == 0
    eventually(lambda: not deliveries(chat.api))
    chat.say("Hello")
    eventually(lambda: len(receiver.requests) == 4)


def test_a_receiver_is_left_alone_for_as_long_as_it_asks_or_until_a_retry(lite, receiver):
    lite.clock.set("2026-01-01T00:00:00Z")
    receiver.answer = lambda _: (429, {"Retry-After": 90})
    api = lite.start(webhooks=[{"url": receiver.url}])
    api.session().say("One")
    eventually(lambda: deliveries(api)[0]["next_attempt_at"] == "2026-01-01T00:01:30Z")
    api.signed_in("bob").session().say("Two")
    eventually(lambda: not lite.sql(f"SELECT 1 FROM jobs WHERE run_at < {lite.clock().timestamp() + 90}"))
    assert len(receiver.requests) == 1
    receiver.answer = lambda _: 204
    ok(api.admin.post("admin/webhooks/deliveries/retry"))
    eventually(lambda: not deliveries(api))


def test_while_a_secret_is_rotated_both_verify(lite, receiver):
    secrets = {"signing_secret": f"whsec_{'A' * 44}", "previous_signing_secrets": [SIGNING_SECRET]}
    lite.start(webhooks=[{"url": receiver.url}], **secrets).session().say("Hello")
    [request] = eventually(lambda: receiver.requests)
    assert {Webhook(it).verify(*request)["type"] for it in (SIGNING_SECRET, f"whsec_{'A' * 44}")} == {"turn.completed"}
