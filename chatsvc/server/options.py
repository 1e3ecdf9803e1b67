"""What `chatsvc serve` passes to the server's process."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from chatsvc.settings import Settings

# Time after the grace period for storing the replies that were interrupted.
CLOSING_SECONDS = 5


class Launch(NamedTuple):
    """It goes on a command line as JSON, so it holds nothing from the settings' file or variables that is secret."""

    app: str | None
    config: str | None
    overrides: Mapping[str, Any]
    gunicorn: Mapping[str, Any]
    found: Mapping[str, Any] = {}  # more settings, which start-up has worked out. A reload works them out again.
    is_local: bool = True  # it listens only on loopback


def gunicorn_options(settings: Settings, listener: int) -> dict[str, Any]:
    """Translate chatsvc's settings into gunicorn's. `listener` is the descriptor of a socket that is listening."""
    return {
        "bind": f"fd://{listener}",
        "workers": settings.workers,
        # Resumed streams and idle keep-alives take connections too.
        "worker_connections": max(1000, 4 * settings.limits.running_turns) + settings.limits.listeners,
        "timeout": settings.worker_timeout_seconds,
        "graceful_timeout": math.ceil(settings.grace_seconds) + CLOSING_SECONDS,
        "keepalive": settings.keepalive_seconds,
        "limit_request_field_size": 32768,  # a token that lists 200 groups takes about 11 KB
        "limit_request_line": 8190,  # filters in Chinese take nine bytes a character
        "control_socket_disable": True,
        "loglevel": "warning",
        "proc_name": "chatsvc",
    }
