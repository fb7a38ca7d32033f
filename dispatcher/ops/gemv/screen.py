"""GEMV's screen."""

from __future__ import annotations

from dataclasses import replace

from dispatcher.ops.common.quantized.formats import FORMATS
from dispatcher.ops.common.screening import ScreenInterface, distances_of
from dispatcher.ops.gemv.affine import AFFINE
from dispatcher.ops.gemv.problem import GemvCall
from dispatcher.plugin import DATA_TYPES, Architecture, Plan, Screen, TensorSpec

_TEAM = 32


def screen(call: GemvCall, arch: Architecture) -> Screen:
    problem, format, y = call.problem, FORMATS[call.config.weight_format], call.outputs["y"]
    distances = distances_of("y", y.shape)
    interface = ScreenInterface(distances, _TEAM, DATA_TYPES[call.config.data_type])
    interface.constants |= {
        "kFormat": list(FORMATS).index(format.name),
        "kBlockLength": format.block_length,
        "kBlockBytes": format.block_bytes,
    }
    interface.read("weight", call.arguments["weight"], 2)
    interface.read("x", call.arguments["x"].broadcast_to((problem.vectors, problem.length)), 2)
    interface.read("y", y.broadcast_to((problem.vectors, problem.rows)), 2)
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
    return Screen(Plan((interface.screen("gemv.cpp", "screen_gemv"),)), {"y": distances})
