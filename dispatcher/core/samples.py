"""An op's sample inputs, for sizes that a person typed."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn, cast

import numpy as np

from dispatcher.core.config import OpConfig
from dispatcher.core.limits import free_host_bytes, refuse_hours
from dispatcher.core.registry import registry
from dispatcher.errors import InputError

# Drawing a tensor and arranging it holds it twice.
_WORKING_COPIES = 2


def read_sizes(sizes: Mapping[str, Any]) -> dict[str, Any]:
    """The sizes with their names, and the words among their values, in the ops' own spelling."""
    clean: dict[str, Any] = {}
    for key, value in sizes.items():
        name = re.sub(r"[\s-]+", "_", key.strip()).lower()
        if name in clean:
            raise InputError(f"{name} is given twice; keep one")
        if name in ("self", "config", "rng"):
            raise InputError(f"{name} is not a size")
        clean[name] = _read_value(value)
    return clean


def _read_value(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    word = value.strip().lower()
    if re.fullmatch(r"[+-]?[0-9]{1,30}", word):
        return int(word)
    return {"true": True, "false": False}.get(word, word)


def sample_inputs(
    config: OpConfig, sizes: Mapping[str, Any], seed: int, emulators: Iterable[str] = ()
) -> dict[str, Any]:
    """Makes nothing for a call that exceeds the host's memory, or would take one of `emulators` hours."""
    check_sizes(config, sizes)
    op = registry().op(config.op)
    try:
        if work := op.sample_work(config, np.random.default_rng(seed), **sizes):
            for emulator in emulators:
                refuse_hours(work, emulator)
            _expect_room(_WORKING_COPIES * work.bytes + work.working_bytes)
        return op.sample_inputs(config, np.random.default_rng(seed), **sizes)
    except (MemoryError, ValueError) as error:
        # NumPy has a ValueError for a size beyond the address space.
        if isinstance(error, MemoryError) or re.search("too big|Maximum allowed", str(error)):
            raise InputError(
                f"inputs of the sizes {dict(sizes)} do not fit in this machine's memory"
            ) from None
        raise


def _expect_room(needed: float) -> None:
    free = free_host_bytes()
    if free is not None and needed > free:
        raise InputError(
            f"these sizes do not fit in this machine's memory: making and checking the tensors takes "
            f"about {needed / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB are free"
        )


class _FirstDraw(BaseException):
    """The op has accepted the sizes, and wants to begin."""


class _NoDraws:
    def __getattr__(self, name: str) -> NoReturn:
        raise _FirstDraw


def check_sizes(config: OpConfig, sizes: Mapping[str, Any]) -> None:
    """Raises the op's `InputError` for wrong sizes, without the cost of making the tensors."""
    op = registry().op(config.op)
    try:
        op.sample_inputs(config, cast(np.random.Generator, _NoDraws()), **sizes)
    except InputError as error:
        for name in sizes:
            field = difflib.get_close_matches(name, type(config).model_fields, n=1, cutoff=0.8)
            if field and repr(name) in str(error):
                raise InputError(
                    f"{name!r} is no size; did you mean {field[0]!r}, a field of the config?"
                ) from None
        raise
    except (_FirstDraw, Exception):  # Any other fault shows when the case runs, and fails that case alone.
        return
