"""Runs scripts that use the npm packages of tests/web/package.json."""

import subprocess
from pathlib import Path

from tests.support.servers import Missing, program

NODE_MODULES = Path(__file__).parents[1] / "web" / "node_modules"


def package_file(name):
    if not (path := NODE_MODULES / name).exists():
        raise Missing("the npm packages are not installed; `make test` installs them where there is npm")
    return path


def run_script(script, *arguments, cwd=None):
    """Returns what it printed."""
    runtime = program("node")
    package_file(".")
    run = subprocess.run([runtime, script, *map(str, arguments)], capture_output=True, text=True, timeout=120, cwd=cwd)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout
