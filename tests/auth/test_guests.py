from tests.support.api import Api, ok, refusal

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
