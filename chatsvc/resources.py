"""Finds the folders that ship with the package."""

from pathlib import Path


def shipped(folder: str) -> Path:
    """A wheel has `config/` and `migrations/` inside the package; a checkout has them beside it."""
    package = Path(__file__).parent
    return package / folder if (package / folder).is_dir() else package.parent / folder
