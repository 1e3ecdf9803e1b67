"""Two nodes on a replicated PostgreSQL and one Redis, the second behind a pooler, and the faults that befall them."""

import os
import random
import signal
import subprocess
import time

from chatsvc.settings.sources import merged
from tests.faults.script import PATIENCE_SECONDS, with_everything
from tests.support.model import data
from tests.support.node import COMMAND, Node, environment
from tests.support.receiver import SIGNING_SECRET
from tests.support.servers import PgBouncer, Redis, ReplicatedPostgreSQL

LARGE_MODEL = {"context_tokens": 128_000}
TURNS_IN_AN_OVERLOAD = 400
# The longest is past the time after which the service gives up on a statement, and past a lease.
FREEZE_SECONDS = (12, 1, 4, 2)


class Deployment:
    """With `release`, which is the command of an earlier version, the nodes run that until `upgrade`."""

    def __init__(self, stack, model, shop, receiver, seed, release=None):
        self.dice, self._freezes = random.Random(seed), 0
        self.servers, self.redis = (stack.cleanup.enter_context(it) for it in (ReplicatedPostgreSQL(), Redis()))
        self.pooler = stack.cleanup.enter_context(PgBouncer(self.postgresql, server_connections=5))
        both = {"workers": 1, "redis_url": self.redis.url, "signing_secret": SIGNING_SECRET, **shop.settings}
        before = [
            stack.settings(LARGE_MODEL, database_url=url, webhooks=[{"url": receiver.url}], **both)
            for url in (self.servers.url(), self.pooler.url(self.postgresql.url()))
        ]
        self._new = with_everything(shop, model)
        released = ["env", "-u", "PYTHONPATH", release, "serve"]  # or it would import this version
        nodes = (Node(it, released) if release else Node(merged(it, self._new)) for it in before)
        self.nodes = [stack.cleanup.enter_context(node) for node in nodes]

    @property
    def postgresql(self):
        return self.servers.primary

    @property
    def crashes(self):
        return [line for node in self.nodes for line in node.log.splitlines() if '"stack"' in line]

    def faults(self, rounds):
        """Each kind `rounds` times, in a seeded order."""
        kinds = [self.kill_a_worker, self.kill_workers_during_a_call, break_streams, break_tools, break_the_receiver]
        kinds += [self.flush_redis, self.stop_redis, self.freeze_redis, self.roll_redis_back]
        kinds += [self.crash_postgresql, self.freeze_postgresql, self.kill_the_pooler]
        kinds += [self.fail_over, overload]
        return self.dice.sample(kinds * rounds, len(kinds) * rounds)

    def wait_for_workers(self):
        for node in self.nodes:
            node.wait_for_workers()

    def sync(self, folder):
        """Runs the command, and now and then kills it on the way. Returns whether it got to the end."""
        command, seconds = [*COMMAND, "knowledge", "sync", "help", folder], self.dice.choice([3, 5, 8, 60, 60, 60])
        try:
            env = environment(self.nodes[0].settings)
            return not subprocess.run(command, env=env, capture_output=True, timeout=seconds).returncode
        except subprocess.TimeoutExpired:
            return False

    def upgrade(self, storm):
        """The release is killed in mid-turn, and its clients go on trying until the new version answers."""
        with storm.outage():
            for node in self.nodes:
                node.stop()
            for node in self.nodes:
                node.settings, node.command = merged(node.settings, self._new), (*COMMAND, "serve")
                node.start(wait=False)
            self.wait_for_workers()

    def kill_a_worker(self, storm):
        node = self.dice.choice(self.nodes)
        node.wait_for_workers()
        os.kill(node.workers()[0], signal.SIGKILL)

    def kill_workers_during_a_call(self, storm):
        self.wait_for_workers()
        workers, held = [node.workers()[0] for node in self.nodes], storm.shop.hold("refund")
        held.reached.wait(PATIENCE_SECONDS)
        for worker in workers:
            os.kill(worker, signal.SIGKILL)
        held.release()

    def flush_redis(self, storm):
        self.redis.client.flushall()

    def stop_redis(self, storm):
        self.redis.stop()
        storm.wait_for(20)
        self.redis.start()

    def freeze_redis(self, storm):
        self.redis.freeze()
        try:
            storm.wait_for(20)
        finally:
            self.redis.thaw()

    def roll_redis_back(self, storm):
        self.redis.client.save()
        storm.wait_for(20)
        self.redis.stop()
        self.redis.start()

    def crash_postgresql(self, storm):
        with storm.outage():
            self.postgresql.stop()
            time.sleep(self.dice.random())
            self.postgresql.start()

    def freeze_postgresql(self, storm):
        with storm.outage(), self.postgresql.frozen():
            time.sleep(FREEZE_SECONDS[self._freezes % len(FREEZE_SECONDS)])
        self._freezes += 1

    def fail_over(self, storm):
        """For a second, the pooler leads to the old primary, which is then a reader."""
        with storm.outage():
            self.servers.fail_over()
            time.sleep(1)
            self.pooler.stop()
            self.pooler.postgresql = self.postgresql
            self.pooler.start()

    def kill_the_pooler(self, storm):
        with storm.outage():
            self.pooler.stop()
            time.sleep(self.dice.random())
            self.pooler.start()


def overload(storm):
    storm.overload(TURNS_IN_AN_OVERLOAD)


def break_streams(storm):
    def hang_up(wire):
        wire.close_connection = True

    def report_an_error(wire):
        wire.write(data({"error": {"message": "boom"}}))
        wire.write(b"")

    for storm.breakage in (hang_up, report_an_error, lambda wire: wire.write(b""), None):
        time.sleep(0.1)


def break_tools(storm):
    storm.shop.hangs_up = True
    storm.wait_for(10)
    storm.shop.hangs_up = False


def break_the_receiver(storm):
    storm.refuses_events = True
    storm.wait_for(20)
    storm.refuses_events = False
