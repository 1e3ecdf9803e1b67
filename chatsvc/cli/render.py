"""`chatsvc render`."""

import json
from collections.abc import Sequence
from datetime import datetime
from typing import Any, BinaryIO

import click

from chatsvc.archive.jsonl import numbered_lines, parse_line
from chatsvc.cli.common import load_command_settings, without_none
from chatsvc.domain.errors import InvalidRequest
from chatsvc.domain.messages import Message
from chatsvc.domain.sent_messages import SentMessage, read_messages
from chatsvc.models.catalog import load_chat_format
from chatsvc.models.chat_format import ChatFormat, find_template
from chatsvc.prompts.extraction import ReplyRules, extract_from_transcript
from chatsvc.prompts.markers import escape_markers
from chatsvc.prompts.templates import fold_system
from chatsvc.settings import Settings

FALLBACK_TEMPLATE = "tagged"


@click.command()
@click.argument("file", type=click.File("rb"), default="-")
@click.option("--template", help=f"A template, or hf:REPO_OR_FOLDER.  [default: the model's, or {FALLBACK_TEMPLATE}]")
@click.option("--tokenizer", help="As in the settings.  [default: the model's, an hf: template's, or estimate]")
@click.option("--extract", is_flag=True, help="Read a transcript instead, and print its last reply.")
@click.option("--json", "as_json", is_flag=True, help="Print one object with the text, tokens and stop strings.")
def render(file: BinaryIO, template: str | None, tokenizer: str | None, extract: bool, as_json: bool) -> None:
    """Print the prompt for the messages in FILE, and its token count on standard error.

    FILE is a JSON list of messages, an object with "messages", or JSONL with a message on each line. No service,
    store or model is used.
    """
    settings = _settings(template, tokenizer)
    try:
        text = file.read().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidRequest("The input is not UTF-8; save it as UTF-8.") from None
    if not text.strip():
        raise InvalidRequest("The input is empty.")
    if extract:
        rules = ReplyRules.of(find_template(settings.models["default"].template or "", settings.templates))
        click.echo(extract_from_transcript(text.replace("\r\n", "\n"), rules))
        return
    try:
        messages = list(map(_text_message, read_messages(_items(text.encode()))))
    except ValueError as error:
        raise InvalidRequest(f"Cannot read the input: {error}.") from None
    chat_format = load_chat_format("default", settings)
    assert chat_format.template
    day = datetime.now(settings.timezone).date()
    prompt = chat_format.template.render(_as_sent(messages, chat_format), day)
    tokens = chat_format.counter.count_prompt([], prompt, day)
    if as_json:
        facts = {"tokens": tokens, "tokenizer": chat_format.tokenizer.name, "stop": chat_format.reply_rules.stop}
        click.echo(json.dumps({"text": prompt, **facts}, ensure_ascii=False))
    else:
        click.echo(prompt.encode(), nl=False)
        click.echo(f"\n{tokens} tokens ({chat_format.tokenizer.name})", err=True)


def _settings(template: str | None, tokenizer: str | None) -> Settings:
    """The settings to render with. The defaults need no download."""
    model = load_command_settings().models["default"]
    template = template or model.template or FALLBACK_TEMPLATE
    tokenizer = tokenizer or model.tokenizer or (template if template.startswith("hf:") else "estimate")
    return load_command_settings({"models": {"default": without_none(template=template, tokenizer=tokenizer)}})


def _items(content: bytes) -> list[Any]:
    lines = list(numbered_lines(content.splitlines()))
    # If the first of several lines is a whole object, the input is JSONL and not one document.
    if len(lines) != 1 and all(line.startswith(b"{") and line.endswith(b"}") for _, line in lines[:1]):
        items = []
        for number, line in lines:
            try:
                items.append(parse_line(line))
            except ValueError as error:
                raise ValueError(f"line {number}: {error}") from None
        return items
    document = parse_line(content)
    if isinstance(document, dict):
        document = document.get("messages", document.get("conversations", [document]))
    if not isinstance(document, list):
        raise ValueError("it should hold a list of messages")
    return document


def _text_message(sent: SentMessage) -> Message:
    if sent.files or sent.calls or sent.role == "tool":
        raise ValueError("only text is supported, not files or tool calls")
    return Message(sent.role, sent.text or sent.refusal)


def _as_sent(messages: Sequence[Message], chat_format: ChatFormat) -> list[Message]:
    """The messages as the service would send them: one system message first, and all other text escaped."""
    system = "\n\n".join(message.content for message in messages if message.role == "system")
    said = [
        it._replace(content=escape_markers(it.content, chat_format.markers)) for it in messages if it.role != "system"
    ]
    sent = [Message("system", system), *said] if system else said
    return fold_system(sent) if chat_format.fold_system else sent
