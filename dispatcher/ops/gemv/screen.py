"""GEMV's screen."""

from __future__ import annotations

from dataclasses import replace

from dispatcher.ops.common.quantized.formats import FORMATS
from dispatcher.ops.common.screening import ScreenInterface, distances_of
from dispatcher.ops.gemv.affine import AFFINE
from dispatcher.ops.gemv.problem import GemvCall
from dispatcher.ops.gemv.vectors import flat_call
from dispatcher.plugin import DATA_TYPES, Architecture, PlanBuilder, Screen, TensorSpec

_TEAM = 32


def screen(call: GemvCall, arch: Architecture) -> Screen:
    problem, format, builder = call.problem, FORMATS[call.config.weight_format], PlanBuilder()
    distances = distances_of("y", call.outputs["y"].shape)
    call = flat_call(call, builder, reads_y=True)
    interface = ScreenInterface(distances, _TEAM, DATA_TYPES[call.config.data_type])
    interface.constants |= {
        "kFormat": format.index,
        "kBlockLength": format.block_length,
        "kBlockBytes": format.block_bytes,
    }
    interface.read("weight", call.arguments["weight"], 2)
    interface.read("x", call.arguments["x"], 2)
    interface.read("y", call.outputs["y"], 2)
    numbers = []
    for name, default in AFFINE.items():
        value = call.arguments.get(name, default)
        is_tensor = isinstance(value, TensorSpec)
        interface.read(
            name, (value if value.size > 1 else replace(value, strides=(0,))) if is_tensor else None, 1
        )
        numbers.append(0 if is_tensor else value)
    interface.add("f64[4]", numbers=numbers)
    interface.add("i32", outputs=problem.rows, length=problem.length)
    builder.add(interface.screen("gemv.cpp", "screen_gemv"))
    return Screen(builder.build(), {"y": distances})
