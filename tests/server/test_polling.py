import select
import socket

import gevent

from chatsvc.server.polling import EagerPoll


def test_other_greenlets_run_only_while_no_socket_is_ready():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        poll, other = EagerPoll(), gevent.spawn(theirs.send, b"x")
        poll.register(ours, select.POLLOUT)
        assert (poll.poll(5000), other.ready()) == ([(ours.fileno(), select.POLLOUT)], False)
        poll.modify(ours, select.POLLIN)
        assert (poll.poll(5000), other.ready()) == ([(ours.fileno(), select.POLLIN)], True)
