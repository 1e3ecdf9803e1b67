"""Finds the folders that ship with the package."""

from pathlib import Path


def packaged_folder(folder: str) -> Path:
    """The path of `config` or `migrations`. A wheel has them inside the package, and a checkout beside it."""
    package = Path(__file__).parent
    return package / folder if (package / folder).is_dir() else package.parent / folder
