import random
import re
import socket
import threading
import time
from base64 import b64decode
from contextlib import suppress
from itertools import pairwise
from types import SimpleNamespace

import pytest

from tests.support.api import refusal
from tests.support.model import data, refuses, says
from tests.support.servers import free_port
from tests.support.tls import server_context


@pytest.fixture
def secure(model, tmp_path):
    """Puts the model behind TLS. Returns its URL and its self-signed certificate."""
    context = server_context(file := tmp_path / "model.pem")
    plain = model.get_request

    def accept():
        connection, peer = plain()
        return context.wrap_socket(connection, server_side=True), peer

    model.get_request = accept
    return model.url.replace("http:", "https:"), str(file)


def test_tls_checks_the_certificate_and_a_reply_can_be_cancelled(lite, model, secure, monkeypatch):
    url, certificate = secure
    assert "SSLCertVerificationError" in refusal(lite.start(model={"base_url": url}).session().send("hi"))[2]
    monkeypatch.setenv("SSL_CERT_FILE", certificate)
    chat, stalled = lite.node(model={"base_url": url}).api.session(), threading.Event()
    assert chat.say("one")["reply"] == "re: one"
    model.script(lambda wire: (wire.begin(), wire.piece("Once"), stalled.wait(20)))
    with chat.stream("two") as events:
        next(event for event in events if event.name == "delta")
        assert chat.cancel(2)["reply"] == "Once"
    stalled.set()


@pytest.mark.parametrize("named_in", ["settings", "environment"])
def test_https_goes_through_a_proxys_tunnel(lite, model, secure, monkeypatch, named_in):
    monkeypatch.setenv("SSL_CERT_FILE", secure[1])
    asked = []

    def copy(source, target):
        with suppress(OSError):
            while block := source.recv(65536):
                target.sendall(block)

    def tunnel():
        with listener.accept()[0] as client, socket.create_connection(model.server_address) as server:
            asked.append(client.recv(65536).split()[:2])
            client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            threading.Thread(target=copy, args=(server, client), daemon=True).start()
            copy(client, server)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=tunnel, daemon=True).start()
        wired = {"base_url": secure[0], "proxy": f"http://127.0.0.1:{listener.getsockname()[1]}"}
        wired["context_tokens"] = 4096  # so that the server is not asked, on a connection of its own
        if named_in == "environment":
            monkeypatch.setenv("HTTPS_PROXY", wired.pop("proxy"))
        assert lite.start(model=wired).session().say("hi")["reply"] == "re: hi"
    assert asked == [[b"CONNECT", f"127.0.0.1:{model.server_port}".encode()]]


def test_no_proxy_and_plain_http_to_this_machine_bypass_the_environments_proxy(lite, model, request, monkeypatch):
    for name in ("HTTP_PROXY", "HTTPS_PROXY"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    assert lite.start().session().send("hi").is_success
    url, certificate = request.getfixturevalue("secure")
    monkeypatch.setenv("SSL_CERT_FILE", certificate)
    assert lite.start(model={"base_url": url}).session().send("hi").status_code == 502
    monkeypatch.setenv("NO_PROXY", "example.com, 127.0.0.1")
    assert lite.start(model={"base_url": url}).session().send("hi").is_success


def test_a_connection_is_reused_and_one_that_the_server_closed_costs_no_retry(lite, model):
    ports = []

    def answer(wire):
        ports.append(wire.client_address[1])
        wire.answer(200, {"choices": [{"message": {"content": "ok"}, "finish_reason": "stop"}]})
        wire.close_connection = len(ports) == 2

    model.default = answer
    chat = lite.start(model={"retries": 0}).session()
    assert [chat.say("hi")["reply"] for _ in range(3)] == ["ok"] * 3
    assert ports[0] == ports[1] != ports[2]


def test_an_answer_may_follow_a_continue_and_end_with_the_connection(lite, model):
    def old_style(wire):
        wire.wfile.write(
            b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\nHTTP/1.0 200 OK\r\n\r\n"
        )
        wire.wfile.write(data({"choices": [{"delta": {"content": "ok"}, "finish_reason": "stop"}]}).rstrip())
        wire.close_connection = True

    model.script(old_style)
    assert lite.start().session().say("hi")["reply"] == "ok"


@pytest.mark.parametrize("sent", [b"", b"SSH-2.0\r\n", b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n"])
def test_what_is_not_http_is_a_model_error(lite, model, sent):
    def babble(wire):
        wire.wfile.write(sent)
        wire.close_connection = True

    model.script(babble)
    assert refusal(lite.start().session().send("hi"))[:2] == (502, "model_error")


def test_a_connection_that_has_been_idle_for_long_is_not_trusted(lite, model, monkeypatch):
    ports = []
    model.default = lambda wire: (ports.append(wire.client_address[1]), says("ok")(wire))
    monkeypatch.setattr("chatsvc.http_client.MAX_IDLE_SECONDS", 0)
    chat = lite.start().session()
    assert [chat.say("hi")["reply"] for _ in range(2)] == ["ok"] * 2
    assert ports[0] != ports[1]


def test_logins_in_urls_reach_the_server_and_the_proxy(lite, model):
    sent = []
    model.default = lambda wire: (sent.append(wire.headers), says("ok")(wire))
    wired = {"base_url": model.url.replace("//", "//a:p%40ss@"), "proxy": model.url.replace("//", "//b:c@")}
    lite.start(model=wired).session().say("hi")
    logins = [b64decode(sent[0][name].removeprefix("Basic ")) for name in ("Authorization", "Proxy-Authorization")]
    assert logins == [b"a:p@ss", b"b:c"]
    assert "not http://" in lite.run("migrate", model={"proxy": "https://127.0.0.1:1"}).stderr


def test_a_connection_that_the_server_drops_as_it_is_reused_costs_no_retry(lite, model):
    chat = lite.start(model={"retries": 0}).session()
    chat.say("one")
    model.script(lambda wire: setattr(wire, "close_connection", True))
    assert chat.say("two")["reply"] == "re: two"


def test_the_deadline_holds_while_headers_trickle_in(lite, model):
    hung_up = threading.Event()

    def trickle(wire):
        wire.wfile.write(b"HTTP/1.1 200 OK\r\nX-Slow: ")
        while not wire.hung_up(0.05):
            wire.wfile.write(b"a")
        hung_up.set()

    model.script(trickle)
    assert refusal(lite.start(model={"timeout_seconds": 0.4}).session().send("hi"))[:2] == (504, "model_timeout")
    assert hung_up.wait(10)


def test_a_stream_that_is_not_chunked_arrives_as_it_is_written_and_can_be_cancelled(lite, model):
    hung_up = threading.Event()

    def unchunked(wire):
        wire.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + data({"choices": [{"delta": {"content": "Once"}}]}))
        if wire.hung_up(20):
            hung_up.set()

    model.script(unchunked)
    chat = lite.start().session()
    with chat.stream("hi") as events:
        next(event for event in events if event.name == "delta")
        assert (chat.cancel(1)["status"], chat.turn(1)["reply"]) == ("cancelled", "Once")
    assert hung_up.wait(10)


def test_a_finished_reply_stands_if_the_server_hangs_up_without_ending_the_body(lite, model):
    model.script(lambda wire: (wire.begin(), wire.piece("ok", "stop"), setattr(wire, "close_connection", True)))
    assert lite.start().session().say("hi")["reply"] == "ok"


def test_a_redirect_is_not_followed(lite, model):
    model.script(refuses(307, Location=f"{model.url}/chat/completions"))
    assert refusal(lite.start().session().send("hi"))[2] == "The model server answered 307."
    assert len(model.requests) == 1


def test_the_api_key_replaces_a_login_in_the_url(lite, model):
    lite.start(model={"base_url": model.url.replace("//", "//a:b@"), "api_key": "k"}).session().say("hi")
    assert model.headers.get_all("Authorization") == ["Bearer k"]


def chunked(text, size_line=b"%x\r\n"):
    """A body with a chunk for each word."""
    events = [data({"choices": [{"delta": {"content": word}}]}) for word in re.findall(r" ?\S+", text)]
    events.append(data({"choices": [{"delta": {}, "finish_reason": "stop"}]}) + b"data: [DONE]\n\n")
    return b"".join(size_line % len(it) + it + b"\r\n" for it in events) + b"0\r\n\r\n"


@pytest.mark.parametrize("size_line", [b"%x\r\n", b"00%X\r\n", b"%x;an=extension\r\n"])
def test_a_reply_is_whole_wherever_the_network_splits_its_chunks(lite, model, size_line):
    def in_packets(wire):
        wire.begin()
        for start, end in pairwise([0, *sorted(dice.sample(range(len(body)), 40)), len(body)]):
            wire.wfile.write(body[start:end])
            time.sleep(0.001)

    chat, dice, body = lite.start().session(), random.Random(1), chunked(text := "一 two 三 four", size_line)
    model.default = in_packets
    assert [chat.say("hi")["reply"] for _ in range(8)] == [text] * 8


def test_the_chunks_of_one_read_reach_the_client_together(lite, model):
    chat, body = lite.start().session(), chunked(text := " ".join(["word"] * 50))
    model.script(lambda wire: (wire.begin(), time.sleep(0.2), wire.wfile.write(body)))
    with chat.stream("hi") as events:
        assert [event.data["text"] for event in events if event.name == "delta"] == [text]


def test_a_busy_worker_takes_all_that_is_waiting_after_each_pause_over_tls_too(lite, model, secure, monkeypatch):
    def pause(_seconds):
        pauses.append(written.wait(10))

    def answer(wire):
        wire.begin()
        wire.piece("One")
        time.sleep(0.2)
        for _ in range(30):
            wire.piece(" more")
        wire.end()
        written.set()

    pauses, written = [], threading.Event()
    monkeypatch.setenv("SSL_CERT_FILE", secure[1])
    monkeypatch.setattr("chatsvc.models.remote.answers.pace", SimpleNamespace(seconds=1))
    monkeypatch.setattr("chatsvc.models.remote.answers.time", SimpleNamespace(sleep=pause))
    chat = lite.start(model={"base_url": secure[0]}).session()
    model.script(answer)
    assert chat.say("hi")["reply"] == "One" + " more" * 30
    assert len(pauses) <= 1
