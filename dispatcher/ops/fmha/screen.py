"""Attention's screen."""

from __future__ import annotations

from dispatcher.ops.common.attention.screen import attention_interface
from dispatcher.ops.common.screening import distances_of
from dispatcher.ops.fmha.problem import FmhaCall
from dispatcher.plugin import Plan, Screen


def screen(call: FmhaCall) -> Screen:
    distances = {"out": distances_of("out", call.outputs["out"].shape[:-1])}
    if "lse" in call.outputs:
        distances["lse"] = distances_of("lse", call.outputs["lse"].shape)
    interface = attention_interface(call, distances["out"])
    interface.add("float*", lse_distances=distances.get("lse"))
    return Screen(Plan((interface.screen("attention.cpp", "screen_attention"),)), distances)
