"""Each recipe in the docs, against a key server on loopback and a token of the shape that its provider documents."""

import re
import time
import tomllib
import uuid
from pathlib import Path

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.support.api import Api, ok, token

KEY = rsa.generate_private_key(65537, 2048)
PAGE = (Path(__file__).parents[2] / "docs/guides/authentication.md").read_text()
RECIPES = {
    name: tomllib.loads(block) for name, block in re.findall(r"^### (\w+).*?```toml\n(.*?)```", PAGE, re.S | re.M)
}
# For each provider: the claim that says whom a token is for, and the other claims of a reviewer's token.
SHAPES = {
    "Auth0": ("aud", {"sub": "auth0|42", "azp": "app", "scope": "openid admin", "permissions": ["reviewer"]}),
    "Clerk": ("azp", {"sub": "user_2x", "sid": "sess_1", "v": 2, "metadata": {"scopes": ["reviewer"]}}),
    "Cognito": (
        "client_id",
        {"sub": str(uuid.UUID(int=1)), "token_use": "access", "cognito:groups": ["admin", "chatsvc-reviewer"]},
    ),
    "Entra": (
        "aud",
        {"sub": "AAAA-x", "scp": "chat", "roles": ["reviewer"], "groups": [str(uuid.UUID(int=n)) for n in range(200)]},
    ),
    "Keycloak": (
        "aud",
        {"sub": "f:1:ann", "scope": "profile", "realm_access": {"roles": ["admin", "chatsvc-reviewer"]}},
    ),
}


@pytest.fixture
def jwks_url(model):
    public = jwt.get_algorithm_by_name("RS256").to_jwk(KEY.public_key(), True)
    # Entra's keys name no algorithm, and Keycloak also publishes one for encryption.
    model.documents["/jwks"] = {"keys": [public | {"kid": "e", "use": "enc", "alg": "RSA-OAEP"}, public | {"kid": "k"}]}
    return model.url.replace("/v1", "/jwks")


def signed(**claims):
    return jwt.encode({"exp": time.time() + 60} | claims, KEY, "RS256", {"kid": "k"})


@pytest.mark.parametrize("provider", SHAPES)
def test_a_providers_token_signs_in_with_its_scopes_and_only_for_us(lite, jwks_url, provider):
    recipe, (audience_claim, claims) = RECIPES[provider], SHAPES[provider]
    start = (
        (lambda **settings: lite.node(**settings).api) if provider == "Entra" else lite.start
    )  # for the header's size
    own = start(**recipe | {"jwks_url": jwks_url})

    def me(**audience):
        return Api(own.http, signed(iss=recipe["issuer"], **claims, **audience)).get("me")

    signed_in = ok(me(**{audience_claim: recipe["audience"]}))
    assert (signed_in["user"], signed_in["scopes"]) == (claims["sub"], ["reviewer"])
    assert [me(**{audience_claim: "another"}).status_code, me().status_code] == [401, 401]
    assert ok(own.get("me"))["scopes"] == ["developer"]


def test_scopes_may_be_in_several_claims_and_under_a_name_with_dots(lite, jwks_url):
    settings = {"issuer": "i", "audience": "a", "scope_claim": "scp https://example.com/app.roles"}
    claims = {"scp": "developer x", "https://example.com/app": {"roles": ["reviewer"]}}
    api = Api(lite.start(jwks_url=jwks_url, **settings).http, signed(sub="s", iss="i", aud=["b", "a"], **claims))
    assert ok(api.get("me"))["scopes"] == ["developer", "reviewer"]


def test_doctor_fetches_the_keys(lite, jwks_url):
    for url, status in [(jwks_url, "ok  "), (f"{jwks_url}-wrong", "FAIL")]:
        assert f"{status}  identity provider" in lite.run("doctor", jwks_url=url, issuer="i", audience="a").stdout


@pytest.mark.parametrize("claim", ["scope", "scp", "permissions", "roles"])
def test_a_providers_token_has_no_scopes_until_the_operator_says_where_they_are(lite, jwks_url, claim):
    http = lite.start(jwks_url=jwks_url, issuer="i", audience="a").http
    claims = {"iss": "i", "aud": "a", claim: "openid admin"}
    # The second is from a provider that signs with a shared secret.
    for api in (Api(http, signed(sub="s", **claims)), Api(http, token("s", **{"scope": ""} | claims))):
        assert (ok(api.get("me"))["scopes"], api.get("admin/sessions").status_code) == ([], 403)
