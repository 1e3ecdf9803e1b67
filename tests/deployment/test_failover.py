"""A primary becomes a reader, and connections to it stay open."""

from concurrent.futures import ThreadPoolExecutor

from tests.support.api import refusal
from tests.support.link import Link
from tests.support.servers import Redis, ReplicatedPostgreSQL, eventually


def test_writes_resume_when_pooled_connections_reach_the_old_primary(lite):
    servers = lite.cleanup.enter_context(ReplicatedPostgreSQL())
    address = lite.cleanup.enter_context(Link(servers.primary.port))  # as a name in DNS, which changes late
    chat = lite.start(database_url=f"postgresql://chatsvc@127.0.0.1:{address.port}/postgres").session()
    chat.say("before")
    servers.fail_over()
    with ThreadPoolExecutor(6) as pool:
        eventually(lambda: all(pool.map(lambda _: chat.api.get(chat.path).is_success, range(60))))
    assert refusal(chat.send("meanwhile"))[:2] == (503, "storage_unavailable")
    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(lambda _: chat.api.get(chat.path).is_success, range(60)))
    address.target_port = servers.primary.port
    assert [chat.send(f"after {n}").status_code for n in range(8)][1:] == [200] * 7
    assert chat.turn(1)["message"] == "before"


def test_a_connection_that_was_in_use_during_a_failover_is_closed(lite):
    servers = lite.cleanup.enter_context(ReplicatedPostgreSQL())
    chat = lite.start(database_url=servers.primary.url()).session()
    servers.fail_over()
    eventually(lambda: chat.api.get(chat.path).is_success)
    with lite.service.stores.database.read() as connection:
        in_use = connection.connection.driver_connection
        assert refusal(chat.send("meanwhile"))[:2] == (503, "storage_unavailable")
    lite.service.close()
    assert in_use.closed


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
