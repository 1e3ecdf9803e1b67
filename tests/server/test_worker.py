"""Slow clients and a broken log, against the real gunicorn worker."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.node import Node, environment
from tests.support.servers import eventually


def connect(node, head):
    connection = socket.create_connection(("127.0.0.1", node.port), timeout=30)
    connection.sendall(head.replace("\n", "\r\n").encode())
    return connection


def read_to_end(connection):
    with connection:
        return b"".join(iter(lambda: connection.recv(65536), b""))


def test_an_upload_that_stalls_loses_its_connection(lite):
    node = lite.node(limits={"request_seconds": 0.5})
    signed_in = f"Authorization: Bearer {node.api.token}\n"
    stalled = {
        b"408": connect(node, f"POST /api/v1/sessions HTTP/1.1\nHost: a\n{signed_in}Content-Length: 99\n\n{{"),
        b"408 ": connect(
            node, f"POST /api/v1/sessions HTTP/1.1\nHost: a\n{signed_in}Transfer-Encoding: chunked\n\n9\n{{"
        ),
        b"401": connect(node, "POST /api/v1/sessions HTTP/1.1\nHost: a\nContent-Length: 99\n\n{"),
    }
    assert node.api.session().say("hi")["reply"] == "re: hi"
    for status, connection in stalled.items():
        assert read_to_end(connection).startswith(b"HTTP/1.1 " + status)
    assert '"stack"' not in node.log


@pytest.mark.long
def test_an_idle_connection_lasts_as_set_and_does_not_delay_a_shutdown(lite):
    request = "GET /healthz HTTP/1.1\nHost: a\n\n"
    assert b"200 OK" in read_to_end(connect(lite.node(keepalive_seconds=1), request))
    node = lite.node(grace_seconds=600)
    with connect(node, request) as idle:
        assert b"200 OK" in idle.recv(65536)
        node.process.terminate()
        assert node.process.wait(30) == 0


class NodeWithLog(Node):
    log_to = None

    def start(self):
        self.launch(*self.command, env=environment(self.settings) | self._environ, stderr=self.log_to)
        self.wait_for_workers()


@pytest.mark.parametrize("log", ["a full disk", "a pipe that nobody reads"])
@pytest.mark.long
def test_answers_go_out_when_the_log_cannot_be_written(lite, log):
    if not Path("/dev/full").exists():
        pytest.skip("needs Linux")
    node = NodeWithLog(lite.settings())
    node.log_to = lite.cleanup.enter_context(Path("/dev/full").open("wb")) if "disk" in log else subprocess.PIPE  # noqa: SIM115
    chat = lite.cleanup.enter_context(node).api.session()
    if node.process.stderr:
        lite.cleanup.enter_context(node.process.stderr)
    eventually(lambda: all(chat.read() for _ in range(50)) and node.api.metric("chatsvc_lost_log_lines_total"))
    assert chat.say("hi")["reply"] == "re: hi"


def test_metrics_whose_files_cannot_be_made_fail_nothing(tmp_path):
    count = (
        "from chatsvc import metrics as m; m.turns.labels('a', 'b').inc(); m.first_token_seconds.labels('a').observe(1)"
    )
    no_room = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)); "
    env = environment({}) | {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path)}
    run = subprocess.run([sys.executable, "-B", "-c", no_room + count], env=env, capture_output=True, text=True)
    assert (run.returncode, run.stderr, list(tmp_path.iterdir())) == (0, "", [])


def test_the_banner_shows_no_key_of_a_models_address(lite, model):
    node = lite.serve(model={"base_url": model.url.replace("//", "//ann:first-secret@") + "?key=second-secret"})
    assert (model.url in node.banner, "-secret" in node.banner) == (True, False)
