"""Checks that the pinned dependencies have wheels on every platform and Python that the README names."""

import os
import subprocess
import sys

from uv import find_uv_bin

PROCESSORS = ("x86_64", "aarch64")
# gevent has no wheel for Python 3.11 on macOS.
PYTHONS = {"manylinux_2_28": ("3.11", "3.12", "3.13", "3.14"), "apple-darwin": ("3.12", "3.13", "3.14")}
TARGETS = [(python, f"{it}-{system}") for it in PROCESSORS for system in PYTHONS for python in PYTHONS[system]]


def main():
    command = [find_uv_bin(), "pip", "compile", "pyproject.toml", "--all-extras", "-c", "constraints.txt", "-q"]
    environment, failures = os.environ | {"MACOSX_DEPLOYMENT_TARGET": "15.0"}, []
    for python, platform in TARGETS:
        target = ["--only-binary", ":all:", "--python-version", python, "--python-platform", platform]
        run = subprocess.run([*command, *target], capture_output=True, text=True, env=environment)
        failures += [f"Python {python} on {platform}: {run.stderr}"] * bool(run.returncode)
    sys.exit("\n".join(failures) or 0)


if __name__ == "__main__":
    main()
