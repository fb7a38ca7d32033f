"""Output that can be trusted: whole files, strict JSON, and text that cannot steer a terminal."""

from __future__ import annotations

import dataclasses
import math
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from dispatcher.errors import InputError

Destination: TypeAlias = str | os.PathLike[str] | None


def check_writable(path: str | os.PathLike[str]) -> None:
    """Raises `InputError` now, rather than after the work, if `whole_file` could not write there."""
    given = Path(path)
    folder = Path(os.path.realpath(given)).parent
    if given.is_dir():
        cause = "it is a folder"
    elif given.exists() and not os.access(given, os.W_OK):
        cause = "it is read-only"
    elif _is_stream(given):
        return
    elif not folder.is_dir():
        cause = f"there is no folder {folder}"
    elif not os.access(folder, os.W_OK | os.X_OK):
        cause = f"the folder {folder} is read-only"
    else:
        return
    raise InputError(f"cannot write {given}: {cause}")


def check_destinations(outputs: Iterable[Destination], inputs: Iterable[Destination]) -> None:
    """That each output can be written, and would overwrite neither an input nor another output."""
    taken = {os.path.realpath(path) for path in inputs if path is not None}
    for path in outputs:
        if path is not None and not _is_stream(Path(path)):
            check_writable(path)
            if os.path.realpath(path) in taken:
                raise InputError(f"{os.fspath(path)} is named twice; give each output a file of its own")
            taken.add(os.path.realpath(path))


@contextmanager
def whole_file(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Writes aside, then renames: an error or Ctrl-C leaves the old file as it was."""
    check_writable(path)
    if _is_stream(Path(path)):
        with Path(path).open("wb") as stream:
            yield stream
        return
    final = Path(os.path.realpath(path))
    partial = final.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            shutil.copymode(final, partial)
        partial.replace(final)
    except OSError as error:
        raise InputError(f"cannot write {os.fspath(path)}: {error.strerror or error}") from None
    finally:
        with suppress(OSError):
            partial.unlink()


def _is_stream(path: Path) -> bool:
    """A pipe or a device, such as /dev/null, must be written to and never replaced."""
    return path.exists() and not path.is_file() and not path.is_dir()


def jsonable(value: object) -> Any:
    """Plain JSON values for `value`, with None for NaN and the infinities."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else str(value)


def printable(text: str, keep: str = "") -> str:
    """`text` with its control characters, but for those in `keep`, written as escapes."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in text)
