"""Hidden values that are not finite, and scores at the ends of float32, against plain NumPy."""

from collections import ChainMap

import ml_dtypes
import numpy as np
import pytest

from dispatcher import FmhaKernelConfig, setup_dispatcher
from dispatcher.core.plugins.targets import get_device
from dispatcher.ops.fmha.tuning import PortableTile
from dispatcher.ops.fmha.variants.portable import PortableVariant
from tests.ops.fmha.features import FEATURES
from tests.ops.fmha.inputs import counting_values, same_bits, sample

SPLITS = pytest.mark.parametrize("num_splits", [1, 3])


def plain_attention(q, k, v, visible=True):
    """Each row from the keys that it sees, and from no other."""
    q, k, v = (x[0, 0].astype(np.float64) for x in (q, k, v))
    out = np.zeros((len(q), v.shape[1]))
    with np.errstate(invalid="ignore"):
        for row, seen in enumerate(np.broadcast_to(visible, (len(q), len(k)))):
            if seen.any():
                scores = k[seen] @ q[row] / np.sqrt(q.shape[1])
                weights = np.exp(scores - scores.max())
                out[row] = (weights[:, None] * v[seen]).sum(axis=0) / weights.sum()
    return out


def one_head(fmha, seqlen_q, seqlen_k):
    rng = np.random.default_rng(0)
    lengths = {"q": seqlen_q, "k": seqlen_k, "v": seqlen_k}
    return {name: rng.standard_normal((1, 1, n, 64)).astype(fmha.config.dtype) for name, n in lengths.items()}


@pytest.mark.parametrize("bias", [np.array([True, False]), np.float32([0, -np.inf])], ids=["bool", "float"])
@pytest.mark.parametrize("junk", [np.nan, np.inf])
@pytest.mark.parametrize("seqlen_q", [1, 70])
def test_padding_may_hold_anything(engine, bias, junk, seqlen_q):
    fmha = engine.setup()
    inputs = one_head(fmha, seqlen_q, 2)
    inputs["k"][0, 0, 1] = inputs["v"][0, 0, 1] = junk
    out, _ = engine.run(fmha, inputs | {"bias": bias})
    assert (out == inputs["v"][:, :, :1]).all()


@SPLITS
@pytest.mark.parametrize("vlayout", ["r", "c"])
def test_a_value_reaches_only_the_rows_that_see_it(engine, vlayout, num_splits):
    fmha = engine.setup(mask="bottom_right", window_left=100, vlayout=vlayout)
    inputs = one_head(fmha, 150, 300)
    inputs["v"][0, 0, [70, 200, 201, 290], [3, 4, 4, 63]] = np.nan, np.inf, -np.inf, np.inf
    ahead = np.arange(300) - np.arange(150, 300)[:, None]
    expected = plain_attention(**inputs, visible=(ahead <= 0) & (ahead >= -100))
    if vlayout == "c":
        inputs["v"] = inputs["v"].swapaxes(2, 3).copy()
    out, _ = engine.run(fmha, inputs | {"num_splits": num_splits})
    np.testing.assert_allclose(out[0, 0], expected, atol=2e-3)


@SPLITS
def test_waves_that_divide_the_columns_recompute_their_own(target, num_splits):
    variant = PortableVariant(get_device(target).arch.matrix, ("decode", PortableTile(32, 32, waves=4)))
    fmha = setup_dispatcher(FmhaKernelConfig(hdim_q=64, hdim_v=56, mask="bottom_right"), target, variant)
    inputs = one_head(fmha, 40, 200)
    inputs["v"] = inputs["v"][..., :56]
    inputs["v"][0, 0, [170, 190], [55, 3]] = np.inf, np.nan
    expected = plain_attention(**inputs, visible=np.arange(200) <= np.arange(160, 200)[:, None])
    out = fmha.run(**inputs, num_splits=num_splits).output
    np.testing.assert_allclose(out[0, 0], expected, atol=2e-3)


@pytest.mark.parametrize(
    "features",
    [
        ("softcap", "alibi", "sinks", "additive_bias", "paged", "splits"),
        ("score_mod", "mask_mod", "boolean_bias", "scale", "packed_unequal"),
        ("two_sided_window", "alibi", "sinks"),
    ],
    ids="+".join,
)
def test_recomputed_rows_have_every_feature(engine, features):
    """One column of NaN sends every row that sees a key there, and the others must not change."""
    fields, sizes = (dict(ChainMap(*parts)) for parts in zip(*map(FEATURES.get, features), strict=True))
    fmha = engine.setup(**fields)
    inputs = sample(fmha.config, seqlen_q=20, **sizes)
    out, lse = engine.run(fmha, inputs)
    inputs["v"][..., 0] = np.nan
    again, lse_again = engine.run(fmha, inputs)
    assert np.isnan(again[..., 0]).any()
    np.testing.assert_allclose(again[..., 1:], out[..., 1:], atol=4e-3)
    np.testing.assert_allclose(lse_again, lse, atol=1e-3)


def test_each_job_of_a_block_is_recomputed(gpu):
    """There are more jobs than multiprocessors, dealt by a counter under the mask and in turn without."""
    for mask in ("causal", "no"):
        fmha = gpu.setup(mask=mask)
        inputs = sample(fmha.config, batch=9, nhead_q=16, seqlen_q=400) | {"bias": np.arange(400) != 77}
        expected, _ = gpu.run(fmha, inputs, "sample")
        inputs["v"][::2, :, 77] = np.nan
        out, _ = gpu.run(fmha, inputs, "sample")
        np.testing.assert_allclose(out, expected, atol=4e-3)
        assert same_bits(out[1::2], expected[1::2])


@pytest.mark.parametrize("num_splits", [None, 1, 2, 3, 7])
def test_the_lowest_bias_on_every_key_leaves_their_mean(engine, num_splits):
    fmha = engine.setup(data_type="bf16")
    inputs = counting_values(fmha.config, 3, 520)
    inputs["k"][...] = 0
    inputs["v"][...] = np.arange(520)[:, None] >= 260
    inputs["bias"] = np.full(520, ml_dtypes.finfo(fmha.config.dtype).min, fmha.config.dtype)
    out, lse = engine.run(fmha, inputs | {"num_splits": num_splits})
    assert (out == 0.5).all()
    assert fmha.verify((out * 0 + 0.547, lse), **inputs).failures == out.size


@SPLITS
@pytest.mark.parametrize(("data_type", "factor"), [("fp16", 20_000), ("fp16", 3_000), ("bf16", 1e15)])
def test_any_scores_that_float32_holds(engine, data_type, factor, num_splits):
    fmha = engine.setup(data_type=data_type)
    inputs = one_head(fmha, 70, 300)
    for name in "qk":
        inputs[name] = (inputs[name].astype(np.float32).clip(-3, 3) * factor).astype(fmha.config.dtype)
    out, lse = engine.run(fmha, inputs | {"num_splits": num_splits})
    assert np.isfinite(lse).all()
    np.testing.assert_array_equal(out[0, 0].astype(float), plain_attention(**inputs))


@pytest.mark.parametrize(("data_type", "factor"), [("fp16", 20_000), ("bf16", 1e15)])
def test_zeros_fail_however_large_the_scores(data_type, factor):
    fmha = setup_dispatcher(FmhaKernelConfig(data_type=data_type, hdim_q=64))
    inputs = one_head(fmha, 8, 8)
    for name in "qk":
        inputs[name] = (inputs[name].astype(np.float32).clip(-3, 3) * factor).astype(fmha.config.dtype)
    exact = plain_attention(**inputs)[None, None]
    assert fmha.verify(exact, **inputs).passed
    assert fmha.verify(0 * exact, **inputs).failures == exact.size


@SPLITS
def test_equal_scores_far_below_zero(engine, num_splits):
    fmha = engine.setup()
    inputs = counting_values(fmha.config, 5, 299)
    inputs["q"][...] = np.float16([-60000, -50000, -41000, -33000, -9000])[:, None]
    inputs["k"][...] = 1024
    out, _ = engine.run(fmha, inputs | {"num_splits": num_splits}, "off")
    assert (out == 150).all()


@SPLITS
def test_a_sink_of_any_size(engine, num_splits):
    fmha = engine.setup()
    inputs = sample(fmha.config, batch=1, seqlen_q=5, seqlen_k=300, num_splits=num_splits)
    without, _ = engine.run(fmha, inputs)
    sinks = np.float32([3e38, 1e10, -1e10, -np.inf])
    out, lse = engine.run(fmha, inputs | {"sinks": sinks})
    assert not out[0, :2].any() and (lse[0, :2] == sinks[:2, None]).all()
    np.testing.assert_allclose(out[0, 2:], without[0, 2:], atol=3e-3)
