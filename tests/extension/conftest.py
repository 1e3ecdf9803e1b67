from contextlib import closing

import pytest

from chatsvc import ChatSvc
from chatsvc.testing import ScriptedModel
from tests.support.api import SECRET
from tests.support.stack import empty_sqlite_database


@pytest.fixture
def model():
    with ScriptedModel() as server:
        yield server


@pytest.fixture
def chat(tmp_path, model):
    (tmp_path / "chatsvc.db").write_bytes(empty_sqlite_database())
    settings = {"data_dir": tmp_path, "secret": SECRET, "grace_seconds": 0, "models": {"default": model.settings}}
    with closing(ChatSvc(settings=settings)) as extension:
        yield extension
