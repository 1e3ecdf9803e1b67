"""Sessions that are given to a human, and back."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.api import Chat, of_type, ok, read_events, refusal, states
from tests.support.database_faults import intercept
from tests.support.model import Held, calls, says
from tests.support.servers import eventually
from tests.support.uploads import image

A = {"order": "A"}
STAFF = "[Written by a human member of staff:]\n"


def inbox(api, **filters):
    return [it["id"] for it in api.staff().all("admin/sessions", handler="human", **filters)]


def test_a_human_takes_a_session_and_the_model_later_sees_all_that_was_said(stack, model, logged):
    chat = stack.start().session()
    chat.say("Hello")
    session = chat.hand_over(reason="退款")
    assert (session["handler"], session["assignee"], session["handover_reason"]) == ("human", None, "退款")
    unanswered = chat.say("Anyone?")
    assert (unanswered["status"], unanswered["reply"], unanswered["handed_over"]) == ("completed", "", True)
    assert (len(model.requests), inbox(chat.api, assigned=False)) == (1, [chat.id])

    there = chat.through(stack.start())
    assert ok(there.set_handler("human"))["assignee"] == "agent-1"
    assert (inbox(chat.api, assigned=False), inbox(chat.api, assignee="agent-1")) == ([], [chat.id])
    written = ok(there.staff_says("I have sent a new kettle."))
    part = {"type": "text", "role": "agent", "step": 1, "text": written["reply"], "author": "agent-1"}
    assert (written["message"], written["parts"], chat.turn(3)["parts"]) == ("", [part], [part])
    for refused in (there.staff_says("Me too.", by="agent-2"), there.set_handler("bot", "agent-2")):
        assert refusal(refused)[:2] == (409, "already_assigned")
    ok(there.staff_says("It comes on Monday.", by="agent-2", force=True))
    assert ok(there.set_handler("bot"))["handed_over_at"] is None

    chat.say("Thanks")
    staff = f"{STAFF}I have sent a new kettle.\n\n{STAFF}It comes on Monday."
    assert model.said == ["Hello", "re: Hello", "Anyone?", staff, "Thanks"]
    assert chat.prompt(5)["messages"] == model.last["messages"]
    assert [it["number"] for it in chat.api.admin.all("admin/turns", q="kettle")] == [3]
    audited = [(it["action"], it["actor"]) for it in logged if it["event"] == "audit" and it.get("session_id")]
    assert audited == [
        ("request_handover", "alice"),
        ("assign_session", "agent-1"),
        ("write_message", "agent-1"),
        ("write_message", "agent-2"),
        ("hand_back", "agent-1"),
    ]


@pytest.mark.parametrize("by", ["user", "staff", "message"])
def test_the_running_reply_stops_and_queued_messages_go_to_the_human(stack, model, by):
    held, chat = model.script(Held()), stack.start().session()
    there = chat.through(stack.start())
    with chat.stream("One") as running, chat.stream("Two", if_busy="enqueue") as queued:
        next(event for event in running if event.id == str(len("Once upon")))
        {
            "user": there.hand_over,
            "staff": lambda: there.set_handler("human"),
            "message": lambda: there.staff_says("Hi"),
        }[by]()
        assert [(it["status"], it["reply"]) for it in chat.turns()[:2]] == [
            ("cancelled", "Once upon"),
            ("completed", ""),
        ]
        assert (list(queued)[-1].data["handed_over"], held.abandoned.wait(5)) == (True, True)
    assert (chat.read()["queued_turns"], len(model.requests)) == (0, 1)
    ok(chat.set_handler("bot"))
    chat.say("Three")
    assert model.said[:2] == ["One", "Once upon"]
    assert model.said[2].startswith("Two")


def test_the_model_hands_over_and_is_not_asked_again(stack, model):
    model.script(calls(("hand_over", {"reason": "Angry"}), text="One moment."))
    chat = stack.start(profile={"tools": ["hand_over"]}).session()
    turn = chat.say("A person!")
    assert (turn["status"], turn["reply"], states(turn), turn["handed_over"]) == (
        "completed",
        "One moment.",
        ["done"],
        True,
    )
    assert (chat.read()["handover_reason"], len(model.requests)) == ("Angry", 1)
    assert ok(chat.api.delete(f"{chat.path}/handover"))["handler"] == "bot"
    assert chat.say("Never mind")["reply"] == "re: Never mind"


def test_of_several_who_take_a_session_one_gets_it_and_the_others_are_told(stack):
    chat, other = stack.start().session(), stack.start()
    chat.hand_over()
    with ThreadPoolExecutor(6) as pool:
        answers = list(
            pool.map(lambda n: chat.through([chat.api, other][n % 2]).set_handler("human", f"a{n}"), range(6))
        )
    [winner] = [it.json()["assignee"] for it in answers if it.is_success]
    told = {(*refusal(it)[:2], winner in refusal(it)[2]) for it in answers if not it.is_success}
    assert told == {(409, "already_assigned", True)}
    assert refusal(chat.api.delete(f"{chat.path}/handover"))[:2] == (409, "already_assigned")
    assert chat.hand_over(reason="again")["assignee"] == winner
    assert ok(chat.set_handler("human", winner, assignee="colleague"))["assignee"] == "colleague"
    assert ok(chat.set_handler("human", "boss", force=True))["assignee"] == "boss"
    assert ok(chat.set_handler("human", "boss", assignee=None))["assignee"] is None


def test_messages_from_both_sides_at_once_are_all_stored_once(stack, model):
    chat = stack.start().session()
    chat.hand_over()
    with ThreadPoolExecutor(8) as pool:
        sent = pool.map(
            lambda n: chat.staff_says(f"{n}", key=f"{n}") if n % 2 else chat.send(f"{n}", key=f"{n}"), [*range(8)] * 2
        )
        assert all(it.is_success for it in sent)
    assert (sorted(it["message"] + it["reply"] for it in chat.turns()), model.requests) == ([*"01234567"], [])
    assert refusal(chat.staff_says("other", key="1"))[:2] == (422, "invalid_request")


def test_what_needs_the_model_is_refused_and_the_quota_does_not_apply(lite, model):
    chat = lite.start(limits={"tokens_per_day": 1, "turns_per_minute": 3}).session()
    chat.say("Hello")
    chat.hand_over()
    assert refusal(chat.send("Edited", replaces=1))[:2] == (409, "handed_over")
    unstored = chat.api.post("/v1/responses", input="Hi", conversation=chat.id, store=False)
    assert refusal(unstored)[:2] == (409, "handed_over")
    turn = chat.say("See this", attachments=[chat.api.upload("a.txt", b"a receipt")])
    assert (of_type(turn, "file")[0]["name"], chat.send("More").status_code, chat.send("Again").status_code) == (
        "a.txt",
        200,
        429,
    )
    assert refusal(chat.staff_says("  "))[0] == 422


def test_a_human_can_be_sent_what_the_model_could_not_take(lite, model):
    chat = lite.start(model={"images": False, "context_tokens": 1000}).session()
    chat.hand_over()
    chat.say("word " * 3000)
    chat.say("See this", attachments=[chat.api.upload("a.png", image("PNG"))])
    ok(chat.set_handler("bot"))
    assert (chat.say("Hello")["reply"], "cannot be shown to you" in str(model.said)) == ("re: Hello", True)


def test_only_staff_approve_their_calls_and_only_the_user_theirs(stack, guarded, model):
    model.script(calls(("refund", A)), says("Refunded."), calls(("pay", A)))
    chat = stack.start().session()
    turn = chat.say("Refund")
    assert (of_type(turn, "tool_call")[0]["approver"], refusal(chat.decide(turn))[0]) == ("agent", 403)
    assert [it["number"] for it in chat.api.staff().all("admin/turns", awaits_staff=True)] == [1]
    turn = ok(chat.staff_decides(turn))
    assert (turn["reply"], of_type(turn, "tool_call")[0]["decided_by"]) == ("Refunded.", "agent-1")
    assert refusal(chat.staff_decides(turn))[:2] == (409, "not_waiting")
    assert refusal(chat.staff_decides(chat.say("Pay")))[0] == 403
    assert (guarded.names, chat.api.staff().all("admin/sessions", awaits_staff=True)) == (["refund"], [])


def test_a_call_can_be_approved_after_both_have_written_and_no_model_is_called(stack, guarded, model):
    model.script(calls(("refund", A)))
    chat = stack.start().session()
    waiting = chat.say("Refund")
    ok(chat.staff_says("Let me check."))
    chat.say("Thank you")
    turn = ok(chat.staff_decides(waiting))
    assert (turn["status"], states(turn), guarded.names, len(model.requests)) == ("completed", ["done"], ["refund"], 1)
    ok(chat.set_handler("bot"))
    chat.say("Done?")
    assert [it["role"] for it in model.last["messages"]][:6] == [
        "system",
        "user",
        "assistant",
        "tool",
        "assistant",
        "user",
    ]
    assert chat.prompt(5)["messages"] == model.last["messages"]


def test_a_call_can_be_approved_if_its_turn_came_to_wait_just_as_it_was_handed_over(lite, guarded, model, monkeypatch):
    model.script(calls(("refund", A)))
    chat = lite.start().session()

    def flag_first(batch):
        """This is what a hand-over does to a running turn."""
        if batch.turn.get("status") == "waiting":
            lite.sql("UPDATE turns SET cancel_requested = 1")
        return batch.commit()

    intercept(monkeypatch, flag_first)
    waiting = chat.say("Refund")
    chat.hand_over()
    assert states(ok(chat.staff_decides(waiting))) == ["done"]


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize(
    ("keeps_unanswered", "shows_staff"), [(False, False), (True, False), (True, True), (False, True)]
)
def test_a_client_that_resends_its_history_stays_with_the_human(lite, model, named, keeps_unanswered, shows_staff):
    api, messages, headers = lite.start().signed_in("bob"), [], {}

    def send(text):
        messages.append({"role": "user", "content": text})
        response = api.post("/v1/chat/completions", headers, model="default", messages=messages)
        reply = ok(response)["choices"][0]["message"]["content"]
        messages.append({"role": "assistant", "content": reply})
        if not (reply.startswith("re:") or keeps_unanswered):
            del messages[-2:]
        return Chat(api, response.headers["X-Session-Id"])

    def answer(text):
        ok(chat.staff_says(text))
        messages.extend([{"role": "assistant", "content": text}] * shows_staff)

    chat = send("Hello")
    headers |= {"X-Session-Id": chat.id} if named else {}
    answer("A person here.")
    assert send("Good") == chat
    answer("Settled.")
    assert (send("Bye") == chat, len(model.requests)) == (True, 1)
    ok(chat.set_handler("bot"))
    assert send("Again") == chat
    assert ("Settled." in str(model.said), len(chat.turns())) == (True, 7)


def test_responses_and_the_ai_sdk_stay_with_the_human(lite, model):
    api = lite.start()
    first = ok(api.post("/v1/responses", input="Hello"))
    chat = Chat(api, first["conversation"]["id"])
    ok(chat.staff_says("A person here."))
    second = ok(api.post("/v1/responses", input="Good", previous_response_id=first["id"]))
    assert (second["conversation"]["id"], second["status"], "person" in second["notice"]) == (
        chat.id,
        "completed",
        True,
    )
    message = {"id": "m", "role": "user", "parts": [{"type": "text", "text": "Hi"}]}
    chunks = [it.data for it in read_events(api.post("ai-sdk/chat", id=chat.id, messages=[message]))]
    assert (chunks[-2]["type"], chunks[-2]["messageMetadata"]["handedOver"], len(model.requests)) == ("finish", True, 1)
    assert ok(api.get(f"ai-sdk/chat/{chat.id}/messages"))["items"][2]["metadata"] == {"turn": 2, "author": "agent-1"}


def test_an_export_and_a_fork_keep_who_wrote_what(lite, guarded, model):
    model.script(calls(("refund", A)))
    chat = lite.start().session(backend_metadata={"plan": "gold"})
    waiting = chat.say("Refund")
    chat.hand_over(reason="Why")
    ok(chat.staff_says("Hello"))
    session, turns, admin = chat.read(), chat.turns(), chat.api.admin
    fork = Chat(chat.api, ok(chat.api.post(f"{chat.path}/fork"))["id"])
    assert (fork.read()["handler"], fork.turn(2)["parts"]) == ("bot", turns[1]["parts"])
    assert '"agent-1"' in admin.get("admin/export", format="csv").text
    export = admin.get("admin/export").content
    ok(admin.delete("admin/users/alice"))
    assert ok(admin.request("POST", "admin/import", export))["problems"] == []
    assert (chat.read(), chat.turns(), len(admin.all("admin/turns", awaits_staff=True))) == (session, turns, 1)
    assert states(ok(chat.staff_decides(waiting))) == ["done"]


def test_the_inbox_lists_the_longest_waiting_first_and_follows_changes(stack, logged):
    api = stack.start(sessions={"keep_deleted": True})
    second, first, deleted = (api.session() for _ in range(3))
    for chat in (first, deleted, second):
        chat.hand_over()
    api.delete(deleted.path)
    with api.staff().events("GET", "admin/inbox/events") as events:
        assert [it["session"]["id"] for it in next(events).data["items"]] == [first.id, second.id]
        ok(first.set_handler("bot"))
        ok(second.set_handler("human"))
        assert [it["session"]["assignee"] for it in next(events).data["items"]] == ["agent-1"]
    assert [line["action"] for line in logged if "inbox" in line.get("action", "")] == ["watch_inbox"]


def test_a_message_is_answered_although_its_first_late_answer_was_cut_off(lite, model):
    chat = lite.start().session()
    chat.hand_over()
    chat.say("Where is my parcel?")
    model.script(Held(before=()), says("On its way."))
    ok(chat.set_handler("bot"))
    eventually(lambda: model.requests)
    ok(chat.set_handler("human"))
    ok(chat.set_handler("bot"))
    eventually(lambda: chat.turns()[-1]["reply"] == "On its way.")


def test_a_case_that_staff_keep_open_stays_open(lite):
    chat = lite.start().session()
    chat.hand_over()
    ok(chat.api.staff().patch(f"admin/{chat.path}", needs_follow_up=True))
    ok(chat.staff_says("I will call you tomorrow."))
    assert ok(chat.set_handler("bot"))["needs_follow_up"] is True
