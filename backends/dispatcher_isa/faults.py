"""Puts a fault of the machine code into words."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from dispatcher_isa.abi import CONSTANT, Fault, IsaJob
from dispatcher_isa.syntax import register_name

# In the order of `Problem`, in native/program.h.
_PROBLEMS = (
    "{register} is touched before a wait has covered its load, {other}",
    "the address {place:#x} is outside the buffers{nearest}",
    "the LDS address {place} is outside the {job.lds_bytes} bytes that the block has",
    "the scratch address {place} is outside the {job.scratch_bytes} bytes that a thread has",
    "the address {place:#x} is misaligned",
    "a race at the LDS address {place} with wave {other_wave}'s {other}: no wait and barrier part them",
    "this lane is inactive, and the instruction needs the whole wave",
    "it waits at a barrier that it has not signalled",
    "it goes on to an address where no instruction starts",
    "it traps",
)


def describe(
    fault: Fault, job: IsaJob, buffers: Mapping[str, tuple[int, int]], at: Callable[[int], str]
) -> str:
    """`at` names the instruction of a step."""
    problem = _PROBLEMS[fault.problem - 1].format(
        job=job,
        place=fault.place,
        register=register_name(fault.place % CONSTANT),
        other=at(fault.other_step),
        other_wave=fault.other_wave,
        nearest=_nearest(fault.place, buffers),
    )
    return f"block {tuple(fault.block)}, wave {fault.wave}, lane {fault.lane}, {at(fault.step)}: {problem}"


def _nearest(address: int, buffers: Mapping[str, tuple[int, int]]) -> str:
    if not buffers:
        return ""
    name = min(buffers, key=lambda name: max(buffers[name][0] - address, address - buffers[name][1]))
    first, end = buffers[name]
    return f": it is byte {address - first} of {name}, which has {end - first}"
