"""Sample calls that are too large are refused before their inputs are made."""

import tracemalloc

import numpy as np
import psutil
import pytest

from dispatcher import InputError, UnsupportedError, setup_dispatcher, validate
from dispatcher.core.call import limits
from dispatcher.core.call.request import Request
from dispatcher.core.call.samples import read_sizes, sample_inputs
from dispatcher.plugin import Op, expect_choice, expect_sizes

WINDOW = {"op": "fmha", "mask": "bottom_right", "window_left": 40}
CALLS = [
    ({"op": "fmha"}, {"bias": "float32"}),
    ({"op": "fmha", "mask": "causal"}, {"packed": True, "batch": 5}),
    ({"op": "fmha", "layout": "bshd"}, {"packed": True, "page_size": 1, "seqlens_k": [171, 170]}),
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
    assert estimate.flops == pytest.approx(real.flops)
    assert estimate.reference_seconds == pytest.approx(real.reference_seconds)
    assert estimate.working_bytes == real.working_bytes


@pytest.mark.parametrize(("config", "sizes"), CALLS)
def test_inputs_beyond_the_hosts_memory_are_not_made(config, sizes, monkeypatch):
    monkeypatch.setattr(limits, "host_bytes", lambda: 10_000)
    with pytest.raises(InputError, match="do not fit in this machine's memory"):
        sample_inputs(setup_dispatcher(config, "emu").config, sizes, 0)


@pytest.mark.parametrize(
    ("config", "sizes"),
    [
        ({"op": "fmha"}, {"seqlen_q": 1, "seqlen_k": 4000, "page_size": 16}),
        ({"op": "gemv", "weight_format": "q4_0"}, {"n": 2048, "k": 4096}),
        ({"op": "rope"}, {"seqlen": 1000, "nhead_k": 0}),
        ({"op": "reduce", "function": "softmax"}, {"rows": 1000}),
    ],
)
def test_the_peak_of_making_the_inputs_counts(config, sizes, monkeypatch):
    config = setup_dispatcher(config, "emu").config
    sample_inputs(config, {}, 0)  # So that no import is measured.
    tracemalloc.start()
    try:
        sample_inputs(config, sizes, 0)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    monkeypatch.setattr(limits, "host_bytes", lambda: int(0.9 * peak))
    with pytest.raises(InputError, match="do not fit"):
        sample_inputs(config, sizes, 0)


@pytest.mark.parametrize(("container", "free"), [("max", 3 * 1024), ("2000", 2000)])
def test_other_processes_and_a_container_leave_less_memory(tmp_path, monkeypatch, container, free):
    (tmp_path / "memory.max").write_text(container + "\n")
    files = {tmp_path / path.rpartition("/")[2]: pattern for path, pattern in limits._LIMITS.items()}
    monkeypatch.setattr(limits, "_LIMITS", files)
    memory = psutil.virtual_memory()._replace(available=3 * 1024)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    assert limits.free_host_bytes() == free


def test_a_narrow_window_over_a_long_sequence_is_not_refused():
    fmha = setup_dispatcher(WINDOW, "emu")
    limits.refuse_hours(fmha.op.sample_work(fmha.config, np.random.default_rng(0), seqlen_q=2**20), "emu")
    with pytest.raises(UnsupportedError, match="would take emu:sm_80"):
        sample_inputs(
            fmha.config.model_copy(update={"window_left": None}), {"seqlen_q": 2**18}, 0, ["emu:sm_80"]
        )


def test_validation_calls_a_case_of_hours_unsupported_and_makes_no_inputs():
    report = validate(
        [{"config": {"op": "fmha"}, "sizes": {"seqlen_q": 2**19, "batch": 1, "nhead_q": 1}}],
        ["emu:gfx942"],
        workers=1,
    )
    (outcome,) = report.cases[0].outcomes
    assert (outcome.status, report.cases[0].digest) == ("unsupported", None)
    assert "hours; use a GPU" in outcome.message


def test_sizes_keep_their_order_and_get_the_ops_spelling():
    config = setup_dispatcher({"op": "fmha"}, "emu").config
    typed = {"Page Size": False, "NHeadQ": " 4", "BIAS": "FP32", "seqlens-k": ("1", np.int64(2)), "scale": 1}
    meant = {"page_size": False, "nhead_q": 4, "bias": "float32", "seqlens_k": [1, 2], "scale": 1}
    assert repr(read_sizes(config, typed)) == repr(meant)


def test_an_op_with_no_model_takes_the_usual_spellings_too(monkeypatch):
    def draw(op, config, rng, **sizes):
        expect_sizes("rope", sizes, ["row_count", "kind"])
        return {"rows": sizes["row_count"], "kind": expect_choice(sizes, "kind", ["fp16", "bf16"])}

    rope = setup_dispatcher({"op": "rope"}, "emu")
    monkeypatch.setattr(type(rope.op), "sizes_type", Op.sizes_type)
    monkeypatch.setattr(type(rope.op), "sample_inputs", draw)
    sizes = read_sizes(rope.config, {"RowCount": "3", "kind": "Half"})
    assert sample_inputs(rope.config, sizes, 0) == {"rows": 3, "kind": "fp16"}
    with pytest.raises(InputError, match="did you mean 'row_count'"):
        sample_inputs(rope.config, {"row_cont": 3}, 0)
