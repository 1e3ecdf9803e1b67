"""Checks that the tools can be offered, and that a model can call one and use its result."""

from dataclasses import replace
from datetime import UTC, datetime
from typing import Literal

from chatsvc.doctor.conversation import MAX_REPLY_TOKENS, complete
from chatsvc.doctor.result import CheckResult
from chatsvc.domain.parts import Content, ModelState, TextPart, ToolCall, ToolResult, open_calls, with_result
from chatsvc.domain.tools import MAX_TOOLS, ToolDefinition
from chatsvc.models.backend import Finish
from chatsvc.models.catalog import Model
from chatsvc.models.remote import probes
from chatsvc.prompts.assembly import Assembler
from chatsvc.prompts.inputs import History, HistoryTurn, PromptInputs
from chatsvc.prompts.json_schema import JsonSchema
from chatsvc.tools.calls import with_new_calls
from chatsvc.tools.catalog import TOO_MANY_TOOLS
from chatsvc.tools.mcp_server import McpServer
from chatsvc.tools.tool import Tool

SYSTEM = "You are a shop's assistant. Look every order up with the tool, and then tell the user its status."
TOOL = ToolDefinition(
    "look_up_order",
    "Gives the status of an order.",
    {"type": "object", "properties": {"order": {"type": "string"}}, "required": ["order"]},
)
STATUS = "delayed"
_ADVICE = "Check that the model is trained for tools, and that the server's template and parser support them."


def mcp_server(server: McpServer) -> CheckResult:
    """Check that an MCP server lists its tools. None of them is called."""
    tools, problems = server.list_now()
    offer = f"It offers {len(tools)} tools: {', '.join(tool.definition.name for tool in tools[:MAX_TOOLS])}."
    problems += [TOO_MANY_TOOLS] if len(tools) > MAX_TOOLS else []
    return CheckResult("FAIL" if problems else "ok", " ".join([*problems, offer]))


def round_trip(model: Model) -> CheckResult:
    """Check, with a made-up tool, that the model calls it and then answers from its result."""
    prompt_format = model.chat_format.prompt_format(SYSTEM, datetime.now(UTC).date())
    prompt_format = replace(
        prompt_format, model=model.identity, tools=(TOOL,), takes_tools=True, cuts_only_for_room=True
    )
    reply_tokens = min(MAX_REPLY_TOKENS, model.context_tokens // 4)
    assembler = Assembler(prompt_format, model.chat_format.counter, model.context_tokens - reply_tokens)

    def ask(content: Content) -> tuple[str, Finish]:
        question = PromptInputs("What is the status of order A-17?", content=content)
        prompt = assembler.assemble(assembler.plan(question, History(1, _examples())))
        return complete(model, prompt, reply_tokens)[1:]

    text, finish = ask(())
    if not finish.calls:
        return CheckResult("FAIL", f"Asked about an order, it called no tool, and said {text[:120]!r}. {_ADVICE}")
    tools = {TOOL.name: Tool(TOOL, JsonSchema(TOOL.parameters))}
    content = with_new_calls((), finish.calls, ModelState(model.identity, 1, finish.fields), tools)
    if errors := [part.text for part in content if isinstance(part, ToolResult)]:
        return CheckResult("FAIL", f"Its call was faulty. {errors[0]} {_ADVICE}")
    for call in open_calls(content):
        content = with_result(content, call, "done", {"status": STATUS})
    if STATUS not in (text := ask(content)[0]).lower():
        return CheckResult("FAIL", f"Told by the tool that the order is {STATUS}, it said {text[:120]!r}. {_ADVICE}")
    return CheckResult("ok", "It called a tool, and answered from its result.")


def images(model: Model) -> CheckResult:
    """Check that the `images` setting agrees with the server."""
    if not model.settings.takes_images:
        return CheckResult("skip", "Images are refused for this model.")
    match probes.reads_images(model.settings):
        case True:
            return CheckResult("ok", "The server says that the model reads images.")
        case False:
            status: Literal["FAIL", "skip"] = "FAIL" if model.settings.images else "skip"
            return CheckResult(status, "The model cannot read images. Set images = false to refuse them at once.")
    return CheckResult("skip", "The server does not tell whether the model reads images.")


def _examples() -> list[HistoryTurn]:
    """Two earlier turns with calls. They test that the server takes such a history, and show a small model how."""
    turns = []
    for number, (order, status) in enumerate([("B-52", "shipped"), ("C-09", "delivered")], 1):
        call = ToolCall(f"example0{number}", TOOL.name, {"order": order}, "done", 1)
        reply = TextPart(f"Order {order} is {status}.", step=2)
        content = (*with_result((call,), call, "done", {"status": status}), reply)
        turns.append(HistoryTurn(number, f"What is the status of order {order}?", reply.text, content=content))
    return turns
