"""schemathesis makes requests from the OpenAPI document."""

import subprocess
import sys

import pytest

from tests.support.api import token

CONFIG = """
[parameters]
"path.session_id" = "{session}"
"path.number" = 1
"path.response_id" = "resp_{session}_1"

# These would take away what the others need.
[[operations]]
include-method = "DELETE"
parameters = {{ "path.session_id" = "{spare}", "path.user" = "nobody" }}

# The first three never end, and the last would erase every session.
[[operations]]
include-operation-id = ["listen_to_session", "listen_to_any_session", "listen_to_inbox", "delete_own_data"]
enabled = false
"""


@pytest.mark.long
def test_no_request_gets_a_5xx_or_an_undocumented_answer(stack, tmp_path):
    node = stack.node(guests={"enabled": True})
    chat = node.api.session()
    chat.say("hi")
    (tmp_path / "schemathesis.toml").write_text(CONFIG.format(session=chat.id, spare=node.api.session().id))
    options = [
        "--phases",
        "coverage,fuzzing",
        "--max-examples",
        "12",
        "--seed",
        "1",
        "--no-color",
        "--generation-database",
        "none",
    ]
    checks = "not_a_server_error,content_type_conformance,response_schema_conformance"
    command = ["run", f"{node.url}/openapi.json", "-H", f"Authorization: Bearer {token(scope='admin')}", "-c", checks]
    run = subprocess.run(
        [sys.executable, "-m", "schemathesis.cli", *command, *options], cwd=tmp_path, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout.partition("WARNINGS")[0] + run.stderr
    assert len(node.events("request")) > 1000
    assert '"stack"' not in node.log
