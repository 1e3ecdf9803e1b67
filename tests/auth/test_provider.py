"""A local identity provider that publishes its keys."""

import time

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from chatsvc.auth import provider
from tests.support.api import Api, refusal
from tests.support.servers import eventually

KEYS = {
    "old": ("RS256", rsa.generate_private_key(65537, 2048)),
    "new": ("ES256", ec.generate_private_key(ec.SECP256R1())),
}


@pytest.fixture
def publish(model):
    def publish(*names):
        spelled = {
            name: jwt.get_algorithm_by_name(alg).to_jwk(key.public_key(), True) for name, (alg, key) in KEYS.items()
        }
        model.documents["/jwks"] = names and {"keys": [spelled[name] | {"kid": name} for name in names]}

    publish("old")
    return publish


@pytest.fixture
def call(lite, model, publish):
    http = lite.start(jwks_url=model.url.replace("/v1", "/jwks"), issuer="idp", audience="chatsvc").http

    def call(name, **changes):
        algorithm, key = KEYS[name]
        claims = {"sub": "auth0|42", "iss": "idp", "aud": "chatsvc", "exp": time.time() + 60} | changes
        return Api(http, jwt.encode(claims, key, algorithm, {"kid": name})).get("sessions")

    return call


def test_the_issuer_the_audience_and_the_key_must_all_be_right(call):
    assert call("old").is_success
    assert [it.status_code for it in (call("old", iss="x"), call("old", aud="x"), call("new"))] == [401] * 3


@pytest.mark.slow
def test_a_rotated_key_is_picked_up_and_the_withdrawn_one_stops(call, publish):
    assert call("old").is_success
    publish("new")
    eventually(lambda: call("new").is_success)
    assert call("old").status_code == 401


@pytest.mark.slow
def test_known_keys_outlast_an_outage_and_unknown_ones_are_not_called_invalid(call, publish, monkeypatch):
    monkeypatch.setattr(provider, "FRESH_SECONDS", 0)
    assert call("old").is_success
    publish()
    eventually(lambda: call("new").status_code != 401)
    assert refusal(call("new"))[:2] == (503, "overloaded")
    assert call("old").is_success
    publish("old", "new")
    eventually(lambda: call("new").is_success)
