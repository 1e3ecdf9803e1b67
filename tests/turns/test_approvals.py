"""Requests for approval that outlive their turns."""

from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from tests.support.api import Api, Chat, of_type, ok, read_events, refusal, states
from tests.support.database_faults import Interleaving, Outage, intercept, lose_worker
from tests.support.model import Held, calls, refuses, says
from tests.support.openai_api import CHAT_WEATHER
from tests.support.servers import eventually

A = {"order": "A"}


@pytest.fixture
def asking(lite, guarded, model):
    """Gives a chat, and its first turn, in which a refund awaits staff."""

    def ask(message="Refund", **settings):
        model.script(calls(("refund", A)))
        chat = lite.start(**settings).session()
        return chat, chat.say(message)

    return ask


@pytest.fixture
def looking_up(lite, guarded, model):
    """Gives a chat whose first turn is running `look_up`, with a refund in the same step that will need staff."""
    model.script(calls(("look_up", A), ("refund", A)))
    chat, held = lite.start().session(), guarded.hold("look_up")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(chat.send, "Refund", key="k")
        assert held.reached.wait(30)
        yield chat
        held.release()


@pytest.fixture(params=["shutdown", "crash", "restore"])
def interrupted(request, lite, looking_up):
    """Gives that chat once its turn has failed."""
    chat = looking_up
    if request.param == "shutdown":
        lite.service.worker.drain(0)
        chat = chat.through(lite.start())
    elif request.param == "crash":
        lose_worker(lite)
    else:
        export = chat.api.admin.get("admin/export").content
        ok(chat.api.admin.delete("admin/users/alice"))
        assert ok(chat.api.admin.request("POST", "admin/import", export))["problems"] == []
    eventually(lambda: chat.turn(1)["status"] == "failed")
    return chat


def listed(chat):
    return [it["number"] for it in chat.api.staff().all("admin/turns", awaits_staff=True)]


def test_staff_decide_after_later_messages_and_no_earlier_prompt_changes(stack, asking, guarded, model):
    chat, waiting = asking()
    chat.say("thanks, any news?")
    pending = model.last["messages"]
    assert ("Pending" in pending[3]["content"], listed(chat), chat.turn(1)["notice_code"]) == (
        True,
        [1],
        "awaiting_staff",
    )

    model.script(says("It is refunded."))
    outcome = ok(chat.through(stack.start()).staff_decides(waiting))
    assert (outcome["number"], outcome["message"], outcome["reply"], states(outcome)) == (
        3,
        "",
        "It is refunded.",
        ["done"],
    )
    [asked], [settled] = of_type(chat.turn(1), "tool_call"), of_type(chat.turn(3), "tool_call")
    assert (asked["state"], asked["settled_in"], settled["asked_in"], settled["id"]) == ("approved", 3, 1, asked["id"])
    sent = model.last["messages"]
    assert (sent[: len(pending)], sent[-1]["role"], "refund" in sent[-1]["content"]) == (pending, "tool", True)
    assert len({it["tool_call_id"] for it in sent if it["role"] == "tool"}) == 2
    assert [chat.prompt(n)["messages"] for n in (2, 3)] == [pending, sent]
    assert (refusal(chat.staff_decides(waiting))[:2], guarded.names, listed(chat)) == (
        (409, "not_waiting"),
        ["refund"],
        [],
    )
    stack.flush_redis()
    chat.say("Good")
    assert model.last["messages"][: len(sent)] == sent


def test_a_denial_reaches_the_model_with_its_reason(asking, guarded, model):
    chat, waiting = asking()
    chat.say("Any news?")
    assert states(ok(chat.staff_decides(waiting, False, reason="Too late"))) == states(chat.turn(1)) == ["denied"]
    assert ("Too late" in model.said[-1], guarded.calls) == (True, [])


def test_the_model_cannot_ask_for_the_same_refund_again(asking, model):
    chat, _ = asking()
    model.script(calls(("refund", A), ("refund", {"order": "B"})))
    assert (states(chat.say("Well? And B")), listed(chat)) == (["failed", "awaiting_approval"], [2, 1])


def test_decisions_that_race_with_each_other_and_with_messages_run_the_call_once(stack, asking, guarded):
    chat, waiting = asking()
    there = chat.through(stack.start())
    with ThreadPoolExecutor(8) as pool:
        sent = [pool.submit([chat, there][n % 2].say, f"{n}", if_busy="enqueue") for n in range(4)]
        decided = list(pool.map(lambda n: [chat, there][n % 2].staff_decides(waiting, by=f"a{n}"), range(4)))
    assert (sorted(it.status_code for it in decided), guarded.names) == ([200, 409, 409, 409], ["refund"])
    assert [it.result()["reply"] for it in sent] == [f"re: {n}" for n in range(4)]


@pytest.mark.parametrize("meanwhile", ["a message", "a queued message", "a hand-over", "a message to a person"])
def test_a_decision_is_taken_whichever_of_its_reads_the_user_comes_after(lite, guarded, model, monkeypatch, meanwhile):
    def act():
        if meanwhile in ("a hand-over", "a message to a person"):
            chat.hand_over()
        if meanwhile != "a hand-over":
            chat.say("Any news?", if_busy="enqueue" if "queued" in meanwhile else "reject")

    api, reads = lite.start(), Interleaving(monkeypatch)
    for position in count(1):
        model.script(calls(("refund", A)))
        waiting = (chat := api.session()).say("Refund")
        with reads.after(position, act):
            decided = ok(chat.staff_decides(waiting))
        assert (states(decided), guarded.names) == (["done"], ["refund"] * position)
        if not reads.was_reached:
            break
    assert position > 3


@pytest.mark.parametrize("is_deferred", [False, True])
def test_a_decision_is_taken_whenever_the_guest_signs_in(lite, guarded, model, monkeypatch, is_deferred):
    api, reads = lite.start(guests={"enabled": True}), Interleaving(monkeypatch)
    for position in count(1):
        model.script(calls(("refund", A)))
        guest = Api(api.http, ok(api.http.post("/api/v1/guests"))["token"])
        waiting = (chat := guest.session()).say("Refund")
        if is_deferred:
            chat.say("Any news?")
        with reads.after(position, lambda it=guest: ok(api.post("guests/claim", guest_token=it.token))):
            assert states(ok(chat.staff_decides(waiting))) == ["done"]
        if not reads.was_reached:
            break
    assert (position > 3, guarded.names) == (True, ["refund"] * position)


def test_a_result_is_taken_whenever_staff_write(lite, model, monkeypatch):
    api, reads = lite.start(), Interleaving(monkeypatch)
    for position in count(1):
        model.script(calls(("weather", {"city": "Oslo"})))
        [call] = of_type((chat := api.session()).say("Weather?", tools=[CHAT_WEATHER["function"]]), "tool_call")
        with reads.after(position, lambda it=chat: ok(it.staff_says("Hello, this is Ann."))):
            answer = api.post(f"{chat.path}/turns/1/resume", results=[{"id": call["id"], "output": "Clear"}])
        assert states(ok(answer)) == ["done"]
        if not reads.was_reached:
            break
    assert position > 3


def test_a_decision_waits_for_the_running_reply_and_a_repeat_gets_its_turn(asking, guarded, model):
    chat, waiting = asking()
    held, body = model.script(Held()), {"approvals": [{"id": of_type(waiting, "tool_call")[0]["id"], "approved": True}]}

    def decide():
        return ok(chat.api.staff().post(f"admin/{chat.path}/turns/1/resume", {"Idempotency-Key": "k"}, **body))

    with ThreadPoolExecutor() as pool:
        reply = pool.submit(chat.say, "A story?")
        held.reached.wait(30)
        decision = pool.submit(decide)
        held.release()
    assert (reply.result()["reply"], decision.result()["number"]) == ("Once upon a time.", 3)
    assert (decide(), guarded.names) == (decision.result(), ["refund"])


def test_the_answer_to_a_decision_can_be_retried_without_running_the_call_again(asking, guarded, model):
    chat, waiting = asking()
    chat.say("Any news?")
    model.script(refuses(500), says("Refunded."))
    assert refusal(chat.staff_decides(waiting))[0] == 502
    assert (ok(chat.resume(3))["reply"], guarded.names) == ("Refunded.", ["refund"])


@pytest.mark.parametrize("goes_on", [False, True])
def test_the_user_withdraws_a_request(asking, guarded, model, goes_on):
    chat, waiting = asking()
    if goes_on:
        chat.say("Any news?")
    assert (states(chat.cancel(1)), listed(chat)) == (["unanswered"], [])
    assert (refusal(chat.staff_decides(waiting))[0], guarded.calls) == (409, [])
    chat.say("Well?")
    assert ("withdrew" if goes_on else "unanswered") in str(model.said)


@pytest.mark.parametrize("goes_on", [False, True])
def test_a_request_expires_and_the_user_is_told_in_their_language(stack, asking, guarded, model, receiver, goes_on):
    stack.clock.set("2026-03-02T10:00:00Z")
    chat, waiting = asking("我要退款", webhooks=[{"url": receiver.url, "events": ["approval.expired"]}])
    assert of_type(waiting, "tool_call")[0]["expires_at"] == "2026-03-05T10:00:00Z"
    if goes_on:
        chat.say("ok")
    stack.clock.advance(hours=72)
    assert refusal(chat.staff_decides(waiting))[:2] == (409, "not_waiting")
    assert [it["data"]["turn"] for it in eventually(lambda: receiver.bodies)] == [1]
    notice = chat.turns()[-1]
    assert (notice["parts"][0]["role"], "没有执行" in notice["reply"], states(chat.turn(1))) == (
        "service",
        True,
        ["unanswered"],
    )
    chat.say("Well?")
    assert ("Nobody decided it in time" in model.said[-1], listed(chat), guarded.calls) == (True, [], [])
    assert chat.prompt(notice["number"] + 1)["messages"] == model.last["messages"]


@pytest.mark.parametrize("goes_on", [False, True])
def test_a_request_outlives_the_failure_of_its_turn(interrupted, guarded, model, goes_on):
    chat, failed = interrupted, interrupted.turn(1)
    assert (states(failed), failed["notice_code"], listed(chat)) == (
        ["unknown", "awaiting_approval"],
        "awaiting_staff",
        [1],
    )
    if goes_on:
        model.script(calls(("refund", A)))
        assert states(chat.say("Well?")) == ["failed"]
    first, repeat = (ok(chat.staff_decides(failed, key="d")) for _ in range(2))
    assert (states(first), repeat, guarded.names, listed(chat)) == (["done"], first, ["look_up", "refund"], [])
    assert ("is not known" in model.said[2], "Pending" in model.said[3]) == (True, True)
    assert refusal(chat.resume(1))[:2] == (409, "not_waiting")


@pytest.mark.parametrize("regenerates", [False, True])
def test_a_failed_turn_that_is_retried_waits_for_the_same_request(interrupted, guarded, regenerates):
    chat, [_, asked] = interrupted, of_type(interrupted.turn(1), "tool_call")
    guarded.holds["look_up"].release()
    waiting, repeat = (chat.say("Refund", replaces=1) if regenerates else ok(chat.resume(1)) for _ in range(2))
    assert repeat == waiting
    assert (waiting["status"], of_type(waiting, "tool_call")[1], listed(chat)) == ("waiting", asked, [1])
    decided = ok(chat.staff_decides(waiting))
    assert (decided["number"], states(decided), guarded.names.count("refund")) == (1, ["done", "done"], 1)


def test_a_decision_on_a_failed_turn_leaves_the_users_own_request_open(lite, guarded, model):
    model.script(calls(("look_up", A), ("refund", A), ("pay", A)))
    chat, held = lite.start().session(), guarded.hold("look_up")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(chat.send, "Refund")
        assert held.reached.wait(30)
        lose_worker(lite)
        held.release()
    waiting = ok(chat.staff_decides(chat.turn(1)))
    assert (waiting["number"], states(waiting)) == (1, ["done", "done", "awaiting_approval"])
    assert states(ok(chat.decide(waiting))) == ["done"] * 3


def test_the_request_of_a_failed_turn_expires(lite, interrupted):
    lite.clock.advance(hours=72)
    eventually(lambda: len(interrupted.turns()) == 2)
    assert (states(interrupted.turn(1)), listed(interrupted)) == (["unknown", "unanswered"], [])
    assert "is not waiting" in refusal(interrupted.staff_decides(interrupted.turn(1), approved=False))[2]


def test_a_request_is_withdrawn_for_good_from_a_turn_that_only_reads_as_failed(lite, looking_up, monkeypatch):
    chat = looking_up
    intercept(monkeypatch, Outage(lambda it: it.renews_leases))
    eventually(lambda: lite.sql("UPDATE turns SET lease_until = 0 RETURNING 1") and chat.turn(1)["status"] == "failed")
    assert states(chat.cancel(1)) == ["unknown", "unanswered"]
    assert lite.sql("SELECT status FROM turns ORDER BY number") == [("failed",), ("completed",)]


def test_an_edit_takes_the_request_with_it_and_a_fork_has_none(asking, guarded):
    chat, waiting = asking()
    chat.say("Any news?")
    fork = Chat(chat.api, ok(chat.api.post(f"{chat.path}/fork"))["id"])
    assert (states(fork.turn(1)), refusal(fork.staff_decides(waiting))[0]) == (["unanswered"], 409)
    chat.say("Keep it", replaces=1)
    assert (listed(chat), refusal(chat.staff_decides(waiting))[0], guarded.calls) == ([], 409, [])
    ok(chat.select(1))
    assert (listed(chat), states(ok(chat.staff_decides(waiting)))) == ([1], ["done"])


def test_a_request_outlives_a_hand_over_and_an_export(asking, guarded):
    chat, waiting = asking()
    ok(chat.staff_says("Let me see."))
    assert refusal(chat.staff_decides(waiting, by="agent-2"))[:2] == (409, "already_assigned")
    ok(chat.set_handler("bot"))
    turns, export = chat.turns(), chat.api.admin.get("admin/export").content
    ok(chat.api.admin.delete("admin/users/alice"))
    assert (ok(chat.api.admin.request("POST", "admin/import", export))["problems"], chat.turns()) == ([], turns)
    ok(chat.set_handler("human"))
    body = {"approvals": [{"id": of_type(waiting, "tool_call")[0]["id"], "approved": True}], "force": True}
    outcome = ok(chat.api.staff("agent-2").post(f"admin/{chat.path}/turns/1/resume", **body))
    assert (states(outcome), outcome["notice_code"], guarded.names) == (["done"], "request_approved", ["refund"])


def test_a_message_that_was_queued_first_is_no_answer_to_the_users_approval(stack, shop, model):
    held = Held(before=())
    model.script(lambda wire: (held.reached.set(), held._released.wait(30), calls(("pay", A))(wire)))
    chat = stack.start().session()
    with chat.stream("Pay") as first, chat.stream("thanks", if_busy="enqueue") as second:
        held.release()
        waiting, thanked = list(first)[-1].data, list(second)[-1].data
    assert (thanked["reply"], states(chat.turn(1))) == ("re: thanks", ["awaiting_approval"])
    assert (states(ok(chat.decide(waiting))), shop.names) == (["done"], ["pay"])


def test_typing_at_ones_own_approval_leaves_it_unanswered_but_a_decision_by_staff_does_not(asking, guarded, model):
    chat, waiting = asking()
    model.script(calls(("pay", A)), calls(("pay", A)))
    chat.say("Pay")
    again = chat.say("yes please")
    ok(chat.staff_decides(waiting))
    assert (states(chat.turn(2)), states(ok(chat.decide(again))), guarded.names) == (
        ["unanswered"],
        ["done"],
        ["refund", "pay"],
    )


@pytest.mark.parametrize("how", ["take over", "ask for a person", "stop"])
def test_a_call_under_way_finishes_and_its_result_is_kept(stack, asking, guarded, model, how):
    chat, waiting = asking()
    held, there = guarded.hold("refund"), chat.through(stack.start())
    with ThreadPoolExecutor() as pool:
        decision = pool.submit(chat.staff_decides, waiting)
        held.reached.wait(30)
        if how == "stop":
            pool.submit(there.cancel, 1)
            eventually(lambda: stack.sql("SELECT 1 FROM turns WHERE cancel_requested"))
        else:
            assert (there.hand_over() if how == "ask for a person" else ok(there.set_handler("human")))[
                "handler"
            ] == "human"
        held.release()
    assert of_type(ok(decision.result()), "tool_result")[0]["output"] == {"did": "refund", **A}
    assert (states(chat.turn(1)), len(model.requests)) == (["done"], 1)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_resends_its_history_is_told_and_stays_in_its_session(lite, guarded, model, stream):
    api, messages = lite.start().signed_in("bob"), []

    def send(text):
        messages.append({"role": "user", "content": text})
        response = api.post("/v1/chat/completions", model="default", messages=messages, stream=stream)
        reply = (
            "".join(it.data["choices"][0]["delta"].get("content", "") for it in list(read_events(response))[:-1])
            if stream
            else ok(response)["choices"][0]["message"]["content"]
        )
        messages.append({"role": "assistant", "content": reply})
        return Chat(api, response.headers["X-Session-Id"])

    model.script(calls(("refund", A)))
    chat = send("Refund")
    assert ("approval by our staff" in messages[-1]["content"], send("Any news?")) == (True, chat)
    ok(chat.staff_decides(chat.turn(1)))
    assert (send("And now?"), '"did": "refund"' in str(model.said), len(chat.turns())) == (chat, True, 4)


def test_a_request_is_never_parted_from_its_outcome(stack, asking, model):
    chat, waiting = asking()
    chat.say("Any news?")
    chat.say("Well?", replaces=2)
    ok(chat.staff_decides(waiting))
    for refused in (chat.send("Well?", replaces=3), chat.select(2)):
        assert refusal(refused)[:2] == (409, "already_settled")
    Chat(chat.api, ok(chat.api.post(f"{chat.path}/fork", through=3))["id"]).say("Is it paid?")
    assert "approved later, and has been run" in str(model.last["messages"])
    chat.say("Never mind", replaces=1)
    assert refusal(chat.select(2))[:2] == (409, "already_settled")
    ok(chat.select(1))
    assert [it["number"] for it in chat.turns()] == [1, 3, 4]


def test_a_new_version_of_a_turn_does_not_ask_again(lite, guarded, model):
    model.script(calls(("refund", A), ("locate", {})))
    chat = lite.start().signed_in("bob", "developer").session()
    tools = [{"type": "function", "name": "locate", "parameters": {"type": "object", "properties": {}}}]
    first = ok(chat.api.post("/v1/responses", input="Refund", conversation=chat.id, tools=tools))
    chat.say("Any news?")
    output = {"type": "function_call_output", "call_id": of_type(chat.turn(1), "tool_call")[1]["id"], "output": "Here"}
    ok(chat.api.post("/v1/responses", input=[output], previous_response_id=first["id"], tools=tools))
    assert listed(chat) == [1]


def test_a_decision_is_told_even_if_the_model_fails(asking, model):
    chat, waiting = asking()
    chat.say("Any news?")
    model.script(refuses(500))
    chat.staff_decides(waiting)
    assert (chat.turn(3)["status"], chat.turn(3)["notice_code"]) == ("failed", "request_approved")


def test_a_deleted_sessions_request_leaves_the_list(stack, asking):
    chat, _ = asking(sessions={"keep_deleted": True})
    chat.say("Any news?")
    chat.api.delete(chat.path)
    assert listed(chat) == []
