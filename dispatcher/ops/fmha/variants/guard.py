"""The launch that follows attention on packed sequences or a paged cache: see guard.h."""

from __future__ import annotations

from dispatcher.ops.common.attention.operands import Operands
from dispatcher.ops.common.interface import Interface
from dispatcher.plugin import Architecture, Launch

_THREADS, _ROWS_IN_BLOCK = 256, 256


def guard_launches(operands: Operands, arch: Architecture) -> list[Launch]:
    if not (blocks := guard_blocks(operands, arch)):
        return []
    interface = guard_interface(operands, "guard", blocks)
    votes = 4 * _THREADS // arch.wave_size
    return [interface.launch("fmha/forward/guard.cpp", "attention_guard", blocks, _THREADS, votes)]


def guard_interface(operands: Operands, kernel: str, blocks: int) -> Interface:
    interface = Interface.of(operands.call, kernel)
    interface.constants["kReadsEarly"] = True
    operands.add_sequences(interface)
    operands.add_outputs(interface)
    interface.add("Divisor", heads=operands.out.shape[1] or 1)
    interface.add("i32", guards=blocks)
    return interface


def guard_blocks(operands: Operands, arch: Architecture) -> int:
    if not (operands.packed or operands.paged):
        return 0
    _, heads, tokens, _ = operands.out.shape
    spare_rows = heads * tokens if operands.packed else 0  # At the most.
    return min(max(1, operands.problem.batch, spare_rows // _ROWS_IN_BLOCK), arch.units)
