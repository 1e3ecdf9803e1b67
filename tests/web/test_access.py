"""Every route, with no token, with another user's, and with each scope."""

import re
from functools import partial

import pytest

from tests.support.api import Api, ok, refusal

OPEN = {"GET /healthz", "GET /readyz", "POST /api/v1/guests"}
DEVELOPER = {"import_turns", "preview_prompt", "get_prompt", "explain_prompt", "create_items"}
ADMIN = {"erase_session", "erase_user", "erase_named_user", "import_archive", "list_deliveries", "retry_deliveries"}
ADMIN |= {"retry_delivery", "put_document", "delete_document", "delete_replay"}
AGENT = {"change_session", "write_message", "decide_calls", "add_note", "delete_any_memory"}
SCOPES = ["", "developer", "reviewer", "agent", "admin"]
REFUSED_FOR_THEIR_INPUT = {"claim_guest", "delete_item", "resume_turn", "upload_file", "create_file_object"}
REFUSED_FOR_THEIR_INPUT |= {"decide_calls", "retry_delivery", "continue_turn"}
REFUSED_FOR_THEIR_INPUT |= {"list_replay_results", "review_replay_prompt", "delete_replay"}
TURN = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]


def bodies(session_id):
    return {
        "take_turn": {"message": "hi"},
        "preview_prompt": {"message": "hi"},
        "expand": {"profile": "default", "message": "hi"},
        "import_turns": {"turns": [{"message": "q", "reply": "a"}]},
        "render_texts": {"texts": ["hi"]},
        "create_memory": {"text": "hi"},
        "update_memory": {"text": "hi"},
        "change_session": {"handler": "human"},
        "save_case": {"has": ["hi"]},
        "add_note": {"text": "hi"},
        "leave_contact": {"contact": "hi"},
        "put_document": {"text": "hi"},
        "write_message": {"text": "hi"},
        "decide_calls": {"approvals": [{"id": "a", "approved": True}]},
        "give_feedback": {"rating": "up"},
        "create_items": {"items": TURN},
        "claim_guest": {"guest_token": "x"},
        "send_ui_message": {"id": session_id, "messages": TURN[:1]},
        "run_agent": {"threadId": session_id, "runId": "a", "messages": [{"id": "a", **TURN[0]}]},
        "create_chat_completion": {"model": "default", "messages": TURN[:1]},
        "create_response": {"input": "hi", "conversation": session_id},
    }


def secret_chat(api):
    chat = api.session()
    chat.say("alice's secret")
    return chat


def calls(api, same_chat=None, skip=None):
    """Each route's name and path, a function that calls it as a given client, and the session of alice's that it names.

    The session is fresh for each route, unless one is given. Paths that contain `skip` are left out.
    """
    for template, methods in ok(api.get("/openapi.json"))["paths"].items():
        for method, operation in methods.items():
            if f"{method.upper()} {template}" not in OPEN and not (skip and skip in template):
                name, chat = operation["operationId"], same_chat or secret_chat(api)
                yield name, template, partial(send, name, method, path_for(api, chat, name, template), chat), chat


def path_for(api, chat, name, template):
    """Fills in the template, and makes the memory or the file that it names."""
    values = {"session_id": chat.id, "number": 1, "user": "alice", "model": "default", "delivery_id": "a"}
    values |= {"item_id": f"msg_{chat.id}_1_user", "response_id": f"resp_{chat.id}_1"}
    values |= {"replay_id": "a", "suite": "a"}
    if name in ("list_cases", "delete_case"):
        assert api.admin.request("PUT", f"admin/suites/a/cases/{chat.id}/1", {"has": ["hi"]}).is_success
    if "/memories" in template:
        values["memory_id"] = ok(api.post("memories", text="alice's secret"))["id"]
    if "{file_id}" in template:
        values["file_id"] = api.upload("a.txt", b"alice's secret")
    if name == "review_file":
        chat.say("Read this", attachments=[values["file_id"]])
    if "/knowledge/" in template:
        values |= {"name": "help", "document_id": "a"}
        ok(api.admin.request("PUT", "admin/knowledge/help/documents/a", {"text": "hi"}))
    query = (
        "?phrase=hi"
        if template.endswith("/why")
        else "?user=alice" * (name in ("erase_named_user", "review_memories", "count_user_data"))
    )
    return template.format(**values) + query


def send(name, method, path, chat, client):
    body = None if method == "get" else bodies(chat.id).get(name, {})
    response = client.request(method, path, body, {"X-Session-Id": chat.id}, stream=True)
    if name.startswith("listen_") and response.is_success:
        response.close()  # it would never end
    else:
        response.read()
    return response


def test_the_document_lists_every_route_but_the_pages(lite):
    api = lite.start()
    listed = {re.sub(r"{\w+}", "*", path) for path in ok(api.get("/openapi.json"))["paths"]}
    routed = {re.sub(r"<[\w:]+>", "*", rule.rule) for rule in api.http._transport.app.url_map.iter_rules()}
    assert routed - listed == {
        "/",
        "/admin",
        "/docs",
        "/openapi.json",
        "/widget",
        "/static/widget.js",
        "/static/*",
        "/static/swagger/*",
    }


@pytest.mark.slow
def test_every_route_wants_a_token(lite):
    api = lite.start()
    for name, _, call, _ in calls(api, secret_chat(api)):
        for header in ("", "Bearer", "Basic YTpi", "Bearer a.b.c"):
            client = Api(api.http)
            client.token = header.removeprefix("Bearer ")
            assert refusal(call(client))[:2] == (401, "unauthorized"), name


@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.slow
def test_no_scope_opens_another_users_session_outside_the_admin_routes(lite, scope):
    api = lite.start()
    for name, template, call, chat in calls(api, secret_chat(api), skip="/admin/"):
        response = call(api.signed_in("mallory", scope))
        assert "secret" not in response.text, name
        assert [(turn["number"], turn["feedback"]) for turn in chat.turns()] == [(1, None)], name
        if "_id}" in template or name in ("send_ui_message", "create_response", "create_chat_completion"):
            # Who may import depends on the session's profile, so the session is looked for first.
            lacks_scope = name in DEVELOPER - {"import_turns", "create_items"} and scope not in ("developer", "admin")
            assert response.status_code == (403 if lacks_scope else 404), name


@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.slow
def test_each_scope_opens_exactly_its_routes(lite, scope):
    api = lite.start(guests={"enabled": True})
    for name, template, call, _ in calls(api):
        for_reviewers = "/admin/" in template or template == "/metrics"
        needed = "admin" if name in ADMIN else "developer" if name in DEVELOPER else "reviewer" if for_reviewers else ""
        needed = "agent" if name in AGENT else needed
        status = call(api.signed_in("alice", scope)).status_code
        if needed in ("", scope) or scope == "admin" or (needed, scope) == ("reviewer", "agent"):
            assert status < 300 or (name in REFUSED_FOR_THEIR_INPUT and status not in (401, 403)), name
        else:
            assert status == 403, name


def test_only_listed_origins_pass_a_preflight(lite):
    http = lite.start(cors_origins=["https://app.example.com"]).http
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    for origin, allowed in [("https://app.example.com", True), ("https://app.example.com.evil.test", False)]:
        for path in ("/api/v1/sessions", "/api/v1/admin/turns"):
            response = http.options(path, headers={"Origin": origin} | asking)
            assert (response.status_code, "Access-Control-Allow-Origin" in response.headers) == (200, allowed)
    refused = http.get("/api/v1/sessions", headers={"Origin": "https://app.example.com"})
    assert "Retry-After" in refused.headers["Access-Control-Expose-Headers"]
