"""Inputs that have broken other kernel libraries."""

import numpy as np
import pytest

from tests.ops.fmha.inputs import counting_values, same_bits, sample


@pytest.mark.parametrize(
    ("fields", "seqlen_k", "means", "counts"),
    [
        ({"mask": "bottom_right"}, 5, [2.5, 3], [4, 5]),
        ({"mask": "top_left"}, 5, [1, 1.5], [1, 2]),
        ({"mask": "bottom_right"}, 2, [0, 0, 0, 1, 1.5], [0, 0, 0, 1, 2]),
        ({"mask": "causal", "window_left": 2}, 5, [1, 1.5, 2, 3, 4], [1, 2, 3, 3, 3]),
        ({"mask": "top_left", "window_left": 0, "window_right": 1}, 3, [1.5, 2.5, 3, 0], [2, 2, 1, 0]),
        ({"mask": "bottom_right", "window_left": 2**31 - 1, "window_right": 2**31 - 1}, 3, [2, 2], [3, 3]),
    ],
)
def test_masks_with_known_answers(engine, fields, seqlen_k, means, counts):
    fmha = engine.setup(**fields)
    out, lse = engine.run(fmha, counting_values(fmha.config, len(means), seqlen_k))
    np.testing.assert_array_equal(out[0, 0], np.tile(np.float16(means)[:, None], 64))
    np.testing.assert_allclose(np.exp(lse[0, 0]), counts, rtol=3e-4)


def test_a_boolean_bias_that_hides_whole_rows(engine):
    fmha = engine.setup()
    inputs = sample(fmha.config, bias="bool")
    hidden = ~inputs["bias"].any(axis=3)
    out, lse = engine.run(fmha, inputs)
    assert hidden.any() and not out[hidden].any() and (lse[hidden] == -np.inf).all()


@pytest.mark.parametrize("seqlen_q", [1, 70])
def test_nan_in_the_unused_part_of_a_cache(engine, seqlen_q):
    fmha = engine.setup()
    for lengths in ([32, 64, 96, 48], [1, 127, 33, 0]):
        inputs = sample(fmha.config, seqlen_q=seqlen_q, seqlen_k=128, seqlens_k=lengths)
        assert np.isnan(inputs["k"]).any() and np.isnan(inputs["v"]).any()
        zeroed = inputs | {name: np.nan_to_num(inputs[name]) for name in "kv"}
        assert same_bits(engine.run(fmha, inputs), engine.run(fmha, zeroed))


def test_a_sequence_with_no_keys_and_four_splits(engine):
    fmha = engine.setup()
    out, lse = engine.run(fmha, sample(fmha.config, seqlen_q=1, seqlens_k=[300, 0, 2], num_splits=4))
    assert not out[1].any() and (lse[1] == -np.inf).all()


def test_more_splits_than_the_head_size(engine):
    fmha = engine.setup()
    inputs = sample(fmha.config, batch=1, nhead_q=2, nhead_k=1, seqlen_q=1, seqlen_k=32768)
    one, *others = engine.run_each(
        fmha,
        [inputs | {"num_splits": splits} for splits in (1, 200, None, 600 if engine.emulated else 65535)],
    )
    for out, lse in others:
        np.testing.assert_allclose(out, one[0], atol=3e-3)
        np.testing.assert_allclose(lse, one[1], atol=3e-4)


@pytest.mark.parametrize("seqlen_k", [1, 64, 65, 77, 200])
def test_column_major_v_is_as_row_major(engine, seqlen_k):
    by_rows, by_columns = engine.setup(), engine.setup(vlayout="c")
    inputs = sample(by_rows.config, seqlen_q=70, seqlen_k=seqlen_k)
    out, _ = engine.run(by_columns, inputs | {"v": np.ascontiguousarray(inputs["v"].swapaxes(2, 3))})
    np.testing.assert_allclose(out, engine.run(by_rows, inputs)[0], atol=3e-3)


@pytest.mark.sweep
@pytest.mark.parametrize("size", ["batch", "nhead_q", "nhead_k"])
def test_batch_or_heads_above_65535(engine, size):
    fmha = engine.setup(hdim_q=8 if engine.emulated else 64)
    heads = {"nhead_q": 66000 if size == "nhead_k" else 1, "nhead_k": 1}
    inputs = sample(fmha.config, **{"batch": 1, "seqlen_q": 1, "seqlen_k": 3} | heads | {size: 66000})
    engine.run(fmha, inputs)


@pytest.mark.parametrize("size", ["batch", "nhead_q", "seqlen_q"])
def test_an_empty_output_needs_no_launch(engine, size):
    fmha = engine.setup()
    inputs = sample(fmha.config, **{"seqlen_q": 3, "seqlen_k": 4, size: 0})
    out, _ = engine.run(fmha, inputs)
    assert out.shape == inputs["q"].shape
    assert fmha.explain(**engine.place(inputs)).launches == ()


@pytest.mark.parametrize("sizes", [{}, {"packed": True}, {"page_size": 16}, {"num_splits": 3}], ids=str)
def test_no_keys_at_all(engine, sizes):
    fmha = engine.setup()
    out, lse = engine.run(fmha, sample(fmha.config, seqlen_q=70, seqlen_k=0, **sizes))
    assert not out.any() and (lse == -np.inf).all()


def test_sums_are_in_32_bits_and_round_to_nearest_even(engine):
    fmha = engine.setup()
    inputs = counting_values(fmha.config, 70, 4096)
    # Each product of q and k, and the sum of the first column, overflow fp16. The next two means are ties.
    inputs["q"][...] = inputs["k"][...] = 256
    inputs["v"][..., 0] = 60000
    inputs["v"][..., ::2, 1:3], inputs["v"][..., 1::2, 1:3] = [2048, 2050], [2050, 2052]
    out, _ = engine.run(fmha, inputs | {"scale": 2.0**-22})
    assert (out[..., 0] == 60000).all()
    out, _ = engine.run(fmha, inputs | {"scale": 0.0, "num_splits": 1})
    assert (out[..., 1:3] == [2048, 2052]).all()


@pytest.mark.parametrize("scale", [0, -1.5, 1e-30, 300.0])
@pytest.mark.parametrize("mask", ["no", "bottom_right"])
def test_any_finite_scale(engine, scale, mask):
    fmha = engine.setup(mask=mask)
    out, _ = engine.run(fmha, sample(fmha.config, scale=scale))
    assert np.isfinite(out).all()


@pytest.mark.parametrize("hidden", [-np.inf, np.finfo(np.float32).min, -1e9])
def test_a_float_bias_as_a_mask(engine, hidden):
    """As transformers pads: the first tiles of some rows are hidden, and all of some others."""
    fmha = engine.setup()
    inputs = sample(fmha.config, seqlen_q=70, seqlen_k=300)
    bias = np.where(np.arange(300) < np.arange(70)[:, None] * 5, hidden, 0).astype(np.float32)
    out, _ = engine.run(fmha, inputs | {"bias": bias})
    assert np.isfinite(out).all()
