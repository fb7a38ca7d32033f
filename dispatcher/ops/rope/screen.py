"""RoPE's screen: one launch for each tensor."""

from __future__ import annotations

from dispatcher.ops.common.rotary.screen import rotary_interface
from dispatcher.ops.common.screening import distances_of
from dispatcher.ops.rope.problem import RopeCall, output_name, token_major
from dispatcher.plugin import Architecture, PlanBuilder, Screen


def screen(call: RopeCall, arch: Architecture) -> Screen:
    config, problem, given = call.config, call.problem, call.arguments
    builder, distances = PlanBuilder(), {}
    for name in (name for name, heads in problem.heads.items() if heads):
        output = output_name(name)
        distances[output] = distances_of(output, given[name].shape[:-1])
        shape = token_major(config, given[name]).shape
        interface = rotary_interface(config, given, shape, distances[output], given[name].dtype)
        interface.constants |= {"kTokenAxis": config.layout.index("s"), "kInverse": config.inverse}
        interface.read("x", given[name], 4)
        interface.read("out", call.outputs[output], 4)
        interface.add("i64[4]", shape=given[name].shape)
        builder.add(interface.screen("rope.cpp", "screen_rope"))
    return Screen(builder.build(), distances)
