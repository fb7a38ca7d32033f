"""An append's screen: a launch for each new tensor, after one for the old rows of its cache."""

from __future__ import annotations

from dispatcher.ops.common.rotary.screen import rotary_interface
from dispatcher.ops.common.screening import distances_of
from dispatcher.ops.kv_append.problem import OUTPUTS, AppendCall, token_major
from dispatcher.plugin import Architecture, Launch, PlanBuilder, Screen, TensorSpec


def screen(call: AppendCall, arch: Architecture) -> Screen:
    builder, distances = PlanBuilder(), {}
    for name in call.problem.heads:
        output = OUTPUTS[name]
        if call.outputs[output].size:
            distances[output] = distances_of(output, call.outputs[output].shape[:-1])
            for source in (name,) if name == "q" else (f"{name}_cache", name):
                if call.arguments[source].size:
                    builder.add(_launch(call, source, distances[output]))
    return Screen(builder.build(), distances)


def _launch(call: AppendCall, source: str, distances: TensorSpec) -> Launch:
    config, problem, given = call.config, call.problem, call.arguments
    name, is_new = source[0], len(source) == 1
    axes = problem.axes_of(name)
    x = token_major(given[source], problem.new_axes if is_new else axes)
    scale = given.get(f"{name}_scale", 1.0) if is_new else 1.0
    scales = scale.broadcast_to(x.shape[2:3]) if isinstance(scale, TensorSpec) else None
    dtype = config.dtype if name == "q" else config.kv_dtype
    interface = rotary_interface(config, given, x.shape, distances, dtype, turns=source in ("q", "k"))
    interface.constants["kClamps"] = dtype != config.dtype
    interface.read("x", x, 4)
    interface.read("out", token_major(call.outputs[OUTPUTS[name]], axes), 4)
    interface.add_tensor("const float*", "scales", scales, 1)
    interface.add_tensors(
        "const kd::i32*", 1, **{key: given.get(key) for key in ("cu_seqlens_q", "seqlens_k")}
    )
    interface.add_tensor("const kd::i32*", "block_table", given.get("block_table"), 2)
    steps = dict(zip(axes, distances.strides, strict=False))
    interface.add("i64[3]", distance_strides=[steps.get(axis, 0) for axis in "bsh"])
    interface.add("i32", tokens=x.shape[1], heads=x.shape[2], sequences=problem.sequences)
    interface.add("i32", page_size=problem.page_size, is_new=is_new, to_cache=name != "q")
    interface.add("f32", scale=1.0 if scales else scale)
    return interface.screen("kv_append.cpp", "screen_kv_append")
