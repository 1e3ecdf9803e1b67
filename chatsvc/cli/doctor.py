import sys

import click

from chatsvc.cli.common import model_options, model_overrides, printable, settings_in_force
from chatsvc.doctor.examination import examine

_COLOURS = {"ok": "green", "skip": "yellow", "FAIL": "red"}


@click.command()
@model_options
def doctor(model_url: str | None, model: str | None) -> None:
    """Check the stores, and that each model is wired right. Exits with 1 if anything fails."""
    failures = 0
    for subject, finding in examine(settings_in_force(model_overrides(model_url, model))):
        verdict = click.style(finding.verdict.ljust(4), fg=_COLOURS[finding.verdict])
        click.echo(f"{verdict}  {subject}: {printable(finding.text)}")
        failures += finding.verdict == "FAIL"
    sys.exit(bool(failures))
