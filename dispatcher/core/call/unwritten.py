"""Tells an unwritten element from a right one that looks like its poison, as a NaN or a byte of 255 may."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from dispatcher.core.call.kernel_binding import KernelBinding
from dispatcher.core.call.request import Request
from dispatcher.core.call.routing import Router
from dispatcher.core.contract.backend import Device, KernelDevice
from dispatcher.core.contract.dtypes import Array, is_poison
from dispatcher.errors import LaunchError


def expect_written(
    request: Request, inputs: Mapping[str, Any], outputs: Mapping[str, Array], device: Device, router: Router
) -> None:
    """If outputs that have passed hold poison, runs a copy of the call with every bit of the poison flipped.

    `inputs` are on the host, as they were before the call.
    """
    op, call = request.op, request.call
    fresh = [name for name, spec in call.outputs.items() if spec.buffer == name]
    suspects = {name: mask for name in fresh if (mask := _may_be_unwritten(outputs[name])).any()}
    if not suspects or not isinstance(device, KernelDevice):
        return
    copies = {
        name: value.copy() if isinstance(value, np.ndarray) else value for name, value in inputs.items()
    }
    again = Request(op, call.config, (), copies, None, router.plans_by_value)
    binding = KernelBinding(op, again, device, router, reread=False, flips_poison=True)
    produced, _ = binding.execute(list(again.values), list(again.pointers), again.owners, measure=True)
    second = dict(zip(call.outputs, produced, strict=True))
    for name, mask in suspects.items():
        if len(places := np.argwhere(mask & is_poison(_flipped(second[name])))):
            raise LaunchError(
                f"{op.title(call.config)} leaves {len(places)} of {mask.size} elements of {name} unwritten; "
                f"the first is {name}{places[0].tolist()}"
            )


def _flipped(array: Array) -> Array:
    return np.asarray(~array.view(f"u{array.itemsize}")).view(array.dtype)


def _may_be_unwritten(array: Array) -> Array:
    """An output that is staged comes from scratch memory, whose poison is all ones."""
    words = array.view(f"u{array.itemsize}")
    suspect: Array = is_poison(array) | (words == np.iinfo(words.dtype).max)
    return suspect
