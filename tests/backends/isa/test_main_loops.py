"""The instructions that AMD's main loops execute in bf16, for each 32 x 32 x 8 of their products.

A loop's are the difference between a long call and a short one. `pytest -s` prints them.
"""

from dataclasses import replace

import numpy as np
import pytest
from dispatcher_isa import count_instructions

from dispatcher import setup_dispatcher
from dispatcher.core.call.samples import sample_inputs
from dispatcher.core.plugins.registry import registry
from dispatcher.plugin import Variant

HEAD = {"batch": 1, "nhead_q": 1}
# The config, the variant, the sizes, the one that the loop runs along, and the multiply-adds for each of it.
LOOPS = {
    "prefill": ({"op": "fmha", "hdim_q": 128}, "mfma", HEAD | {"seqlen_q": 256}, "seqlen_k", 2 * 256 * 128),
    "backward": (
        {"op": "fmha_bwd", "hdim_q": 128},
        "mfma",
        HEAD | {"seqlen_k": 128},
        "seqlen_q",
        5 * 128 * 128,
    ),
    "q4_0": ({"op": "gemv", "weight_format": "q4_0"}, "portable", {"m": 256, "n": 256}, "k", 256 * 256),
}
LIMITS = {
    "gfx942": {"prefill": 7, "backward": 17, "q4_0": 17},
    "gfx950": {"prefill": 4.5, "backward": 7.5, "q4_0": 9.5},
}


class MainLaunch(Variant):
    """Plans as for a call that fills the GPU, and counts only the kernel with the loop."""

    def __init__(self, op, name):
        self.op, self.name = op, name
        self._variant = next(each for each in registry().variants(op) if each.name == name)

    def refusal(self, call, arch):
        return self._variant.refusal(call, arch)

    def plan(self, call, arch):
        plan = self._variant.plan(call, replace(arch, units=1))
        main = ("attention", "attention_backward", "gemm_portable")
        return replace(plan, launches=tuple(each for each in plan.launches if each.kernel.entry in main))


@pytest.mark.sweep
@pytest.mark.parametrize("arch", LIMITS)
@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_stays_short(loop, arch):
    config, variant, sizes, along, work = LOOPS[loop]
    op = setup_dispatcher(config | {"data_type": "bf16"}, f"isa:{arch}", MainLaunch(config["op"], variant))
    counts = []
    for length in (512, 1024):
        inputs = sample_inputs(op.config, sizes | {along: length}, 0)
        for name in inputs.keys() & {"q", "k"}:  # The samples' scores rise, which rescales the output often.
            inputs[name] = (
                np.random.default_rng(ord(name)).standard_normal(inputs[name].shape).astype(op.config.dtype)
            )
        if "weight" in inputs:
            inputs["weight"] = op.pack(inputs["weight"])
        with count_instructions() as executed:
            op(**inputs)
        counts.append(executed)
    each = {name: count / (512 * work / (32 * 32 * 8)) for name, count in (counts[1] - counts[0]).items()}
    print(
        f"\n{arch} {loop}: {sum(each.values()):.2f}",
        *(f"{name} {each[name]:.2f}" for name in sorted(each)),
        sep=", ",
    )
    assert each["matrix"] >= 0.5 and sum(each.values()) <= LIMITS[arch][loop]
