"""The kernels for many vectors, which decode each weight once for a tile of them, and their plans."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Generic

from dispatcher.errors import UnsupportedError
from dispatcher.ops.common.attention.tma import PANEL, suits_tma
from dispatcher.ops.common.interface import Interface
from dispatcher.ops.common.quantized.formats import FORMATS, INT8
from dispatcher.ops.common.quantized.packing import TILE_ROWS, UNIT, add_packing, packing_kernel
from dispatcher.ops.gemv.config import GemvConfig
from dispatcher.ops.gemv.gemm_tuning import (
    HOPPER,
    PORTABLE,
    HopperTuning,
    PortableTuning,
    Tile,
    TileT,
    best_tile,
)
from dispatcher.ops.gemv.problem import EXACT_VECTORS, GemvCall, GemvProblem
from dispatcher.ops.gemv.variants import common_interface, expect_blocks, needs_copy
from dispatcher.ops.gemv.vectors import copy_kernels, flat_call, readable_x, with_tensors
from dispatcher.plugin import (
    DATA_TYPES,
    Architecture,
    Kernel,
    Launch,
    Plan,
    PlanBuilder,
    TensorMap,
    TensorSpec,
    Variant,
    copy_kernel,
)

_REPACKED_VECTORS = 24
"""Up to here, reading a weight for every 8 vectors costs less than packing it first."""
_SLAB = 64
_SUM_THREADS = 256
_MAX_PARTS = 16
_WEIGHT_STAGES = 4
_BARRIER_BYTES = 1280
"""With the padding of a team to a multiple of 1024."""


class _Gemm(Variant[GemvConfig, GemvProblem], Generic[TileT]):
    """A floating-point x. A sweep forces `tuning`."""

    op = "gemv"
    takes_scalars = True
    _rank: int

    def __init__(self, tuning: TileT | None = None) -> None:
        self._tuning = tuning

    @abstractmethod
    def _tunings(self, call: GemvCall, arch: Architecture) -> Sequence[TileT]: ...

    @abstractmethod
    def _launch(self, builder: PlanBuilder, call: GemvCall, arch: Architecture, tuning: TileT) -> Plan:
        """For a call whose tensors the kernels can take as they are."""

    def _unfit(self, call: GemvCall, arch: Architecture) -> str | None:
        """Why it can serve no call of any size."""
        return "x has 8 bits; it takes a floating-point x" if call.problem.integer else None

    def refusal(self, call: GemvCall, arch: Architecture) -> str | None:
        if unfit := self._unfit(call, arch):
            return unfit
        if call.problem.vectors <= EXACT_VECTORS:
            return f"it rounds the weights, which is only allowed for more than {EXACT_VECTORS} vectors"
        return None if call.problem.length else "K is 0"

    def rank(self, call: GemvCall, arch: Architecture) -> float:
        return self._rank if _has_units(call) or call.problem.vectors > _REPACKED_VECTORS else -1 / self._rank

    def plan(self, call: GemvCall, arch: Architecture) -> Plan:
        tuning = self._tuning or best_tile(self._tunings(call, arch), call.problem, arch)
        builder = PlanBuilder()
        return self._launch(builder, _staged(call, builder), arch, tuning)

    def kernels(self, call: GemvCall, arch: Architecture) -> Iterable[Kernel]:
        if self._unfit(call, arch):
            return ()
        kernels = [*copy_kernels(call), copy_kernel(call.outputs["y"].dtype.itemsize)]
        if not _has_units(call):
            kernels.append(packing_kernel(FORMATS[call.config.weight_format]))
        elif needs_copy(call.arguments["weight"]):
            kernels.append(copy_kernel(1))
        # One long tile is split, and so needs every kernel.
        tile = replace(
            _staged(call, PlanBuilder()), problem=replace(call.problem, rows=1, vectors=1, length=2**12)
        )
        for tuning in [self._tuning] if self._tuning else self._tunings(call, arch):
            kernels += [launch.kernel for launch in self._launch(PlanBuilder(), tile, arch, tuning).launches]
        return kernels


class PortableGemm(_Gemm[PortableTuning]):
    name = "portable"
    _rank = 1

    def _tunings(self, call: GemvCall, arch: Architecture) -> Sequence[PortableTuning]:
        return PORTABLE.choices(arch, x=call.config.data_type, bits=FORMATS[call.config.weight_format].bits)

    def _launch(
        self, builder: PlanBuilder, call: GemvCall, arch: Architecture, tuning: PortableTuning
    ) -> Plan:
        problem, y = call.problem, call.outputs["y"]
        interface, tiles = _interface(call, tuning), tuning.tiles(call.problem)
        # As many as run at once, with two units each at the least.
        room = arch.units * max(tuning.min_blocks, 2) // tiles
        parts = max(min(room, _units(problem) // 2, _MAX_PARTS), 1)
        shape = (parts, problem.vectors, problem.rows)
        partial = builder.scratch(shape, DATA_TYPES["fp32"], aligned_rows=True) if parts > 1 else None
        interface.add("float*", partial=partial)
        interface.add("i64", partial_stride=partial.strides[1] if partial else 0)
        interface.add("i32", parts=parts)
        threads = tuning.waves * arch.wave_size
        blocks = expect_blocks(call, arch, tiles * parts, threads)
        shared = tuning.stages * tuning.vectors * (_SLAB + 8) * y.dtype.itemsize
        buffers = tuning.waves * (tuning.strips if "async_copy" in arch.features else 1)
        shared += buffers * TILE_ROWS * FORMATS[call.config.weight_format].row_bytes(UNIT)
        file = "gemv/gemm/portable.cpp"
        builder.add(interface.launch(file, "gemm_portable", blocks, threads, shared, tuning.min_blocks))
        if partial:
            builder.add(_sum(partial, y))
        products = arch.describe_products(y.dtype.name, keep_subnormals=True)
        return builder.build(**tile_notes(call, tuning), parts_of_k=parts, products=products)


class HopperGemm(_Gemm[HopperTuning]):
    name = "hopper"
    _rank = 2

    def _unfit(self, call: GemvCall, arch: Architecture) -> str | None:
        if "wgmma" not in arch.features:
            return f"{arch.name} has no wgmma"
        return super()._unfit(call, arch) or ("it takes no fp32" if call.config.data_type == "fp32" else None)

    def _tunings(self, call: GemvCall, arch: Architecture) -> Sequence[HopperTuning]:
        return HOPPER.choices(arch)

    def _launch(self, builder: PlanBuilder, call: GemvCall, arch: Architecture, tuning: HopperTuning) -> Plan:
        x, parts = call.arguments["x"], tuning.parts
        interface, tiles = _interface(call, tuning), tuning.tiles(call.problem)
        if _units(call.problem) < parts:
            raise UnsupportedError(f"K is {call.problem.length}, too short for {parts} parts")
        interface.add(
            "TensorMap", x_map=TensorMap(x.broadcast_to((1, 1, *x.shape)), (1, 1, tuning.vectors, PANEL))
        )
        letters = -(-tuning.waves // parts) * (parts - 1) * tuning.strips * TILE_ROWS * tuning.vectors * 4
        fixed = tuning.stages * tuning.vectors * tuning.span * x.dtype.itemsize + letters + _BARRIER_BYTES
        stage = tuning.rows * FORMATS[call.config.weight_format].row_bytes(UNIT)
        stages = min((arch.shared_per_block // tuning.teams - fixed) // stage, _WEIGHT_STAGES)
        if stages < 1:
            raise UnsupportedError(f"{tuning} leaves no shared memory for the weights")
        interface.constants |= {"kTeamWaves": tuning.waves, "kTeams": tuning.teams, "kParts": parts}
        interface.constants |= {"kSpan": tuning.span, "kWeightStages": stages}
        threads, shared = (
            (tuning.teams * tuning.waves + 4) * arch.wave_size,
            tuning.teams * (fixed + stages * stage),
        )
        blocks = expect_blocks(call, arch, tiles * tuning.cluster, threads)
        interface.constants["kSharedBytes"] = shared
        kernel = interface.kernel("gemv/gemm/hopper.cpp", "gemm_hopper", threads, shared, 1, tuning.cluster)
        builder.launch(
            kernel, blocks if parts > 1 else min(blocks, arch.units), interface.arguments, early_start=True
        )
        return builder.build(**tile_notes(call, tuning), parts_of_k=parts, products=f"wgmma in {x.dtype}")


def _has_units(call: GemvCall) -> bool:
    """Whether the weight is as the kernels read it. A packed int8 one is in rows, for the integer kernels."""
    return call.arguments["weight"].packing is not None and call.config.weight_format != INT8.name


def _staged(call: GemvCall, builder: PlanBuilder) -> GemvCall:
    """The flat call, with copies in place of the tensors that the kernels cannot take."""
    call, format = flat_call(call, builder), FORMATS[call.config.weight_format]
    weight, x, y = call.arguments["weight"], readable_x(call, builder), call.outputs["y"]
    if not _has_units(call):
        weight = replace(add_packing(builder, weight, format), dtype=weight.dtype)
    elif needs_copy(weight):
        weight = builder.staged_input(weight)
    if not suits_tma(x):
        x = builder.staged_input(x, aligned_rows=True)
    if call.problem.rows % 2 or not y.has_aligned_rows(2 * y.dtype.itemsize):
        y = builder.staged_output(y, aligned_rows=True)
    return with_tensors(call, y, weight=weight, x=x)


def tiling(call: GemvCall, weight: TensorSpec, x: TensorSpec, tile: Tile) -> Interface:
    """What every kernel for many vectors takes."""
    problem = call.problem
    interface = common_interface(call, weight, x, -(-problem.vectors // tile.vectors))
    interface.add("i32", row_blocks=-(-problem.rows // tile.rows), units=_units(problem))
    interface.constants |= {"kVectors": tile.vectors, "kStrips": tile.strips, "kStages": tile.stages}
    return interface


def tile_notes(call: GemvCall, tile: Tile) -> dict[str, int]:
    passes = -(-call.problem.vectors // tile.vectors)
    return {"rows_per_block": tile.rows, "vectors_per_pass": tile.vectors, "passes": passes}


def _interface(call: GemvCall, tile: Tile) -> Interface:
    interface = tiling(call, call.arguments["weight"], call.arguments["x"], tile)
    interface.constants["kFormat"] = FORMATS[call.config.weight_format].index
    return interface


def _units(problem: GemvProblem) -> int:
    return -(-problem.length // UNIT)


def _sum(partial: TensorSpec, y: TensorSpec) -> Launch:
    parts, vectors, rows = partial.shape
    interface = Interface(constants={"Element": y.dtype})
    interface.add("const float*", partial=partial)
    interface.add("Element*", y=y)
    interface.add("i64", partial_stride=partial.strides[1], y_stride=y.strides[0])
    interface.add("i32", rows=rows, vectors=vectors, parts=parts)
    return interface.launch(
        "gemv/gemm/sum.cpp", "gemm_sum", -(-vectors * rows // _SUM_THREADS), _SUM_THREADS, 0
    )
