import gc
import logging
import os
import shutil
from contextlib import ExitStack

import pytest
import structlog
from hypothesis import settings
from werkzeug.routing import Rule

from chatsvc.settings.sources import merged
from tests.support.api import SECRET
from tests.support.model import ScriptedModel
from tests.support.receiver import Receiver
from tests.support.servers import FakeRedis, Missing, PostgreSQL, Redis, has_postgresql
from tests.support.shared_nodes import SharedNodes
from tests.support.shop import Shop
from tests.support.stack import Stack

# In other folders, a test that can run on both stacks runs on SQLite only with --all or --quick, or with no PostgreSQL.
ON_BOTH_STACKS = ("releases", "sessions", "sql", "storage")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--quick", action="store_true", help="skip slow tests, and those that need a server or a real model"
    )
    parser.addoption("--all", action="store_true", help="also run the tests that are marked long")


def pytest_collection_modifyitems(config, items):
    if has_postgresql() and not config.getoption("--quick"):
        for item in (it for it in items if it.path.parent.name not in ON_BOTH_STACKS):
            if hasattr(item, "callspec") and item.callspec.params.get("stack") == "lite":
                item.add_marker(pytest.mark.long)
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=[it for it in items if it.get_closest_marker("long")])
        items[:] = [it for it in items if not it.get_closest_marker("long")]
    for item in items:
        if config.getoption("--quick") and item.get_closest_marker("slow"):
            item.add_marker(pytest.mark.skip("not in the quick tier"))


def pytest_collection_finish():
    gc.freeze()  # the tests import large libraries, which every collection of garbage would otherwise go through
    gc.set_threshold(10_000)


@pytest.fixture(scope="session", autouse=True)
def lazy_url_builders():
    """Werkzeug compiles two functions for each route, for `url_for`. That would be a fifth of a short test."""
    compile_builder = Rule._compile_builder

    def on_first_use(rule, append_unknown=True):
        return lambda self, *arguments, **values: compile_builder(rule, append_unknown)(self, *arguments, **values)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Rule, "_compile_builder", on_first_use)
        yield


@pytest.fixture(scope="session", autouse=True)
def quick_tier(request):
    """With --quick, a test is skipped at the moment that it would start a process or load a model from the hub."""
    with pytest.MonkeyPatch.context() as patch:
        if request.config.getoption("--quick"):
            for target in ("tests.support.servers.Server.__init__", "chatsvc.models.hub.hub_folder"):
                patch.setattr(target, lambda *_: pytest.skip("not in the quick tier"))
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    """A missing program skips its tests, except in CI."""
    try:
        return (yield)
    except Missing as missing:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(missing))


pytest_runtest_call = pytest_runtest_setup


@pytest.fixture(autouse=True)
def logged(monkeypatch):
    """The log lines of the service in this process."""
    for name in [name for name in os.environ if name.startswith("CHATSVC_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    capture = structlog.testing.LogCapture()
    structlog.reset_defaults()
    structlog.configure(processors=[structlog.processors.format_exc_info, capture])
    yield capture.entries
    logging.getLogger().handlers.clear()
    crashes = [
        "\n".join([*entry.get("stack", ()), entry["exception"]]) for entry in capture.entries if "exception" in entry
    ]
    assert not crashes, "\n".join(crashes)


@pytest.fixture(scope="session")
def postgresql():
    # A zone far from UTC, so that every test would notice if it mattered.
    with PostgreSQL(fsync="off", timezone="Asia/Shanghai") as server:
        yield server


@pytest.fixture(scope="session")
def shared_redis():
    with Redis() if shutil.which("redis-server") or os.environ.get("CI") else FakeRedis() as server:
        yield server


@pytest.fixture
def model():
    with ScriptedModel(summaries_apart=True) as server:
        yield server


@pytest.fixture
def shop(lite):
    """The server of the tools `look_up`, `refund` and `pay`, which the default profile then has."""
    with Shop() as server:
        lite.base = merged(lite.base, server.settings)
        yield server


@pytest.fixture
def receiver():
    with Receiver() as server:
        yield server


@pytest.fixture
def lite(tmp_path, model):
    """SQLite and the in-process Redis."""
    with ExitStack() as cleanup:
        base = {
            "data_dir": tmp_path / "data",
            "secret": SECRET,
            "limits": {"turns_per_minute": 0},
            "models": {"default": {"base_url": model.url, "name": "scripted", "tokenizer": "estimate", "retries": 0}},
            "profiles": {"default": {"system": "Be brief."}},
        }
        yield Stack(base, cleanup)


@pytest.fixture(scope="module")
def module_nodes():
    with ExitStack() as cleanup:
        yield SharedNodes(cleanup)


@pytest.fixture
def shared_node(module_nodes, lite, model):
    """Like `lite.node`, but quicker. A file's tests share the process, so they may only talk to it, and as alice."""
    return lambda **settings: module_nodes.get(lite.settings(**settings), model)


@pytest.fixture
def full(postgresql, shared_redis, lite):
    """PostgreSQL and Redis."""
    shared_redis.client.flushall()
    lite.base |= {"database_url": postgresql.new_database(), "redis_url": shared_redis.url}
    lite.postgresql = postgresql
    return lite


@pytest.fixture(params=["lite", "full"])
def stack(request):
    """Each of the two in turn."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def own_redis(full):
    """A Redis for `full` that the test may break."""
    server = full.cleanup.enter_context(Redis())
    full.base["redis_url"] = server.url
    return server


@pytest.fixture
def api(stack):
    return stack.start()


@pytest.fixture
def chat(api):
    return api.session()
