"""RoPE's screen: one launch for each tensor."""

from __future__ import annotations

import math

from dispatcher.ops.common.screening import ScreenInterface, distances_of
from dispatcher.ops.rope.problem import RopeCall, output_name
from dispatcher.plugin import DATA_TYPES, Architecture, PlanBuilder, Screen

_TEAM = 16


def screen(call: RopeCall, arch: Architecture) -> Screen:
    config, problem, given = call.config, call.problem, call.arguments
    builder, distances, positions = PlanBuilder(), {}, given.get("positions")
    for name in (name for name, heads in problem.heads.items() if heads):
        output = output_name(name)
        distances[output] = distances_of(output, given[name].shape[:-1])
        interface = ScreenInterface(distances[output], _TEAM, DATA_TYPES[config.data_type])
        interface.constants |= {
            "kTokenAxis": config.layout.index("s"),
            "kInverse": config.inverse,
            "kInterleaved": config.style == "interleaved",
        }
        interface.read("x", given[name], 4)
        interface.read("out", call.outputs[output], 4)
        interface.read("positions", positions and positions.broadcast_to((problem.batch, problem.seqlen)), 2)
        for table, axes in (("cos", 2), ("sin", 2), ("inv_freq", 1)):
            interface.read(table, given.get(table), axes)
        interface.add("f64", log2_ratio=-math.log2(config.base) / config.pairs)
        interface.add("i64[4]", shape=given[name].shape)
        interface.add("i32", pairs=config.pairs)
        builder.add(interface.screen("rope.cpp", "screen_rope"))
    return Screen(builder.build(), distances)
