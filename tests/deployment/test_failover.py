"""A primary becomes a reader, and connections to it stay open."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from chatsvc.domain.errors import StorageUnavailable
from tests.support.api import refusal
from tests.support.link import Link
from tests.support.servers import PgBouncer, Redis, ReplicatedPostgreSQL, eventually


def test_writes_resume_when_a_name_moves_to_the_new_primary(lite):
    servers = lite.cleanup.enter_context(ReplicatedPostgreSQL())
    address = lite.cleanup.enter_context(Link(servers.primary.port))  # as a name in DNS, which changes late
    chat = lite.start(database_url=f"postgresql://chatsvc@127.0.0.1:{address.port}/postgres").session()
    chat.say("before")
    servers.fail_over()
    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(lambda _: chat.api.get(chat.path).status_code, range(30))) == {503}
    assert refusal(chat.send("meanwhile"))[:2] == (503, "storage_unavailable")
    address.target_port = servers.primary.port
    assert [chat.send(f"after {n}").status_code for n in range(8)] == [200] * 8
    assert chat.turn(1)["message"] == "before"


def test_a_pooler_that_leads_to_the_old_primary_does_not_deny_a_new_session(lite):
    servers = lite.cleanup.enter_context(ReplicatedPostgreSQL())
    pooler = lite.cleanup.enter_context(PgBouncer(servers.primary, server_connections=5))
    direct, pooled = (lite.start(database_url=url) for url in (servers.url(), pooler.url(servers.primary.url())))
    database = lite.service.stores.database
    with database.read() as connection:
        in_use = connection.connection.driver_connection
        pooled.session()
        servers.fail_over()
        servers.standby.query("SELECT pg_wal_replay_pause()")
        chat = direct.session().through(pooled)
        assert [refusal(chat.send("hi"))[:2] for _ in range(3)] == [(503, "storage_unavailable")] * 3
    lite.service.close()
    assert in_use.closed


def test_a_pooler_that_leads_to_the_old_primary_gives_no_old_list(lite):
    servers = lite.cleanup.enter_context(ReplicatedPostgreSQL())
    pooler = lite.cleanup.enter_context(PgBouncer(servers.primary, server_connections=5))
    lite.start(database_url=pooler.url(servers.primary.url())).session()
    database = lite.service.stores.database
    lite.service.close()  # its background work would notice the failover first
    with database.read():
        pass
    servers.fail_over()
    with pytest.raises(StorageUnavailable), database.read() as connection:
        connection.execute(sa.text("SELECT id FROM sessions"))
    database.engine.dispose()


def test_a_server_that_drops_each_new_connection_is_unavailable(full):
    def drop(connection, _record):
        full.postgresql.query(f"SELECT pg_terminate_backend({connection.info.backend_pid}, 5000)")

    chat, engine = full.start().session(), full.service.stores.database.engine
    engine.dispose()
    sa.event.listen(engine, "connect", drop)
    assert refusal(chat.send("hi"))[:2] == (503, "storage_unavailable")


def test_a_url_with_two_hosts_finds_whichever_is_the_primary(lite):
    servers = lite.cleanup.enter_context(ReplicatedPostgreSQL())
    chat = lite.start(database_url=servers.url()).session()
    for message in ("one", "two"):
        servers.fail_over()
        eventually(lambda it=message: chat.send(it, key=it).is_success)
    assert [it["reply"] for it in chat.turns()] == ["re: one", "re: two"]


def test_hot_copies_go_to_the_new_primary_of_redis(lite, monkeypatch):
    monkeypatch.setattr("chatsvc.storage.redis.client.SKIP_SECONDS", 0)
    old, new = (lite.cleanup.enter_context(Redis()) for _ in range(2))
    address = lite.cleanup.enter_context(Link(old.port))
    chat = lite.start(redis_url=f"redis://127.0.0.1:{address.port}/0").session()
    chat.say("before")
    old.client.execute_command("REPLICAOF", "127.0.0.1", new.port)
    address.target_port = new.port
    for message in ("one", "two", "three"):
        chat.say(message)
    eventually(lambda: new.client.keys("*window"))
