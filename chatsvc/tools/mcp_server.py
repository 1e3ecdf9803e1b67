"""The tools that one MCP server offers, kept up to date."""

import math
import re
import threading
import time
from functools import partial

from chatsvc.concurrency import spawn
from chatsvc.domain.errors import SetupError
from chatsvc.domain.text import digest, repair_text
from chatsvc.domain.tools import ToolDefinition
from chatsvc.logs import log
from chatsvc.prompts.json_schema import JsonSchema
from chatsvc.settings.tools import McpSettings
from chatsvc.tools.tool import Tool, Unreachable

FRESH_SECONDS = 60
RETRY_SECONDS = 5


class McpServer:
    """Only the first turn waits for the server's list. Later ones get the last list, while it is read again."""

    def __init__(self, key: str, settings: McpSettings) -> None:
        from chatsvc.tools.mcp_client import McpClient  # imported late, since the SDK takes a while to load

        self.key = key
        self._settings = settings
        self._client = McpClient(settings)
        self._tools: list[Tool] | None = None
        self._stale_at = -math.inf
        self._listing = threading.Lock()

    def tools(self) -> list[Tool]:
        """The tools as last listed. There are none if the server has never answered."""
        if self._tools is None:
            self._refresh()
        elif time.monotonic() > self._stale_at and not self._listing.locked():
            spawn(self._refresh, for_request=False)
        return self._tools or []

    def list_now(self) -> list[Tool]:
        """Ask the server for its tools. Raises SetupError, saying what is wrong."""
        settings = self._settings
        try:
            listed = {definition.name: definition for definition in self._client.list_tools()}
        except Unreachable as error:
            raise SetupError(f"mcp.{self.key}: {error} Check its url or command.") from None
        # A misspelt name must not leave a tool to run without approval.
        guarded = settings.approval if isinstance(settings.approval, dict) else {}
        if unknown := sorted({*settings.tools, *guarded, *settings.idempotent} - listed.keys()):
            self._tools = []
            raise SetupError(f"mcp.{self.key} names the tool '{unknown[0]}'; the server has: {', '.join(listed)}.")
        return [self._tool(listed[name]) for name in settings.tools or listed]

    def close(self) -> None:
        """Disconnect."""
        self._client.close()

    def _refresh(self) -> None:
        with self._listing:
            if time.monotonic() <= self._stale_at:
                return
            try:
                self._tools, seconds = self.list_now(), FRESH_SECONDS
            except SetupError as error:
                log.warning("mcp_tools_unavailable", server=self.key, cause=error.message)
                self._tools, seconds = self._tools or [], RETRY_SECONDS
            self._stale_at = time.monotonic() + seconds

    def _tool(self, listed: ToolDefinition) -> Tool:
        settings, name = self._settings, listed.name
        try:
            schema = JsonSchema(listed.parameters)
        except ValueError as error:
            raise SetupError(f"mcp.{self.key}: the input schema of '{name}' {error}") from None
        return Tool(
            ToolDefinition(model_name(name), repair_text(listed.description), listed.parameters),
            schema,
            partial(self._client.call, name),
            approver=settings.approval.get(name) if isinstance(settings.approval, dict) else settings.approval,
            idempotent=name in settings.idempotent,
            timeout_seconds=settings.timeout_seconds,
        )


def model_name(name: str) -> str:
    """A name that models accept. MCP's names may have dots, and be twice as long."""
    safe = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    return safe if 0 < len(safe) <= 64 else f"{safe[:55]}_{digest(safe)[:8]}"
