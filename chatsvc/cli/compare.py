"""`chatsvc compare`."""

import shutil
import unicodedata
from contextlib import closing
from datetime import datetime
from itertools import zip_longest

import click

from chatsvc.cli.common import load_command_settings, model_options, model_overrides, printable, require_profile
from chatsvc.concurrency import Cancellation
from chatsvc.domain.errors import InvalidRequest, ModelError
from chatsvc.domain.parts import OutputKind
from chatsvc.domain.requests import TurnOverrides
from chatsvc.domain.text import repair_text
from chatsvc.models.catalog import load_models
from chatsvc.profiles import Profile
from chatsvc.prompts.assembly import Assembler, Prompt
from chatsvc.prompts.inputs import History, PromptInputs
from chatsvc.turns.generation import ReplyGenerator

DEFAULT_TEMPERATURES = (0.2, 0.6, 1.0)
NARROWEST_COLUMN = 16
GUTTER = " │ "


@click.command()
@click.argument("message")
@click.option("--profile", "name", default="default", show_default=True, help="The profile to run.")
@click.option(
    "--temperature",
    "-t",
    "temperatures",
    multiple=True,
    type=click.FloatRange(0, 2),
    default=DEFAULT_TEMPERATURES,
    show_default=True,
    help="May be repeated.",
)
@model_options
def compare(message: str, name: str, temperatures: tuple[float, ...], model_url: str | None, model: str | None) -> None:
    """Answer MESSAGE at several temperatures, side by side. Nothing is stored, and no tool is offered."""
    settings = load_command_settings(model_overrides(model_url, model))
    require_profile(settings, name)
    if not message.strip():
        raise InvalidRequest("The message is empty.")
    profile = Profile(name, settings.profiles[name], load_models(settings, [name]))
    with closing(profile.model.backend):
        assembler = profile.assembler({}, datetime.now(settings.timezone).date())
        prompt = assembler.assemble(assembler.plan(PromptInputs(repair_text(message), opening=True), History()))
        replies = [_reply(profile, assembler, prompt, temperature) for temperature in temperatures]
    width = max(NARROWEST_COLUMN, (shutil.get_terminal_size().columns + len(GUTTER)) // len(replies) - len(GUTTER))
    columns = [
        [f"temperature {temperature:g}", "─" * width, *_wrapped(reply, width)]
        for temperature, reply in zip(temperatures, replies, strict=True)
    ]
    for cells in zip_longest(*columns, fillvalue=""):
        click.echo(GUTTER.join(cell + " " * (width - _width(cell)) for cell in cells).rstrip())


def _reply(profile: Profile, assembler: Assembler, prompt: Prompt, temperature: float) -> str:
    pieces: list[str] = []
    overrides, cancellation = (
        TurnOverrides(temperature=temperature),
        Cancellation(profile.model.settings.timeout_seconds),
    )
    generator = ReplyGenerator(profile, assembler, overrides, profile.schema, cancellation)

    def collect(kind: OutputKind, text: str) -> None:
        if kind != "reasoning":
            pieces.append(text)

    try:
        reason = generator.generate(prompt, collect, profile.model.max_reply_chars).reason
    except ModelError as error:
        if not generator.usages:
            raise
        return f"[{error.message}]"  # a reply that misses its schema is a result of that temperature
    return printable("".join(pieces)).expandtabs(4) + (" [cut off]" if reason == "length" else "")


def _width(text: str) -> int:
    return sum(0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)


def _wrapped(text: str, width: int) -> list[str]:
    """Wrap text by the columns that a terminal gives each character. `textwrap` takes Chinese ones for narrow."""
    lines = []
    for rest in text.splitlines():
        while _width(rest) > width:
            end = next(size for size in range(width, 0, -1) if _width(rest[:size]) <= width)
            space = rest.rfind(" ", end // 2, end + 1)
            end = space if space > 0 else end
            lines.append(rest[:end])
            rest = rest[end:].lstrip(" ")
        lines.append(rest)
    return lines
