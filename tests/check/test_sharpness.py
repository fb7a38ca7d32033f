"""Faults within the worst-case bound fail, and correct results on hard inputs do not.

`python -m tests.check.evidence` has the same trials in greater numbers, and those that need a GPU.
"""

import numpy as np
import pytest

from dispatcher.ops.common.attention.reference import selection
from tests.check.attention import CHARACTERS, normal, tiled, with_character
from tests.check.evidence import faults
from tests.ops.fmha.inputs import on_cpu

SLOW = ("one head zeroed, no GPU", "tile left out of 131072", "times 1.02, S 4096", "sums in 16 bits, S 4096")


@pytest.mark.parametrize(
    "fault", [pytest.param(name, marks=[pytest.mark.sweep] * (name in SLOW)) for name in faults.trials(None)]
)
def test_a_planted_fault_fails(fault):
    assert [found for found, _, _ in faults.caught(faults.trials(None)[fault], range(2))] == [True, True]


@pytest.mark.parametrize("data_type", ["fp16", "bf16"])
@pytest.mark.parametrize("character", CHARACTERS)
def test_honest_rounding_does_not_fail(character, data_type):
    fmha = on_cpu(data_type=data_type, hdim_q=64)
    for seed in range(12 if character == "degenerate" else 1):
        inputs = with_character(fmha.config, normal(seed, fmha.config.dtype, 1, 64, 700, 64), character, seed)
        check = fmha.verify(tiled(**inputs), **inputs)
        assert check.passed or (check.inconclusive and character in ("small", "degenerate")), (seed, check)


@pytest.mark.parametrize(
    ("kind", "spoil", "text"),
    [
        ("gain", lambda out: out * 1.005, "out is the reference times 1.005"),
        ("bias", lambda out: out + 2e-4, "out is off by +0.0002"),
    ],
)
def test_a_small_systematic_error_fails_across_rows(kind, spoil, text):
    fmha = on_cpu(data_type="bf16")
    inputs = normal(0, fmha.config.dtype, 1, 256, 1024)
    check = fmha.verify(spoil(fmha.reference(**inputs)), **inputs)
    assert (check.passed, check.inconclusive, check.failures, check.trend.kind) == (False, False, 0, kind)
    assert text in str(check)


def test_a_real_models_own_output_passes(layer12):
    fmha = on_cpu(data_type="bf16", hdim_q=64, mask="causal")
    assert fmha.verify(layer12["attn_out"], *(layer12[name] for name in "qkv")).passed


def test_zeros_do_not_pass_for_values_that_may_be_flushed():
    fmha, inputs = on_cpu(), normal(0, np.float16, 1, 16, 100)
    inputs["v"] *= np.float16(1e-5)
    assert fmha.verify(np.zeros_like(inputs["q"]), **inputs).inconclusive


def test_with_no_screen_the_sample_reaches_every_head(monkeypatch):
    monkeypatch.setattr(selection, "SAMPLE_SECONDS", 0)
    fmha, rng = on_cpu(hdim_q=8), np.random.default_rng(0)
    q = rng.standard_normal((20, 40, 200, 8), np.float32).astype(np.float16)
    k, v = rng.standard_normal((2, 20, 20, 1, 8), np.float32).astype(np.float16)
    out = np.broadcast_to(v.repeat(2, axis=1), q.shape).copy()
    assert fmha.verify(out, q, k, v, check="sample").passed
    out[13, 27] = 0
    check = fmha.verify(out, q, k, v, check="sample", seed=0)
    assert check.worst_index[:2] == (13, 27) and check.failures and check.screened == check.coverage < 1
