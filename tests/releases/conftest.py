import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.releases import scenario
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


@pytest.fixture
def upgrade(release, model, request):
    """Starts today's code on the release's data. Returns the stack, the main chat and the release's answers."""

    def upgrade(source):
        stack = request.getfixturevalue("full" if "postgresql" in source else "lite")
        stack.base |= scenario.settings_for(model)
        answers = release.json("postgresql-answers" if source == "postgresql dump" else "sqlite-answers")
        stack.clock.set(answers["recorded_at"])
        if source == "sqlite file":
            stack.base["data_dir"].mkdir()
            shutil.copyfile(release.folder / "sqlite.db", stack.base["data_dir"] / "chatsvc.db")
        elif source == "postgresql dump":
            dump = (release.folder / "postgresql.sql").read_bytes()
            stack.postgresql.query(dump, stack.base["database_url"])
        else:
            imported = stack.run("archive", "import", release.folder / "export.jsonl")
            assert imported.exit_code == 0, imported.output
        return stack, Chat(stack.start(), answers["session_id"]), answers

    return upgrade
