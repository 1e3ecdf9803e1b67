import pytest

from tests.support.api import Api, ok, refusal, states
from tests.support.model import calls
from tests.support.openai_api import said
from tests.support.servers import eventually
from tests.support.shop import Hold

ON = {"enabled": True, "per_address_per_hour": 2}


def arrive(api, forwarded_for=None):
    return api.http.post("/api/v1/guests", headers={"X-Forwarded-For": forwarded_for} if forwarded_for else None)


def test_guests_are_off_by_default(lite):
    assert refusal(arrive(lite.start()))[:2] == (403, "forbidden")


def test_a_guest_renews_and_hands_over_at_login(stack, model):
    api = stack.start(guests=ON)
    first = ok(arrive(api))
    guest = Api(api.http, first["token"])
    chat = guest.session()
    chat.say("one", key="k")
    api.session().say("mine", key="k")
    assert [ok(guest.post("guests"))["user"] for _ in range(3)] == [first["user"]] * 3
    assert ok(api.post("guests/claim", guest_token=first["token"])) == {"sessions": 1}
    assert guest.get(chat.path).status_code == 404
    chat.through(api).say("two")
    assert model.said == ["one", "re: one", "two"]
    assert len(api.admin.all("admin/turns", user="alice")) == 3


def test_only_a_guests_token_is_claimed_or_renewed(lite):
    api = lite.start(guests=ON)
    bob = api.signed_in("bob")
    assert refusal(api.post("guests/claim", guest_token=bob.token))[0] == 422
    assert refusal(bob.post("guests"))[0] == 403


def test_a_forged_address_does_not_get_round_the_limit(lite):
    api = lite.start(guests=ON)
    assert [arrive(api, f"192.0.2.{n}").status_code for n in range(3)] == [201, 201, 429]
    lite.clock.advance(hours=1, seconds=1)
    assert arrive(api).status_code == 201


def test_behind_a_proxy_each_address_or_ipv6_network_has_its_own_limit(lite):
    api = lite.start(guests=ON, trusted_proxies=1)
    assert [arrive(api, f"198.51.100.{n}, 192.0.2.1").status_code for n in range(3)] == [201, 201, 429]
    assert [arrive(api, f"2001:db8::{n}").status_code for n in range(3)] == [201, 201, 429]
    assert arrive(api, "192.0.2.2").status_code == 201


def new_guest(api):
    return Api(api.http, ok(arrive(api))["token"])


def sign_in(api, guest):
    ok(api.post("guests/claim", guest_token=guest.token))


@pytest.mark.parametrize("key", ["k", None])
def test_a_request_that_is_repeated_after_signing_in_runs_once(stack, shop, model, key):
    guest = new_guest(api := stack.start(guests=ON))
    model.script(calls(("refund", {"order": "SO-1"})))
    first = (chat := guest.session()).say("Refund.", key=key)
    sign_in(api, guest)
    assert (chat.through(api).say("Refund.", key=key)["number"], len(model.requests)) == (first["number"], 2)


def test_a_turn_that_is_running_when_its_guest_signs_in_goes_on_for_the_user(stack, shop, model, receiver):
    profile = {"tools": ["refund", "remember", "hand_over"], "after_reply": receiver.url}
    webhooks, limits = [{"url": receiver.url, "events": ["turn.completed"]}], {"tokens_per_day": 1}
    guest = new_guest(api := stack.start(guests=ON, profile=profile, webhooks=webhooks, limits=limits))
    wanted, hold = [("refund", {"order": "SO-1"}), ("remember", {"text": "Likes tea."}), ("hand_over", {})], Hold()
    model.script(lambda wire: hold.wait() or calls(*wanted, text="One moment.")(wire))
    with guest.session().stream("Help.") as events:
        assert hold.reached.wait(30)
        sign_in(api, guest)
        hold.release()
        assert states([*events][-1].data) == ["done"] * 3
    eventually(lambda: len(receiver.bodies) == 2)
    assert [it.get("data", it)["user"] for it in (*shop.calls, *receiver.bodies)] == ["alice"] * 3
    assert [memory["text"] for memory in api.all("memories")] == ["Likes tea."]
    assert [session["handler"] for session in api.all("sessions")] == ["human"]
    assert refusal(api.session().send("More."))[1] == "quota_exceeded"


def named(field, profile):
    return {field: profile} if profile else {}


WAYS_TO_BEGIN = {
    "native": lambda api, model=None: api.post("sessions", **named("profile", model)),
    "conversation": lambda api, model=None: api.post("/v1/conversations", **named("model", model)),
    "response": lambda api, model=None: api.post("/v1/responses", input="Hi.", **named("model", model)),
    "ai sdk": lambda api, model=None: api.post(
        "ai-sdk/chat", id=str(model), messages=said("Hi."), **named("profile", model)
    ),
}


@pytest.mark.parametrize("way", WAYS_TO_BEGIN)
def test_guests_get_only_the_profiles_that_the_operator_has_set_up(lite, receiver, way):
    lite.base["profiles"] = {"support": {"before_turn": receiver.url}, "email": {"offered": False}}
    lite.settings = lambda **others: lite.base | others  # so that `default` is not named
    guest = new_guest(api := lite.start(guests=ON))
    for name in ("brainstorm", "default", "email"):
        status, _, message = refusal(WAYS_TO_BEGIN[way](guest, model=name))
        assert (status, "guests.profiles" in message) == (403, True)
    assert WAYS_TO_BEGIN[way](guest).is_success
    assert [session["profile"] for session in guest.all("sessions")] == ["support"]
    assert [profile["name"] for profile in guest.all("profiles")] == ["support"]
    assert WAYS_TO_BEGIN[way](api.signed_in("bob"), model="brainstorm").is_success


def test_guests_profiles_can_be_listed_and_are_otherwise_the_default(lite):
    lite.settings = lambda **others: lite.base | {"profiles": {}} | others
    for guests, names in [(ON, ["default"]), (ON | {"profiles": ["support", "email"]}, ["support", "email"])]:
        guest = new_guest(lite.start(guests=guests))
        assert [model["id"] for model in ok(guest.get("/v1/models"))["data"]] == names
    assert (
        guest.post("/v1/responses", conversation=guest.session().id, model="creative", input="Hi.").status_code == 403
    )
    assert "guests.profiles names 'suport'" in lite.run("migrate", guests={"profiles": ["suport"]}).output


def test_guests_behind_a_proxy_that_is_not_trusted_are_reported(lite, logged):
    api = lite.start(guests={"enabled": True})
    for headers, warnings in [({}, 0), ({"X-Forwarded-For": "203.0.113.9"}, 1)]:
        ok(api.http.post("/api/v1/guests", headers=headers))
        assert sum("trusted_proxies" in it.get("advice", "") for it in logged) == warnings
    assert "trusted_proxies" in lite.run("doctor", guests={"enabled": True}).stdout
