"""The two kernels for a few vectors, and the plans that launch them."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from itertools import product, starmap
from typing import Any, TypeAlias

import numpy as np

from dispatcher.errors import UnsupportedError
from dispatcher.ops.common.interface import Interface
from dispatcher.ops.common.quantized.formats import FORMATS, INT8
from dispatcher.ops.common.quantized.packing import TILE_ROWS, UNIT, streamable
from dispatcher.ops.gemv.affine import add_affine
from dispatcher.ops.gemv.config import GemvConfig
from dispatcher.ops.gemv.problem import GemvCall, GemvProblem
from dispatcher.ops.gemv.tuning import DOT, MATRIX, ONE_ROUND, DotTuning, MatrixTuning, Regime, tiles_per_unit
from dispatcher.ops.gemv.vectors import copy_kernels, flat_call, readable_x
from dispatcher.plugin import Architecture, Kernel, Plan, PlanBuilder, TensorSpec, Variant, copy_kernel

VECTORS = (1, 2, 4, 8)
"""There is a kernel for each of these counts of vectors in one pass over the weights."""

_Design: TypeAlias = tuple[Kernel, int]
"""With the rows of a block."""


class _Gemv(Variant[GemvConfig, GemvProblem]):
    op = "gemv"
    takes_scalars = True

    @abstractmethod
    def _design(self, interface: Interface, call: GemvCall, arch: Architecture, regime: Regime) -> _Design:
        """Adds what only this kernel takes."""

    def kernels(self, call: GemvCall, arch: Architecture) -> Iterable[Kernel]:
        if self.refusal(call, arch) is not None:
            return ()
        copies, call = copy_kernels(call), flat_call(call, PlanBuilder())
        weight, x = call.arguments["weight"], call.arguments["x"]
        if needs_copy(weight):
            copies.append(copy_kernel(1))
        alignments = (True, False) if weight.packing is None else (True,)
        regimes = starmap(Regime, product(VECTORS, alignments, (0, *ONE_ROUND)))
        own = [
            self._design(common_interface(call, weight, x, 1), call, arch, regime)[0] for regime in regimes
        ]
        return {kernel.key: kernel for kernel in own + copies}.values()

    def plan(self, call: GemvCall, arch: Architecture) -> Plan:
        problem, y, builder = call.problem, call.outputs["y"], PlanBuilder()
        if problem.length == 0:
            builder.fill(y, 0)
            return builder.build()
        call = flat_call(call, builder)
        weight, x = call.arguments["weight"], readable_x(call, builder)
        packed = weight.packing is not None
        if needs_copy(weight):
            weight = builder.staged_input(weight, aligned_rows=not packed)
        vectors = next(count for count in VECTORS if count >= min(problem.vectors, VECTORS[-1]))
        passes = -(-problem.vectors // vectors)
        tiles = tiles_per_unit(arch, problem.rows, problem.length)
        regime = Regime(vectors, packed or weight.has_aligned_rows(), tiles)
        interface = common_interface(call, weight, x, passes)
        kernel, block_rows = self._design(interface, call, arch, regime)
        blocks = expect_blocks(call, arch, -(-problem.rows // block_rows) * passes, kernel.threads)
        builder.launch(kernel, blocks, interface.arguments, early_start=True)
        floats = arch.describe_products(x.dtype.name, keep_subnormals=True)
        return builder.build(
            packed=packed,
            rows_per_block=block_rows,
            vectors_per_pass=vectors,
            passes=passes,
            products="dot in int8" if problem.integer else floats,
        )


class MatrixGemv(_Gemv):
    """A floating-point x, on the matrix unit. A sweep forces `tuning`."""

    name = "matrix"

    def __init__(self, tuning: MatrixTuning | None = None) -> None:
        self._tuning = tuning

    def refusal(self, call: GemvCall, arch: Architecture) -> str | None:
        return "x has 8 bits; it takes a floating-point x" if call.problem.integer else None

    def _design(self, interface: Interface, call: GemvCall, arch: Architecture, regime: Regime) -> _Design:
        format = FORMATS[call.config.weight_format]
        packed = call.arguments["weight"].packing is not None and format is not INT8
        key = {"x": call.config.data_type, "weight": "packed" if packed else "raw", "format": format.name}
        tuning = self._tuning or MATRIX.choice(
            arch, vectors=regime.vectors, share=regime.tiles_per_unit, **key
        )
        aligned_units = regime.aligned and format.row_bytes(UNIT) % 16 == 0
        # Room for a unit and its misalignment. An odd count of 16 bytes spreads the rows over the banks.
        pitch = 16 * ((format.row_bytes(UNIT) + (0 if aligned_units else 31)) // 16 | 1)
        row_shared = 4 * VECTORS[-1] + (0 if packed else tuning.depth * pitch)
        units = -(-call.problem.length // UNIT)
        # Short rows need fewer waves each, so a block takes more of them.
        split = min(1 << ((units - 1) // tuning.depth).bit_length(), tuning.waves)
        teams = tuning.waves // split
        interface.add("i32", row_bytes=format.row_bytes(call.problem.length), units=units, split=split)
        interface.add("i32", log_split=split.bit_length() - 1, teams=teams, early_blocks=arch.units)
        interface.constants |= {
            "kFormat": format.index,
            "kPacked": packed,
            "kVectors": regime.vectors,
            "kTiles": tuning.tiles,
            "kDepth": tuning.depth,
            "kPrefetch": tuning.prefetch,
            "kApart": tuning.apart,
            "kFence": tuning.fence,
            "kRawPitch": pitch,
            "kAlignedUnits": aligned_units,
        }
        threads, wave_rows = tuning.waves * arch.wave_size, tuning.tiles * TILE_ROWS
        shared = tuning.waves * wave_rows * row_shared
        if tuning.min_blocks == regime.tiles_per_unit and "tma" in arch.features:
            # Blocks that start early go wherever there is room, so leave none beyond an even share.
            shared = max(shared, arch.shared_per_unit // (tuning.min_blocks + 1))
        kernel = interface.kernel("gemv/matrix.cpp", "gemv_matrix", threads, shared, tuning.min_blocks)
        return kernel, teams * wave_rows


class DotGemv(_Gemv):
    """An 8-bit x, with dot-product instructions and exact sums. A sweep forces `tuning`."""

    name = "dot"

    def __init__(self, tuning: DotTuning | None = None) -> None:
        self._tuning = tuning

    def refusal(self, call: GemvCall, arch: Architecture) -> str | None:
        return None if call.problem.integer else "x is floating-point; it takes an int8 or uint8 x"

    def _design(self, interface: Interface, call: GemvCall, arch: Architecture, regime: Regime) -> _Design:
        tuning = self._tuning or DOT.choice(arch, vectors=regime.vectors)
        # Each sum has a total of 64 bits, and 32 bits from every wave.
        sums = (tuning.rows + 1) * (regime.vectors + 1)
        pieces = call.problem.length // 16 if regime.aligned else 0
        interface.add("u32", x_flip=flip_of(call.arguments["x"]))
        interface.add("i32", symmetric=call.computed(is_symmetric), aligned_pieces=pieces)
        interface.constants |= {
            "kVectors": regime.vectors,
            "kRows": tuning.rows,
            "kDepth": tuning.depth,
            "kPrefetchBytes": tuning.prefetch_bytes,
        }
        shared = sums * (8 + 4 * tuning.threads // arch.wave_size)
        kernel = interface.kernel("gemv/dot.cpp", "gemv_dot", tuning.threads, shared, tuning.min_blocks)
        return kernel, tuning.rows


def common_interface(call: GemvCall, weight: TensorSpec, x: TensorSpec, passes: int) -> Interface:
    """What every kernel takes of a flat call."""
    problem, y = call.problem, call.outputs["y"]
    interface = Interface(constants={"Element": y.dtype})
    interface.add("const kd::u8*", weight=weight)
    interface.add("const void*", x=x)
    interface.add("Element*", y=y)
    interface.add("i64", weight_stride=weight.strides[0], x_stride=x.strides[0])
    interface.add("i64[2]", y_strides=y.strides)
    interface.add("i32", rows=problem.rows, length=x.shape[-1], vectors=problem.vectors)
    interface.add("Divisor", passes=passes)
    interface.add("u32", weight_flip=flip_of(weight))
    add_affine(interface, call)
    return interface


def expect_blocks(call: GemvCall, arch: Architecture, blocks: int, threads: int) -> int:
    if blocks > min(2**31 - 1, arch.max_threads_x // threads):
        shape = (*call.problem.vector_shape, call.problem.rows)
        raise UnsupportedError(f"y has shape {shape}, too large for one launch on {arch.name}; split x")
    return blocks


def flip_of(tensor: TensorSpec) -> int:
    """The mask that turns a word of its bytes into signed ones."""
    return 0x80808080 if tensor.dtype == np.uint8 else 0


def is_symmetric(given: Mapping[str, Any]) -> bool:
    """Whether both zero points are known to be 0, once the bytes are signed."""
    zero_points = {"weight": "weight_zero_point", "x": "input_zero_point"}
    return all(given.get(zero, 0) == flip_of(given[tensor]) & 128 for tensor, zero in zero_points.items())


def needs_copy(weight: TensorSpec) -> bool:
    """The kernels read raw rows of any stride and alignment, as long as each is contiguous."""
    if weight.packing is not None:
        return not streamable(weight)
    return weight.strides[1] != 1 and weight.shape[1] > 1
