"""The two kernels of GEMV, and the plans that launch them."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from dispatcher.errors import UnsupportedError
from dispatcher.ops.gemv.affine import AFFINE_PARAMS, affine_arguments
from dispatcher.ops.gemv.config import GemvConfig
from dispatcher.ops.gemv.formats import FORMATS, INT8
from dispatcher.ops.gemv.packing import TILE_ROWS, UNIT
from dispatcher.ops.gemv.problem import GemvCall, GemvProblem
from dispatcher.ops.gemv.tuning import DotTuning, MatrixTuning, dot_tuning, matrix_tuning
from dispatcher.plugin import (
    DATA_TYPES,
    Architecture,
    Kernel,
    Plan,
    PlanBuilder,
    TensorSpec,
    Variant,
    copy_kernel,
)

VECTORS = (1, 2, 4, 8)
"""There is a kernel for each of these counts of vectors in one pass over the weights."""

_PARAMS = {
    "weight": "const kd::u8*",
    "x": "const void*",
    "y": "Element*",
    "weight_stride": "i64",
    "x_stride": "i64",
    "y_strides": "i64[2]",
    "rows": "i32",
    "length": "i32",
    "vectors": "i32",
    "passes": "Divisor",
    "weight_flip": "u32",
}


class _Gemv(Variant[GemvConfig, GemvProblem]):
    op = "gemv"

    @abstractmethod
    def _kernel(self, call: GemvCall, arch: Architecture, vectors: int) -> Kernel: ...

    @abstractmethod
    def _launch(
        self, call: GemvCall, kernel: Kernel, weight: TensorSpec, x: TensorSpec, arch: Architecture
    ) -> tuple[int, dict[str, Any]]:
        """The rows of a block, and the arguments that only this kernel has."""

    def kernels(self, call: GemvCall, arch: Architecture) -> Iterable[Kernel]:
        if self.refusal(call, arch) is not None:
            return ()
        x_size, y_size = call.arguments["x"].dtype.itemsize, call.outputs["y"].dtype.itemsize
        copies = [copy_kernel(x_size), copy_kernel(y_size, fill=True)]
        if call.arguments["weight"].strides[-1] != 1:
            copies.append(copy_kernel(1))
        return [*(self._kernel(call, arch, vectors) for vectors in VECTORS), *dict.fromkeys(copies)]

    def plan(self, call: GemvCall, arch: Architecture) -> Plan:
        problem, builder = call.problem, PlanBuilder()
        y = call.outputs["y"].broadcast_to((problem.vectors, problem.rows))
        if problem.length == 0:
            builder.fill(y, 0)
            return builder.build()
        weight, x = _readable_weight(call, builder), _readable_x(call, builder)
        vectors = next(count for count in VECTORS if count >= min(problem.vectors, VECTORS[-1]))
        passes = -(-problem.vectors // vectors)
        kernel = self._kernel(call, arch, vectors)
        block_rows, own = self._launch(call, kernel, weight, x, arch)
        blocks = -(-problem.rows // block_rows) * passes
        if blocks > min(2**31 - 1, arch.max_threads_x // kernel.threads):
            raise UnsupportedError(f"y has shape {y.shape}, too large for one launch on {arch.name}; split x")
        arguments = {
            "weight": weight,
            "x": x,
            "y": y,
            "weight_stride": weight.strides[0],
            "x_stride": x.strides[0],
            "y_strides": y.strides,
            "rows": problem.rows,
            "length": x.shape[1],
            "vectors": problem.vectors,
            "passes": passes,
            "weight_flip": _flip(weight),
        }
        builder.launch(kernel, blocks, arguments | own | affine_arguments(call.arguments), early_start=True)
        return builder.build(
            packed=call.arguments["weight"].packing is not None,
            rows_per_block=block_rows,
            vectors_per_pass=vectors,
        )


class MatrixGemv(_Gemv):
    """A floating-point x, on the matrix unit. A sweep forces `tuning`."""

    name = "matrix"

    def __init__(self, tuning: MatrixTuning | None = None) -> None:
        self._tuning = tuning

    def refusal(self, call: GemvCall, arch: Architecture) -> str | None:
        return "x has 8 bits; it takes a floating-point x" if call.problem.integer else None

    def _kernel(self, call: GemvCall, arch: Architecture, vectors: int) -> Kernel:
        format = FORMATS[call.config.weight_format]
        packed = call.arguments["weight"].packing is not None and format is not INT8
        tuning = self._tuning or matrix_tuning(arch, format.name, packed, vectors)
        # Room for a unit at any alignment. An odd count of 16 bytes spreads the rows over the banks.
        pitch = 16 * ((format.row_bytes(UNIT) + 31) // 16 | 1)
        row_shared = 4 * VECTORS[-1] + (0 if packed else tuning.depth * pitch)
        own_params = dict.fromkeys(("row_bytes", "units", "split", "log_split", "teams"), "i32")
        constants = {
            "Element": DATA_TYPES[call.config.data_type],
            "kFormat": list(FORMATS).index(format.name),
            "kPacked": packed,
            "kVectors": vectors,
            "kTiles": tuning.tiles,
            "kDepth": tuning.depth,
            "kPrefetch": tuning.prefetch,
            "kRawPitch": pitch,
        }
        return Kernel(
            "gemv/matrix.cpp",
            "gemv_matrix",
            tuning.waves * arch.wave_size,
            _PARAMS | own_params | AFFINE_PARAMS,
            constants,  # type: ignore[arg-type]
            shared_bytes=tuning.waves * tuning.tiles * TILE_ROWS * row_shared,
            min_blocks=tuning.min_blocks,
        )

    def _launch(
        self, call: GemvCall, kernel: Kernel, weight: TensorSpec, x: TensorSpec, arch: Architecture
    ) -> tuple[int, dict[str, Any]]:
        waves, units = kernel.threads // arch.wave_size, -(-call.problem.length // UNIT)
        constants: dict[str, Any] = dict(kernel.constants)
        # Short rows need fewer waves each, so a block takes more of them.
        split = min(1 << ((units - 1) // constants["kDepth"]).bit_length(), waves)
        return waves // split * constants["kTiles"] * TILE_ROWS, {
            "row_bytes": FORMATS[call.config.weight_format].row_bytes(call.problem.length),
            "units": units,
            "split": split,
            "log_split": split.bit_length() - 1,
            "teams": waves // split,
        }


class DotGemv(_Gemv):
    """An 8-bit x, with dot-product instructions and exact sums. A sweep forces `tuning`."""

    name = "dot"

    def __init__(self, tuning: DotTuning | None = None) -> None:
        self._tuning = tuning

    def refusal(self, call: GemvCall, arch: Architecture) -> str | None:
        return None if call.problem.integer else "x is floating-point; it takes an int8 or uint8 x"

    def _kernel(self, call: GemvCall, arch: Architecture, vectors: int) -> Kernel:
        tuning = self._tuning or dot_tuning(vectors)
        constants = {
            "Element": DATA_TYPES[call.config.data_type],
            "kVectors": vectors,
            "kRows": tuning.rows,
            "kDepth": tuning.depth,
            "kPrefetchBytes": tuning.prefetch_bytes,
        }
        return Kernel(
            "gemv/dot.cpp",
            "gemv_dot",
            tuning.threads,
            _PARAMS | {"x_flip": "u32", "aligned_pieces": "i32"} | AFFINE_PARAMS,
            constants,  # type: ignore[arg-type]
            shared_bytes=(tuning.rows + 1) * (vectors + 1) * (8 + 4 * tuning.threads // arch.wave_size),
        )

    def _launch(
        self, call: GemvCall, kernel: Kernel, weight: TensorSpec, x: TensorSpec, arch: Architecture
    ) -> tuple[int, dict[str, Any]]:
        rows: Any = kernel.constants["kRows"]
        aligned_pieces = call.problem.length // 16 if weight.has_aligned_rows() else 0
        return rows, {"x_flip": _flip(x), "aligned_pieces": aligned_pieces}


def _flip(tensor: TensorSpec) -> int:
    """The mask that turns a word of its bytes into signed ones."""
    return 0x80808080 if tensor.dtype == np.uint8 else 0


def _readable_weight(call: GemvCall, builder: PlanBuilder) -> TensorSpec:
    """The kernels read rows of any stride and alignment, as long as each is contiguous."""
    weight: TensorSpec = call.arguments["weight"]
    packing: Any = weight.packing
    if packing is not None:
        return replace(weight, shape=(packing.rows, packing.length), strides=(packing.padded_length, 1))
    if weight.strides[1] != 1 and weight.shape[1] > 1:
        return builder.staged_input(weight, aligned_rows=True)
    return weight


def _readable_x(call: GemvCall, builder: PlanBuilder) -> TensorSpec:
    """[M, K] with aligned rows. A floating-point x is read eight at a time, so zeros may follow K."""
    problem = call.problem
    x: TensorSpec = call.arguments["x"]
    if x.ndim == 1:
        x = replace(x, shape=(1, *x.shape), strides=(0, *x.strides))
    padding = 0 if problem.integer else -problem.length % 8
    if x.has_aligned_rows() and not padding:
        return x
    staged = builder.scratch((problem.vectors, problem.length + padding), x.dtype, aligned_rows=True)
    builder.copy(x, replace(staged, shape=x.shape))
    end = staged.offset + problem.length * x.dtype.itemsize
    builder.fill(replace(staged, shape=(problem.vectors, padding), offset=end), 0)
    return staged
