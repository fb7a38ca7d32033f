"""The configs and suites that come with the package, by name."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from dispatcher.errors import InputError
from dispatcher.support.resources import CONFIG_DIR
from dispatcher.support.spelling import match, nearest

SUITE_DIR = CONFIG_DIR / "suites"


def find_shipped(name: str | os.PathLike[str], folders: Sequence[Path] = (CONFIG_DIR,)) -> Path:
    """The file `name` if there is one, or else the shipped file of that name."""
    path = Path(name)
    if (os.path.lexists(path) and not path.is_dir()) or len(path.parts) > 1:
        return path
    shipped = {file.stem: file for folder in folders for file in sorted(folder.glob("*.toml"))}
    chosen = match(path.name, shipped)
    if chosen is not None:
        return shipped[chosen]
    beside = [file for suffix in (".toml", ".json") if os.path.lexists(file := path.stem + suffix)]
    hint = f"; did you mean {beside[0]!r}?" if beside else nearest(path.stem, shipped)
    raise InputError(f"{os.fspath(name)!r} is neither a file nor a shipped name{hint}")
