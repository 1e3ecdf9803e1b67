"""Records the fixtures of a release: `make release-fixtures`, or with `COMMIT=…` for a commit other than HEAD.

The commit is installed into a temporary environment, so the working tree has no influence on what it stores.
"""

import json
import re
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from pathlib import Path

from tests.releases import desk_scenario, scenario
from tests.releases.surface import client_members, metric_names
from tests.support.model import ScriptedModel
from tests.support.node import Node, environment
from tests.support.receiver import Receiver
from tests.support.servers import PostgreSQL, Redis
from tests.support.shop import Shop

HERE = Path(__file__).parent


def run(*command, **options):
    return subprocess.run([*map(str, command)], check=True, stdout=subprocess.PIPE, **options).stdout


def write_json(file, document):
    file.write_text(json.dumps(document, ensure_ascii=False, indent=1) + "\n", encoding="utf-8")


def install(commit, folder):
    """Installs a commit with its own pinned dependencies, and returns the folder of its programs."""
    (source := folder / "source").mkdir()
    run("tar", "-x", "-C", source, input=run("git", "archive", commit))
    run(sys.executable, "-m", "venv", folder / "venv")
    programs = folder / "venv/bin"
    run(programs / "pip", "install", "--quiet", "--disable-pip-version-check", "-c", source / "constraints.txt", source)
    return programs


def play_scenario(cleanup, programs, stores, target):
    """Serves the release on these stores, holds the conversations, and writes down what the service says of them."""
    model, summariser = (cleanup.enter_context(ScriptedModel()) for _ in range(2))
    settings = scenario.settings_for(model) | stores
    settings["models"]["summariser"]["base_url"] = summariser.url
    node = cleanup.enter_context(Node(settings, [programs / "chatsvc", "serve"], PYTHONPATH=""))
    chat, keyed, stream = scenario.play(node.api, model, summariser)
    answers = {
        "recorded_at": datetime.now(UTC).isoformat(),
        "session_id": chat.id,
        "keyed_requests": keyed,
        "reads": {path: scenario.read(node.api, path) for path in scenario.readable_paths(node.api)},
        "next_prompt": chat.preview(scenario.NEXT_MESSAGE),
    }
    write_json(target, answers)
    return node, stream


def play_desk(cleanup, programs, stores, target):
    """The same for the desk. The release is then killed, in the middle of its work."""
    model, shop, receiver = (cleanup.enter_context(it) for it in (ScriptedModel(), Shop(), Receiver()))
    settings, proxy = desk_scenario.settings_for(model, shop) | stores, receiver.url.removesuffix("/receive")
    node = cleanup.enter_context(Node(settings, [programs / "chatsvc", "serve"], PYTHONPATH="", http_proxy=proxy))

    def run_command(*arguments):
        env = environment(node.settings) | {"PYTHONPATH": ""}
        return run(programs / "chatsvc", *arguments, env=env).decode().strip()

    facts = desk_scenario.play(node.api, model, shop, receiver, run_command)
    write_json(target, {"recorded_at": datetime.now(UTC).isoformat(), **facts})
    export = node.api.admin.get("admin/export").content
    node.stop()
    return node, export


def save_sqlite(node, folder):
    with closing(sqlite3.connect(node.folder / "data/chatsvc.db")) as live:
        live.execute("VACUUM INTO ?", [str(folder / "sqlite.db")])


def save_postgresql(postgresql, url, redis, folder):
    dump = run(postgresql.program("pg_dump"), "--no-owner", "--inserts", url).decode()
    # These lines are commands for psql, and the tests load the dump without it.
    (folder / "postgresql.sql").write_text(re.sub(r"(?m)^\\(un)?restrict .*\n", "", dump), encoding="utf-8")
    copies = {key.decode(): redis.client.get(key).decode() for key in sorted(redis.client.keys("*:history*"))}
    for key in sorted(redis.client.keys("*:window")):
        copies[key.decode()] = [it.decode("latin-1") for it in redis.client.lrange(key, 0, -1)]
    write_json(folder / "hot-copies.json", copies)


def record_sqlite(cleanup, programs, folder):
    node, stream = play_scenario(cleanup, programs, {}, folder / "sqlite-answers.json")
    (folder / "events.txt").write_bytes(stream)
    (folder / "export.jsonl").write_bytes(node.api.admin.get("admin/export").content)
    write_json(folder / "openapi.json", node.http.get("/openapi.json").json())
    names = json.loads(run(programs / "python", "-I", HERE / "interface.py"))
    write_json(
        folder / "names.json", names | {"metrics": metric_names(node.api), "client.js": client_members(node.api)}
    )
    save_sqlite(node, folder)

    node, export = play_desk(cleanup, programs, {}, folder / "desk/sqlite-answers.json")
    (folder / "desk/export.jsonl").write_bytes(export)
    save_sqlite(node, folder / "desk")


def record_postgresql(cleanup, programs, folder):
    postgresql = cleanup.enter_context(PostgreSQL())
    for play, target in ((play_scenario, folder), (play_desk, folder / "desk")):
        url, redis = postgresql.new_database(), cleanup.enter_context(Redis())
        play(cleanup, programs, {"database_url": url, "redis_url": redis.url}, target / "postgresql-answers.json")
        save_postgresql(postgresql, url, redis, target)


def main(revision="HEAD"):
    commit = run("git", "rev-parse", "--short=7", f"{revision}^{{commit}}").decode().strip()
    if (target := HERE / "fixtures" / commit).exists():
        sys.exit(f"{target} exists, and a release's fixtures are never recorded again.")
    with ExitStack() as cleanup:
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        programs = install(commit, scratch)
        draft = scratch / "fixtures"
        (draft / "desk").mkdir(parents=True)
        record_sqlite(cleanup, programs, draft)
        record_postgresql(cleanup, programs, draft)
        shutil.copytree(draft, target)
    print(f"Recorded {target}. Commit it; the release tests find it by themselves.")


if __name__ == "__main__":
    main(*sys.argv[1:])
