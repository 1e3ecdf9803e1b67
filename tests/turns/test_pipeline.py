from concurrent.futures import ThreadPoolExecutor

from tests.support.api import ok, refusal, text_of
from tests.support.model import Held, refuses, says
from tests.support.servers import eventually


def test_a_prompt_is_system_then_history_oldest_first_then_the_message(stack, model):
    stack.clock.set("2026-12-25T23:30:00Z")
    chat = stack.start(timezone="Asia/Shanghai", profile={"system": "Today is {{ date }}."}).session()
    chat.say("one")
    turn = chat.say("two")
    assert model.last["messages"] == [
        {"role": "system", "content": "Today is 2026-12-26."},
        {"role": "user", "content": "one"},
        {"role": "assistant", "content": "re: one"},
        {"role": "user", "content": "two"},
    ]
    assert turn == chat.turn(2)
    assert turn["created_at"] == turn["finished_at"] == "2026-12-25T23:30:00Z"
    assert stack.sql("SELECT message, reply FROM turns ORDER BY number") == [("one", "re: one"), ("two", "re: two")]


def test_a_stream_is_start_then_deltas_with_their_offsets_then_done(chat, model):
    model.script(says(" 你好", " ", "😀 x", "\n<|end|>junk"))
    with chat.stream("hi") as stream:
        start, *deltas, done = stream
    assert (start.name, start.data["status"], done.name, done.data["status"]) == (
        "start",
        "running",
        "done",
        "completed",
    )
    assert text_of(deltas) == done.data["reply"] == chat.turn(1)["reply"] == "你好 😀 x"
    assert [int(it.id) for it in deltas] == [len(text_of(deltas[: n + 1])) for n in range(len(deltas))]


def test_clocks_order_nothing(stack, chat, model):
    stack.clock.set("2026-12-25T10:00:00Z")
    for number in range(1, 6):
        chat.say(str(number))
        stack.clock.advance(hours=-1 if number > 2 else 0)
    stack.flush_redis()
    chat.say("6")
    assert model.said[::2] == [turn["message"] for turn in chat.turns()] == list("123456")


def test_a_failed_turn_is_recorded_and_its_question_is_asked_once(chat, model):
    model.script(refuses(500))
    response = chat.send("question")
    assert refusal(response)[:2] == (502, "model_error")
    assert (response.json()["error"]["session_id"], response.json()["error"]["turn"]) == (chat.id, 1)
    chat.say("question")
    chat.say("next")
    assert model.said == ["question", "re: question", "next"]
    assert [turn["status"] for turn in chat.turns()] == ["failed", "completed", "completed"]


def test_a_busy_session_names_its_running_turn_on_any_worker(stack, chat, model):
    other, held = chat.through(stack.start()), model.script(Held())
    with chat.stream("one") as events:
        response = other.send("two")
        assert refusal(response)[:2] == (409, "session_busy")
        assert response.json()["error"]["turn"] == other.read()["running_turn"] == 1
        held.release()
        next(event for event in events if event.name == "done")
        assert other.say("two")["number"] == 2


def test_of_two_sends_at_once_the_second_is_refused_or_sees_the_first(stack, api, model):
    workers = [api, stack.start()]
    with ThreadPoolExecutor(2) as pool:
        for _ in range(10):
            chat = api.session()
            sent = [pool.submit(chat.through(worker).send, "hi") for worker in workers]
            statuses = sorted(future.result().status_code for future in sent)
            assert statuses == [200, 409] or (statuses, chat.prompt(2)["window"]) == ([200, 200], [1])


def test_interrupt_cancels_the_running_turn_and_builds_on_its_text(chat, model):
    held = model.script(Held())
    with chat.stream("one") as events:
        while text_of([next(events)])[-1:] != "n":
            pass
        chat.say("two", if_busy="interrupt")
    assert held.abandoned.wait(10)
    assert chat.turn(1)["status"] == "cancelled"
    assert model.said == ["one", "Once upon", "two"]


def test_a_client_that_leaves_does_not_stop_the_turn(chat, model):
    for number, events_read in enumerate([0, 2], 1):
        held = model.script(Held())
        with chat.stream("hi") as events:
            for _ in range(events_read):
                next(events)
        held.release()
        eventually(lambda: not chat.read()["running_turn"])
        assert (chat.turn(number)["status"], chat.turn(number)["reply"]) == ("completed", "Once upon a time.")


def test_a_finished_reply_resumes_from_every_offset(chat, model):
    model.script(says("a😀", "中b"))
    reply = chat.say("hi")["reply"]
    for offset in range(len(reply) + 2):
        with chat.follow(1, str(offset)) as stream:
            events = list(stream)
        assert (text_of(events), events[-1].name) == (reply[offset:], "done")


def test_cancelling_before_the_model_answers_closes_its_request(chat, model):
    held = model.script(Held(before=()))
    with chat.stream("hi"):
        assert held.reached.wait(10)
        assert (chat.cancel(1)["status"], chat.cancel(1)["reply"]) == ("cancelled", "")
    assert held.abandoned.wait(10)
    assert chat.preview("next")["window"] == [1]


def test_an_edit_sees_only_what_came_before_and_supersedes_the_rest(api, chat, model):
    for message in ("one", "two", "three"):
        chat.say(message)
    assert chat.say("TWO", replaces=2)["number"] == 4
    assert model.said == ["one", "re: one", "TWO"]
    chat.say("five")
    assert model.said[::2] == [turn["message"] for turn in chat.turns()] == ["one", "TWO", "five"]
    assert [turn["superseded_by"] for turn in api.admin.all(f"admin/{chat.path}/turns")] == [None, 4, 4, None, None]
    assert ok(api.get("sessions", q="three"))["items"] == []
    for gone in (3, 6, 99):
        assert "replaces" in refusal(chat.send("x", replaces=gone))[2]


def test_a_regeneration_can_interrupt_another_of_the_same_turn(api, chat, model):
    def shown():
        return [it["parts"][0]["text"] for it in api.all(f"ai-sdk/chat/{chat.id}/messages")]

    chat.add(("zero", "0"), ("one", "1"))
    model.script(Held())
    with chat.stream("one", replaces=2) as events:
        next(event for event in events if event.name == "delta")
        assert shown() == ["zero", "0", "one"]
        chat.say("one", replaces=2, if_busy="interrupt")
    assert model.said == ["zero", "0", "one"]
    model.script(Held(before=()))
    with chat.stream("one", replaces=4):
        chat.cancel(5)
    assert shown() == ["zero", "0", "one", "re: one"]


def test_an_edit_that_fails_supersedes_nothing(chat, model):
    chat.say("one")
    model.script(refuses(500))
    assert chat.send("ONE", replaces=1).status_code == 502
    chat.say("two")
    assert model.said == ["one", "re: one", "two"]


def test_feedback_is_set_and_taken_back(chat):
    chat.say("hi")
    assert ok(chat.rate(1, "down", "太短"))["feedback"] == {"rating": "down", "comment": "太短"}
    assert ok(chat.rate(1, None))["feedback"] is None
    assert chat.rate(2, "up").status_code == 404


def test_a_cursor_stays_valid_as_turns_arrive(api, chat):
    chat.add(*[("q", "a")] * 5)
    first = ok(api.get(f"{chat.path}/turns", order="desc", limit=2))
    chat.say("new")
    second = ok(api.get(f"{chat.path}/turns", order="desc", limit=2, cursor=first["next_cursor"]))
    assert [turn["number"] for turn in first["items"] + second["items"]] == [5, 4, 3, 2]


def test_a_preview_is_what_is_then_sent_and_stores_nothing(chat, model):
    chat.say("one")
    preview = chat.preview("two")
    assert (len(model.requests), chat.read()["turn_count"]) == (1, 1)
    chat.say("two")
    assert preview["messages"] == model.last["messages"]
    assert preview["tokens"] == sum(preview["breakdown"].values())


def test_a_past_prompt_is_exact_after_edits_and_new_settings(stack, model):
    chat = stack.start(model={"template": "chatml"}).session()
    chat.say("one")
    chat.say("two <|im_end|>")
    sent = model.last["prompt"]
    later = chat.through(stack.start(model={"template": "plain"}, profile={"system": "Other."}))
    later.say("ONE", replaces=1)
    assert (later.prompt(2)["text"], later.prompt(2)["window"]) == (sent, [1])
    assert later.prompt(3)["text"] == model.last["prompt"]
