"""No Docker engine is needed: Compose reads the file, and the image's command runs here with its settings."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.node import COMMAND, Node, environment
from tests.support.servers import Missing, PostgreSQL

ROOT = Path(__file__).parents[2]


def compose_command():
    """Compose 2 or later, alone or as a plugin. A Docker client may lack the plugin, and Compose 1 prints no JSON."""
    for command in (["docker-compose"], ["docker", "compose"]):
        if shutil.which(command[0]):
            version = subprocess.run([*command, "version", "--short"], capture_output=True, text=True)
            if version.returncode == 0 and not version.stdout.lstrip("v").startswith("1."):
                return command
    raise Missing("Docker Compose 2 or later is not installed")


@pytest.fixture
def services(model):
    compose = compose_command()
    env = environment({}) | {"MODEL_URL": model.url, "MODEL_TOKENIZER": "estimate"}
    printed = subprocess.run(
        [*compose, "config", "--format", "json"], cwd=ROOT, env=env, capture_output=True, check=True
    )
    return json.loads(printed.stdout)["services"]


def test_only_the_service_is_published_on_loopback_and_everything_has_a_health_check(services):
    assert [(name, port["host_ip"]) for name, it in services.items() for port in it.get("ports", [])] == [
        ("chatsvc", "127.0.0.1")
    ]
    assert all(service["healthcheck"]["test"] for service in services.values())
    assert not [
        name
        for it in services.values()
        for name, value in it.get("environment", {}).items()
        if value and re.search("SECRET|PASSWORD|KEY", name)
    ]
    assert re.search(r"^USER [1-9]", (ROOT / "Dockerfile").read_text(), re.MULTILINE)


def test_the_images_command_chats_with_composes_settings(services, shared_redis):
    program_name, *arguments = json.loads(re.search(r"^CMD (.*)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)[1])
    variables = services["chatsvc"]["environment"]
    with PostgreSQL(unix_socket_directories=".") as postgresql:
        postgresql.query("CREATE DATABASE chatsvc")
        # Only the addresses differ from a container's.
        here = {
            "CHATSVC_DATABASE_URL": variables["CHATSVC_DATABASE_URL"].replace(
                "/run/postgresql", f"{postgresql.folder}/data&port={postgresql.port}"
            ),
            "CHATSVC_REDIS_URL": shared_redis.url,
        }
        with Node({"secret": None}, [*COMMAND, *arguments], **variables | here) as node:
            printed = subprocess.run(
                [*COMMAND, "token", "me"], env=environment(node.settings), capture_output=True, text=True
            )
            node.api.token = printed.stdout.strip()
            assert (program_name, node.api.session().say("hi")["reply"]) == ("chatsvc", "re: hi")
            check = [part.replace(":8000", f":{node.port}") for part in services["chatsvc"]["healthcheck"]["test"][2:]]
            assert subprocess.run([COMMAND[0], *check]).returncode == 0
        assert postgresql.query("SELECT reply FROM turns", postgresql.url("chatsvc")) == [("re: hi",)]
