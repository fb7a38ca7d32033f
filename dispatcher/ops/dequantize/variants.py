"""The lookup's one kernel."""

from __future__ import annotations

import math
from collections.abc import Iterable

from dispatcher.errors import UnsupportedError
from dispatcher.ops.common.interface import Interface
from dispatcher.ops.common.quantized.formats import FORMATS
from dispatcher.ops.common.quantized.packing import CELLS, TILE_ROWS, UNIT, staged_bytes, streamable
from dispatcher.ops.dequantize.config import DequantizeConfig
from dispatcher.ops.dequantize.problem import DequantizeCall, DequantizeProblem
from dispatcher.plugin import Architecture, Kernel, Plan, PlanBuilder, Variant, copy_kernel


class PortableDequantize(Variant[DequantizeConfig, DequantizeProblem]):
    op, name = "dequantize", "portable"

    def refusal(self, call: DequantizeCall, arch: Architecture) -> str | None:
        return None

    def kernels(self, call: DequantizeCall, arch: Architecture) -> Iterable[Kernel]:
        """Whether a view needs a copy can depend on its sizes."""
        tensors = [call.outputs["rows"], call.arguments["indices"]]
        return [*super().kernels(call, arch), *(copy_kernel(each.dtype.itemsize) for each in tensors)]

    def plan(self, call: DequantizeCall, arch: Architecture) -> Plan:
        problem, format, builder = call.problem, FORMATS[call.config.weight_format], PlanBuilder()
        weight, indices, rows = call.arguments["weight"], call.arguments["indices"], call.outputs["rows"]
        packed, count, units = (
            weight.packing is not None,
            math.prod(problem.chosen),
            -(-problem.length // UNIT),
        )
        blocks = -(-count // TILE_ROWS) * units
        if blocks > min(2**31 - 1, arch.max_threads_x // CELLS):
            raise UnsupportedError(f"rows has shape {rows.shape}, too large for one launch on {arch.name}")
        if packed and not streamable(weight):
            weight = builder.staged_input(weight)
        if not indices.is_dense:
            indices = builder.staged_input(indices)
        if not (rows.is_dense and rows.has_aligned_rows()):
            rows = builder.staged_output(rows)

        interface = Interface(constants={"Element": rows.dtype, "kFormat": format.index, "kPacked": packed})
        interface.constants["Index"] = indices.dtype
        interface.add_tensor("const kd::u8*", "weight", weight, 2)
        interface.add("const Index*", indices=indices)
        interface.add("Element*", out=rows)
        interface.add("i64", count=count, row_bytes=format.row_bytes(problem.length))
        interface.add("i32", rows=problem.rows, length=problem.length)
        interface.add("Divisor", units=units)
        shared = 0 if packed else staged_bytes(format)
        kernel = interface.kernel("dequantize/dequantize.cpp", "dequantize", CELLS, shared)
        builder.launch(kernel, blocks, interface.arguments)
        return builder.build(packed=packed)
