"""The configs and suites that come with the package, by name."""

from __future__ import annotations

import os
from pathlib import Path

from dispatcher.core.resources import CONFIG_DIR
from dispatcher.core.spelling import match, nearest
from dispatcher.errors import InputError

SUITE_DIR = CONFIG_DIR / "suites"


def find_shipped(name: str | os.PathLike[str], folder: Path = CONFIG_DIR) -> Path:
    """The file `name` if there is one, or else the shipped file of that name."""
    path = Path(name)
    if os.path.lexists(path) and not path.is_dir():
        return path
    shipped = {file.stem: file for file in sorted(folder.glob("*.toml"))}
    if len(path.parts) > 1:
        return path
    chosen = match(path.name.removesuffix(".toml"), shipped)
    if chosen is None:
        raise InputError(
            f"{os.fspath(name)!r} is neither a file nor a shipped name{nearest(path.stem, shipped)}"
        )
    return shipped[chosen]
