"""Each feature, and combinations of them, against the reference and against PyTorch."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.ops.fmha.engine import few_examples
from tests.ops.fmha.features import FEATURES, combination, shapes
from tests.ops.fmha.inputs import CHARACTERS, sample, with_character

PREFILL = {"batch": 3, "seqlen_q": 150, "seqlen_k": 184}
DECODE = {"batch": 3, "seqlen_q": 2, "seqlen_k": 300, "nhead_q": 6, "nhead_k": 2}
LARGE = [
    {"batch": 2, "nhead_q": 2, "seqlen_q": 700, "seqlen_k": 900},
    {"batch": 9, "nhead_q": 16, "nhead_k": 4, "seqlen_q": 260, "seqlen_k": 200},
    {"batch": 5, "nhead_q": 8, "nhead_k": 2, "seqlen_q": 1, "seqlen_k": 2500},
]


def with_feature(engine, feature):
    fields, sizes = FEATURES[feature]
    fmha = engine.setup(**fields, **{} if engine.emulated else {"hdim_q": 128, "data_type": "bf16"})

    def inputs(shape):
        square = {"seqlen_k": shape["seqlen_q"]} if fmha.config.mask == "causal" else {}
        return sample(fmha.config, **shape | square, **sizes)

    return fmha, inputs


@pytest.mark.parametrize("feature", FEATURES)
def test_each_feature(engine, feature):
    fmha, inputs = with_feature(engine, feature)
    engine.run_each(fmha, map(inputs, [DECODE, PREFILL, *([] if engine.emulated else LARGE)]))
    oracle = pytest.importorskip("tests.ops.fmha.oracle")
    out, lse = engine.run(fmha, inputs(PREFILL))
    their_out, their_lse = oracle.attention(fmha.config, inputs(PREFILL))
    np.testing.assert_allclose(out.astype(np.float64), their_out, atol=4e-3 if engine.emulated else 3e-2)
    np.testing.assert_allclose(lse, their_lse, atol=5e-4)


@pytest.mark.one_in(7)
@pytest.mark.parametrize("seed", range(10))
def test_combinations(engine, seed):
    fields, sizes = combination(seed, [24, 64] if engine.emulated else [64, 72, 128, 256])
    fmha = engine.setup(**fields)
    calls = [sample(fmha.config, **shape, **sizes) for shape in (PREFILL, DECODE | {"num_splits": 3})]

    @few_examples(6 if engine.emulated else 15)
    @given(
        shapes(200 if engine.emulated else 500), st.sampled_from(CHARACTERS), st.sampled_from([None, 1, 4])
    )
    def draw(shape, character, num_splits):
        inputs = sample(fmha.config, seed, **shape, **sizes, num_splits=num_splits)
        calls.append(with_character(fmha.config, inputs, character))

    draw()
    engine.run_each(fmha, calls)


@pytest.mark.parametrize("page_size", [1, 3, 16, 64, 100, 256])
def test_any_page_size(engine, page_size):
    fmha = engine.setup()
    sizes = {"page_size": page_size, "seqlens_k": [300, 0, 257, 1]}
    engine.run_each(fmha, [sample(fmha.config, **sizes, seqlen_q=rows) for rows in (1, 70)])


def test_sequences_may_share_pages(engine):
    fmha = engine.setup()
    inputs = sample(fmha.config, page_size=16, seqlens_k=[160, 90], seqlen_q=1)
    inputs["block_table"][1, :5] = inputs["block_table"][0, :5]
    engine.run(fmha, inputs)


@pytest.mark.parametrize("hints", [(None, None), (260, 140), (2**31 - 1, 2**31 - 1)], ids=str)
def test_packed_sequences_of_very_unequal_lengths(engine, hints):
    fmha = engine.setup()
    lengths = {"seqlens_q": [0, 1, 260, 0, 0, 5, 128, 1, 0], "seqlens_k": [4, 140, 3, 0, 9, 0, 128, 1, 0]}
    engine.run(fmha, sample(fmha.config, **lengths, max_seqlen_q=hints[0], max_seqlen_k=hints[1]))


@pytest.mark.parametrize("packed", [False, True])
def test_nan_in_one_sequence_stays_there(engine, packed):
    fmha = engine.setup(mask="bottom_right")
    lengths = {"seqlens_q": [70] * 3, "seqlens_k": [90] * 3} if packed else {"seqlen_q": 70, "seqlen_k": 90}
    inputs = sample(fmha.config, batch=3, **lengths)
    for name in "qkv":
        np.split(inputs[name], 3)[1][...] = np.nan
    out, _ = engine.run(fmha, inputs)
    assert [np.isnan(part).mean() for part in np.split(out, 3)] == [0, 1, 0]


def test_many_short_packed_sequences(gpu):
    fmha = gpu.setup()
    gpu.run(fmha, sample(fmha.config, packed=True, batch=1500, seqlen_q=9, seqlen_k=11))


@pytest.mark.parametrize("num_splits", [None, 3])
def test_a_sink_counts_once_and_may_be_any_size(engine, num_splits):
    fmha = engine.setup(mask="bottom_right")
    inputs = sample(fmha.config, seqlen_q=230, seqlen_k=200, num_splits=num_splits)
    sinks = np.float32([-np.inf, -200, 3, 200])
    _, lse = engine.run(fmha, inputs | {"sinks": sinks})
    np.testing.assert_allclose(lse[:, :, :30], np.broadcast_to(sinks[:, None], (2, 4, 30)), rtol=1e-6)
