"""A connection to an MCP server, through the official SDK.

The SDK needs asyncio. Under gevent, all threads are greenlets in one real thread, which can run only one event loop. So
every connection of the process shares one loop, and callers hand their requests to it.
"""

import asyncio
import concurrent.futures
import json
import os
import threading
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from functools import cache
from typing import Any, NamedTuple, TypeVar

import httpx2
import mcp
from mcp.client.streamable_http import streamable_http_client
from mcp.types import (
    CONNECTION_CLOSED,
    INVALID_PARAMS,
    METHOD_NOT_FOUND,
    CallToolResult,
    ContentBlock,
    EmbeddedResource,
    ResourceLink,
    TextContent,
    TextResourceContents,
)

from chatsvc import tracing
from chatsvc.concurrency import Cancellation, DeadlineExceeded
from chatsvc.domain.parts import as_text
from chatsvc.domain.tools import Invocation, Output, ToolDefinition
from chatsvc.settings.section import revealed
from chatsvc.settings.tools import McpSettings
from chatsvc.tools.tool import NoAnswer, Unreachable

T = TypeVar("T")
CONNECT_SECONDS = 20
CLOSE_SECONDS = 5
MAX_LISTING_PAGES = 200
# With these statuses, a server has turned a request away unread.
_REFUSALS = {401: "does not accept our credentials", 403: "does not allow it", 429: "has had too many requests"}
_REFUSED = "chatsvc/refused"


class ListedTool(NamedTuple):
    """One of a server's tools, under its own name."""

    definition: ToolDefinition
    title: str | None


class Listing(NamedTuple):
    """A server's tools."""

    tools: list[ListedTool]
    is_whole: bool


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

    def list_tools(self) -> Listing:
        """Raises Unreachable."""

        async def request(client: mcp.Client) -> Listing:
            found, cursor = list[ListedTool](), None
            for _ in range(MAX_LISTING_PAGES):
                page = await client.list_tools(cursor=cursor, cache_mode="refresh")
                for it in page.tools:
                    # OpenAI refuses a schema with no `properties`, which MCP recommends for a tool that takes nothing.
                    schema = {**it.input_schema, "properties": it.input_schema.get("properties") or {}}
                    found.append(ListedTool(ToolDefinition(it.name, it.description or "", schema), it.title))
                if not (cursor := page.next_cursor):
                    break
            return Listing(found, is_whole=not cursor)

        try:
            return self._send(request, Cancellation(CONNECT_SECONDS))
        except DeadlineExceeded:
            raise Unreachable(f"The server did not list its tools within {CONNECT_SECONDS} seconds.") from None
        except (NoAnswer, mcp.MCPError) as error:
            raise Unreachable(f"The server did not list its tools. {error}") from None

    def call(self, name: str, invocation: Invocation, cancellation: Cancellation) -> Output:
        """See `Tool.run`. Whom the call is for goes in the request's `_meta`."""
        call, user, session_id, turn, backend_metadata, claims = invocation
        meta: Any = {
            "chatsvc/user": user,
            "chatsvc/session_id": session_id,
            "chatsvc/turn": turn,
            "chatsvc/id": call.id,
            **({"chatsvc/backend_metadata": backend_metadata} if backend_metadata else {}),
            **({"chatsvc/claims": claims} if claims else {}),
            **tracing.outgoing_headers(),
        }
        try:
            return _output(self._send(lambda client: client.call_tool(name, call.arguments, meta=meta), cancellation))
        except mcp.MCPError as error:
            if refusal := _refusal(error):
                raise Unreachable(refusal) from None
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
                unopened = mcp.Client(
                    await _transport(settings, stack), validate_tool_results=False, middleware=[_with_object_schemas]
                )
                client = await stack.enter_async_context(unopened)
                connecting.reschedule(None)
                self._client.set_result(client)
                await self._closing.wait()
        except Exception as error:
            if not self._client.done():
                cause = _refusal(error) or f"The tool's server could not be reached ({_kind(error)})."
                self._client.set_exception(Unreachable(cause))
        finally:
            self.is_broken = True


async def _transport(settings: McpSettings, stack: AsyncExitStack) -> Any:
    if not settings.url:
        program, *arguments = settings.command
        return mcp.StdioServerParameters(command=program, args=arguments, env=revealed(settings.env))
    timeout = httpx2.Timeout(None, connect=CONNECT_SECONDS)
    client = httpx2.AsyncClient(
        headers=revealed(settings.headers), timeout=timeout, event_hooks={"response": [_mark_refusal]}
    )
    http = await stack.enter_async_context(client)
    return streamable_http_client(settings.url, http_client=http, keep_open_on_network_error=True)


async def _mark_refusal(response: httpx2.Response) -> None:
    """The SDK reports every bad status alike, unless the body is a JSON-RPC error. So a refusal is given one."""
    if cause := _REFUSALS.get(status := response.status_code):
        await response.stream.aclose()  # type: ignore[union-attr]
        error = {"code": status, "message": f"The tool's server {cause} (status {status}).", "data": _REFUSED}
        response.headers = httpx2.Headers({"Content-Type": "application/json"})
        response.stream = httpx2.ByteStream(json.dumps({"jsonrpc": "2.0", "id": 0, "error": error}).encode())


def _refusal(error: BaseException) -> str | None:
    return cause.message if isinstance(cause := _first(error), mcp.MCPError) and cause.data == _REFUSED else None


async def _with_object_schemas(message: Any, send: Callable[[Any], Awaitable[dict[str, Any]]]) -> dict[str, Any]:
    """The SDK refuses a whole list if one tool's schema has no `type`, or has `required: true`."""
    result = await send(message)
    for tool in result.get("tools", ()) if message.method == "tools/list" else ():
        schema = tool["inputSchema"] = {"type": "object", **(tool.get("inputSchema") or {})}
        if not isinstance(schema.get("required", []), list):
            del schema["required"]
    return result


def _output(result: CallToolResult) -> Output:
    structured, is_error = result.structured_content, bool(result.is_error)
    if isinstance(structured, dict) and isinstance(structured.get("context"), list):
        return Output(structured, is_error)  # it may have documents, which text could not mark as such
    texts = [text for block in result.content if (text := _text_of(block))]
    if structured and texts and not _says_it_already(texts, structured):
        texts.append(as_text(structured))
    return Output("\n".join(texts) if texts else structured or "", is_error)


def _text_of(block: ContentBlock) -> str:
    source = block.resource if isinstance(block, EmbeddedResource) else block
    if isinstance(source, ResourceLink):
        return f"{source.title or source.name}: {source.uri}" + (
            f" ({source.description})" if source.description else ""
        )
    if isinstance(source, TextContent | TextResourceContents):
        return source.text
    return f"[Content of the type '{block.type}' was left out.]"


def _says_it_already(texts: list[str], structured: object) -> bool:
    """Servers repeat their data as JSON. The SDK wraps a value that is no object, and writes a list item by item."""
    said: list[object] = [*texts]
    for index, text in enumerate(texts):
        with suppress(ValueError):
            said[index] = json.loads(text)
    is_wrapped = isinstance(structured, dict) and structured.keys() == {"result"}
    forms = [structured, structured["result"]] if isinstance(structured, dict) and is_wrapped else [structured]
    return any(it in (said, texts, *said, *texts) for it in forms)


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def _kind(error: BaseException) -> str:
    return type(_first(error)).__name__
