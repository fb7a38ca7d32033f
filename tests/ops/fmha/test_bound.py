"""The check accepts the worst that a correct kernel may do, and rejects faults."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.fmha.features import FEATURES
from tests.ops.fmha.inputs import CHARACTERS, on_cpu, sample, with_character


def truncated(exact):
    rounded = exact.astype(np.float32)
    return np.where(np.abs(rounded) > np.abs(exact), np.nextafter(rounded, np.float32(0)), rounded)


def sloppy_attention(q, k, v, tile, lag, flush):
    """One head, by a kernel that takes every liberty: each addition truncates, the polynomial errs towards
    the large values, the running maximum lags, and subnormal operands are read as zero."""
    dtype = q.dtype

    def operand(array):
        wide = array.astype(dtype).astype(np.float64)
        return np.where(flush & (np.abs(wide) < float(ml_dtypes.finfo(dtype).smallest_normal)), 0, wide)

    def product(total, a, b):
        for index in range(len(b)):
            total = truncated(total + a[:, index, None] * b[index])
        return total

    q, k, v = map(operand, (q, k, v))
    factor = np.float64(np.float32(np.log2(np.e) / np.sqrt(q.shape[1])))
    scores = product(0.0, q, k.T).astype(np.float64)
    top = np.full((len(q), 1), -np.inf, np.float32)
    total, out = np.zeros_like(top), np.zeros((len(q), v.shape[1]), np.float32)
    for start in range(0, len(k), tile):
        part, values = scores[:, start : start + tile], v[start : start + tile]
        highest = (part.max(axis=1, keepdims=True) * factor).astype(np.float32)
        new_top = np.where(highest > top + lag, highest, top)
        rescale, top = np.exp2(top - new_top), new_top
        p = np.exp2((part * factor - top).astype(np.float32))
        p *= np.where(values[:, 0] > v[:, 0].mean(), 1 + 0.99e-4, 1 - 0.99e-4).astype(np.float32)
        total = total * rescale + p.sum(axis=1, keepdims=True)
        out = product(out * rescale, operand(p), values)
    return (out / total).astype(dtype), ((top + np.log2(total)) * np.float32(np.log(2)))[:, 0]


def judge_sloppy(fmha, inputs, *liberties):
    outputs = sloppy_attention(*(inputs[name][0, 0] for name in "qkv"), *liberties)
    return fmha.verify(tuple(output[None, None] for output in outputs), **inputs, check="full")


@settings(max_examples=120)
@given(
    data_type=st.sampled_from(["fp16", "bf16"]),
    hdim=st.sampled_from([1, 4, 64, 256]),
    keys=st.integers(1, 400),
    character=st.sampled_from(CHARACTERS),
    liberties=st.tuples(st.sampled_from([16, 128]), st.sampled_from([0, 8]), st.booleans()),
    seed=st.integers(0, 99),
)
def test_no_correct_kernel_is_rejected(data_type, hdim, keys, character, liberties, seed):
    fmha = on_cpu(data_type=data_type, hdim_q=hdim, hdim_v=8, lse=True)
    inputs = sample(fmha.config, seed, batch=1, nhead_q=1, seqlen_q=24, seqlen_k=keys)
    check = judge_sloppy(fmha, with_character(fmha.config, inputs, character, seed), *liberties)
    assert check.passed, check


@pytest.mark.parametrize("data_type", ["fp16", "bf16"])
@pytest.mark.parametrize("flush", [False, True])
def test_the_bound_is_nearly_reached_by_a_repeated_token(data_type, flush):
    """So it is a worst case, and no looser than it must be."""
    fmha = on_cpu(data_type=data_type, hdim_q=1, hdim_v=8, lse=True)
    dtype = fmha.config.dtype
    q = np.linspace(0.1, 12, 500).reshape(1, 1, -1, 1).astype(dtype)
    k, v = np.zeros((1, 1, 200, 1), dtype), np.tile(np.linspace(1, 2, 8), (1, 1, 200, 1)).astype(dtype)
    k[0, 0, 0], v[0, 0, 0] = 1, 0
    check = judge_sloppy(fmha, {"q": q, "k": k, "v": v}, 64, 0, flush)
    assert 0.5 < check.max_ratio <= 1, check


def test_truncation_over_many_equal_keys_is_allowed():
    fmha = on_cpu(hdim_q=4, hdim_v=8, lse=True)
    inputs = sample(fmha.config, batch=1, nhead_q=1, seqlen_q=8, seqlen_k=40_000)
    assert judge_sloppy(fmha, with_character(fmha.config, inputs, "repeated"), 128, 0, False).passed


def rounded(fmha, inputs):
    return fmha.reference(**inputs).astype(fmha.config.dtype)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("data_type", ["fp16", "bf16"])
@pytest.mark.parametrize("check", ["full", "sample"])
@pytest.mark.parametrize("fault", [{"window_left": 999}, {"window_left": 1001}, {"window_right": 1}])
def test_sample_inputs_show_one_key_among_a_thousand(data_type, check, fault):
    fields = {"data_type": data_type, "hdim_q": 64, "mask": "bottom_right", "window_left": 1000}
    fmha = on_cpu(**fields)
    inputs = sample(fmha.config, batch=1, nhead_q=1, seqlen_q=100, seqlen_k=1500)
    assert fmha.verify(rounded(fmha, inputs), **inputs, check=check, seed=0).passed
    assert (
        fmha.verify(rounded(on_cpu(**fields | fault), inputs), **inputs, check=check, seed=0).max_ratio > 10
    )


def test_sample_inputs_show_a_dropped_last_key_in_decode():
    fmha = on_cpu(data_type="bf16")
    inputs = sample(fmha.config, batch=1, nhead_q=1, seqlen_q=1, seqlen_k=32768)
    shortened = rounded(fmha, inputs | {"seqlens_k": np.int32([32767])})
    assert fmha.verify(shortened, **inputs).max_ratio > 10


def test_ignoring_q_and_k_shows_on_small_inputs():
    fmha = on_cpu()
    rng = np.random.default_rng(0)
    q, k, v = (0.1 * rng.standard_normal((3, 2, 8, 128, 128))).astype(np.float16)
    ignoring = rounded(fmha, {"q": q * 0, "k": k, "v": v})
    np.testing.assert_allclose(ignoring, fmha.reference(q, k, v), atol=1e-2)
    assert not fmha.verify(ignoring, q, k, v).passed


@pytest.mark.parametrize("scale", [10, 1e3, 1e5])
def test_peaked_rows_are_checked_closely(scale):
    fmha = on_cpu(hdim_q=64)
    inputs = sample(fmha.config, scale=scale)
    assert fmha.verify(rounded(fmha, inputs), **inputs).passed
    assert fmha.verify(fmha.reference(**inputs) * 1.005, **inputs).failures > 0.9 * inputs["q"].size


def test_a_row_with_no_key_must_be_exact():
    fmha = on_cpu(hdim_q=8, mask="bottom_right", lse=True)
    inputs = sample(fmha.config, seqlen_q=5, seqlen_k=2)
    out, lse = fmha.reference(**inputs)
    assert fmha.verify((out, lse), **inputs).passed
    assert fmha.verify((out, np.maximum(lse, -3e38)), **inputs).worst_output == "lse"
    out[1, 2, 0, 3] = 1e-30
    assert fmha.verify((out, lse), **inputs).worst_index == (1, 2, 0, 3)


def test_a_nan_in_v_spoils_only_the_rows_that_see_it():
    fmha = on_cpu(hdim_q=8, mask="causal")
    inputs = sample(fmha.config, batch=1, nhead_q=1, seqlen_q=9)
    inputs["v"][0, 0, 5, 2] = np.nan
    out = fmha.reference(**inputs)
    assert np.argwhere(np.isnan(out[0, 0])).tolist() == [[row, 2] for row in range(5, 9)]
    assert fmha.verify(out, **inputs).coverage == 1
    out[0, 0, :, 2] = np.nan  # As a kernel gives it that multiplies the hidden value by zero.
    assert fmha.verify(out, **inputs).failures == 5


def test_rows_that_any_average_would_pass_are_not_compared():
    """Float32 loses the scores beside this bias, and float64 does not."""
    fmha = on_cpu(hdim_q=8)
    inputs = sample(fmha.config, batch=1, nhead_q=1, seqlen_q=4, seqlen_k=50)
    bias = np.float32([[0], [-1e9], [-1e9], [-1e9]])
    out = fmha.reference(**inputs, bias=bias)
    assert fmha.verify(out, **inputs, bias=bias).coverage == 0.25
    assert fmha.verify(out, **inputs, bias=bias[1:2]).inconclusive
    out[0, 0, 2, 3] = np.nan
    assert fmha.verify(out, **inputs, bias=bias).failures == 1


@pytest.mark.parametrize(("size", "excused"), [(1e15, False), (1e20, True)])
def test_nan_is_excused_only_where_float32_overflows(size, excused):
    fmha = on_cpu(data_type="bf16", hdim_q=8)
    inputs = sample(fmha.config, batch=1, nhead_q=1, seqlen_q=2, seqlen_k=50)
    inputs["q"][0, 0, 0] *= size
    inputs["k"] *= size
    out = fmha.reference(**inputs)
    out[0, 0, 0] = np.nan
    assert fmha.verify(out, **inputs).passed is excused


@pytest.mark.one_in(5)
@pytest.mark.parametrize("feature", ["plain", "packed_unequal", "packed_and_paged"])
@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
@pytest.mark.parametrize("output", [0, 1])
def test_a_sample_finds_one_nan_anywhere(feature, layout, output):
    fields, sizes = FEATURES[feature]
    fmha = on_cpu(hdim_q=4, layout=layout, lse=True, **fields)
    inputs = sample(fmha.config, batch=3, seqlen_q=700, seqlen_k=40, **sizes)
    exact = fmha.reference(**inputs)
    check = fmha.verify(exact, **inputs, check="sample", seed=1)
    assert check.passed and 0 < check.coverage < 0.3
    rng = np.random.default_rng(0)
    for _ in range(3):
        outputs = tuple(array.copy() for array in exact)
        index = tuple(rng.integers(0, exact[output].shape).tolist())
        outputs[output][index] = np.nan
        check = fmha.verify(outputs, **inputs, check="sample", seed=1)
        assert (check.passed, check.worst_output, check.worst_index) == (False, ("out", "lse")[output], index)


@pytest.mark.sweep
def test_a_sample_of_a_huge_call_is_small_and_has_both_ends():
    fmha = on_cpu(hdim_q=128, hdim_v=1)
    q = np.broadcast_to(np.float16(0), (4, 16, 16384, 128))
    v = np.broadcast_to(np.float16(1), (4, 16, 16384, 1))
    check = fmha.verify(v, q, q, v)
    assert check.passed and check.mode == "sample"
    assert 100 < check.coverage * v.size < 2000
    for corner in (0, -1):
        out = v.copy()
        out[corner, corner, corner] = 1.1
        assert not fmha.verify(out, q, q, v).passed
