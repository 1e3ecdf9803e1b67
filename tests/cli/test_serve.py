"""Real processes: gunicorn, gevent and signals."""

import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.api import refusal, text_of
from tests.support.model import Held, says
from tests.support.node import Node
from tests.support.servers import eventually, program


def first_words(events):
    """Reads a held reply as far as it goes, and returns the last event's ID."""
    return next(event.id for event in events if event.id == str(len("Once upon")))


def test_the_banner_says_what_is_in_force_and_its_curl_line_works(lite):
    program("curl")
    node = lite.serve()
    for fact in ("default: scripted", "none (chat mode)", "estimate", "3072 of 4096", "sqlite:///", "in process"):
        assert fact in node.banner
    line = next(line for line in node.banner.splitlines() if "curl" in line)
    assert '"reply":"re: Hello!"' in subprocess.run(line, shell=True, capture_output=True, text=True, check=True).stdout
    node.api.get("sessions", q="Hello")
    assert "Hello" not in node.log
    assert "eyJ" not in node.log
    assert all(line.startswith("{") for line in node.log.splitlines())
    taken = lite.run("serve", "--port", node.port)
    assert (taken.exit_code, "Address already in use" in taken.stderr) == (1, True)


@pytest.mark.long
def test_a_reply_may_outlast_the_worker_timeout_and_its_lease(lite, model):
    node = lite.node(worker_timeout_seconds=2, sessions={"lease_seconds": 2})
    model.script(says(*"abcde", gap=0.8))
    with node.api.session().stream("hi") as events:
        for event in events:
            assert node.http.get("/healthz").is_success
            last = event
    assert (last.data["status"], last.data["reply"]) == ("completed", "abcde")


@pytest.mark.parametrize("redis_up", [True, False])
@pytest.mark.long
def test_another_process_resumes_and_cancels_a_reply(full, own_redis, model, redis_up):
    first, second = full.node(), full.node()
    if not redis_up:
        own_redis.stop()
    chat, resumed, cancelled = first.api.session(), Held(), Held()
    model.script(resumed, cancelled)
    there = chat.through(second.api)
    with chat.stream("one") as events:
        first_words(events)
    with there.follow(1, "2") as events:
        caught_up = next(events)
        resumed.release()
        assert text_of([caught_up, *events]) == "ce upon a time."
    with chat.stream("two") as events:
        first_words(events)
        turn = there.cancel(2)
        assert list(events)[-1].data == turn
    assert (turn["status"], turn["reply"], cancelled.abandoned.wait(10)) == ("cancelled", "Once upon", True)


@pytest.mark.long
def test_the_turn_of_a_killed_worker_is_interrupted_and_its_session_goes_on(stack, model):
    node = stack.node(sessions={"lease_seconds": 1})
    chat = node.api.session()
    chat.say("one")
    model.script(Held())
    with chat.stream("two"):
        eventually(lambda: chat.turn(2)["reply"])
        node.stop()
    node.start()
    with chat.follow(2) as events:
        turn = list(events)[-1].data
    assert (turn["status"], turn["error"]["code"], turn["reply"]) == ("failed", "interrupted", "Once upon")
    assert chat.prompt(2)["window"] == [1]
    chat.say("three")
    assert model.said == ["one", "re: one", "two\n\nthree"]


@pytest.mark.long
def test_sigterm_lets_replies_finish_within_the_grace_period_and_no_longer(lite, model):
    node, watched, left, endless = lite.serve(grace_seconds=3), Held(), Held(), Held()
    model.script(watched, left, endless)
    chats = [node.api.session() for _ in range(3)]
    with chats[0].stream("watched") as events:
        first_words(events)
        for chat in chats[1:]:
            with chat.stream("left") as unread:
                first_words(unread)
        node.process.send_signal(signal.SIGTERM)
        eventually(lambda: node.events("worker_draining"))
        watched.release()
        assert list(events)[-1].data["status"] == "completed"
    left.release()
    assert node.process.wait(20) == 0
    node.start()
    turns = [chat.turn(1) for chat in chats]
    assert [turn["reply"] for turn in turns] == ["Once upon a time.", "Once upon a time.", "Once upon"]
    assert "shut down" in turns[2]["error"]["message"]


@pytest.mark.long
def test_nodes_start_together_and_metrics_add_up_over_workers(full, model):
    nodes = [Node(full.settings(workers=2)), Node(full.settings())]
    with ThreadPoolExecutor(8) as pool:
        node, _ = pool.map(full.cleanup.enter_context, nodes)
        chat, killed = node.api.session(), set(node.workers())
        model.default = says("ok", usage={"prompt_tokens": 30, "completion_tokens": 2})
        chat.say("before")
        for pid in killed:
            subprocess.run(["kill", "-9", str(pid)], check=True)
        eventually(lambda: len(set(node.workers()) - killed) == 2)
        list(pool.map(lambda _: node.api.session().say("hi"), range(20)))
    chat.say("after")
    for _ in range(4):
        with httpx.Client(base_url=node.url) as fresh:
            metric = type(node.api)(fresh).metric
            assert (
                metric('chatsvc_turns_total{outcome="completed"') == metric("chatsvc_first_token_seconds_count") == 22
            )
            assert metric('chatsvc_tokens_total{kind="prompt"') == 660
            assert metric('chatsvc_hot_reads_total{result="hit"') == 1
    assert refusal(node.api.get("/metrics"))[0] == 403


@pytest.mark.long
def test_a_reload_refuses_no_turn_and_a_typo_leaves_the_old_workers(lite, model, tmp_path):
    def talk():
        while not is_over:
            statuses.append(chat.send("hi").json().get("status") or "refused")

    def reload(text):
        config.write_text(text)
        node.process.send_signal(signal.SIGHUP)

    (config := tmp_path / "chatsvc.toml").write_text('profiles.support.greeting = "Old"')
    node = lite.cleanup.enter_context(Node(lite.settings(workers=1), CHATSVC_CONFIG=str(config)))
    chat, old, statuses, is_over, held = node.api.session(), node.workers(), [], False, model.script(Held())
    with node.api.session().stream("long") as events, ThreadPoolExecutor(1) as pool:
        first_words(events)
        talking = pool.submit(talk)
        try:
            reload('profiles.support.greting = "New"')
            eventually(lambda: "The reload failed" in node.log)
            assert (node.workers(), "greting" in node.events("worker_cannot_start")[0]["cause"]) == (old, True)
            reload('profiles.support.greeting = "New"')
            eventually(lambda: node.events("worker_draining"), 60)
            held.release()
            assert list(events)[-1].data["status"] == "completed"
            eventually(lambda: old[0] not in node.children())
        finally:
            is_over = True
    talking.result()
    assert (set(statuses), '"New"' in node.api.get("profiles").text) == ({"completed"}, True)


@pytest.mark.long
def test_a_worker_is_replaced_after_a_failed_reload_and_a_retired_one_is_waited_for(lite, model, tmp_path):
    (config := tmp_path / "chatsvc.toml").write_text("")
    node = lite.cleanup.enter_context(Node(lite.settings(workers=1), CHATSVC_CONFIG=str(config)))
    config.write_text("typo = 1")
    node.process.send_signal(signal.SIGHUP)
    eventually(lambda: "The reload failed" in node.log)
    os.kill(old := node.workers()[0], signal.SIGKILL)
    eventually(lambda: set(node.workers()) - {old})

    held = model.script(Held())
    with node.api.session().stream("long") as events:
        first_words(events)
        config.write_text("")
        node.process.send_signal(signal.SIGHUP)
        eventually(lambda: node.events("worker_draining"))
        node.process.terminate()
        eventually(lambda: len(node.children()) < 2)
        with pytest.raises(subprocess.TimeoutExpired):
            node.process.wait(1)
        held.release()
        assert list(events)[-1].data["status"] == "completed"
    assert node.process.wait(30) == 0
