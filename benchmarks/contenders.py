"""What the speed benchmarks time: chatsvc, a peer behind gunicorn, or the floor in this process."""

import json
import os
import re
import signal
import sys
import time
from contextlib import contextmanager, suppress
from functools import partial

import psycopg

from benchmarks.rig import ROOT, Line
from benchmarks.text import TOKENS_OUT
from benchmarks.workload import MESSAGES, past, tokens
from tests.support.servers import Server

WORKERS = 2
JOBS = "SELECT 1 FROM jobs WHERE kind <> 'index'"  # an import leaves such a job for later, in case it is cut short
QUIET = {"LANGSMITH_TRACING": "false", "OPENAI_AGENTS_DISABLE_TRACING": "1", "PYTHONWARNINGS": "ignore"}


class Contender:
    before_turn = None
    turns_taken = 0

    @contextmanager
    def connected(self, user="alice", *, stream=False):
        with Line(self.port, user) as line:
            yield partial(_streamed_reply if stream else _whole_reply, line)

    def wait_for_jobs(self):
        """Only chatsvc leaves work for later."""

    def timed(self, take_turn, session):
        if self.before_turn:
            self.before_turn(session)
        self.turns_taken += 1
        began, reply = time.perf_counter(), take_turn(session, MESSAGES[self.turns_taken % len(MESSAGES)])
        took = 1000 * (time.perf_counter() - began)
        assert len(tokens(reply)) == TOKENS_OUT
        return took


def _whole_reply(line, session, text):
    return line.post(f"/api/v1/sessions/{session}/turns", {"message": text})["reply"]


def _streamed_reply(line, session, text):
    line.send(f"/api/v1/sessions/{session}/turns", {"message": text, "stream": True})
    events = line.read_until(b"\r\n0\r\n\r\n", [])
    return json.loads(re.search(rb"event: done\ndata: (.*)", events)[1])["reply"]


class Ours(Contender):
    def __init__(self, node, before_turn=None):
        self.node, self.port, self.process, self.before_turn = node, node.port, node.process, before_turn

    def session(self, turns, user="alice"):
        return self.node.api.signed_in(user, "developer").session().add(*past(turns)).id

    def wait_for_jobs(self):
        with (
            psycopg.connect(self.node.settings["database_url"], autocommit=True) as sql,
            suppress(psycopg.errors.UndefinedTable),
        ):
            while sql.execute(JOBS).fetchone():  # the first release has no such table
                time.sleep(0.01)


class Theirs(Contender, Server):
    stop_signal = signal.SIGQUIT

    def __init__(self, peer, urls):
        super().__init__()
        self.peer, self.urls, self.sessions = f"{peer.__module__}:{peer.__name__}", urls, 0

    def start(self):
        options = f"-k gevent -w {WORKERS} -b 127.0.0.1:{self.port} -t 300 --keep-alive 60 --no-control-socket".split()
        target = f"benchmarks.peers:application{(self.peer, *self.urls)!r}"
        self.launch(sys.executable, "-m", "gunicorn", *options, target, cwd=ROOT, env=os.environ | QUIET)
        self.wait_until(lambda: self.session(1), [ConnectionError])

    def session(self, turns, user=None):
        self.sessions += 1
        with Line(self.port) as line:
            line.post(f"/seed/{self.port}-{self.sessions}", {"turns": turns})
        return f"{self.port}-{self.sessions}"


class Bare(Contender):
    def __init__(self, floor):
        self.floor = floor

    def session(self, turns):
        self.floor.seed(f"floor-{turns}", past(turns))
        return f"floor-{turns}"

    @contextmanager
    def connected(self, *, stream=False):
        yield (
            lambda session, text: (
                "".join(self.floor.stream(session, text)) if stream else self.floor.turn(session, text)
            )
        )
