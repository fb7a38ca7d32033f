"""Sizes and arguments as people type them, and an op's sample inputs unless they are too large."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from dispatcher.core.call.limits import free_host_bytes, refuse_hours
from dispatcher.core.contract.config import OpConfig
from dispatcher.core.contract.expect import SpellingError
from dispatcher.core.contract.sizes import plain_value, tidy_names
from dispatcher.core.plugins.registry import registry
from dispatcher.errors import InputError
from dispatcher.support.spelling import match, nearest

# A tensor is drawn in wider numbers, and then rounded and arranged.
_WORKING_COPIES = 3


def tidy_sizes(config: OpConfig, sizes: Mapping[str, Any]) -> dict[str, Any]:
    """Letter case counts only where the op's own names have it, as for `n` beside `N`."""
    model = registry().op(config.op).sizes_type(config)
    return tidy_names(sizes, model.model_fields if model else ())


def read_sizes(config: OpConfig, sizes: Mapping[str, Any]) -> dict[str, Any]:
    """The sizes in the op's own spelling, and in the order given. Wrong ones are an `InputError`."""
    sizes, model = tidy_sizes(config, sizes), registry().op(config.op).sizes_type(config)
    if model is None:
        return {name: plain_value(value) for name, value in sizes.items()}
    read = dict(model.read(config, sizes))
    names = {match(typed, read) or typed: value for typed, value in sizes.items()}
    return {name: value if read[name] is None else read[name] for name, value in names.items()}


def name_arguments(config: OpConfig, option: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """`values` under the op's own names for its arguments. `option` is where they were given."""
    known = [name for names in registry().op(config.op).parameters(config) for name in names]
    named = {}
    for given, value in values.items():
        name = match(given, known)
        if name is None:
            if field := match(given, type(config).model_fields):
                raise InputError(f"{option}: {field} is a field of the config; set it there")
            raise InputError(f"{option}: {config.op} has no argument {given!r}{nearest(given, known)}")
        if name in named:
            raise InputError(f"{option} got {name} twice")
        named[name] = value
    return named


def sample_inputs(
    config: OpConfig, sizes: Mapping[str, Any], seed: int, emulators: Iterable[str] = ()
) -> dict[str, Any]:
    """Makes nothing for a call that exceeds the host's memory, or would take one of `emulators` hours."""
    op = registry().op(config.op)
    try:
        if work := op.sample_work(config, np.random.default_rng(seed), **sizes):
            for emulator in emulators:
                refuse_hours(work, emulator)
            _expect_room(_WORKING_COPIES * work.bytes + work.working_bytes)
        return op.sample_inputs(config, np.random.default_rng(seed), **sizes)
    except SpellingError as error:
        return sample_inputs(config, _respelt(sizes, error), seed, emulators)
    except (MemoryError, ValueError) as error:
        # NumPy has a ValueError for a size beyond the address space.
        if isinstance(error, MemoryError) or re.search("too big|Maximum allowed", str(error)):
            raise InputError(
                f"inputs of the sizes {dict(sizes)} do not fit in this machine's memory"
            ) from None
        raise


def _respelt(sizes: Mapping[str, Any], error: SpellingError) -> dict[str, Any]:
    """For an op with no model of its sizes: mends the fault, if it can mean one thing only."""
    typed = sizes.get(error.name) if error.of_value else error.name
    meant = match(typed, error.choices)
    if error.name not in sizes or meant is None or meant == typed:
        raise error
    if error.of_value:
        return {**sizes, error.name: meant}
    if meant in sizes:
        raise InputError(f"{meant} is given twice; keep one") from None
    return {meant if name == typed else name: value for name, value in sizes.items()}


def _expect_room(needed: float) -> None:
    free = free_host_bytes()
    if needed > free:
        raise InputError(
            f"these sizes do not fit in this machine's memory: making and checking the tensors takes "
            f"about {needed / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB are free"
        )
