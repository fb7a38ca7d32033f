"""What attention's screens share. They lay out the tensors anew, since they check the variants' way."""

from __future__ import annotations

from dataclasses import replace

from dispatcher.ops.common.attention.dropout import add_dropout
from dispatcher.ops.common.attention.mods import (
    add_mod_tensors,
    declaration,
    mask_function,
    score_function,
    slots_of,
)
from dispatcher.ops.common.attention.problem import AttentionCall
from dispatcher.ops.common.kv_scales import add_scales
from dispatcher.ops.common.screening import ScreenInterface
from dispatcher.plugin import TensorSpec

_TEAM, _RUN = 8, 8
_ALL_KEYS = 2**32


def attention_interface(
    call: AttentionCall, distances: TensorSpec, backward: bool = False
) -> ScreenInterface:
    """`Attention` in kernel_src/screen/attention.h."""
    config, problem, given = call.config, call.problem, call.arguments
    packed, paged = "cu_seqlens_q" in given, "block_table" in given
    q_axes = "shd" if packed else config.layout
    k_axes = "bshd" if paged else q_axes
    tensors = {
        "q": as_bhsd(given["q"], q_axes),
        "k": as_bhsd(given["k"], k_axes),
        "v": as_bhsd(given["v"], "bhds" if config.vlayout == "c" else k_axes),
    }
    lse = call.outputs.get("lse")
    bias, slopes = given.get("bias"), given.get("alibi_slopes")

    interface = ScreenInterface(distances, _TEAM, config.dtype)
    interface.headers["screen/mods.h"] = _mods(call, backward)
    add_mod_tensors(interface, call)
    interface.constants |= {
        "kHeadQ": config.hdim_q,
        "kHeadV": config.hdim_v,
        "kRun": _RUN if all(x.has_aligned_rows() and not x.shape[3] % _RUN for x in tensors.values()) else 1,
        "kBias": 0 if bias is None else 1 + (bias.dtype == bool),
        "kSoftcap": config.softcap is not None,
        "kDropout": config.dropout,
    }
    for name, tensor in (tensors | {"out": as_bhsd(call.outputs["out"], q_axes)}).items():
        interface.read(name, tensor, 4)
    interface.read("lse", lse and as_bhsd(lse, "hs" if packed else "bhs"), 4)
    interface.read("bias", bias and bias.broadcast_to((1,) * (4 - bias.ndim) + bias.shape), 4)
    interface.read("slopes", slopes and slopes.broadcast_to((problem.batch, problem.nhead_q)), 2)
    interface.read("sinks", given.get("sinks"), 1)
    lengths = {name: given.get(name) for name in ("cu_seqlens_q", "cu_seqlens_k", "seqlens_k")}
    interface.add_tensors("const kd::i32*", 1, **lengths)
    interface.add_tensor("const kd::i32*", "block_table", given.get("block_table"), 2)

    batch, heads, tokens, _ = tensors["q"].shape
    interface.add("i32", batch=batch, heads=heads, tokens=tokens, group=heads // problem.nhead_k)
    interface.add("i32", sequences=problem.batch, keys=problem.seqlen_k, page_size=tensors["k"].shape[2])
    interface.add("i64[3]", row_steps=[step or 1 for step in as_bhsd(distances, q_axes[:-1]).strides[:3]])
    interface.add("i32", top_left=config.mask == "top_left")
    interface.add("i64", before=_ALL_KEYS if config.window_left is None else config.window_left)
    interface.add("i64", after=_ALL_KEYS if config.mask == "no" else config.window_right or 0)
    interface.add("f32", scale=given.get("scale", problem.scale), softcap=config.softcap or 0)
    add_dropout(interface, call)
    add_scales(interface, call, problem.nhead_k)
    return interface


def as_bhsd(tensor: TensorSpec, axes: str) -> TensorSpec:
    """An axis that the tensor lacks gets one element."""
    known = dict(zip(axes, zip(tensor.shape, tensor.strides, strict=True), strict=True))
    shape, strides = zip(*(known.get(axis, (1, 0)) for axis in "bhsd"), strict=True)
    return replace(tensor, shape=shape, strides=strides)


def _mods(call: AttentionCall, backward: bool) -> str:
    score, mask = (find(call.config, call.arguments) for find in (score_function, mask_function))
    slots = slots_of(call.config)
    return "\n".join(
        [
            declaration(call),
            score.cpp("score_mod", slots) if score else "#define score_mod(p, score, ...) (score)",
            score.derivative.cpp("score_mod_slope", slots)
            if score and backward
            else "#define score_mod_slope(...) 1.f",
            mask.cpp("mask_mod", slots) if mask else "#define mask_mod(...) true",
            "",
        ]
    )
