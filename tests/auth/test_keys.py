import pytest

from chatsvc.web.application import create_app
from tests.support.api import Api, ok, refusal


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

    assert [session_of(user) for user in ("alice", "张伟")] == ["alice", "张伟"]
    assert len(api.all("sessions")) == 1
    assert session_of("")[0] == session_of("x" * 256)[0] == 401
    assert backend.request("GET", "admin/sessions", None, {"X-User-Id": "alice"}).status_code == 403
    listed = stack.run("keys", "list").output
    assert ("webui" in listed, key[4:] in listed + str(stack.sql("SELECT * FROM api_keys"))) == (True, False)
    assert stack.run("keys", "revoke", "webui").exit_code == 0
    assert session_of("alice") == (401, "The API key has been revoked.")
    rotated = Api(api.http, create(stack, "webui"))
    assert (ok(rotated.get("me"))["user"], backend.get("sessions").status_code) == ("key:webui", 401)


def test_a_key_with_a_user_header_never_acts_for_people_whom_that_does_not_tell_apart(lite):
    ui = Api(lite.start().http, create(lite, "webui", "--user-header", "X-User-Id"))
    unfilled = ["{{USER_ID}}", "{{ user.id }}", "${USER_ID}", "$USER_ID", "{user_id}", "%USERNAME%", "<user id>", "%s"]
    no_value = ["undefined", "null", "None", "[object Object]", "<nil>", "user-undefined", "shop:None", " "]
    unfilled += ["%7B%7BUSER_ID%7D%7D", "{user_id}@shop", "[USER_ID]", "%(user)s", "{}", "#{user}"]
    no_value += ["undefined:web", "undefined@undefined", "none", '""', "(null)"]
    for headers in ({}, *({"X-User-Id": value} for value in unfilled + no_value)):
        status, _, message = refusal(ui.post("/v1/responses", headers, input="Hello."))
        assert (status, message.startswith("X-User-Id: ")) == (401, True), headers
    for name in ("{6B29FC40-CA47-1067-B31D-00DD010662DA}", "nullah@example.com", "%E5%BC%A0%E4%BC%9F", "DOMAIN\\pc$"):
        assert ok(ui.post("sessions", {"X-User-Id": name}))["user"] == name
    assert "default" in [model["id"] for model in ok(ui.get("/v1/models"))["data"]]


def test_a_key_that_was_made_without_the_header_that_a_chat_ui_sends_is_refused(lite):
    ui = Api(lite.start().http, create(lite, "webui"))
    for header in ("X-OpenWebUI-User-Id", "X-User-Id"):
        status, _, message = refusal(ui.post("/v1/responses", {header: "uid-ann"}, input="Hello."))
        assert (status, "--user-header" in message) == (401, True)


def test_a_key_without_a_header_cannot_name_a_user_and_has_its_scopes(lite):
    key = create(lite, "reports", "--scope", "reviewer")
    backend = Api(lite.start().http, key)
    assert ok(backend.post("sessions", {"X-Name": "alice"}))["user"] == "key:reports"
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
