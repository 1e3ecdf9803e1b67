import json

import pytest


@pytest.fixture
def replay(lite, tmp_path):
    """Runs the command against a file with this text, and gives its output with `status` added."""

    def replay(text="", *arguments, **settings):
        (file := tmp_path / "new.toml").write_text(text)
        run = lite.run("replay", "--against", file, "--format", "json", *arguments, **settings)
        assert run.stdout, run.stderr
        return json.loads(run.stdout) | {"status": run.exit_code, "notes": run.stderr}

    return replay
