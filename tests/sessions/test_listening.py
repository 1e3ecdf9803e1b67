"""A session's live events."""

import signal
import time
from contextlib import ExitStack

import pytest

from tests.support.api import Api, ok, refusal, token
from tests.support.model import Held, calls, thinks
from tests.support.statements import recorded_statements, start_without_background_work


def until_session(events):
    """The events up to and including the next `session`."""
    group = [next(events)]
    while group[-1].name != "session":
        group.append(next(events))
    return group


def turns_in(events):
    return [(it.data["number"], it.data["status"]) for it in events if it.name == "turn"]


def test_another_tabs_turn_and_a_staff_message_arrive_from_another_worker(stack, model):
    held, chat = model.script(Held()), stack.start().session()
    there = chat.through(stack.start())
    with chat.listen() as events:
        assert [(it.name, it.data) for it in until_session(events)] == [("session", chat.read())]
        with there.stream("Hello"):
            group = until_session(events)
            assert (turns_in(group), group[-1].data["running_turn"]) == ([(1, "running")], 1)
            held.release()
            assert until_session(events)[0].data == chat.turn(1)
        ok(there.staff_says("A person here."))
        turn, session = until_session(events)
        assert (turn.data["reply"], session.data["assignee"]) == ("A person here.", "agent-1")
        there.api.delete(there.path)
        assert [it.name for it in events] == ["deleted"]


def test_every_kind_of_change_is_replayed_after_the_last_id(stack, shop, model):
    chat = stack.start().session()
    with chat.listen() as events:
        last = next(events).id

    def replayed(_result):
        nonlocal last
        with chat.listen(last) as events:
            *turns, session = until_session(events)
        assert (session.data, session.id != last) == (chat.read(), True)
        assert [it.data for it in turns] == [chat.turn(it.data["number"]) for it in turns]
        last = session.id
        return sorted(it.data["number"] for it in turns)

    assert replayed([chat.say("One"), chat.say("Two")]) == [1, 2]
    assert replayed(chat.rate(1, "up")) == [1]
    assert replayed(chat.say("Edited", replaces=2)) == [2, 3]
    assert replayed(chat.select(2)) == [2, 3]
    assert replayed(chat.api.patch(chat.path, title="New")) == []
    assert replayed(chat.add(*[("q", "a")] * 45)) == list(range(4, 49))
    model.script(calls(("pay", {"order": "A"})))
    assert replayed(chat.say("Pay")) == [49]
    assert replayed(chat.cancel(49)) == [49]
    assert replayed(ok(chat.api.delete(f"/v1/conversations/{chat.id}/items/msg_{chat.id}_1_user"))) == [1]
    assert replayed(chat.hand_over()) == []


def test_a_stream_can_be_resumed_in_the_middle_of_one_change(lite):
    chat = lite.start().session().add(*[("q", "a")] * 4)
    with chat.listen("0") as events:
        second = until_session(events)[1].id
    with chat.listen(second) as events:
        assert turns_in(until_session(events)) == [(3, "completed"), (4, "completed")]
    with chat.listen("999") as events:  # as after the database has been restored
        assert len(turns_in(until_session(events))) == 4
    assert refusal(chat.api.request("GET", f"{chat.path}/events", None, {"Last-Event-ID": "x"}))[0] == 422


def test_a_listener_sees_only_what_its_user_may_and_only_while_its_token_lasts(lite, model):
    model.script(thinks("Secret plan.", "Hi."))
    api = lite.start(guests={"enabled": True})
    guest = ok(api.http.post("/api/v1/guests"))["token"]
    chat = Api(api.http, guest).session()
    chat.say("Hello")
    with api.staff().events("GET", f"admin/{chat.path}/events", None, {"Last-Event-ID": "0"}) as events:
        assert "Secret plan." in str(until_session(events))
    with chat.listen("0") as events:
        assert "Secret plan." not in str(until_session(events))
        ok(api.post("guests/claim", guest_token=guest))
        chat.through(api).say("Mine now")
        assert [it.name for it in events] == ["deleted"]
    with chat.through(Api(api.http, token(exp=int(time.time()) + 2))).listen() as events:
        assert [it.name for it in events] == ["session"]


def test_listeners_are_limited_and_a_closed_one_frees_its_place(lite):
    api = lite.start(limits={"listeners": 2})
    alice, bob, carol = (api.signed_in(name).session() for name in ("alice", "bob", "carol"))
    with alice.listen() as first:
        next(first)
        assert refusal(alice.api.get(f"{alice.path}/events"))[:2] == (429, "rate_limited")
        with bob.listen() as second:
            next(second)
            assert refusal(carol.api.get(f"{carol.path}/events"))[:2] == (503, "overloaded")
        with carol.listen() as third:
            assert next(third).name == "session"


def test_a_turn_runs_the_same_statements_with_and_without_a_listener(lite, monkeypatch):
    chat = start_without_background_work(lite, monkeypatch).session()
    chat.say("Warm up")

    def writes():
        with recorded_statements(lite) as statements:
            chat.say("Hello")
        return [it.split()[:3] for it in statements if it.startswith(("INSERT", "UPDATE", "DELETE"))]

    alone = writes()
    with chat.listen() as events:
        next(events)
        assert writes() == alone


@pytest.mark.slow
def test_idle_listeners_hold_no_connection_and_end_when_the_worker_stops(full):
    node = full.node(database_pool_size=2, grace_seconds=200)
    chats = [node.api.session() for _ in range(3)]
    with ExitStack() as streams:
        listeners = [streams.enter_context(chat.listen()) for chat in chats * 30]
        assert {next(events).name for events in listeners} == {"session"}
        assert chats[0].say("Hello")["reply"] == "re: Hello"
        turns = [next(it for it in events if it.name == "turn") for events in listeners[::3]]
        assert {it.data["message"] for it in turns} == {"Hello"}
        node.process.send_signal(signal.SIGTERM)
        assert [list(events) for events in listeners[1::3]] == [[]] * 30
    assert node.process.wait(60) == 0
