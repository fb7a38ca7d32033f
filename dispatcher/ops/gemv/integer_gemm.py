"""The kernel for many 8-bit vectors, and its plan."""

from __future__ import annotations

from collections.abc import Iterable

from dispatcher.ops.gemv.config import GemvConfig
from dispatcher.ops.gemv.gemm import tile_notes, tiling
from dispatcher.ops.gemv.gemm_tuning import INTEGER, IntegerTuning, best_tile
from dispatcher.ops.gemv.problem import GemvCall, GemvProblem
from dispatcher.ops.gemv.variants import VECTORS, expect_blocks, flip_of, is_symmetric
from dispatcher.ops.gemv.vectors import copy_kernels, flat_call, readable_x
from dispatcher.plugin import Architecture, Kernel, Plan, PlanBuilder, Variant

MAX_LENGTH = 2**16
"""With it, 32 bits hold the sum of any row."""
_PITCH = 128 + 16


class IntegerGemm(Variant[GemvConfig, GemvProblem]):
    """A sweep forces `tuning`."""

    op = "gemv"
    name = "integer"
    takes_scalars = True

    def __init__(self, tuning: IntegerTuning | None = None) -> None:
        self._tuning = tuning

    def refusal(self, call: GemvCall, arch: Architecture) -> str | None:
        if not call.problem.integer:
            return "x is floating-point; it takes an int8 or uint8 x"
        length = call.problem.length
        return None if 0 < length <= MAX_LENGTH else f"K is {length}; it takes 1 to {MAX_LENGTH}"

    def rank(self, call: GemvCall, arch: Architecture) -> float:
        return 1 if call.problem.vectors > VECTORS[-1] else -1

    def plan(self, call: GemvCall, arch: Architecture) -> Plan:
        return _plan(call, arch, self._tuning or best_tile(INTEGER.choices(arch), call.problem, arch))

    def kernels(self, call: GemvCall, arch: Architecture) -> Iterable[Kernel]:
        if not call.problem.integer:
            return ()
        plans = [
            _plan(call, arch, tuning, 1)
            for tuning in ([self._tuning] if self._tuning else INTEGER.choices(arch))
        ]
        return [*copy_kernels(call), *(launch.kernel for plan in plans for launch in plan.launches)]


def _plan(call: GemvCall, arch: Architecture, tuning: IntegerTuning, blocks: int | None = None) -> Plan:
    builder = PlanBuilder()
    call = flat_call(call, builder)
    weight, x = call.arguments["weight"], readable_x(call, builder)
    if not weight.has_aligned_rows():
        weight = builder.staged_input(weight, aligned_rows=True)
    interface = tiling(call, weight, x, tuning)
    interface.add("i32", symmetric=call.computed(is_symmetric))
    interface.constants |= {"kWeightFlip": flip_of(weight), "kInputFlip": flip_of(x)}
    threads, shared = tuning.waves * arch.wave_size, tuning.stages * (tuning.rows + tuning.vectors) * _PITCH
    blocks = blocks or expect_blocks(call, arch, tuning.tiles(call.problem), threads)
    builder.add(
        interface.launch("gemv/gemm/integer.cpp", "gemm_integer", blocks, threads, shared, tuning.min_blocks)
    )
    return builder.build(**tile_notes(call, tuning), products=f"{arch.matrix} in int8")
