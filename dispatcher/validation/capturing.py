"""`capture`: a program's calls, written as a suite.

Files are only created, and `suite.toml` is only added to. So nothing is replaced, and the suite is valid if
the program is killed.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import os
import threading
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from dispatcher.core.call.request import Request
from dispatcher.core.call.routing import is_empty
from dispatcher.core.call.watching import watching
from dispatcher.core.config.documents import MAX_FILE_BYTES
from dispatcher.core.config.loading import load_config
from dispatcher.core.contract.backend import KernelDevice
from dispatcher.core.contract.config import OpConfig
from dispatcher.core.contract.dtypes import REAL_TYPES
from dispatcher.core.contract.expect import expect_integer
from dispatcher.core.contract.op import Variant
from dispatcher.core.contract.spec import TensorSpec
from dispatcher.errors import DispatcherError, InputError
from dispatcher.validation.inputs import Inputs, Layout
from dispatcher.validation.words import calls, left_out

_REPEAT = "enough of the same config and shape are recorded"
_MAX_CAUSES = 40
_MAX_CAUSE_LENGTH = 200
_MAX_CASES_TEXT = MAX_FILE_BYTES - 2**16
"""The rest of a suite's limit is for what was left out."""
_COMMON_SHARE = 0.75
"""The rest of the room is for the first call of each config, so that a long loop cannot crowd it out."""
_NO_CALLS = (
    "no dispatcher was called during the capture, so nothing is written. A model calls ours under "
    "attn_implementation='dispatcher', and a graph's replay calls none"
)


@contextmanager
def capture(
    folder: str | os.PathLike[str], *, per_shape: int = 3, max_bytes: int = 256 * 2**20
) -> Iterator[Capture]:
    """Records the calls of every dispatcher in this process as `suite.toml` and .safetensors files.

    Warns at the end of any call that could not be stored. A `suite.toml` in the folder is an `InputError`.

    Args:
        folder: It is made if need be.
        per_shape: How many calls of each config and shape are kept.
        max_bytes: The most that the .safetensors files take together.
    """
    per_shape = expect_integer({"per_shape": per_shape}, "per_shape", 1)
    max_bytes = expect_integer({"max_bytes": max_bytes}, "max_bytes", 1, 2**63 - 1)
    recorded = Capture(Path(folder), per_shape, max_bytes)
    try:
        with watching(recorded._record):
            yield recorded
    finally:
        loss = recorded._finish()
    if loss:
        warnings.warn(loss, RuntimeWarning, stacklevel=3)


class _LeftOutError(Exception):
    """Its message is the cause."""


class Capture:
    """What has been recorded. It prints as a summary."""

    suite: Path
    """The file for `validate`."""
    cases: int
    nbytes: int
    """Of the .safetensors files."""
    left_out: Counter[str]
    """How many calls have no case, by their op and the cause."""

    def __init__(self, folder: Path, per_shape: int, max_bytes: int) -> None:
        self.suite, self.cases, self.nbytes, self.left_out = folder.absolute() / "suite.toml", 0, 0, Counter()
        self._per_shape, self._max_bytes = per_shape, max_bytes
        self._shapes: dict[str, Counter[str]] = {}
        """By config, how many calls of each shape are recorded."""
        self._numbers, self._lock, self._process = itertools.count(1), threading.Lock(), os.getpid()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = self.suite.open("xb", buffering=0)
            self._append(_toml({"name": self.suite.parent.name}))
        except OSError as error:
            cause = error.strerror
            if isinstance(error, FileExistsError):
                cause = f"{error.filename} exists, and is never replaced. Name another folder, or remove it"
            raise InputError(f"cannot capture into {folder}: {cause}") from None

    def __str__(self) -> str:
        kept = f"{self.suite} has {calls(self.cases)}, with {self.nbytes / 1e6:.3g} MB of tensors"
        return "\n".join([kept, *left_out(self.left_out)])

    def _record(self, request: Request, variant: str | Variant[Any, Any] | None) -> None:
        if os.getpid() != self._process:  # A forked child would write over its parent's cases.
            return
        with self._lock:
            try:
                if not self._file.closed:
                    self._store(request, variant)
            except (_LeftOutError, DispatcherError, OSError, MemoryError) as error:
                title = request.op.title(request.call.config)
                cause = f"{title}: {getattr(error, 'strerror', error)!s:.{_MAX_CAUSE_LENGTH}}"
                is_listed = cause in self.left_out or len(self.left_out) < _MAX_CAUSES
                self.left_out[cause if is_listed else "any op: other causes"] += 1

    def _store(self, request: Request, variant: str | Variant[Any, Any] | None) -> None:
        call, device = request.call, request.home()
        if isinstance(device, KernelDevice) and device.is_capturing(request.stream()):
            raise _LeftOutError("made while a graph was captured, when tensors hold no values yet")
        if isinstance(variant, Variant):
            raise _LeftOutError(f"forced to the variant {variant.name}, which is not registered")
        if is_empty(call):
            raise _LeftOutError("the outputs are empty")
        config, arguments = _fields(call.config), _arguments(request)
        outs = {name: call.outputs[name] for name, into in request.written.items() if into not in arguments}
        kind = repr((config, variant))
        shape = repr(sorted((arguments | outs | dict.fromkeys(call.scalars)).items()))
        if self._shapes.get(kind, Counter())[shape] >= self._per_shape:
            raise _LeftOutError(_REPEAT)

        tensors = {name: Layout.of(x) for name, x in arguments.items() if isinstance(x, TensorSpec)}
        sizes = [math.prod(x.stored_shape) * arguments[name].dtype.itemsize for name, x in tensors.items()]
        self._expect_room(kind, sum(sizes))  # Before anything is copied.
        inputs = Inputs.of(call.config, request, list(arguments))
        inputs.check(call.config)
        label = ", ".join(f"{name} {list(x.shape)}" for name, x in [*inputs.layouts.items()][:2])
        inputs.layouts.update({name: Layout.of(spec) for name, spec in outs.items()})
        data = inputs.to_file()
        self._expect_room(kind, len(data))

        numbers = {name: value for name, value in inputs.values.items() if name not in inputs.layouts}
        with self._new_file(data) as path:
            case: dict[str, Any] = {"name": f"{call.config.op} {self.cases + 1} ({label})", "config": config}
            case |= {"variant": variant} if variant else {}
            text = "\n[[case]]\n" + _toml(case | {"inputs": {"file": path.name, **numbers}})
            if self._file.tell() + len(text.encode()) > _MAX_CASES_TEXT:
                raise _LeftOutError("the suite's file is at its limit")
            self._append(text)
        self._shapes.setdefault(kind, Counter())[shape] += 1
        self.cases += 1
        self.nbytes += len(data)

    def _expect_room(self, kind: str, nbytes: int) -> None:
        if self.nbytes + nbytes > self._max_bytes * (_COMMON_SHARE if kind in self._shapes else 1):
            raise _LeftOutError(f"no room within max_bytes={self._max_bytes}")

    @contextmanager
    def _new_file(self, data: bytes) -> Iterator[Path]:
        """It is removed again unless its case is written too."""
        paths = (self.suite.with_name(f"call-{number:04}.safetensors") for number in self._numbers)
        file = (path := next(path for path in paths if not os.path.lexists(path))).open("xb")
        try:
            with file:
                file.write(data)
            yield path
        except BaseException:
            path.unlink()
            raise

    def _append(self, text: str) -> None:
        """All of it or nothing."""
        data, end = text.encode(errors="replace"), self._file.tell()
        try:
            while data:
                data = data[self._file.write(data) :]
        except BaseException:
            self._file.truncate(self._file.seek(end))
            raise

    def _finish(self) -> str | None:
        """Gives what to warn of."""
        with self._lock, self._file:
            if not (self.cases or self.left_out):
                self.suite.unlink(missing_ok=True)
                return _NO_CALLS
            if self.left_out:
                with suppress(OSError):  # The warning has it too.
                    self._append("\n[left_out]\n" + _toml(self.left_out))
        lost = {cause: count for cause, count in self.left_out.items() if not cause.endswith(_REPEAT)}
        return "\n".join(left_out(lost))


def _fields(config: OpConfig) -> dict[str, Any]:
    """With the defaults, which a later release may change, and without the target."""
    for name, value in config:
        if callable(value):
            raise _LeftOutError(f"{name} is the Python function {getattr(value, '__name__', 'of an object')}")
    with suppress(ValueError):  # Both of pydantic's errors are.
        fields = config.model_dump(mode="json", by_alias=True, exclude_none=True, exclude={"target"})
        if dict(load_config(fields)) == dict(config) | {"target": None}:
            return fields
    raise _LeftOutError("its config holds Python objects")


def _arguments(request: Request) -> dict[str, Any]:
    """Without one that only states the problem again."""
    call, arguments = request.call, {}
    for name, value in call.arguments.items():
        if isinstance(value, (TensorSpec, *REAL_TYPES, np.bool_)):
            arguments[name] = value
        elif not (dataclasses.is_dataclass(value) and isinstance(call.problem, type(value))):
            raise _LeftOutError(f"{name} is a {type(value).__name__}, and no tensor or number")
    return arguments


def _toml(fields: Mapping[str, Any]) -> str:
    """One line for each field."""
    import tomlkit  # Late: every worker of a validation imports this module.

    document = tomlkit.document()
    for name, value in fields.items():
        if isinstance(value, dict):
            document[name] = tomlkit.inline_table()
            document[name].update(value)
        else:
            document[name] = value
    return document.as_string()
