import pytest

from chatsvc.web.application import create_app
from tests.support.api import Api, ok


def create(stack, *arguments):
    result = stack.run("keys", "create", *arguments)
    assert result.exit_code == 0, result.output
    return result.output.splitlines()[-1]


def test_a_key_acts_for_the_user_that_its_header_names_until_it_is_revoked(stack, api):
    key = create(stack, "webui", "--user-header", "X-User-Id")
    backend, app = Api(api.http, key), create_app(stack.service).test_client()

    def session_of(user):
        # WSGI hands over the bytes of a header as Latin-1.
        environ = {} if user is None else {"HTTP_X_USER_ID": user.encode().decode("latin-1")}
        answer = app.post("/api/v1/sessions", headers={"Authorization": f"Bearer {key}"}, environ_overrides=environ)
        return answer.json.get("user") or (answer.status_code, answer.json["error"]["message"])

    assert [session_of(user) for user in ("alice", "张伟", None)] == ["alice", "张伟", "key:webui"]
    assert [len(it.all("sessions")) for it in (api, backend)] == [1, 1]
    assert session_of("")[0] == session_of("x" * 256)[0] == 401
    assert backend.get("admin/sessions").status_code == 403
    listed = stack.run("keys", "list").output
    assert ("webui" in listed, key[4:] in listed + str(stack.sql("SELECT * FROM api_keys"))) == (True, False)
    assert stack.run("keys", "revoke", "webui").exit_code == 0
    assert session_of("alice") == (401, "The API key has been revoked.")
    rotated = Api(api.http, create(stack, "webui"))
    assert (len(rotated.all("sessions")), backend.get("sessions").status_code) == (1, 401)


def test_a_key_without_a_header_cannot_name_a_user_and_has_its_scopes(lite):
    key = create(lite, "reports", "--scope", "reviewer")
    backend = Api(lite.start().http, key)
    assert ok(backend.post("sessions", {"X-User-Id": "alice"}))["user"] == "key:reports"
    assert len(backend.all("admin/sessions")) == 1
    assert Api(backend.http, key[:-1]).get("/v1/models").status_code == 401


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["create", "taken"], "already"),
        (["create", "two words"], "letters"),
        (["create", "a", "--user-header", "Authorization"], "header"),
        (["create", "a", "--user-header", "X_User"], "header"),
        (["revoke", "missing"], "no key called"),
    ],
)
def test_a_mistake_is_named(lite, arguments, cause):
    create(lite, "taken")
    result = lite.run("keys", *arguments)
    assert (result.exit_code, cause in result.output) == (1, True)
