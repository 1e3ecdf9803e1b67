"""The docs' examples are run, and the generated pages are compared with their sources."""

import re
import subprocess
import tomllib
from pathlib import Path

import httpx
import pytest

from chatsvc.settings import load_settings
from docs.generate import PAGES
from tests.support.api import Api, text_of
from tests.support.model import Held
from tests.support.node import COMMAND, environment
from tests.support.servers import Nginx, program

ROOT = Path(__file__).parents[2]
DOCS = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])


def blocks(language, *pages):
    return [block for page in pages for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]


@pytest.mark.parametrize("name", PAGES)
def test_a_generated_page_is_current(name):
    assert (ROOT / "docs" / name).read_text() == PAGES[name](), "run `make docs`"


def test_links_lead_somewhere():
    links = [(page, target) for page in DOCS for target in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text())]
    assert len(links) > 20
    for page, target in links:
        file, _, anchor = target.partition("#")
        path = page.parent / file if file else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings], target


@pytest.mark.parametrize("block", blocks("toml", *DOCS), ids=lambda block: block[:30])
def test_a_settings_block_is_valid(block):
    assert load_settings(overrides=tomllib.loads(block), environ={}) != load_settings(environ={})


@pytest.mark.parametrize("language", ["sh", "js", "python"])
@pytest.mark.long
def test_the_frontend_guides_examples_run(lite, model, tmp_path, language):
    node = lite.node()
    runner = {"sh": ["bash", "-e"], "js": [program("node")], "python": COMMAND[:1]}[language]
    (tmp_path / "package.json").write_text('{"type": "module"}')
    (tmp_path / "client.js").write_bytes(node.http.get("/static/client.js").content)
    (tmp_path / "node_modules").symlink_to(ROOT / "tests/web/node_modules")
    examples = blocks(language, *(ROOT / f"docs/guides/{name}.md" for name in ("frontend", "protocols", "files")))
    assert examples
    for example in examples:
        (script := tmp_path / f"example.{language}").write_text(example.replace("http://127.0.0.1:8000", node.url))
        env = environment({}) | {"TOKEN": node.api.signed_in("bob").token}
        run = subprocess.run([*runner, script], env=env, cwd=tmp_path, capture_output=True, text=True, timeout=60)
        assert (run.returncode, "re: " in run.stdout) == (0, True), run.stdout + run.stderr


@pytest.mark.parametrize("documented", [False, True])
@pytest.mark.long
def test_nginx_passes_deltas_on_as_they_come(lite, model, documented):
    [location] = blocks("nginx", *DOCS)[:1] if documented else ["location / { proxy_pass http://127.0.0.1:8000; }"]
    held, node = model.script(Held()), lite.node()
    proxy = lite.cleanup.enter_context(Nginx(location.replace("http://127.0.0.1:8000", node.url)))
    with httpx.Client(base_url=proxy.url, trust_env=False) as http, Api(http).session().stream("hi") as events:
        # The model goes on only once its first words have come through.
        next(event for event in events if event.id == str(len("Once upon")))
        held.release()
        assert text_of(events) == " a time."


def test_the_tutorials_code_is_that_of_the_example_and_its_tests():
    source = "".join(
        file.read_text() for folder in ("examples/shop", "tests/examples") for file in (ROOT / folder).glob("*.py")
    )
    shown = blocks("python", ROOT / "docs/tutorial.md")
    assert (len(shown) > 5, [block for block in shown if block not in source]) == (True, [])


def test_the_python_guides_example_runs(lite, tmp_path):
    (tmp_path / "chatsvc.toml").write_text("")
    [example] = blocks("python", ROOT / "docs/guides/python.md")
    env = environment(lite.settings())
    run = subprocess.run([COMMAND[0], "-c", example], env=env, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (run.stdout, run.stderr) == ("re: Tell me more.", "")
