import subprocess

import pytest

from tests.support.api import text_of
from tests.support.model import Held
from tests.support.servers import Redis, eventually, free_port, program


@pytest.mark.long
def test_a_three_node_cluster_holds_windows_relays_replies_and_may_lose_a_node(lite, model):
    servers = [
        lite.cleanup.enter_context(Redis("--cluster-enabled", "yes", "--cluster-port", free_port())) for _ in range(3)
    ]
    addresses = [f"127.0.0.1:{server.port}" for server in servers]
    subprocess.run(
        [program("redis-cli"), "--cluster", "create", *addresses, "--cluster-yes"], check=True, capture_output=True
    )
    eventually(lambda: all(server.client.cluster("info")["cluster_state"] == "ok" for server in servers))
    first, second = (lite.node(redis_url=servers[0].url, redis_cluster=True) for _ in range(2))
    chats = [first.api.session() for _ in range(20)]
    for chat in chats:
        chat.say("one")
        chat.through(second.api).say("two")
    assert all(server.client.dbsize() for server in servers)
    assert second.api.metric('chatsvc_hot_reads_total{result="hit"}') == 20

    held = model.script(Held())
    with chats[0].stream("three"), chats[0].through(second.api).follow(3) as events:
        begun = next(event for event in events if event.name == "delta")
        eventually(lambda: any(server.client.keys("*:parts") for server in servers))
        held.release()
        assert text_of([begun, *events]) == "Once upon a time."
    assert first.api.delete(chats.pop(0).path).is_success
    assert first.events("redis_unavailable") + second.events("redis_unavailable") == []

    servers[1].stop()
    for chat in chats:
        chat.say("three")
        assert model.said[::2] == ["one", "two", "three"]
