"""Checks that the pinned dependencies have wheels on every platform and Python that the README names."""

import os
import subprocess
import sys
from itertools import product

from uv import find_uv_bin

PYTHONS = ("3.11", "3.12", "3.13", "3.14")
PLATFORMS = ("x86_64-manylinux_2_28", "aarch64-manylinux_2_28", "x86_64-apple-darwin", "aarch64-apple-darwin")


def main():
    command = [find_uv_bin(), "pip", "compile", "pyproject.toml", "--all-extras", "-c", "constraints.txt", "-q"]
    environment, failures = os.environ | {"MACOSX_DEPLOYMENT_TARGET": "15.0"}, []
    for python, platform in product(PYTHONS, PLATFORMS):
        target = ["--only-binary", ":all:", "--python-version", python, "--python-platform", platform]
        run = subprocess.run([*command, *target], capture_output=True, text=True, env=environment)
        failures += [f"Python {python} on {platform}: {run.stderr}"] * bool(run.returncode)
    sys.exit("\n".join(failures) or 0)


if __name__ == "__main__":
    main()
