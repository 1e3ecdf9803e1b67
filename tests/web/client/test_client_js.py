"""`client.js` in Node, against a real worker."""

import json
import shutil
import subprocess
from pathlib import Path

from tests.support.model import call_delta, says, thinks
from tests.support.servers import program


def test_it_builds_the_same_turn_from_parts_as_the_service_stores(lite, shop, model, tmp_path):
    model.script(thinks("Hmm.", "May ", "I?", call_delta("pay", '{"order": "A"}')), says("Pa", "id.", gap=0.05))
    node = lite.node()
    (tmp_path / "client.mjs").write_bytes(node.http.get("/static/client.js").content)
    script = shutil.copy(Path(__file__).with_name("drive.mjs"), tmp_path)
    run = subprocess.run(
        [program("node"), script, node.url, node.api.token], capture_output=True, text=True, timeout=60
    )
    assert run.returncode == 0, run.stderr
    seen = json.loads(run.stdout)
    for built, done in seen["streams"]:
        assert (built["parts"], built["reply"]) == (done["parts"], done["reply"])
    assert [done["status"] for _, done in seen.pop("streams")] == ["waiting", "completed", "completed"]
    assert seen.pop("mended") == "re: Hi"
    assert seen.pop("memories") == ["Likes green tea."]
    assert seen.pop("heard") == ["session bot", "session human", "deleted "]
    assert seen == {"file": ["政策.txt", "七天"], "removal": "file_in_use", "versions": [2, 3], "current": [1, 2]}
