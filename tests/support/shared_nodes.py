"""Real processes that several tests use in turn, since starting one takes longer than most tests do."""

from chatsvc.settings.sources import merged
from tests.support.link import Link
from tests.support.node import Workers


class SharedNodes:
    """One node for each set of settings. It reaches its model through a link, which each test points at its own."""

    def __init__(self, cleanup):
        self._cleanup, self._nodes = cleanup, {}
        self._link = cleanup.enter_context(Link(target_port=None))

    def get(self, settings, model):
        """A node that has nothing of alice's."""
        self._link.cut()
        self._link.target_port = model.server_address[1]
        self._link.mend()
        settings = merged(settings, {"models": {"default": {"base_url": f"{self._link.url}/v1"}}})
        del settings["data_dir"]  # the test's own; the node makes one
        if (key := repr(settings)) not in self._nodes:
            self._nodes[key] = self._cleanup.enter_context(Workers(settings))
        node = self._nodes[key]
        assert node.api.request("DELETE", "me").is_success
        return node
