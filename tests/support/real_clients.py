"""Real clients on their default settings, which retry by themselves and send no idempotency key.

Each is a context manager. It gives a function that takes a chat's messages and returns the reply's text.
"""

import json
import subprocess
from contextlib import contextmanager
from functools import partial

import openai

from tests.support.npm import NODE_MODULES, package_file
from tests.support.servers import program


class GaveUpError(Exception):
    """The client has used up its retries."""


@contextmanager
def openai_sdk(url, token):
    def ask(messages):
        try:
            return client.chat.completions.create(model="default", messages=messages).choices[0].message.content
        except openai.APIError as error:
            raise GaveUpError(error) from None

    with openai.OpenAI(base_url=f"{url}/v1", api_key=token) as client:
        yield ask


@contextmanager
def python_langchain(url, token):
    from langchain_openai import ChatOpenAI  # it takes seconds to import

    with openai.DefaultHttpxClient() as http:
        model = ChatOpenAI(model="default", base_url=f"{url}/v1", api_key=token, http_client=http)
        yield lambda messages: model.invoke(messages).content


@contextmanager
def _in_javascript(library, url, token):
    def ask(messages):
        print(json.dumps(messages), file=process.stdin, flush=True)
        if "error" in (answer := json.loads(process.stdout.readline())):
            raise GaveUpError(answer["error"])
        return answer["reply"]

    package_file("@langchain/openai")
    command = [program("node"), NODE_MODULES.parent / "openai/retrying_client.js", library, url, token]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield ask
        finally:
            process.kill()


CLIENTS = {
    "openai": openai_sdk,
    "langchain": python_langchain,
    "langchain.js": partial(_in_javascript, "langchain"),
    "ai, chat": partial(_in_javascript, "ai-chat"),
    "ai, responses": partial(_in_javascript, "ai-responses"),
}
