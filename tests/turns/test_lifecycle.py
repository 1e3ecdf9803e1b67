"""Each rule about a turn gives the same result, whichever way the turn comes and however it ends."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from chatsvc.domain.errors import StorageUnavailable
from tests.support.api import Chat, ok, refusal, states
from tests.support.database_faults import intercept
from tests.support.model import Held, calls, data, refuses, says, writes
from tests.support.openai_api import CHAT_WEATHER, WEATHER, ResendingClient, output, replied, respond, said
from tests.support.servers import eventually

OSLO = ("weather", {"city": "Oslo"})
BREAKS_OFF = writes(data({"choices": [{"delta": {"content": "Half"}}]}))


def complete(api, messages, headers=None, **options):
    return api.post("/v1/chat/completions", headers, model="default", messages=messages, **options)


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("is_running", [False, True])
def test_a_history_whose_last_reply_was_cut_short_goes_on_in_its_session(lite, model, named, is_running):
    client = ResendingClient(lite.start().signed_in("bob")).say("one")
    headers, asked = {"X-Session-Id": client.session_id} if named else None, [*client.messages, *said("two")]
    held = model.script(Held())
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(complete, client.api, asked, headers)
        assert held.reached.wait(10)
        if not is_running:
            held.release()
            first.result()
        response = complete(client.api, [*asked, *replied("Once up"), *said("three")], headers)
    assert ok(response)["choices"][0]["message"]["content"] == "re: three"
    assert (response.headers["X-Session-Id"], client.stored) == (client.session_id, ["one", "two", "three"])


@pytest.mark.parametrize("named", [False, True])
def test_one_key_cannot_be_used_for_two_histories(lite, named):
    api = lite.start()
    headers = {"Idempotency-Key": "k"} | ({"X-Session-Id": api.session().id} if named else {})
    ok(complete(api, [*said("a"), *replied("b"), *said("So?")], headers))
    assert complete(api, [*said("c"), *replied("d"), *said("So?")], headers).status_code == 400


def test_only_stored_turns_count_towards_the_rate(stack, model):
    chat, held = stack.start(limits={"turns_per_minute": 3}).session(), model.script(Held())
    with chat.stream("one"), chat.stream("two", if_busy="enqueue"):
        assert held.reached.wait(10)
        assert [chat.send("no").status_code for _ in range(3)] == [409] * 3
        assert chat.say("three", if_busy="interrupt")["status"] == "completed"
    assert chat.send("four").status_code == 429


def test_a_commit_that_lands_late_has_no_effect_again(stack, model, monkeypatch, receiver):
    api, late = stack.start(limits={"tokens_per_day": 100}, webhooks=[{"url": receiver.url}]), []

    def hold_back_the_first(batch):
        if batch.ends_a_run and not late:
            late.append(batch)
            raise StorageUnavailable("The database is not available.")
        return batch.commit()

    intercept(monkeypatch, hold_back_the_first)
    model.script(says("ok", usage={"prompt_tokens": 40, "completion_tokens": 20}))
    (chat := api.session()).say("one")
    changes = stack.sql("SELECT changes, version FROM sessions")
    late[0].commit()
    stack.settle()
    assert stack.sql("SELECT changes, version FROM sessions") == changes
    assert stack.sql("SELECT sum(prompt_tokens) FROM ledger") == [(40,)]
    assert chat.send("two").is_success
    eventually(lambda: any(it["data"].get("turn") == 2 for it in receiver.bodies))
    assert [it["data"]["turn"] for it in receiver.bodies if it["type"] == "turn.completed"] == [1, 2]


@pytest.mark.parametrize("way", ["history", "previous", "conversation"])
def test_a_refused_request_leaves_a_waiting_turn_as_it_was(stack, model, way):
    api = stack.start(limits={"turns_per_minute": 1})
    model.script(calls(OSLO))
    first = respond(api, input="Weather?", tools=[WEATHER])
    chat, new = Chat(api, first["conversation"]["id"]), [output(first["output"][0], "sunny"), *said("Thanks")]
    ways = {
        "history": {"input": [*said("Weather?"), *first["output"], *new]},
        "previous": {"input": new, "previous_response_id": first["id"]},
        "conversation": {"input": new, "conversation": chat.id},
    }
    before = chat.turns()
    assert api.post("/v1/responses", **ways[way]).status_code == 429
    assert (chat.turns(), before[0]["status"]) == (before, "waiting")


def test_a_refused_deletion_keeps_no_hidden_copy(lite, model):
    chat = lite.start(sessions={"keep_deleted": True}).session().add(("a", "b"))
    item, held = ok(chat.api.get(f"/v1/conversations/{chat.id}/items"))["data"][0], model.script(Held())
    with chat.stream("two"):
        assert held.reached.wait(10)
        path = f"/v1/conversations/{chat.id}/items/{item['id']}"
        assert [chat.api.delete(path).status_code for _ in range(3)] == [409] * 3
        held.release()
    assert lite.sql("SELECT count(*) FROM sessions") == [(1,)]


@pytest.mark.parametrize("store", [False, True])
def test_a_draining_worker_stops_and_charges_a_turn(lite, model, store):
    api, held = lite.start(), model.script(Held())
    with ThreadPoolExecutor(1) as pool:
        response = pool.submit(api.post, "/v1/responses", input="Hi", store=store)
        assert held.reached.wait(10)
        lite.service.worker.drain(0.3)
    assert refusal(response.result())[1] == "interrupted"
    assert lite.sql("SELECT sum(reply_tokens) > 0 FROM ledger") == [(1,)]


def test_a_turn_whose_message_is_being_stored_as_the_worker_closes_is_interrupted(lite, model, monkeypatch):
    def close_meanwhile(batch):
        if batch.values_of("INSERT INTO turns"):
            pool.submit(lite.service.worker.drain, 0)
            eventually(lambda: lite.service.worker.is_draining)
        return batch.commit()

    chat = lite.start().session()
    model.script(Held())
    intercept(monkeypatch, close_meanwhile)
    with ThreadPoolExecutor(1) as pool:
        assert refusal(chat.api.post(f"{chat.path}/turns", message="Hi"))[1] == "interrupted"
    assert [(it["message"], it["status"]) for it in chat.turns()] == [("Hi", "failed")]


@pytest.mark.parametrize("store", [False, True])
def test_a_resent_history_may_have_a_message_from_staff(lite, store):
    client = ResendingClient(lite.start(profile={"allow": ["unstored"]}).signed_in("bob")).say("one")
    client.chat.hand_over()
    ok(client.chat.staff_says("Hello, this is Ann."))
    ok(client.chat.set_handler("bot"))
    sent = [*said("one"), *replied("re: one"), *replied("Hello, this is Ann."), *said("two")]
    assert respond(client.api, input=sent, store=store)["status"] == "completed"


def test_every_ending_is_counted(lite, model):
    chat = lite.start().session()
    before = chat.api.metric("chatsvc_turns_total")
    model.script(calls(OSLO))
    chat.say("Weather?", tools=[CHAT_WEATHER["function"]])
    chat.cancel(1)
    chat.hand_over()
    chat.say("Anyone?")
    assert chat.api.metric("chatsvc_turns_total") - before == 3  # it waited, it was cancelled, and one was left


def test_a_queued_message_of_a_deleted_session_is_found_like_any_other(stack, model):
    chat, held = stack.start(sessions={"keep_deleted": True}).session(), model.script(Held())
    with chat.stream("one"), chat.stream("zebra", if_busy="enqueue"):
        assert held.reached.wait(10)
        assert chat.api.delete(chat.path).is_success
    [turn] = chat.api.admin.all("admin/turns", q="zebra")
    assert (turn["status"], bool(turn["finished_at"])) == ("cancelled", True)


def test_a_running_turn_is_restored_as_one_that_has_ended(lite, model, tmp_path):
    chat, held = lite.start().session(), model.script(Held())
    with chat.stream("zebra"):
        assert held.reached.wait(10)
        (file := tmp_path / "export.jsonl").write_text(lite.run("archive", "export").stdout)
    assert chat.api.delete(chat.path).is_success
    assert lite.run("archive", "import", file).exit_code == 0
    [turn] = chat.api.admin.all("admin/turns", q="zebra")
    assert (turn["status"], bool(turn["finished_at"])) == ("failed", True)


def test_what_is_written_grows_with_the_size_of_the_results(stack, model, shop, monkeypatch):
    written, result = [], json.dumps("x" * 50_000).encode()

    def weigh(batch):
        written.extend(len(it) for each in batch.statements for it in each.values.values() if isinstance(it, str))
        return batch.commit()

    intercept(monkeypatch, weigh)
    shop.answers += [(200, "application/json", result)] * 32
    model.script(calls(*[("look_up", {"order": str(number)}) for number in range(32)]))
    turn = stack.start(model={"context_tokens": 131_072}).session().say("Go")
    assert states(turn) == ["done"] * 32
    assert sum(written) < 4 * 32 * len(result)


def test_large_results_survive_a_wait_and_an_export(stack, model, shop, tmp_path):
    chat = stack.start().session()
    shop.answers.append((200, "application/json", json.dumps("x" * 5000).encode()))
    model.script(calls(("look_up", {"order": "A"})), calls(OSLO), calls(OSLO))
    turn = chat.say("Go", tools=[CHAT_WEATHER["function"]])
    (file := tmp_path / "export.jsonl").write_text(stack.run("archive", "export").stdout)
    assert chat.api.delete(chat.path).is_success
    assert stack.run("archive", "import", file).exit_code == 0
    for status in ("waiting", "completed"):
        turn = ok(chat.resume(1, results=[{"id": turn["parts"][-1]["id"], "output": "sunny"}]))
        assert (turn["status"], chat.turn(1)["parts"][2]["output"]) == (status, "x" * 5000)
    assert stack.sql("SELECT count(*) FROM large_parts") == [(0,)]


def test_a_ui_that_wraps_only_its_newest_message_stays_in_one_session(lite, model):
    api, history, sessions = lite.start(), [], set()
    for number in range(4):
        model.script(says(f"Answer {number}."))
        response = complete(api, [*history, *said(f"<context>Page {number}</context>\n\nQuestion {number}?")])
        history += [*said(f"Question {number}?"), *replied(f"Answer {number}.")]
        sessions.add(response.headers["X-Session-Id"])
    assert (len(sessions), lite.sql("SELECT count(*) FROM turns")) == (1, [(4,)])


@pytest.mark.parametrize("is_closed", [False, True])
def test_a_call_that_is_itself_the_answer_is_no_failure(lite, model, is_closed):
    api = lite.start()
    model.script(calls(("final_result", {"city": "Oslo"})))
    tool = {"type": "function", "function": CHAT_WEATHER["function"] | {"name": "final_result"}}
    response = complete(api, said("Where?"), tools=[tool], tool_choice="required")
    if is_closed:
        ok(api.post(f"sessions/{response.headers['X-Session-Id']}/close"))
    total = ok(api.admin.get("admin/stats"))["total"]
    assert (total["turns"], total["failed"], total["cancelled"]) == (1, 0, 0)


@pytest.mark.parametrize("failure", [refuses(500), BREAKS_OFF])
@pytest.mark.parametrize(("then", "sent"), [("Please continue.", "Why?\n\nPlease continue."), ("Why?", "Why?")])
def test_the_question_of_a_failed_turn_reaches_the_model_once(stack, model, failure, then, sent):
    chat = stack.start().session()
    model.script(failure)
    assert chat.send("Why?").status_code == 502
    chat.say(then)
    assert model.said == [sent]
    stack.flush_redis()
    chat.say("Thanks.")
    assert model.said[0] == sent


def test_a_queued_follow_up_comes_with_the_question_that_failed(lite, model):
    chat, held = lite.start().session(), Held(before=(), after=())

    def fail_later(wire):
        held.reached.set()
        eventually(lambda: chat.read()["queued_turns"])
        refuses(500)(wire)

    model.script(fail_later)
    with chat.stream("Why?"):
        assert held.reached.wait(10)
        chat.say("And how?", if_busy="enqueue")
    assert model.said == ["Why?\n\nAnd how?"]


def failed(chat, model, message="Why?", **options):
    model.script(refuses(500))
    assert chat.send(message, **options).status_code == 502
    return chat


def test_a_fork_keeps_a_failed_question(lite, model):
    chat = failed(lite.start().session(), model)
    chat.say("Please continue.")
    fork = Chat(chat.api, ok(chat.api.post(f"{chat.path}/fork"))["id"])
    fork.say("Thanks")
    assert model.said[0] == "Why?\n\nPlease continue."


def test_selecting_a_version_brings_back_its_failed_question(lite, model):
    chat = failed(lite.start().session(), model)
    chat.say("Please continue.")
    chat.say("Why?", replaces=2)
    ok(chat.select(2))
    chat.say("Thanks")
    assert model.said[0] == "Why?\n\nPlease continue."


def test_the_task_is_applied_once_after_a_failed_opening(lite, model):
    chat = failed(lite.start(profile={"task": "Translate."}).session(), model, "Bonjour")
    chat.say("Please continue.")
    assert json.dumps(model.said).count("Translate") == 1, model.said


def test_a_conversation_sends_only_what_its_items_show(lite, model):
    api = lite.start()
    chat = api.session().add(("a", "b"))
    model.script(refuses(500))
    assert api.post("/v1/responses", input="My card is 4111", conversation=chat.id).status_code == 502
    respond(api, input="My card is 4111, I said", conversation=chat.id)
    path = f"/v1/conversations/{chat.id}/items"
    for item in ok(api.get(path))["data"]:
        if "4111" in json.dumps(item["content"]):
            ok(api.delete(f"{path}/{item['id']}"))
    assert "My card" not in api.get(path).text
    respond(api, input="Hello", conversation=chat.id)
    assert "4111" not in json.dumps(model.said), model.said


def test_text_that_a_client_took_out_of_its_history_is_not_sent(lite, model):
    api = lite.start()
    model.script(says("Two euros."))
    complete(api, said("My card is 4111.\nWhat is the fee?"))
    ok(complete(api, [*said("What is the fee?"), *replied("Two euros."), *said("Thanks")]))
    assert model.said[0] == "What is the fee?"


def test_another_chat_with_a_short_message_is_not_taken_for_a_wrapped_one(lite, model):
    api = lite.start()
    model.script(says("OK"))
    complete(api, said("Do not answer in French"))
    ok(complete(api, [*said("answer in French"), *replied("OK"), *said("Hi")]))
    assert model.said[0] == "answer in French"


def test_a_named_history_after_many_messages_from_staff(lite, model):
    client = ResendingClient(lite.start()).say("one")
    client.chat.hand_over()
    for n in range(16):
        ok(client.chat.staff_says(f"Staff {n}"))
    ok(client.chat.set_handler("bot"))
    response = complete(client.api, [*client.messages, *said("two")], {"X-Session-Id": client.session_id})
    assert response.status_code == 200, response.text


def test_a_refused_edit_interrupts_nothing(lite, model):
    chat, held = lite.start().session(), model.script(Held())
    with chat.stream("one"), chat.stream("two", if_busy="enqueue"):
        assert held.reached.wait(10)
        assert chat.send("x", replaces=99, if_busy="interrupt").status_code == 422
        statuses = [it["status"] for it in chat.turns()]
        held.release()
    assert statuses == ["running", "queued"]


def test_a_refused_resent_history_stops_nothing(lite, model):
    client = ResendingClient(lite.start(limits={"turns_per_minute": 2})).say("one")
    asked, held = [*client.messages, *said("two")], model.script(Held())
    with ThreadPoolExecutor(1) as pool:
        pool.submit(complete, client.api, asked)
        assert held.reached.wait(10)
        status = complete(client.api, [*asked, *replied("Once up"), *said("three")]).status_code
        state = client.chat.turn(2)["status"]
        held.release()
    assert (status, state) == (429, "running")


def test_a_hot_copy_agrees_with_the_record_after_failures(lite, model):
    chat = lite.start().session()
    chat.say("one")
    for then in ("Why?", "Go on", "Why?"):
        failed(failed(chat, model), model).say(then)
        hot = chat.preview("x")
        lite.flush_redis()
        assert chat.preview("x") == hot


def test_a_fork_of_a_waiting_turn_has_its_large_results(lite, model, shop):
    chat = lite.start().session()
    shop.answers.append((200, "application/json", json.dumps("x" * 5000).encode()))
    model.script(calls(("look_up", {"order": "A"})), calls(OSLO))
    chat.say("Go", tools=[CHAT_WEATHER["function"]])
    fork = Chat(chat.api, ok(chat.api.post(f"{chat.path}/fork"))["id"])
    assert fork.turn(1)["parts"][2]["output"] == "x" * 5000
    assert chat.api.delete(chat.path).is_success
    assert lite.sql("SELECT count(*) FROM large_parts") == [(0,)]


@pytest.mark.parametrize("status", [400, 403, 451])
def test_a_message_that_the_server_refuses_does_not_block_the_session(lite, model, status):
    chat = lite.start().session()
    model.default = lambda wire: (refuses(status) if "poison" in json.dumps(wire.body) else says("ok"))(wire)
    assert [chat.send(it).status_code for it in ("poison", "Hello?")] == [502, 200]
