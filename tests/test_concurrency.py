import subprocess
import sys

IMPORTED_BEFORE_PATCHING = """
from chatsvc.concurrency import Cancellation
from gevent import monkey; monkey.patch_all()
import gevent, threading

def wait_for_the_deadline():
    with Cancellation(0.05).interrupting((rung := threading.Event()).set):
        assert rung.wait(10)

gevent.joinall([gevent.spawn(wait_for_the_deadline) for _ in range(3)], raise_error=True)
"""


def test_deadlines_work_in_a_worker_that_gunicorn_has_preloaded():
    assert subprocess.run([sys.executable, "-c", IMPORTED_BEFORE_PATCHING], timeout=60).returncode == 0
