"""An op's sample inputs, unless they are too large."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from dispatcher.core.call.limits import free_host_bytes, refuse_hours
from dispatcher.core.contract.config import OpConfig
from dispatcher.core.plugins.registry import registry
from dispatcher.errors import InputError

# Drawing a tensor and arranging it holds it twice.
_WORKING_COPIES = 2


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
    except (MemoryError, ValueError) as error:
        # NumPy has a ValueError for a size beyond the address space.
        if isinstance(error, MemoryError) or re.search("too big|Maximum allowed", str(error)):
            raise InputError(
                f"inputs of the sizes {dict(sizes)} do not fit in this machine's memory"
            ) from None
        raise


def _expect_room(needed: float) -> None:
    free = free_host_bytes()
    if needed > free:
        raise InputError(
            f"these sizes do not fit in this machine's memory: making and checking the tensors takes "
            f"about {needed / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB are free"
        )
