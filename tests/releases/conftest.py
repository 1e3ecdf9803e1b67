import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.releases import desk_scenario, scenario
from tests.support.api import Chat, parse_events

RELEASES = sorted((Path(__file__).parent / "fixtures").iterdir())


@dataclass
class Release:
    """The folder that `make release-fixtures` wrote for one release."""

    folder: Path

    def json(self, name):
        return json.loads((self.folder / f"{name}.json").read_bytes())

    def events(self):
        return list(parse_events([(self.folder / "events.txt").read_bytes()]))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return Release(request.param)


def load_data(request, folder, source, settings):
    """Puts a release's data into new stores, which have these settings. Returns them, and the release's answers."""
    stack = request.getfixturevalue("full" if "postgresql" in source else "lite")
    stack.base |= settings
    answers = Release(folder).json("postgresql-answers" if source == "postgresql dump" else "sqlite-answers")
    stack.clock.set(answers["recorded_at"])
    if source == "sqlite file":
        stack.base["data_dir"].mkdir()
        shutil.copyfile(folder / "sqlite.db", stack.base["data_dir"] / "chatsvc.db")
    elif source == "postgresql dump":
        stack.postgresql.query((folder / "postgresql.sql").read_bytes(), stack.base["database_url"])
    else:
        imported = stack.run("archive", "import", folder / "export.jsonl")
        assert imported.exit_code == 0, imported.output
    return stack, answers


@pytest.fixture
def upgrade(release, model, request):
    """Starts today's code on the release's data. Returns the stack, the main chat and the release's answers."""

    def upgrade(source):
        stack, answers = load_data(request, release.folder, source, scenario.settings_for(model))
        return stack, Chat(stack.start(), answers["session_id"]), answers

    return upgrade


@pytest.fixture(params=[it for it in RELEASES if (it / "desk").exists()], ids=lambda folder: folder.name)
def upgrade_desk(model, shop, receiver, monkeypatch, request):
    """The same for the desk. Returns the stack, alice's client and what the release wrote down."""

    def upgrade_desk(source):
        desk_scenario.prepare(model)
        monkeypatch.setenv("http_proxy", receiver.url.removesuffix("/receive"))
        stack, facts = load_data(request, request.param / "desk", source, desk_scenario.settings_for(model, shop))
        return stack, stack.start(), facts

    return upgrade_desk
