"""The errors that the library raises."""

from __future__ import annotations

from typing import Any

__all__ = [
    "CompileError",
    "DispatcherError",
    "InconclusiveError",
    "InputError",
    "LaunchError",
    "MismatchError",
    "OutOfMemoryError",
    "UnsupportedError",
]


class DispatcherError(Exception):
    """Base of every error of this library."""


class InputError(DispatcherError, ValueError):
    """An argument, a file or a target name is wrong. Nothing was launched."""


class UnsupportedError(DispatcherError):
    """The request is valid, but this machine, target or variant cannot serve it."""


class CompileError(DispatcherError):
    """A compiler refused a kernel."""


class LaunchError(DispatcherError):
    """A device or its runtime failed."""


class OutOfMemoryError(LaunchError):
    """A device has no room for an allocation. It is still usable."""


class MismatchError(DispatcherError):
    """An output is outside the error bound of the CPU reference. `result` is the whole `Result`."""

    result: Any

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class InconclusiveError(MismatchError):
    """On these inputs the check can tell no wrong output from a right one."""


def how_to_install(extra: str) -> str:
    """No package index serves this project, so its bare name is no advice."""
    return f"pip install '.[{extra}]' in a checkout, or pip install 'kernel-dispatcher[{extra}] @ git+URL'"
