import time
from base64 import urlsafe_b64encode

import jwt
import pytest

from tests.support.api import SECRET, Api, refusal, token
from tests.support.servers import eventually

OTHER = "another secret, also long enough for HS256"


@pytest.mark.parametrize(
    ("bearer", "cause"),
    [
        (lambda: token(exp=time.time() - 1), "expired"),
        (lambda: token(secret=OTHER), "Signature"),
        (lambda: jwt.encode({"sub": "alice"}, SECRET), "exp"),
        (lambda: jwt.encode({"exp": time.time() + 60}, SECRET), "sub"),
        (lambda: jwt.encode({"sub": "alice", "exp": time.time() + 60}, None, "none"), "alg"),
        (lambda: token(""), "sub"),
        (lambda: token("a\x00"), "sub"),
        (lambda: token(7), "Subject"),
        (lambda: token(aud="another service"), "audience"),
        (lambda: urlsafe_b64encode(b'{"alg":"HS256","crit":["\\ud800"]}').decode().rstrip("=") + ".e30.AAAA", "crit"),
    ],
)
def test_a_bad_token_is_refused_with_its_cause(lite, bearer, cause):
    status, _, message = refusal(Api(lite.start().http, bearer()).get("sessions"))
    assert status == 401
    assert cause in message


def test_a_previous_secret_still_verifies(lite):
    api = lite.start(secret=OTHER, previous_secrets=[SECRET])
    assert api.get("sessions").is_success
    assert Api(api.http, token(secret=OTHER)).get("sessions").is_success


def test_with_no_secret_one_is_made_for_the_owner_alone_and_kept(lite):
    bearer = lite.run("token", "张三", "--scope", "reviewer", secret=None).stdout.strip()
    api = lite.start(secret=None)
    assert Api(api.http, bearer).get("admin/sessions").is_success
    assert api.get("sessions").status_code == 401
    assert (lite.base["data_dir"] / "secret").stat().st_mode & 0o777 == 0o600


@pytest.mark.slow
def test_a_token_that_has_been_accepted_still_expires(lite):
    api = Api(lite.start().http, token(exp=time.time() + 3))
    assert api.get("sessions").is_success
    eventually(lambda: api.get("sessions").status_code == 401)
