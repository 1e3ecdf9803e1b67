"""A connection to an MCP server, through the official SDK.

The SDK needs asyncio. Under gevent, all threads are greenlets in one real thread, which can run only one event loop. So
every connection of the process shares one loop, and callers hand their requests to it.
"""

import asyncio
import concurrent.futures
import os
import threading
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from functools import cache
from typing import Any, TypeVar

import httpx2
import mcp
from mcp.client.streamable_http import streamable_http_client
from mcp.types import (
    CONNECTION_CLOSED,
    INVALID_PARAMS,
    METHOD_NOT_FOUND,
    CallToolResult,
    EmbeddedResource,
    TextContent,
    TextResourceContents,
)

from chatsvc import tracing
from chatsvc.concurrency import Cancellation, DeadlineExceeded
from chatsvc.domain.tools import Invocation, Output, ToolDefinition
from chatsvc.settings.section import revealed
from chatsvc.settings.tools import McpSettings
from chatsvc.tools.tool import NoAnswer, Unreachable

T = TypeVar("T")
CONNECT_SECONDS = 20
CLOSE_SECONDS = 5
MAX_LISTING_PAGES = 20


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


os.register_at_fork(after_in_child=_event_loop.cache_clear)  # its thread stays in the parent


class McpClient:
    """Connects when it is first used, and again after the connection has broken. It serves many calls at once."""

    def __init__(self, settings: McpSettings) -> None:
        self._settings = settings
        self._connection: _Connection | None = None

    def list_tools(self) -> list[ToolDefinition]:
        """The server's tools, under their own names. Raises Unreachable."""

        async def request(client: mcp.Client) -> list[ToolDefinition]:
            found, cursor = list[ToolDefinition](), None
            for _ in range(MAX_LISTING_PAGES):
                page = await client.list_tools(cursor=cursor, cache_mode="refresh")
                found += [ToolDefinition(it.name, it.description or "", it.input_schema) for it in page.tools]
                if not (cursor := page.next_cursor):
                    break
            return found

        try:
            return self._send(request, Cancellation(CONNECT_SECONDS))
        except DeadlineExceeded:
            raise Unreachable(f"The server did not list its tools within {CONNECT_SECONDS} seconds.") from None
        except (NoAnswer, mcp.MCPError) as error:
            raise Unreachable(f"The server did not list its tools. {error}") from None

    def call(self, name: str, invocation: Invocation, cancellation: Cancellation) -> Output:
        """See `Tool.run`. Whom the call is for goes in the request's `_meta`."""
        call, user, session_id, turn, backend_metadata = invocation
        meta: Any = {
            "chatsvc/user": user,
            "chatsvc/session_id": session_id,
            "chatsvc/turn": turn,
            "chatsvc/id": call.id,
            **({"chatsvc/backend_metadata": backend_metadata} if backend_metadata else {}),
            **tracing.outgoing_headers(),
        }
        try:
            return _output(self._send(lambda client: client.call_tool(name, call.arguments, meta=meta), cancellation))
        except mcp.MCPError as error:
            if error.code in (INVALID_PARAMS, METHOD_NOT_FOUND):
                return Output(error.message, is_error=True)
            # The SDK reports a gateway's timeout, or an answer that it cannot read, as it does a server's error.
            raise NoAnswer("The tool's server failed during the call.") from None

    def close(self) -> None:
        """Disconnect, which also ends a server that was started as a command."""
        if connection := self._connection:
            closing = asyncio.run_coroutine_threadsafe(connection.close(), _event_loop())
            concurrent.futures.wait([closing], CLOSE_SECONDS)

    def _send(self, request: Callable[[mcp.Client], Awaitable[T]], cancellation: Cancellation) -> T:
        cancellation.check()
        answer = asyncio.run_coroutine_threadsafe(self._exchange(request), _event_loop())
        try:
            with cancellation.interrupting(answer.cancel):
                cancellation.check()
                return answer.result()
        except concurrent.futures.CancelledError:
            cancellation.check()
            raise NoAnswer("The connection to the tool's server was closed.") from None
        finally:
            answer.cancel()

    async def _exchange(self, request: Callable[[mcp.Client], Awaitable[T]]) -> T:
        # A server that has restarted refuses a request of its old session unread, so that one can be sent again.
        for _ in range(2):
            if not self._connection or self._connection.is_broken:
                self._connection = _Connection(self._settings)
            with suppress(mcp.SessionNotFoundError):
                return await self._connection.send(request)
        raise Unreachable("The tool's server keeps losing its session.")


class _Connection:
    """One task holds the SDK's client open, because it must be left by the task that entered it."""

    def __init__(self, settings: McpSettings) -> None:
        self.is_broken = False
        self._client = asyncio.Future[mcp.Client]()
        self._requests = 0
        self._closing = asyncio.Event()
        self._task = asyncio.create_task(self._hold(settings))

    async def send(self, request: Callable[[mcp.Client], Awaitable[T]]) -> T:
        client = await asyncio.shield(self._client)
        self._requests += 1
        try:
            return await request(client)
        except mcp.SessionNotFoundError:
            self.is_broken = True
            raise
        except Exception as error:
            if isinstance(error, mcp.MCPError) and error.code != CONNECTION_CLOSED:
                raise
            self.is_broken = True
            raise NoAnswer(f"The connection to the tool's server failed ({_kind(error)}).") from None
        finally:
            self._requests -= 1
            if self.is_broken and not self._requests:  # other users' calls may still get their answers
                self._closing.set()

    async def close(self) -> None:
        self._closing.set()
        await self._task

    async def _hold(self, settings: McpSettings) -> None:
        try:
            async with AsyncExitStack() as stack, asyncio.timeout(CONNECT_SECONDS) as connecting:
                # To validate a result, the SDK may send another request after the call. An error of that one would
                # look like the call's own, and a call that has run would be taken for one that was refused.
                unopened = mcp.Client(await _transport(settings, stack), validate_tool_results=False)
                client = await stack.enter_async_context(unopened)
                connecting.reschedule(None)
                self._client.set_result(client)
                await self._closing.wait()
        except Exception as error:
            if not self._client.done():
                self._client.set_exception(Unreachable(f"The tool's server could not be reached ({_kind(error)})."))
        finally:
            self.is_broken = True


async def _transport(settings: McpSettings, stack: AsyncExitStack) -> Any:
    if not settings.url:
        program, *arguments = settings.command
        return mcp.StdioServerParameters(command=program, args=arguments, env=revealed(settings.env))
    timeout = httpx2.Timeout(None, connect=CONNECT_SECONDS)
    http = await stack.enter_async_context(httpx2.AsyncClient(headers=revealed(settings.headers), timeout=timeout))
    return streamable_http_client(settings.url, http_client=http, keep_open_on_network_error=True)


def _output(result: CallToolResult) -> Output:
    if isinstance(structured := result.structured_content, dict) and isinstance(structured.get("context"), list):
        return Output(structured, bool(result.is_error))  # it may have documents, which text could not mark as such
    texts = []
    for block in result.content:
        source = block.resource if isinstance(block, EmbeddedResource) else block
        texts.append(
            source.text
            if isinstance(source, TextContent | TextResourceContents)
            else f"[Content of the type '{block.type}' was left out.]"
        )
    return Output("\n".join(texts) if texts else result.structured_content or "", bool(result.is_error))


def _kind(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return type(error).__name__
