"""All the configured tools, and the set of them that one turn gets."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from chatsvc.concurrency import cooperatively
from chatsvc.domain.errors import InvalidRequest, SetupError
from chatsvc.domain.tools import MAX_TOOLS, ToolDefinition
from chatsvc.logs import log
from chatsvc.prompts.json_schema import JsonSchema, count_subschemas
from chatsvc.settings import ProfileSettings, Settings
from chatsvc.settings.tools import ToolSettings
from chatsvc.tools.http import HttpEndpoint
from chatsvc.tools.mcp_server import McpServer, model_name
from chatsvc.tools.tool import Tool

MAX_CALLERS_SUBSCHEMAS = 3000
TOO_MANY_TOOLS = f"A model takes {MAX_TOOLS} tools. Choose those of each MCP server with its setting `tools`."

Toolset = dict[str, Tool]  # by the names that the model knows them by


class ToolCatalog:
    """Raises SetupError if a tool's settings cannot work. No server is contacted before its tools are needed."""

    def __init__(self, settings: Settings, in_process: Sequence[Tool] = (), defaults: Sequence[Tool] = ()) -> None:
        """Each of `defaults` gives way to another tool of its name."""
        self._named = {name: _http_tool(name, tool, settings) for name, tool in settings.tools.items()}
        self._settings = settings
        self.servers = {key: McpServer(key, server) for key, server in settings.mcp.items()}
        for tool in in_process:
            if (name := tool.definition.name) in self._named or name in self.servers:
                raise SetupError(f"There are two tools called '{name}'.")
            self._named[name] = tool
        taken = {*self._named, *self.servers}
        self._named |= {tool.definition.name: tool for tool in defaults if tool.definition.name not in taken}

    def require_usable(self, name: str, profile: ProfileSettings) -> None:
        """Raise SetupError if one of a profile's keys names no tool, or if it would store a claim that is forwarded."""
        known = {key: it.forward_claims for key, it in self._named.items()}
        known |= {key: it.settings.forward_claims for key, it in self.servers.items()}
        if unknown := [key for key in profile.tools if key not in known]:
            raise SetupError(f"profiles.{name} names the tool '{unknown[0]}'; there are: {', '.join(known)}.")
        forwarded = {claim: key for key in profile.tools for claim in known[key]}
        if both := [it for it in forwarded if any(f"{it}.".startswith(f"{shown}.") for shown in profile.claims)]:
            raise SetupError(
                f"profiles.{name}.claims would store '{both[0]}' and show it to the model, and the tool "
                f"'{forwarded[both[0]]}' has it in forward_claims. Take it out of one of the two."
            )

    def toolset(self, keys: Sequence[str], of_caller: Sequence[ToolDefinition] = ()) -> Toolset:
        """The tools under a profile's keys, and those that the caller runs. Raises InvalidRequest for the latter."""
        tools = {key: self._named[key] for key in keys if key in self._named}
        tools |= dict(self._mcp_tools(keys))
        if len(tools) > MAX_TOOLS:
            log.warning("tools_left_out", offered=MAX_TOOLS, listed=len(tools), advice=TOO_MANY_TOOLS)
            tools = dict(islice(tools.items(), MAX_TOOLS))
        if (count := sum(count_subschemas(it.parameters) for it in cooperatively(of_caller))) > MAX_CALLERS_SUBSCHEMAS:
            raise InvalidRequest(
                f"tools: they have {count} objects and booleans; the limit is {MAX_CALLERS_SUBSCHEMAS}."
            )
        for index, definition in enumerate(cooperatively(of_caller)):
            if definition.name in tools:
                raise InvalidRequest(f"tools.{index}.name: this turn has a tool called '{definition.name}' already.")
            try:
                tools[definition.name] = Tool(definition, JsonSchema.of_request(definition.parameters))
            except ValueError as error:
                raise InvalidRequest(f"tools.{index}.parameters: it {error}.") from None
        return tools

    def idempotence(self, profile: str) -> dict[str, bool]:
        """Whether each of a profile's tools is idempotent, by its name."""
        own = self._settings.profiles.get(self._settings.profile_name(profile))
        keys = own.tools if own else ()
        return {name: tool.idempotent for name, tool in self.toolset(keys).items()}

    def close(self) -> None:
        """Disconnect from the MCP servers."""
        for server in self.servers.values():
            server.close()

    def _mcp_tools(self, keys: Sequence[str]) -> Iterator[tuple[str, Tool]]:
        """A name must mean the same tool when a call is approved as when it was made, even if a server is down then.

        So where a profile has several servers, all of their tools' names begin with their server's key.
        """
        servers = [self.servers[key] for key in dict.fromkeys(keys) if key in self.servers]
        taken = set(keys) & self._named.keys()
        for server in servers:  # so that their first listings run side by side
            server.refresh_if_due()
        for server in servers:
            for tool in server.tools():
                name = tool.definition.name
                if len(servers) > 1 or name in taken:
                    name = model_name(f"{server.key}_{name}")
                if name in taken:
                    log.warning("mcp_tool_left_out", server=server.key, tool=name, cause="Its name is taken.")
                    continue
                taken.add(name)
                yield name, replace(tool, definition=replace(tool.definition, name=name))


def _http_tool(name: str, tool: ToolSettings, settings: Settings) -> Tool:
    try:
        schema = JsonSchema(tool.parameters)
    except ValueError as error:
        raise SetupError(f"tools.{name}.parameters {error}") from None
    return Tool(
        ToolDefinition(name, tool.description, tool.parameters),
        schema,
        HttpEndpoint(tool, settings).run,
        approver=tool.approval,
        idempotent=tool.idempotent,
        timeout_seconds=tool.timeout_seconds,
        title=tool.title,
        is_private=tool.private,
        forward_claims=tool.forward_claims,
    )
