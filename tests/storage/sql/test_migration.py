from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

from chatsvc.settings import load_settings
from chatsvc.storage.sql.database import Database
from chatsvc.storage.sql.migration import migrate
from chatsvc.storage.sql.schema import metadata


def test_the_migrated_schema_is_the_declared_one(stack):
    stack.start()
    options = {"include_name": lambda name, *_: not (name or "").startswith("search_index")}
    with stack.service.stores.database.read() as connection:
        assert compare_metadata(MigrationContext.configure(connection, opts=options), metadata) == []


def test_nodes_that_start_together_migrate_once(stack):
    def start(_):
        with closing(Database(load_settings(overrides=stack.settings(), environ={}))) as database:
            return migrate(database)

    with ThreadPoolExecutor(4) as pool:
        assert sorted(map(bool, pool.map(start, range(4)))) == [False, False, False, True]


def test_check_reports_what_is_pending_and_changes_nothing(stack):
    codes = [stack.run("migrate", *flags).exit_code for flags in (["--check"], ["--check"], [], ["--check"])]
    assert codes == [1, 1, 0, 0]


def test_a_newer_schema_is_refused(stack):
    stack.start()
    stack.sql("UPDATE alembic_version SET version_num = '9999'")
    for command in (["migrate"], ["archive", "sessions"], ["chat"]):
        result = stack.run(*command)
        assert (result.exit_code, "newer than this program" in result.stderr) == (1, True)
