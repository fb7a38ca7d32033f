"""The reference against PyTorch, and what it costs."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.fmha import oracle
from tests.ops.fmha.features import FEATURES, combination, shapes
from tests.ops.fmha.inputs import on_cpu, sample

torch = oracle.torch


def assert_agrees_with_flex_attention(fields, sizes):
    fmha = on_cpu(**fields)
    inputs = sample(fmha.config, **sizes)
    for ours, theirs in zip(fmha.reference(**inputs), oracle.attention(fmha.config, inputs), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("feature", FEATURES)
def test_each_feature_agrees_with_flex_attention(feature):
    fields, sizes = FEATURES[feature]
    assert_agrees_with_flex_attention({"hdim_q": 24, "lse": True, **fields}, {"batch": 3, **sizes})


@settings(max_examples=60)
@given(st.integers(0, 10**6), shapes(140))
def test_combinations_agree_with_flex_attention(seed, shape):
    fields, sizes = combination(seed, [1, 8, 33])
    assert_agrees_with_flex_attention(fields, sizes | shape)


@pytest.mark.parametrize("bias_shape", [(), (9,), (7, 1), (7, 9), (4, 1, 9), (2, 1, 1, 9), (2, 1, 7, 9)])
def test_bias_broadcasts_as_in_math_attention(bias_shape):
    fmha = on_cpu(hdim_q=8, hdim_v=5)
    inputs = sample(fmha.config, seqlen_q=7, seqlen_k=9)
    bias = np.random.default_rng(0).standard_normal(bias_shape, np.float32)
    tensors = [torch.tensor(array.astype(np.float64)) for array in (*inputs.values(), bias)]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        theirs = torch.nn.functional.scaled_dot_product_attention(
            *tensors[:3], tensors[3].expand(2, 4, 7, 9), enable_gqa=True
        )
    np.testing.assert_allclose(fmha.reference(**inputs, bias=bias), theirs.numpy(), atol=1e-12)


def test_real_model(layer12):
    out = on_cpu(data_type="bf16", hdim_q=64, mask="causal").reference(*(layer12[name] for name in "qkv"))
    assert np.linalg.norm(out - layer12["attn_out"].astype(np.float64)) < 2e-3 * np.linalg.norm(out)


def test_a_row_with_no_key_has_only_its_sink():
    fmha = on_cpu(hdim_q=8, lse=True)
    out, lse = fmha.reference(
        **sample(fmha.config, nhead_q=2, seqlen_q=3, seqlen_k=0), sinks=np.float32([2, -np.inf])
    )
    assert not out.any()
    assert (lse[:, 0] == 2).all() and (lse[:, 1] == -np.inf).all()


def test_no_score_matrix_is_held():
    fmha = on_cpu(hdim_q=8)
    inputs = sample(fmha.config, batch=1, nhead_q=1, seqlen_q=4096)
    tracemalloc.start()
    try:
        fmha.reference(**inputs)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4096 * 4096  # One byte for each score.
