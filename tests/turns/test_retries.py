"""Requests that are sent again with no idempotency key: a retry gets the first answer, and a repeat a new one."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.api import Chat, ok, parse_events, states, token
from tests.support.lossy_proxy import LossyProxy
from tests.support.model import Held, calls, refuses, says
from tests.support.openai_api import WEATHER, output, replied, said
from tests.support.real_clients import CLIENTS
from tests.support.servers import eventually
from tests.support.shop import Hold

REFUND = calls(("refund", {"order": "SO-1"}))
FIRST, RETRY = {"X-Stainless-Retry-Count": "0"}, {"X-Stainless-Retry-Count": "1"}
AI_SDK = {"User-Agent": "ai/7.1.5 ai-sdk/provider-utils/5.0.0 runtime/node.js/20"}


@pytest.fixture
def refunding_model(model):
    """It calls the tool whenever it is asked for a refund, as a real one would. Each reply is different."""

    def answer(wire):
        wants_refund = wire.body["messages"][-1]["role"] == "user" and "Refund" in wire.last_message
        return (REFUND if wants_refund else says(f"Reply {len(model.requests)}."))(wire)

    model.default = answer
    return model


def stored(api, text):
    """Every turn of the archive that has this message, whatever became of it."""
    return [turn for turn in api.admin.all("admin/turns") if turn["message"] == text]


def proxy_to(stack, api):
    return stack.cleanup.enter_context(LossyProxy(lambda: api.http))


def sdk(stack, proxy, **options):
    return stack.cleanup.enter_context(openai.OpenAI(base_url=f"{proxy.url}/v1", api_key=token(scope=""), **options))


def first_message(client):
    return lambda text: client.chat.completions.create(model="default", messages=said(text)).choices[0].message.content


def resent_history(client, **options):
    history = [*said("Hello."), *replied(first_message(client)("Hello."))]
    create = client.chat.completions.create
    return lambda text: create(model="default", messages=history + said(text), **options).choices[0].message.content


def named_session(client):
    first = client.chat.completions.with_raw_response.create(model="default", messages=said("Hello."))
    options = {"model": "default", "extra_headers": {"X-Session-Id": first.headers["X-Session-Id"]}}
    return lambda text: client.chat.completions.create(messages=said(text), **options).choices[0].message.content


def previous_response(client):
    first = client.responses.create(input="Hello.")
    return lambda text: client.responses.create(input=text, previous_response_id=first.id).output_text


def conversation(client):
    created = client.conversations.create()
    return lambda text: client.responses.create(input=text, conversation=created.id).output_text


def streamed(client):
    def ask(text):
        chunks = client.chat.completions.create(model="default", messages=said(text), stream=True)
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

    return ask


every_way = pytest.mark.parametrize(
    "way", [first_message, resent_history, named_session, previous_response, conversation, streamed]
)


@every_way
def test_the_sdks_retry_of_a_lost_answer_gets_that_answer(stack, shop, refunding_model, way):
    proxy = proxy_to(stack, api := stack.start())
    ask = way(sdk(stack, proxy))
    for text in ("Refund SO-1.", "Thanks."):
        proxy.answers_to_lose = 1
        reply = ask(text)
        assert [turn["reply"] for turn in stored(api, text)] == [reply]
    assert (shop.names, proxy.answers_to_lose) == (["refund"], 0)


@every_way
def test_the_sdks_retry_after_a_timeout_waits_for_the_first_attempt(lite, shop, refunding_model, way):
    proxy, refund = proxy_to(lite, api := lite.start()), shop.hold("refund")
    ask = way(client := sdk(lite, proxy))
    before, client.timeout = len(proxy.requests), openai.Timeout(30, read=0.5)
    with ThreadPoolExecutor() as pool:
        asking = pool.submit(ask, "Refund SO-1.")
        assert refund.reached.wait(30)
        client.timeout = 30
        eventually(lambda: len(proxy.requests) > before + 1)
        refund.release()
        assert [asking.result()] == [turn["reply"] for turn in stored(api, "Refund SO-1.")]
    assert shop.names == ["refund"]


@pytest.mark.slow
@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.long
def test_a_real_client_survives_lost_answers_and_a_failing_model(lite, shop, refunding_model, client):
    proxy, messages = proxy_to(lite, api := lite.start()), []
    mishaps = {"Hello.": "lost", "Refund SO-1.": "lost"}
    if client not in ("openai", "langchain"):  # these two heed `x-should-retry`, and leave a 502 to their caller
        mishaps |= {"Refund it again.": [REFUND, refuses(500)], "Bye.": [refuses(500)]}
    with CLIENTS[client](proxy.url, token(scope="")) as ask:
        for text, mishap in mishaps.items():
            if mishap == "lost":
                proxy.answers_to_lose = 1
            else:
                refunding_model.script(*mishap)
            messages += [*said(text), *replied(reply := ask([*messages, *said(text)]))]
            assert [(turn["status"], turn["reply"]) for turn in stored(api, text)] == [("completed", reply)]
    assert len(proxy.requests) == 2 * len(mishaps)
    assert (len(shop.calls), len(api.all("sessions"))) == (sum("Refund" in text for text in mishaps), 1)


def unmarked_requests(api):
    """For each protocol, a function that sends the same request each time."""
    text, session = "Refund SO-1.", api.session()
    ui_message = {"id": "m1", "role": "user", "parts": [{"type": "text", "text": text}]}
    return {
        "chat": lambda: api.post("/v1/chat/completions", model="default", messages=said(text)),
        "responses": lambda: api.post("/v1/responses", input=text, conversation=session.id),
        "native": lambda: session.send(text),
        "expansion": lambda: api.post("expansions", profile="default", message=text),
        "ai sdk": lambda: api.post("ai-sdk/chat", id="made-up", messages=[ui_message]),
    }


every_protocol = pytest.mark.parametrize("protocol", ["chat", "responses", "native", "expansion", "ai sdk"])


@every_protocol
def test_an_unmarked_repeat_runs_no_tool_again_whether_its_turn_runs_failed_or_ended(
    lite, shop, refunding_model, protocol
):
    send = unmarked_requests(api := lite.start())[protocol]
    refunding_model.script(REFUND, refuses(500), held := Held())
    assert "error" in send().text
    with ThreadPoolExecutor() as pool:
        attempts = [pool.submit(send) for _ in range(3)]
        assert held.reached.wait(30)
        held.release()
    assert all(it.is_success and "time." in it.text for it in [*(it.result() for it in attempts), send()])
    assert ([turn["status"] for turn in stored(api, "Refund SO-1.")], shop.names) == (["completed"], ["refund"])


@every_protocol
def test_attempts_that_race_on_two_workers_share_one_turn(full, shop, refunding_model, protocol):
    workers, refund = [full.start(), full.start()], shop.hold("refund")
    session = workers[0].session()
    for api in workers:
        api.session = lambda api=api: session.through(api)
    sends = [unmarked_requests(api)[protocol] for api in workers] * 3
    with ThreadPoolExecutor(len(sends)) as pool:
        attempts = [pool.submit(send) for send in sends]
        assert refund.reached.wait(30)
        refund.release()
    assert [it.result().status_code for it in attempts] == [200] * 6
    assert (len(stored(workers[0], "Refund SO-1.")), shop.names) == (1, ["refund"])


def test_a_first_attempt_that_its_own_retry_overtakes_is_not_stored(lite, receiver):
    api, hook = lite.start(profile={"before_turn": receiver.url}), Hold()

    def slow_at_first(_call):
        if not hook.reached.is_set():
            hook.wait()
        return {"action": "allow"}

    receiver.answer = slow_at_first
    with ThreadPoolExecutor() as pool:
        first = pool.submit(api.post, "/v1/responses", FIRST, input="Hello.")
        assert hook.reached.wait(30)
        retried = ok(api.post("/v1/responses", RETRY, input="Hello."))
        hook.release()
        assert ok(first.result())["id"] == retried["id"]
    assert len(api.all("sessions")) == 1


def test_a_turn_that_ran_a_tool_can_still_be_regenerated_on_purpose(lite, shop, refunding_model):
    api = lite.start()
    hello = ok(api.post("/v1/chat/completions", model="default", messages=said("Hello.")))["choices"][0]["message"]
    body = {"model": "default", "messages": [*said("Hello."), hello, *said("Refund SO-1.")]}
    chat = Chat(api, api.post("/v1/chat/completions", **body).headers["X-Session-Id"])
    ok(api.post("/v1/chat/completions", {"Idempotency-Key": "again"}, **body))
    chat.say("Refund SO-1.", replaces=3)
    ok(api.post("/v1/chat/completions", **body))
    assert len(shop.calls) == 4
    lite.clock.advance(minutes=3)
    ok(api.post("/v1/chat/completions", **body))
    assert (len(shop.calls), [turn["number"] for turn in chat.turns()]) == (5, [1, 6])


@pytest.mark.parametrize(("headers", "runs"), [(FIRST, 1), (AI_SDK, 1), ({}, 2)], ids=["openai", "ai", "other"])
def test_an_sdk_may_retry_after_its_own_long_timeout(lite, shop, refunding_model, headers, runs):
    api = lite.start()
    for _ in range(2):
        ok(api.post("/v1/responses", headers, input="Refund SO-1."))
        lite.clock.advance(minutes=10, seconds=10)
    assert len(shop.calls) == runs


@pytest.mark.parametrize("headers", [FIRST, AI_SDK, {}], ids=["openai", "ai", "other"])
def test_the_same_words_twice_are_two_messages_where_no_tool_has_run(lite, shop, headers):
    chat = lite.start().session()
    lite.clock.advance()  # it stands still, so the second comes sooner than any retry would
    for pause in (0, 0, 20):
        lite.clock.advance(seconds=pause)
        ok(chat.api.post("/v1/responses", headers, input="Next.", conversation=chat.id))
        ok(chat.api.post("/v1/chat/completions", headers, model="default", messages=said("Hi.")))
    assert (len(chat.turns()), len(chat.api.all("sessions"))) == (3, 4)


def test_many_identical_requests_at_once_each_get_their_own_answer_without_such_tools(full):
    api = full.start()
    with ThreadPoolExecutor(8) as pool:
        answers = pool.map(lambda _: ok(api.post("/v1/responses", FIRST, input="A name?")), range(8))
        assert len({answer["id"] for answer in answers}) == 8


def test_the_same_words_later_in_a_conversation_run_the_tool_again(lite, shop, refunding_model):
    chat = lite.start().session()
    assert [chat.say(text)["number"] for text in ("Refund it.", "And the next one?", "Refund it.")] == [1, 2, 3]
    assert len(shop.calls) == 2


def test_the_retry_of_a_refused_request_is_not_taken_for_an_earlier_one(lite):
    chat = lite.start(limits={"turns_per_minute": 1}).session()
    send = lambda headers: chat.api.post("/v1/responses", headers, input="Next.", conversation=chat.id)  # noqa: E731
    assert [send(FIRST).status_code, send(FIRST).status_code] == [200, 429]
    lite.clock.advance(seconds=61)
    assert (send(RETRY).status_code, len(chat.turns())) == (200, 2)


def test_a_repeat_shares_a_request_for_approval(lite, shop, model):
    api = lite.start()
    model.default = calls(("pay", {"order": "SO-1"}))
    assert len({ok(api.post("/v1/responses", input="Pay."))["id"] for _ in range(2)}) == 1


def test_a_retry_is_stored_once_while_a_person_has_the_session(stack):
    chat = stack.start().session()
    chat.hand_over()
    for headers in (FIRST, RETRY):
        ok(chat.api.post("/v1/responses", headers, input="Anyone?", conversation=chat.id))
    assert len(chat.turns()) == 1


def test_the_sdks_retries_of_items_conversations_and_outputs_store_nothing_twice(stack, model):
    proxy = proxy_to(stack, api := stack.start(profile={"allow": ["tools", "history"]}))
    client = sdk(stack, proxy)

    def with_lost_answer(create, *arguments, **fields):
        proxy.answers_to_lose = 1
        return create(*arguments, **fields)

    created = with_lost_answer(client.conversations.create, items=said("One."))
    added = with_lost_answer(client.conversations.items.create, created.id, items=[*replied("Yes."), *said("Two.")])
    assert [item.content[0].text for item in added.data] == ["Yes.", "Two."]
    model.script(calls(("weather", {"city": "Oslo"})))
    options = {"conversation": created.id, "tools": [WEATHER]}
    [call] = with_lost_answer(client.responses.create, input="Weather?", **options).output
    with_lost_answer(client.responses.create, input=[output(call.model_dump(), "sunny")], **options)
    assert [turn["message"] for turn in api.admin.all("admin/turns", order="asc")] == ["One.", "Two.", "Weather?"]
    assert len(model.requests) == 2
    assert len({ok(api.post("/v1/conversations", headers))["id"] for headers in (FIRST, RETRY)}) == 2


@pytest.mark.parametrize("protocol", ["native", "ai sdk"])
def test_regenerating_a_turn_that_failed_after_a_call_keeps_the_call(lite, shop, refunding_model, protocol):
    chat = lite.start().session()
    refunding_model.script(REFUND, refuses(500))
    assert chat.send("Refund SO-1.", message_id="m1").status_code == 502
    if protocol == "native":
        chat.say("Refund SO-1.", replaces=1)
    else:
        message = {"id": "m1", "role": "user", "parts": [{"type": "text", "text": "Refund SO-1."}]}
        answer = chat.api.post("ai-sdk/chat", id=chat.id, messages=[message], trigger="regenerate-message")
        assert "tool-output-available" in [it.data["type"] for it in list(parse_events([answer.content]))[:-1]]
    assert ([(turn["status"], states(turn)) for turn in chat.turns()], shop.names) == (
        [("completed", ["done"])],
        ["refund"],
    )


def test_a_model_cannot_repeat_a_call_that_may_have_taken_effect(lite, shop, model):
    shop.hangs_up = True
    model.script(REFUND, REFUND, calls(("refund", {"order": "SO-2"})))
    assert states(lite.start().session().say("Refund.")) == ["unknown", "failed", "unknown"]
    assert [call["arguments"]["order"] for call in shop.calls] == ["SO-1", "SO-2"]


def test_a_request_is_forgotten_after_an_hour(stack):
    ok(stack.start().post("/v1/responses", input="Hello."))
    for minutes, kept in [(59, 1), (2, 0)]:
        stack.clock.advance(minutes=minutes)
        stack.service.stores.recent_requests.delete_expired()
        assert stack.sql("SELECT count(*) FROM recent_requests") == [(kept,)]


def test_every_regeneration_in_the_ai_sdk_is_meant(lite, shop, refunding_model):
    api, message = lite.start(), {"id": "m1", "role": "user", "parts": [{"type": "text", "text": "Refund SO-1."}]}
    for trigger in ("submit-message", "regenerate-message", "regenerate-message"):
        assert "finish" in api.post("ai-sdk/chat", id="made-up", messages=[message], trigger=trigger).text
    assert len(stored(api, "Refund SO-1.")) == 3


def test_a_message_that_was_queued_meanwhile_does_not_show_that_the_answer_arrived(lite, shop, refunding_model):
    def send():
        return ok(chat.api.post("/v1/responses", AI_SDK, input="Refund SO-1.", conversation=chat.id))

    chat, hold = lite.start().session(), shop.hold("refund")
    with ThreadPoolExecutor() as pool:
        lost = pool.submit(send)
        assert hold.reached.wait(20)
        pool.submit(chat.say, "Thanks.", if_busy="enqueue")
        eventually(lambda: len(chat.turns()) == 2)
        hold.release()
    assert (send()["id"], shop.names) == (lost.result()["id"], ["refund"])


@pytest.mark.parametrize(("pauses", "turns"), [([1.5, 3, 6, 12, 24], 1), ([3] * 5, 2)])
def test_unmarked_retries_are_known_by_their_growing_pauses(stack, pauses, turns):
    api = stack.start()
    for seconds in (0, *pauses):
        stack.clock.advance(seconds=seconds)
        ok(api.post("/v1/chat/completions", AI_SDK, model="default", messages=said("Hi.")))
    assert len(stored(api, "Hi.")) == turns
