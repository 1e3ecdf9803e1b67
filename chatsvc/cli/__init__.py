"""The `chatsvc` command."""

from pathlib import Path
from typing import Any

import click

from chatsvc.cli.archive import archive
from chatsvc.cli.chat import chat
from chatsvc.cli.compare import compare
from chatsvc.cli.doctor import doctor
from chatsvc.cli.keys import keys
from chatsvc.cli.knowledge import knowledge
from chatsvc.cli.migrate import migrate
from chatsvc.cli.render import render
from chatsvc.cli.replay import replay
from chatsvc.cli.serve import serve
from chatsvc.cli.token import token
from chatsvc.cli.webhooks import webhooks
from chatsvc.domain.errors import ChatError


class _Commands(click.Group):
    """Reports an expected error as one line, with no traceback."""

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except ChatError as error:
            raise click.ClickException(error.for_operator) from None
        except click.exceptions.NoArgsIsHelpError:
            raise
        except click.UsageError as error:
            raise click.UsageError(" ".join(error.format_message().split())) from None


@click.group(
    cls=_Commands,
    commands=[serve, chat, token, keys, migrate, render, doctor, compare, replay, archive, knowledge, webhooks],
)
@click.option("--config", type=click.Path(path_type=Path), help="A TOML settings file; or set CHATSVC_CONFIG.")
@click.version_option(package_name="chatsvc")
def cli(config: Path | None) -> None:
    """The conversation layer between a web frontend and any language model."""


def main() -> None:
    """Run the command line."""
    cli(prog_name="chatsvc")
