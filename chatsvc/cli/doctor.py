"""`chatsvc doctor`."""

import sys

import click

from chatsvc.cli.common import load_command_settings, model_options, model_overrides, printable
from chatsvc.doctor.checks import run_checks

_COLOURS = {"ok": "green", "skip": "yellow", "FAIL": "red"}


@click.command()
@model_options
def doctor(model_url: str | None, model: str | None) -> None:
    """Check the stores, and that each model is wired right. Exits with 1 if anything fails."""
    failures = 0
    for subject, result in run_checks(load_command_settings(model_overrides(model_url, model))):
        status = click.style(result.status.ljust(4), fg=_COLOURS[result.status])
        click.echo(f"{status}  {subject}: {printable(result.text)}")
        failures += result.status == "FAIL"
    sys.exit(bool(failures))
