"""Runs the shop on Flask's development server, with a database that lasts until it stops."""

import shlex
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import click

from chatsvc.testing import ScriptedModel
from examples.shop import stand_in
from examples.shop.assistant import chat
from examples.shop.site import create_app


@click.command()
@click.option("--port", default=8000, show_default=True)
@click.option("--model-url", help="An OpenAI-compatible server whose model can call tools. Unset: a stand-in answers.")
@click.option("--model", help="The model's name on that server.")
def main(port: int, model_url: str | None, model: str | None) -> None:
    """Run the example shop."""
    with ExitStack() as stack:
        own = {"base_url": model_url, "name": model}
        default = own if model_url else stack.enter_context(ScriptedModel(stand_in.respond)).settings
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        chat.configure({"models": {"default": default}, "data_dir": folder})
        app, url = create_app(), f"http://127.0.0.1:{port}"
        stack.enter_context(closing(chat))
        chat.sync_knowledge("help", Path(__file__).with_name("articles"))
        click.echo(f"As the customer: {url}/")
        click.echo(f"As staff:        {url}/chat/admin#token={chat.token('staff', ['agent'])}")
        given = {f"MODELS__DEFAULT__{key.upper()}": it for key, it in default.items() if it} | {"DATA_DIR": folder}
        variables = " ".join(f"CHATSVC_{name}={shlex.quote(str(it))}" for name, it in given.items())
        replay = "-m chatsvc replay --app examples.shop.assistant:chat --against new.toml"
        click.echo(f"To replay:       {variables} {shlex.quote(sys.executable)} {replay}")
        app.run(port=port)


if __name__ == "__main__":
    main()
