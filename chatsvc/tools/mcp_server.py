"""The tools that one MCP server offers, kept up to date."""

import math
import re
import threading
import time
from functools import partial

from chatsvc.concurrency import spawn
from chatsvc.domain.errors import SetupError
from chatsvc.domain.text import MAX_TITLE_CHARS, digest, repair_text
from chatsvc.domain.tools import ToolDefinition
from chatsvc.logs import log
from chatsvc.prompts.json_schema import JsonSchema
from chatsvc.settings.tools import McpSettings
from chatsvc.tools.tool import Tool, Unreachable

FRESH_SECONDS = 60
RETRY_SECONDS = 5
# Turns wait for a server's first list until this long after it was asked for, and then go on without it.
FIRST_WAIT_SECONDS = 5


class McpServer:
    """Only the first turns wait for the server's list. Later ones get the last list, while it is read again."""

    def __init__(self, key: str, settings: McpSettings) -> None:
        from chatsvc.tools.mcp_client import McpClient  # imported late, since the SDK takes a while to load

        self.key = key
        self.settings = settings
        self._client = McpClient(settings)
        self._tools: list[Tool] = []
        self._stale_at = -math.inf
        self._has_listed, self._wait_until = threading.Event(), math.inf

    def refresh_if_due(self) -> None:
        """Have the list read in the background, unless it is fresh or is being read."""
        if (now := time.monotonic()) > self._stale_at:
            self._stale_at, self._wait_until = math.inf, min(self._wait_until, now + FIRST_WAIT_SECONDS)
            spawn(self._refresh, for_request=False)

    def tools(self) -> list[Tool]:
        """The tools as last listed. There are none if the server has never answered."""
        self.refresh_if_due()
        self._has_listed.wait(max(0, min(FIRST_WAIT_SECONDS, self._wait_until - time.monotonic())))
        return self._tools

    def list_now(self) -> tuple[list[Tool], list[str]]:
        """Ask the server for its tools. Also returns why any are missing. Raises SetupError if none can be offered."""
        settings, tools, problems = self.settings, [], []
        try:
            listing = self._client.list_tools()
        except Unreachable as error:
            raise SetupError(f"mcp.{self.key}: {error} Check its url, headers or command.") from None
        listed = {it.definition.name: it for it in listing.tools}
        if not listing.is_whole:
            problems.append(f"Its list was cut off after {len(listed)} tools, since it has too many pages.")
        # A misspelt name must not leave a tool to run without approval.
        guarded = settings.approval if isinstance(settings.approval, dict) else {}
        if unknown := sorted({*settings.tools, *guarded, *settings.idempotent, *settings.titles} - listed.keys()):
            self._tools = []
            raise SetupError(f"mcp.{self.key} names the tool '{unknown[0]}'; the server has: {', '.join(listed)}.")
        for name in settings.tools or listed:
            try:
                tools.append(self._tool(*listed[name]))
            except ValueError as error:
                problems.append(f"'{name}' is left out, since its input schema {error}.")
        return tools, problems

    def close(self) -> None:
        """Disconnect."""
        self._client.close()

    def _refresh(self) -> None:
        seconds = RETRY_SECONDS
        try:
            (self._tools, problems), seconds = self.list_now(), FRESH_SECONDS
            for problem in problems:
                log.warning("mcp_tool_left_out", server=self.key, cause=problem)
        except SetupError as error:
            log.warning("mcp_tools_unavailable", server=self.key, cause=error.message)
        finally:
            self._stale_at = time.monotonic() + seconds
            self._has_listed.set()

    def _tool(self, listed: ToolDefinition, title: str | None) -> Tool:
        settings, name = self.settings, listed.name
        return Tool(
            ToolDefinition(model_name(name), repair_text(listed.description), listed.parameters),
            JsonSchema(listed.parameters, is_advisory=True),
            partial(self._client.call, name),
            approver=settings.approval.get(name) if isinstance(settings.approval, dict) else settings.approval,
            idempotent=name in settings.idempotent,
            timeout_seconds=settings.timeout_seconds,
            title=settings.titles.get(name) or (title and repair_text(title)[:MAX_TITLE_CHARS]),
            is_private=settings.private,
            forward_claims=settings.forward_claims,
        )


def model_name(name: str) -> str:
    """A name that models accept. MCP's names may have dots, and be twice as long."""
    safe = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    return safe if 0 < len(safe) <= 64 else f"{safe[:55]}_{digest(safe)[:8]}"
