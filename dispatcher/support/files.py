"""Output files: written whole or not at all, and never in the place of a file of another kind."""

from __future__ import annotations

import errno
import os
import re
import secrets
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TypeAlias

from dispatcher.errors import InputError

Destination: TypeAlias = str | os.PathLike[str] | None

NO_ROOM = (errno.ENOSPC, errno.EDQUOT)

_START_BYTES = 4096
_MAX_LINKS = 40


@dataclass(frozen=True)
class Kind:
    """What an output is. It may replace an empty file, or one that `recognises` accepts."""

    name: str
    """With its article, as in "an HTML page"."""
    recognises: Callable[[Path], bool]

    @classmethod
    def starting(cls, name: str, pattern: bytes) -> Kind:
        """The files whose first bytes match a regular expression."""

        def recognises(path: Path) -> bool:
            with path.open("rb") as file:
                return re.match(pattern, file.read(_START_BYTES), re.DOTALL) is not None

        return cls(name, recognises)

    @classmethod
    def like(cls, name: str, content: bytes) -> Kind:
        """For a format that only a plugin knows: the files that have the magic number of `content`."""
        return cls.starting(name, re.escape(content[:4]))


def xml_start(root: bytes) -> bytes:
    """The pattern of a document with that root element, after any declarations and comments."""
    return rb"(?:\xef\xbb\xbf|\s|<[?!][^>]*>)*+<%s[\s/>]" % root


def check_destinations(
    outputs: Iterable[tuple[Destination, Kind]], inputs: Iterable[Destination] = ()
) -> None:
    """Raises `InputError` now, rather than after the work, if an output cannot be written or would cost a
    file: an input, another output, or one of another kind."""
    taken = {_identity(path): f"the input {os.fspath(path)}" for path in inputs if path is not None}
    for path, kind in outputs:
        if path is None:
            continue
        with _writing(path):
            if not is_stream(path):
                if other := taken.get(_identity(path)):
                    raise OSError(f"one file is named twice, as this and {other}; give each its own")
                taken[_identity(path)] = f"the output {os.fspath(path)}"
            _check(Path(path), kind)


@contextmanager
def whole_file(path: str | os.PathLike[str], kind: Kind) -> Iterator[BinaryIO]:
    """Writes aside, then renames: an error or Ctrl-C leaves the old file as it was."""
    with _writing(path):
        _check(Path(path), kind)
        with _open_stream(Path(path)) if is_stream(path) else _replacing(path) as file:
            yield file


def is_stream(path: str | os.PathLike[str]) -> bool:
    """A pipe, a device, or a file that the shell opened for us, must be written to and never replaced."""
    given = Path(path)
    return _descriptor(given) is not None or (given.exists() and not given.is_file() and not given.is_dir())


def explain_os_error(error: OSError) -> str:
    """The cause with its file. For want of room in the temporary folder, also the fix."""
    cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error)
    # A failed write names no file. Outputs go through `whole_file`, which leaves the temporary ones.
    folder = tempfile.tempdir
    if error.errno in NO_ROOM and folder and str(error.filename or folder).startswith(folder):
        return f"cannot write to the temporary folder {folder}: {error.strerror}. Make room, or set TMPDIR."
    return cause


@contextmanager
def _writing(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {os.fspath(path)}: {error.strerror or error}") from None


def _check(path: Path, kind: Kind) -> None:
    folder = Path(os.path.realpath(path)).parent
    if (descriptor := _descriptor(path)) is not None:
        os.write(descriptor, b"")  # Fails unless it is open for writing.
    elif Path(os.path.realpath(path)).is_symlink():
        raise OSError("its links form a loop")
    elif path.is_dir():
        raise OSError("it is a folder")
    elif path.exists() and not os.access(path, os.W_OK):
        raise OSError("it is read-only")
    elif is_stream(path):
        return
    elif not folder.is_dir():
        raise OSError(f"there is no folder {folder}")
    elif not os.access(folder, os.W_OK | os.X_OK):
        raise OSError(f"the folder {folder} is read-only")
    elif path.exists() and path.stat().st_size and not kind.recognises(path):
        raise OSError(f"it is not {kind.name}, and would be lost. Name another output, or remove it first")


def _identity(path: str | os.PathLike[str]) -> object:
    """Equal for two names of one file, whether or not it exists yet."""
    try:
        status = Path(path).stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


def _descriptor(path: Path) -> int | None:
    """Ours that `path` stands for: by name, as /dev/stdout does, or as the file that stdout was sent to."""
    link = path
    for _ in range(_MAX_LINKS):
        if re.fullmatch("[0-9]{1,9}", link.name) and _identity(link.parent) == _identity("/dev/fd"):
            return int(link.name)
        if not link.is_symlink():
            break
        link = link.parent / link.readlink()
    for descriptor in (1, 2):
        with suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None


def _open_stream(path: Path) -> BinaryIO:
    """Opened anew, a descriptor's file would have an offset of its own, and be overwritten from the other."""
    descriptor = _descriptor(path)
    if descriptor is None:
        return path.open("wb")
    sys.stdout.flush()
    return os.fdopen(os.dup(descriptor), "wb")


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
