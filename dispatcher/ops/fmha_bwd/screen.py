"""The screen of dQ, dK and a row-major dV."""

from __future__ import annotations

from dispatcher.ops.common.attention.screen import as_bhsd, attention_interface
from dispatcher.ops.common.screening import distances_of
from dispatcher.ops.fmha_bwd.problem import BackwardCall, forward_call
from dispatcher.plugin import Launch, Plan, Screen


def screen(call: BackwardCall) -> Screen | None:
    config, given, outputs = call.config, call.arguments, call.outputs
    if not (outputs["dq"].size and outputs["dk"].size):
        return None
    packed, by_column = "cu_seqlens_q" in given, config.vlayout == "c"
    axes = "shd" if packed else config.layout
    names = ("dq", "dk") if by_column else ("dq", "dk", "dv")
    distances = {name: distances_of(name, outputs[name].shape[:-1]) for name in names}

    def launch(name: str) -> Launch:
        interface, dlse = attention_interface(forward_call(call), distances[name], True), given.get("dlse")
        interface.constants["kOfKeys"] = name == "dk"
        if not (given["dout"].has_aligned_rows() and given["o"].has_aligned_rows()):
            interface.constants["kRun"] = 1
        interface.read("dout", as_bhsd(given["dout"], axes), 4)
        interface.read("dlse", dlse and as_bhsd(dlse, "hs" if packed else "bhs"), 4)
        interface.read("gradient", as_bhsd(outputs[name], axes), 4)
        interface.read("dv", as_bhsd(outputs["dv"], "bhds" if by_column else axes), 4)
        interface.add("float*", dv_distances=distances.get("dv"))
        return interface.screen("attention_backward.cpp", "screen_attention_backward")

    return Screen(Plan((launch("dq"), launch("dk"))), distances)
