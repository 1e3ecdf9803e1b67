from concurrent.futures import ThreadPoolExecutor

from tests.support.api import ok, refusal
from tests.support.model import Held, refuses


def test_a_repeat_gets_the_first_turn_and_meets_no_rate_limit(stack, model):
    chat = stack.start(limits={"turns_per_minute": 1}).session()
    assert chat.say("hi", key="k") == chat.say("hi", key="k")
    assert len(model.requests) == 1


def test_repeats_at_once_on_two_workers_all_wait_for_one_turn(stack, chat, model):
    workers, held = [chat, chat.through(stack.start())], model.script(Held())
    with ThreadPoolExecutor(6) as pool:
        sent = [pool.submit(workers[n % 2].say, "hi", key="k") for n in range(6)]
        assert held.reached.wait(10)
        held.release()
    assert [future.result() for future in sent] == [chat.turn(1)] * 6
    assert len(model.requests) == 1


def test_the_repeat_of_a_failed_turn_runs_anew(chat, model):
    model.script(refuses(500))
    assert chat.send("hi", key="k").status_code == 502
    assert [chat.say("hi", key="k")["number"] for _ in range(2)] == [2, 2]


def test_a_key_belongs_to_one_request_of_one_user(api, chat):
    chat.say("hi", key="k")
    for response in (chat.send("other", key="k"), api.session().send("hi", key="k")):
        assert refusal(response) == (
            422,
            "invalid_request",
            "Idempotency-Key: this key was used for a different request.",
        )
    assert api.signed_in("bob").session().say("bob's", key="k")["reply"] == "re: bob's"


def test_repeated_expansions_make_one_session(api):
    def expand(_):
        return ok(api.post("expansions", {"Idempotency-Key": "k"}, profile="email", message="notes"))["session_id"]

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(expand, range(4))) == {session["id"] for session in api.all("sessions")}
    assert len(api.all("sessions")) == 1
