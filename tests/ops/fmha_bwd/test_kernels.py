"""The backward kernels, against the reference and against PyTorch."""

import numpy as np
import pytest
from dispatcher_emu import sanitize

from dispatcher import FmhaKernelConfig, setup_dispatcher
from tests.kernel_src.harness import arch_of
from tests.ops.fmha_bwd import oracle
from tests.ops.fmha_bwd.calls import (
    EVERYTHING,
    HEADS,
    ONE_HEAD,
    OPERANDS,
    PACKED,
    PLAIN,
    changed,
    gaussian,
    prepared,
)
from tests.support import on_target, planted, to_host

SHAPES = [
    ({}, HEADS),
    ({}, ONE_HEAD | {"seqlen_q": 1, "seqlen_k": 1}),
    ({}, HEADS | {"seqlen_q": 0, "seqlen_k": 9}),
    ({}, HEADS | {"seqlen_q": 9, "seqlen_k": 0}),
    ({"mask": "top_left"}, ONE_HEAD | {"seqlen_q": 129, "seqlen_k": 300, "dlse": True}),
    ({"mask": "bottom_right", "layout": "bshd"}, HEADS | {"seqlen_q": 200, "seqlen_k": 65}),
    ({"mask": "causal", "window_left": 70, "window_right": 9}, ONE_HEAD | {"seqlen_q": 400}),
    ({"mask": "bottom_right"}, PACKED),
    ({}, HEADS | {"seqlen_q": 20, "seqlens_k": [150, 0], "sinks": True}),
]


def hot(op, inputs, target):
    """Unchecked, and with no look at the lengths."""
    return to_host(op(**{name: on_target(x, target) for name, x in inputs.items()}))


def errors_over_plain(op, inputs, gradients):
    exact, plain = (oracle.gradients(op.config, inputs, dtype) for dtype in ("float64", op.config.dtype.name))
    triples = zip(gradients, plain, exact, strict=True)
    return [np.abs(ours - right).max() / np.abs(theirs - right).max() for ours, theirs, right in triples]


@pytest.mark.parametrize(("fields", "sizes"), SHAPES, ids=str)
def test_shapes_and_masks(fields, sizes, target):
    op, inputs = prepared(PLAIN | fields, sizes, target)
    assert not op.run(check="full", **inputs).check.unbounded


@pytest.mark.one_in(7)
def test_every_option_at_once(any_target):
    for sizes in (PACKED, HEADS | {"seqlen_q": 200, "seqlen_k": 300}):
        op, inputs = prepared(EVERYTHING, OPERANDS | sizes, any_target, arch_of(any_target).matrix)
        assert not op.run(check="full", **inputs).check.unbounded


@pytest.mark.sweep
@pytest.mark.parametrize("data_type", ["fp16", "fp32"])
@pytest.mark.parametrize("hdims", [(1, 33), (128, 128), (192, 128)], ids=str)
@pytest.mark.parametrize("name", ["sm_86", "sm_90", "gfx942", "gfx1100"])
def test_head_sizes(name, hdims, data_type):
    fields = {
        "hdim_q": hdims[0],
        "hdim_v": hdims[1],
        "data_type": data_type,
        "mask": "causal",
        "vlayout": "c",
    }
    op, inputs = prepared(fields, ONE_HEAD, f"emu:{name}", arch_of(f"emu:{name}").matrix)
    assert op.run(check="full", **inputs).check.passed


@pytest.mark.parametrize(
    "fields",
    [
        PLAIN,
        *(
            pytest.param({"hdim_q": 64, "data_type": name}, marks=pytest.mark.sweep)
            for name in ("fp16", "fp32")
        ),
    ],
    ids=str,
)
@pytest.mark.parametrize("mask", ["no", "causal"])
def test_errors_are_at_most_twice_those_of_plain_attention(fields, mask, target):
    op, inputs = prepared(fields | {"mask": mask}, {"batch": 1, "nhead_q": 4, "seqlen_q": 200}, target)
    inputs = gaussian(op, inputs)
    assert max(errors_over_plain(op, inputs, hot(op, inputs, target))) <= 2


def test_rows_that_see_no_key_give_zeros(target):
    op, inputs = prepared(PLAIN | {"mask": "bottom_right"}, HEADS | {"seqlen_q": 99, "seqlen_k": 20}, target)
    dlse = np.where(np.isinf(inputs["lse"]), np.float32(np.nan), 0)  # As a merge of parts may leave it.
    dq, dk, dv = op.run(dlse=dlse, **inputs).output
    assert not dq[:, :, :79].any() and dq[:, :, 80:].any(axis=3).all() and np.isfinite(dk + dv).all()


@pytest.mark.parametrize("huge", [np.finfo(np.float32).min, -1e9, -1e5])
def test_rows_that_a_huge_bias_hides_give_finite_gradients(huge):
    op, inputs = prepared({"hdim_q": 32}, ONE_HEAD | {"seqlen_q": 40, "seqlen_k": 70})
    bias = np.zeros((40, 70), np.float32)
    bias[:9] = bias[:, :5] = huge
    inputs = gaussian(op, inputs) | {"bias": bias}
    forward = setup_dispatcher(FmhaKernelConfig(hdim_q=32, lse=True), "emu")
    inputs["o"], inputs["lse"] = forward(inputs["q"], inputs["k"], inputs["v"], bias=bias)
    gradients = op(**inputs)
    assert not op.verify(gradients, **inputs).failures
    for ours, theirs in zip(gradients, oracle.gradients(op.config, inputs, "float32"), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=0.02)


def test_spare_tokens_get_zeros(target):
    op, inputs = prepared(PLAIN, {"seqlens_q": [70, 9, 80], "seqlens_k": [3, 140, 150]}, target)
    inputs = changed(op, inputs, **{name: inputs[name][:-1] for name in ("cu_seqlens_q", "cu_seqlens_k")})
    dq, dk, dv = op.run(**inputs).output
    assert not (dq[79:].any() or dk[143:].any() or dv[143:].any())


@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
@pytest.mark.parametrize("offsets", [[1, 70, 79], [0, 79, 70], [0, -5, 79], [0, 70, 2**31 - 1]], ids=str)
def test_a_wrong_offset_gives_nan(name, offsets, target, monkeypatch):
    op, inputs = prepared(PLAIN, {"seqlens_q": [70, 9], "seqlens_k": [70, 9]}, target)
    monkeypatch.setattr(op.op, "check_values", lambda *_: None)
    monkeypatch.setattr(op.op, "work_of_values", lambda call, _: op.op.work(call))
    for gradient in hot(op, inputs | {name: np.array(offsets, np.int32)}, target):
        assert np.isnan(gradient).all()


@pytest.mark.parametrize("sizes", [HEADS, PACKED], ids=["dense", "packed"])
def test_a_gradient_of_one_broadcast_number(sizes, target):
    op, inputs = prepared(PLAIN, sizes, target)
    assert op.run(
        **inputs | {"dout": np.broadcast_to(np.ones((), op.config.dtype), inputs["o"].shape)}
    ).check.passed


@pytest.mark.sweep
def test_small_fp16_gradients_survive_a_unit_that_flushes_subnormals():
    op, inputs = prepared({"hdim_q": 32}, ONE_HEAD, "emu:gfx90a")
    inputs = gaussian(op, inputs)
    assert op.run(**inputs | {"dout": inputs["dout"] / 512}).check.passed


def test_scratch_memory_is_linear_in_the_length():
    op, inputs = prepared(PLAIN | {"deterministic": True}, ONE_HEAD, "emu:sm_80")

    def scratch(length):
        shaped = {name: np.empty((1, 1, length, *x.shape[3:]), x.dtype) for name, x in inputs.items()}
        return op.explain(**shaped).scratch_bytes

    assert 0 < scratch(2**16) <= 16 * scratch(2**12)


@pytest.mark.parametrize("mask", ["no", "causal"])
@pytest.mark.parametrize("portable", [False, True])
def test_deterministic_runs_give_the_same_bits(mask, portable, gpu_target):
    variant = arch_of(gpu_target).matrix if portable else None
    op, inputs = prepared(
        PLAIN | {"mask": mask, "deterministic": True}, HEADS | {"seqlen_q": 1100}, gpu_target, variant
    )
    runs = [hot(op, inputs, gpu_target) for _ in range(8)]
    assert len({b"".join(each.tobytes() for each in run) for run in runs}) == 1
    assert op.verify(runs[0], **inputs).passed


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["sm_80", "gfx942", "gfx1100"])
def test_the_sanitizer_finds_nothing(name):
    op, inputs = prepared(EVERYTHING, OPERANDS | PACKED | {"nhead_q": 2, "nhead_k": 1}, f"emu:{name}")
    with sanitize():
        assert op.run(**inputs).check.passed


FAULTS = [
    ("dq", "finish.cpp", ": p.host_scale)", ": p.host_scale * 1.01f)"),
    ("dq", "prepare.cpp", "delta -= p.dlse", "delta += p.dlse"),
    ("dk", "portable.cpp", "with_scale(end, end.host_scale)", "1.01f * end.host_scale"),
    ("dv", "portable.cpp", "add_product(dv,", "if (step.steps_left > 1) add_product(dv,"),
    ("dq", "work.h", "shift - p.window_right, 0)", "shift + 1, 0)"),
    ("dq", "arithmetic.h", "fma(-score, score, 1.f)", "1.f"),
    ("dbias", "bias.cpp", "find_gradients<true>", "find_gradients<false>"),
    ("dsinks", "sinks.cpp", "i = 1; i < kThreads", "i = 2; i < kThreads"),
]


@pytest.mark.one_in(len(FAULTS))
@pytest.mark.parametrize(("name", "file", "old", "new"), FAULTS)
def test_a_planted_fault_is_caught(name, file, old, new):
    variant = planted("fmha_bwd/mfma", f"fmha/backward/{file}", old, new)
    op, inputs = prepared(EVERYTHING, OPERANDS | PACKED, "emu:gfx942", variant)
    at = [f"d{each}" for each in op.config.differentiated].index(name)
    outputs = [
        exact.astype(inputs[each].dtype)
        for exact, each in zip(op.reference(**inputs), op.config.differentiated, strict=True)
    ]
    outputs[at] = op(**inputs)[at]
    verdict = op.verify(outputs, **inputs)
    assert verdict.failures and verdict.worst_output == name


def test_a_real_layer_is_as_accurate_as_in_plain_attention(layer12, target):
    op, inputs = prepared(
        PLAIN | {"mask": "causal"}, {"batch": 1, "nhead_q": 9, "nhead_k": 3, "seqlen_q": 150}, target
    )
    inputs = changed(op, inputs, **{name: layer12[name] for name in "qkv"})
    assert max(errors_over_plain(op, inputs, op.run(**inputs).output)) <= 2


@pytest.mark.sweep
def test_in_float32_a_row_with_one_key_passes_nothing_to_its_score(target):
    """dP and delta are then the same sum, and the matrix unit's errors must cancel."""
    fields = {"hdim_q": 64, "data_type": "fp32", "mask": "causal", "window_left": 0}
    op, inputs = prepared(fields, ONE_HEAD, target)
    dq, dk, _ = hot(op, gaussian(op, inputs), target)
    assert not dq.any() and not dk.any()
