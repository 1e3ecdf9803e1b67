import json
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any, BinaryIO

import click

from chatsvc.cli.common import given, settings_in_force
from chatsvc.domain import Message
from chatsvc.errors import InvalidRequest
from chatsvc.jsonl import numbered_lines, parse_line
from chatsvc.models.catalog import load_dialect
from chatsvc.models.dialect import Dialect, find_template
from chatsvc.prompts.extraction import ReplyRules, extract_from_transcript
from chatsvc.prompts.markers import defuse
from chatsvc.prompts.roles import read_messages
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
        messages = read_messages(_items(text.encode()))
    except ValueError as error:
        raise InvalidRequest(f"Cannot read the input: {error}.") from None
    dialect = load_dialect("default", settings)
    assert dialect.template
    day = datetime.now(settings.timezone).date()
    prompt = dialect.template.render(_as_sent(messages, dialect), day)
    tokens = dialect.meter.prompt([], prompt, [], day)
    if as_json:
        facts = {"tokens": tokens, "tokenizer": dialect.tokenizer.name, "stop": dialect.rules.stop}
        click.echo(json.dumps({"text": prompt, **facts}, ensure_ascii=False))
    else:
        click.echo(prompt.encode(), nl=False)
        click.echo(f"\n{tokens} tokens ({dialect.tokenizer.name})", err=True)


def _settings(template: str | None, tokenizer: str | None) -> Settings:
    """Nothing is downloaded unless it was named."""
    model = settings_in_force().models["default"]
    template = template or model.template or FALLBACK_TEMPLATE
    tokenizer = tokenizer or model.tokenizer or (template if template.startswith("hf:") else "estimate")
    return settings_in_force({"models": {"default": given(template=template, tokenizer=tokenizer)}})


def _items(content: bytes) -> list[Any]:
    lines = list(numbered_lines(content.splitlines()))
    # A line that is a whole object, and is not the only one, cannot begin a single document.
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


def _as_sent(messages: Sequence[Message], dialect: Dialect) -> list[Message]:
    """One system message, first, and no marker in what users and the model wrote."""
    system = "\n\n".join(message.content for message in messages if message.role == "system")
    said = [replace(it, content=defuse(it.content, dialect.markers)) for it in messages if it.role != "system"]
    sent = [Message("system", system), *said] if system else said
    return fold_system(sent) if dialect.fold_system else sent
