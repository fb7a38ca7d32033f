"""Configs and a suite as users store them. Later releases must read them, so they are never rewritten."""

from pathlib import Path

import pytest

from dispatcher import FmhaKernelConfig, GemvConfig, ReduceConfig, RopeConfig, setup_dispatcher
from dispatcher.validation.suite import Suite

STORED = Path(__file__).parent / "data" / "stored"
CONFIGS = {
    "fmha.toml": FmhaKernelConfig(
        target="emu:sm_80",
        data_type="bf16",
        hdim_q=96,
        hdim_v=64,
        vlayout="c",
        layout="bshd",
        mask="bottom_right",
        window_left=100,
        window_right=3,
        softcap=30.0,
        lse=True,
    ),
    "rope.json": RopeConfig(
        data_type="fp32", hdim=80, style="half", base=500000, rotary_dim=32, layout="bhsd"
    ),
    "gemv.toml": GemvConfig(weight_format="q6_k", data_type="bf16"),
    "reduce.toml": ReduceConfig(function="layernorm", data_type="fp32"),
}


@pytest.mark.parametrize("file", CONFIGS)
def test_a_stored_config_opens_whole(file):
    assert setup_dispatcher(STORED / file).config == CONFIGS[file]


def test_a_stored_suite_opens_whole():
    suite = Suite(STORED / "suite.toml")
    assert (suite.name, suite.timeout, suite.targets) == ("stored", 60, ["emu:gfx942"])
    *inline, beside, shipped = suite
    for case, data_type in zip(inline, ("fp16", "bf16"), strict=True):
        assert case.name == f"inline (data_type={data_type}, seqlen_k=65)"
        assert case.config == FmhaKernelConfig(hdim_q=64, data_type=data_type)
        assert case.sizes == {"batch": 1, "bias": "bool", "seqlen_k": 65}
        assert (case.variant, case.seed) == ("mfma", 3)
    assert (beside.name, beside.config, beside.seed) == ("gemv 2", CONFIGS["gemv.toml"], 7)
    assert (shipped.name, shipped.config.op, shipped.config.data_type) == ("rope 3", "rope", "fp16")
