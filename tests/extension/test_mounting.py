"""`ChatSvc` inside a host application."""

import io
import logging
import sys
import textwrap

import pytest
import structlog
from click.testing import CliRunner
from flask import Flask, current_app, g, request

from chatsvc import User
from chatsvc.cli import cli
from chatsvc.domain.callers import Caller
from chatsvc.testing import Call
from tests.support.api import parse_events, text_of, token
from tests.support.node import COMMAND, Node


@pytest.fixture
def host(chat):
    app = Flask("host")
    app.add_url_rule("/boom", "boom", lambda: 1 / 0)
    app.register_error_handler(Exception, lambda error: ("the host's page", getattr(error, "code", 500)))

    @app.before_request
    def sign_in():
        request.form.get("csrf_token")
        request.get_data()
        g.user = request.cookies.get("user")

    chat.user_loader(lambda: User("staff", ["agent"]) if g.user == "staff" else g.user)
    chat.init_app(app, url_prefix="/助手/chat")
    return app


def test_the_routes_and_pages_are_under_the_prefix_and_the_hosts_own_are_left_alone(host, model):
    model.script("Hello there.")
    http = host.test_client()
    http.set_cookie("user", "alice")
    created = http.post("/助手/chat/api/v1/sessions", json={})
    assert (created.json["user"], http.get(created.location).json) == ("alice", created.json)
    stream = http.post(f"{created.location}/turns", json={"message": "Hi", "stream": True})
    assert text_of(parse_events([stream.data])) == "Hello there."
    file = http.post("/助手/chat/api/v1/files", data={"file": (io.BytesIO(b"text"), "收据.txt")}).json
    assert (file["name"], file["size"]) == ("收据.txt", 4)
    for path in ("", "/admin", "/static/client.js", "/openapi.json"):
        with http.get(f"/助手/chat{path}", follow_redirects=True) as page:
            assert page.status_code == 200
    assert http.get("/助手/chat/nothing").json["error"]["code"] == "not_found"
    for path, status in [("/nothing", 404), ("/boom", 500)]:
        own = http.get(path)
        assert (own.status_code, own.text, set(own.headers.keys())) == (
            status,
            "the host's page",
            {"Content-Type", "Content-Length"},
        )
    assert structlog.contextvars.get_contextvars() == {}


def test_a_token_wins_over_the_hosts_sign_in_and_other_origins_cannot_use_that(host):
    http, me = host.test_client(), "/助手/chat/api/v1/me"
    assert http.get(me).status_code == 401
    http.set_cookie("user", "staff")
    for bearer, user in [(token("bob", ""), "bob"), ("one-of-the-hosts", "staff")]:
        assert http.get(me, headers={"Authorization": f"Bearer {bearer}"}).json["user"] == user
    assert http.get(me).json["scopes"] == ["reviewer", "agent"]
    for headers, status in [
        ({"Origin": "http://localhost"}, 201),
        ({"Origin": "https://proxied.test", "Sec-Fetch-Site": "same-origin"}, 201),
        ({"Origin": "http://other.test"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://blog.localhost", "Sec-Fetch-Site": "same-site"}, 403),
    ]:
        assert http.post("/助手/chat/api/v1/sessions", headers=headers).status_code == status


def test_tools_run_in_the_hosts_context_and_logs_go_to_the_hosts_handlers(chat, host, model, caplog, capsys):
    structlog.reset_defaults()
    handlers = list(logging.getLogger().handlers)
    chat.tool(name="where")(lambda: current_app.name)
    chat.configure({"profiles": {"default": {"tools": ["where"]}}})
    model.script(Call("where"), "Done.")
    with caplog.at_level(logging.INFO, "chatsvc"):
        assert chat.send("alice", "Hi").parts[2].output == "host"
    chat.start().own_data.delete(Caller("alice"))
    assert caplog.records[-1].name == "chatsvc.audit"
    assert any(it.name == "chatsvc" and "event=turn" in it.message for it in caplog.records)
    assert (logging.getLogger().handlers, structlog.is_configured(), capsys.readouterr()) == (handlers, False, ("", ""))


HOST = """
    import os, sys, threading
    from flask import Flask
    from chatsvc import ChatSvc

    chat = ChatSvc(settings={"profiles": {"default": {"tools": ["whoami"]}}})

    @chat.tool
    def whoami() -> int:
        return os.getpid()

    app = Flask(__name__)
    chat.init_app(app, url_prefix="")
    if "chatsvc.cli" not in sys.modules and "chatsvc.server.worker" not in sys.modules:
        assert (threading.active_count(), {"psycopg", "redis", "urllib3"} & sys.modules.keys()) == (1, set())
"""


@pytest.mark.parametrize(
    "server", ["gthread", *(pytest.param(it, marks=pytest.mark.long) for it in ("gevent", "chatsvc serve"))]
)
def test_it_works_after_a_fork_under_threads_and_gevent(postgresql, shared_redis, model, tmp_path, server):
    (tmp_path / "host.py").write_text(textwrap.dedent(HOST))
    settings = {"database_url": postgresql.new_database(), "redis_url": shared_redis.url}
    node = Node(settings | {"models": {"default": model.settings}}, PYTHONPATH=str(tmp_path))
    gunicorn = [
        sys.executable,
        "-m",
        "gunicorn",
        "--preload",
        "-w2",
        "--threads=4",
        "-k",
        server,
        "--no-control-socket",
    ]
    own = [*COMMAND, "serve", "--app", "host:chat"]
    node.command = own if server == "chatsvc serve" else [*gunicorn, "-b", f"127.0.0.1:{node.port}", "host:app"]
    model.script(Call("whoami"), "Done.")
    with node:
        chat = node.api.session()
        with chat.listen() as events:
            before = next(events).id
            with chat.stream("Who?") as reply:
                assert text_of(reply) == "Done."
        with chat.listen(before) as events:
            turn = next(it.data for it in events if it.data.get("status") == "completed")
        assert turn["parts"][2]["output"] in node.children()
        assert "Traceback" not in node.log


@pytest.mark.parametrize(
    ("name", "cause"), [("host", "such as"), ("nowhere:chat", "no module"), ("json:loads", "no ChatSvc")]
)
def test_a_wrong_app_is_named(name, cause, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    result = CliRunner().invoke(cli, ["serve", "--app", name])
    assert (result.exit_code, cause in result.stderr) == (1, True)


@pytest.mark.long
def test_closed_streams_free_a_hosts_threads_and_an_open_one_lets_it_stop(model, tmp_path):
    (tmp_path / "host.py").write_text(textwrap.dedent(HOST))
    node = Node({"models": {"default": model.settings}}, PYTHONPATH=str(tmp_path))
    options = ["--threads=2", "--no-control-socket", "--graceful-timeout=600", "-b", f"127.0.0.1:{node.port}"]
    node.command = [sys.executable, "-m", "gunicorn", *options, "host:app"]
    with node:
        chat = node.api.session()
        with chat.listen() as first, chat.listen() as second:
            next(first), next(second)
        assert node.http.get("/healthz", timeout=12).is_success  # a heartbeat otherwise takes 15 seconds
        with chat.listen() as events:
            next(events)
            node.process.terminate()
            assert node.process.wait(25) == 0
