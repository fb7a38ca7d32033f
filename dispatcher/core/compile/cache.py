"""The compile cache: keyed by content, written by atomic rename, with no locks.

An entry is the SHA-256 of a binary and then the binary. A damaged or unreadable entry is a miss, and a folder
that cannot be written only costs the next process a compile. A database, such as diskcache's, would need
locks that network file systems lack, and write access for every read.
"""

from __future__ import annotations

import hashlib
import json
import os
import stat
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import platformdirs

from dispatcher.errors import CompileError, DispatcherError, InputError
from dispatcher.support.files import NO_ROOM, explain_os_error

if TYPE_CHECKING:
    from dispatcher.core.contract.backend import Compiler
    from dispatcher.core.contract.kernel import Source

MAX_BYTES = 2**30
"""Above this size the entries that were used longest ago go."""
_SLACK = 2**-9
"""A look at every entry may take longer than compiling. It comes about once for so much of `MAX_BYTES`."""

_ENTRY, _PARTIAL = ".kernel", ".partial"
_KEY_PATTERN = "[0-9a-f]" * 64
"""The folder may hold a user's own files too."""
_DIGEST_BYTES = 32
_ABANDONED_SECONDS = 3600


@dataclass(frozen=True)
class CacheInfo:
    folder: Path
    entries: int
    bytes: int
    max_bytes: int


def cache_dir() -> Path:
    chosen = os.environ.get("DISPATCHER_CACHE_DIR")
    if not chosen:
        return platformdirs.user_cache_path("kernel-dispatcher")
    try:
        return Path(chosen).expanduser()
    except RuntimeError:
        raise InputError(
            f"DISPATCHER_CACHE_DIR is {chosen!r}, but {Path(chosen).parts[0]} is no user's home; "
            "write ~/FOLDER, or a whole path"
        ) from None


def cache_key(compiler: Compiler, source: Source) -> str:
    parts = [compiler.identity, source.entry, source.main, sorted(source.headers.items())]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def compile_cached(compiler: Compiler, source: Source) -> bytes:
    """The binary from the cache, or else freshly compiled and stored."""
    return cached(cache_key(compiler, source), lambda: _compile(compiler, source))


def cached(key: str, make: Callable[[], bytes]) -> bytes:
    folder = _private_folder()
    if folder is None:
        return make()
    path = folder / (key + _ENTRY)
    binary = _read(path)
    if binary is None:
        binary = make()
        try:
            _write(path, binary)
            if int(key[:4], 16) / 2**16 < len(binary) / (MAX_BYTES * _SLACK):
                _evict()
        except OSError as error:
            _warn(f"cannot write to it ({error.strerror})")
    return binary


def cache_info() -> CacheInfo:
    sizes = [status.st_size for _, status in _files(_ENTRY)]
    return CacheInfo(cache_dir(), len(sizes), sum(sizes), MAX_BYTES)


def clear_cache() -> CacheInfo:
    """Removes the entries, and nothing else that the folder holds. Returns what there was."""
    before = cache_info()
    for path, _ in _files(_ENTRY) + _files(_PARTIAL):
        path.unlink(missing_ok=True)
    return before


def _compile(compiler: Compiler, source: Source) -> bytes:
    """A full temporary folder is no fault of the kernel, whether we or the compiler's process met it."""
    try:
        return compiler.compile(source)
    except (OSError, CompileError) as error:
        for code in NO_ROOM:
            if os.strerror(code) in str(error):
                full = OSError(code, os.strerror(code), tempfile.gettempdir())
                raise DispatcherError(explain_os_error(full)) from error
        raise


def _entries_dir() -> Path:
    # A folder of our own, so that its mode is ours to set wherever DISPATCHER_CACHE_DIR points.
    return cache_dir() / "kernels"


def _private_folder() -> Path | None:
    """The entries are code that will run, so a folder that others can write to is not used."""
    folder = _entries_dir()
    try:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.stat()
    except OSError as error:
        _warn(f"cannot create it ({error.strerror})")
        return None
    if hasattr(os, "geteuid") and (
        status.st_uid not in (os.geteuid(), 0) or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    ):
        _warn("other users can write to it")
        return None
    return folder


def _warn(cause: str) -> None:
    message = (
        f"kernels are not cached in {_entries_dir()}: {cause}. Set DISPATCHER_CACHE_DIR to another folder."
    )
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def _read(path: Path) -> bytes | None:
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    digest, binary = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    if hashlib.sha256(binary).digest() != digest:
        return None
    with suppress(OSError):
        os.utime(path)
    return binary


def _write(path: Path, binary: bytes) -> None:
    handle, partial = tempfile.mkstemp(dir=path.parent, prefix=path.stem, suffix=_PARTIAL)
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(hashlib.sha256(binary).digest() + binary)
        Path(partial).replace(path)
    finally:
        Path(partial).unlink(missing_ok=True)


def _files(suffix: str) -> list[tuple[Path, os.stat_result]]:
    found = []
    for path in _entries_dir().glob(f"{_KEY_PATTERN}*{suffix}"):
        with suppress(FileNotFoundError):  # Another process may be evicting.
            found.append((path, path.stat()))
    return found


def _evict() -> None:
    for path, status in _files(_PARTIAL):
        if time.time() - status.st_mtime > _ABANDONED_SECONDS:
            path.unlink(missing_ok=True)
    total = 0
    for path, status in sorted(_files(_ENTRY), key=lambda entry: -entry[1].st_mtime):
        total += status.st_size
        if total > MAX_BYTES:
            path.unlink(missing_ok=True)
