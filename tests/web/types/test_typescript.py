"""The real `openapi-typescript` and `tsc`."""

import json
import shutil
from pathlib import Path

import pytest

from tests.releases.surface import client_members
from tests.support.api import ok
from tests.support.npm import NODE_MODULES, run_script


@pytest.mark.slow
@pytest.mark.long
def test_a_generated_client_compiles_and_agrees_with_the_shipped_declarations(lite, tmp_path):
    api = lite.start()
    (tmp_path / "package.json").write_text('{"type": "module"}')
    (tmp_path / "node_modules").symlink_to(NODE_MODULES)
    for name, path in (("openapi.json", "/openapi.json"), ("client.d.ts", "/static/client.d.ts")):
        (tmp_path / name).write_bytes(api.get(path).content)
    shutil.copy(Path(__file__).with_name("usage.ts"), tmp_path)
    members = [it.removeprefix("Client.") for it in client_members(api) if "." in it and "constructor" not in it]
    every_member = f"const all: Record<keyof Client, 0> = {json.dumps(dict.fromkeys(members, 0))};"
    (tmp_path / "members.ts").write_text(f'import {{ Client }} from "./client.js"; {every_member}')
    run_script(NODE_MODULES / "openapi-typescript/bin/cli.js", "openapi.json", "-o", "api.d.ts", cwd=tmp_path)
    options = ["--noEmit", "--strict", "--noUncheckedIndexedAccess", "--target", "es2022", "--module", "nodenext"]
    assert run_script(NODE_MODULES / "typescript/bin/tsc", *options, "usage.ts", "members.ts", cwd=tmp_path) == ""


def test_no_operation_answers_with_a_bare_object_or_an_unknown_schema(lite):
    document = ok(lite.start().get("/openapi.json"))
    schemas = [
        content["application/json"]["schema"]
        for operations in document["paths"].values()
        for operation in operations.values()
        for response in operation["responses"].values()
        if "application/json" in (content := response.get("content", {}))
    ]
    assert {schema.get("$ref", "bare").rpartition("/")[2] for schema in schemas} <= document["components"][
        "schemas"
    ].keys()
