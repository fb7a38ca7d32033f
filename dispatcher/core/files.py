"""Output files that are written whole or not at all."""

from __future__ import annotations

import errno
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeAlias

from dispatcher.errors import InputError

Destination: TypeAlias = str | os.PathLike[str] | None

NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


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
    try:
        check_writable(path)
        with Path(path).open("wb") if _is_stream(Path(path)) else _replacing(path) as file:
            yield file
    except OSError as error:
        raise InputError(f"cannot write {os.fspath(path)}: {error.strerror or error}") from None


def explain_os_error(error: OSError) -> str:
    """The cause with its file. For want of room in the temporary folder, also the fix."""
    cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error)
    # A failed write names no file. Outputs go through `whole_file`, which leaves the temporary ones.
    folder = tempfile.tempdir
    if error.errno in NO_ROOM and folder and str(error.filename or folder).startswith(folder):
        return f"cannot write to the temporary folder {folder}: {error.strerror}. Make room, or set TMPDIR."
    return cause


@contextmanager
def _replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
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
    finally:
        with suppress(OSError):
            partial.unlink()


def _is_stream(path: Path) -> bool:
    """A pipe or a device, such as /dev/null, must be written to and never replaced."""
    return path.exists() and not path.is_file() and not path.is_dir()
