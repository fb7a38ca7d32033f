"""Sample calls that are too large are refused before their inputs are made."""

import numpy as np
import pytest

from dispatcher import InputError, UnsupportedError, setup_dispatcher, validate
from dispatcher.core import limits
from dispatcher.core.request import Request
from dispatcher.core.samples import sample_inputs

WINDOW = {"op": "fmha", "mask": "bottom_right", "window_left": 40}
CALLS = [
    ({"op": "fmha"}, {"bias": "float32"}),
    ({"op": "fmha", "mask": "causal"}, {"packed": True, "batch": 5}),
    (WINDOW, {"seqlen_q": 700, "seqlen_k": 600}),
    ({"op": "gemv"}, {"m": 3}),
    ({"op": "gemv", "weight_format": "q4_k"}, {}),
    ({"op": "rope"}, {}),
    ({"op": "reduce", "function": "softmax", "data_type": "fp32"}, {}),
]


@pytest.mark.parametrize(("config", "sizes"), CALLS)
def test_the_estimate_is_near_the_work_of_the_real_call(config, sizes):
    dispatcher = setup_dispatcher(config, "emu")
    op, config = dispatcher.op, dispatcher.config
    inputs = sample_inputs(config, sizes, 0)
    real = op.work_of_values(Request(op, config, (), inputs, None).call, inputs)
    estimate = op.sample_work(config, np.random.default_rng(0), **sizes)
    assert estimate.bytes == pytest.approx(real.bytes, rel=0.1)
    if op.name == "reduce":
        assert 0 < estimate.flops <= real.flops
    else:
        assert estimate.flops == pytest.approx(real.flops, rel=0.05)


@pytest.mark.parametrize(("config", "sizes"), CALLS)
def test_inputs_beyond_the_hosts_memory_are_not_made(config, sizes, monkeypatch):
    monkeypatch.setattr(limits, "_host_bytes", lambda: 10_000)
    with pytest.raises(InputError, match="do not fit in this machine's memory"):
        sample_inputs(setup_dispatcher(config, "emu").config, sizes, 0)


def test_a_narrow_window_over_a_long_sequence_is_not_refused():
    fmha = setup_dispatcher(WINDOW, "emu")
    limits.refuse_hours(fmha.op.sample_work(fmha.config, np.random.default_rng(0), seqlen_q=2**20), "emu")
    with pytest.raises(UnsupportedError, match="would take emu:sm_80"):
        sample_inputs(
            fmha.config.model_copy(update={"window_left": None}), {"seqlen_q": 2**18}, 0, ["emu:sm_80"]
        )


def test_validation_calls_a_case_of_hours_unsupported_and_makes_no_inputs():
    report = validate([{"config": {"op": "fmha"}, "sizes": {"seqlen_q": 2**18}}], ["emu:gfx942"], workers=1)
    (outcome,) = report.cases[0].outcomes
    assert (outcome.status, report.cases[0].digest) == ("unsupported", None)
    assert "hours or more" in outcome.message
