"""An MCP server that the official SDK runs: over HTTP if it is given a port, and over stdio otherwise."""

import asyncio
import os
import sys
from pathlib import Path

from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server, arrived = MCPServer("shop", log_level="ERROR"), []


@server.tool(name="orders.whose")
def whose(context: Context) -> str:
    """Says who is asking, and with which key."""
    key = (context.headers or {}).get("x-key") or os.environ.get("SHOP_KEY")
    return f"{context.request_context.meta['chatsvc/user']} {key}"


@server.tool()
async def meet(name: str, party: int) -> str:
    """Answers only once this many calls are in progress together."""
    arrived.append(name)
    while len(arrived) < party:
        await asyncio.sleep(0.01)
    return f"met {name}"


@server.tool()
def refund(order: str) -> str:
    """Refunds an order."""
    raise ToolError(f"{order} cannot be refunded")


@server.tool()
def crash(record: str) -> str:
    """Takes effect, and dies before it answers."""
    with Path(record).open("a") as file:
        file.write("ran\n")
    os._exit(1)


if __name__ == "__main__":
    server.run("streamable-http", port=int(sys.argv[1])) if sys.argv[1:] else server.run()
