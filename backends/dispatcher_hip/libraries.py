"""Finds ROCm's shared libraries, and opens them through hip-python."""

from __future__ import annotations

import ctypes
import importlib
import importlib.util
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from dispatcher.errors import UnsupportedError

_OPENING = threading.Lock()
_NEWEST = 10


class UnavailableError(UnsupportedError):
    """A piece of the AMD stack is missing."""

    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(f"{problem}. To fix it: {fix}")
        self.problem, self.fix = problem, fix


@dataclass(frozen=True)
class Library:
    api: Any
    """hip-python's module for it."""
    path: Path


@cache
def runtime_library() -> Library:
    os.environ.setdefault("HIP_SKIP_ABORT_ON_GPU_ERROR", "1")  # The runtime reads it as it starts.
    return _open("hip", "amdhip64", lambda api: api.hipRuntimeGetVersion())


@cache
def hiprtc_library() -> Library:
    return _open("hiprtc", "hiprtc", lambda api: api.hiprtcVersion())


def loaded(name: str) -> list[Path]:
    """The files `lib<name>.so*` that this process has mapped."""
    try:
        lines = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    except OSError:
        return []
    paths = (Path(line.split(maxsplit=5)[-1]) for line in lines if f"/lib{name}.so" in line)
    return list(dict.fromkeys(paths))


def find(name: str, folders: Iterable[Path], oldest: int) -> Path | None:
    """The file `lib<name>.so` in one of the folders, or else the loader's.

    Only development packages bring that very name, so those with a version from `oldest` on count too.
    """
    names = [f"lib{name}.so", *(f"lib{name}.so.{major}" for major in range(_NEWEST, oldest - 1, -1))]
    for folder in folders:
        for path in (*(folder / each for each in names), *folder.glob(f"{names[0]}.*")):
            if path.is_file():
                return path.resolve()
    for versioned in names:
        with suppress(OSError):
            ctypes.CDLL(versioned)
            return next(iter(loaded(name)), Path(versioned))
    return None


def _folders() -> Iterator[Path]:
    # Streams and memory mean nothing to a second copy of the runtime, and PyTorch's ROCm wheels bring their
    # own. So a copy that is loaded comes first, and then the one that importing torch would load.
    yield from (path.parent for path in loaded("amdhip64"))
    try:
        torch = importlib.util.find_spec("torch")
    except ValueError:  # Something in sys.modules that is no installed package.
        torch = None
    if torch is not None and torch.origin is not None:
        yield Path(torch.origin).parent / "lib"
    # Later wheels leave it to this package, which raises one of several types where a part is missing.
    with suppress(Exception):
        yield importlib.import_module("rocm_sdk").find_libraries("amdhip64")[0].parent
    yield Path(os.environ.get("ROCM_PATH") or os.environ.get("ROCM_HOME") or "/opt/rocm") / "lib"


def _open(module: str, name: str, first_call: Callable[[Any], object]) -> Library:
    try:
        api = importlib.import_module(f"rocm.bindings.{module}")
        paths: Any = importlib.import_module("rocm.bindings.util.paths")
    except ImportError as error:
        problem = f"hip-python 10 or later cannot be imported ({error})"
        raise UnavailableError(problem, "pip install --upgrade 'hip-python>=10'") from error
    path = find(name, _folders(), oldest=6)
    with _OPENING:
        search = paths.get_library_path  # hip-python asks it on a library's first call.
        paths.get_library_path = search if path is None else lambda *_: os.fsencode(path)
        try:
            first_call(api)
        except RuntimeError as error:
            fix = "install ROCm 6.3 or later, and set ROCM_PATH to its folder if that is not /opt/rocm"
            raise UnavailableError(f"ROCm's lib{name}.so cannot be loaded ({error})", fix) from error
        finally:
            paths.get_library_path = search
    mapped = loaded(name)
    if path is None or path not in mapped:  # hip-python found it, now or earlier.
        return Library(api, mapped[0] if mapped else Path(f"lib{name}.so"))
    return Library(api, path)
