"""Lengths, offsets and page numbers: the ones that servers leave, and wrong ones on the hot path."""

import numpy as np
import pytest

from dispatcher import InputError
from dispatcher.ops.fmha.op import FmhaOp
from tests.ops.fmha.inputs import same_bits, sample
from tests.support import to_host

WILD = [2**31 - 1, -(2**31), -1, 100_000]
OTHER_CUTS = 3e-3
"""One sequence's length moves the places where the others' keys are split."""
SHAPES = pytest.mark.parametrize(
    "shape", [{"seqlen_q": 1}, {"seqlen_q": 2, "num_splits": 3}, {"seqlen_q": 140}], ids=str
)


@pytest.fixture
def hot_path(monkeypatch, engine):
    """As it is for device tensors, whose values it never reads, with the sanitizer on."""

    def call(fmha, inputs, sanitized=True):
        placed = engine.place(inputs)
        if refusal := engine.refusal(fmha, placed):
            pytest.skip(refusal)
        with monkeypatch.context() as patch:
            patch.setattr(FmhaOp, "check_values", lambda *_: None)
            patch.setattr(FmhaOp, "work_of_values", lambda op, call, _: op.work(call))
            patch.setenv("DISPATCHER_EMU_SANITIZE", str(int(sanitized)))
            return to_host(engine.setup(**fmha.config.model_dump(exclude_unset=True))(**placed))

    return call


def changed(inputs, name, index, value):
    array = inputs[name].copy()
    array[index] = value
    return inputs | {name: array}


def assert_only_these_are_nan(got, expected, rows, atol=0):
    """`rows` indexes the first axis of the output: sequences, or packed tokens."""
    out, lse = (array.copy() for array in expected)
    out[rows] = (lse if lse.ndim == 3 else lse.T)[rows] = np.nan
    np.testing.assert_allclose(got[0], out, rtol=0, atol=atol)
    np.testing.assert_allclose(got[1], lse, rtol=0, atol=atol)


@pytest.mark.one_in(2, start=1)
@SHAPES
@pytest.mark.parametrize("packed", [False, True])
def test_a_wrong_page_gives_nan_in_its_whole_sequence(engine, hot_path, shape, packed):
    fmha = engine.setup(mask="bottom_right")
    rows = shape["seqlen_q"]
    sizes = {"seqlens_q": [rows] * 3} if packed else {}
    inputs = sample(
        fmha.config, nhead_q=2, nhead_k=1, seqlens_k=[150, 160, 141], page_size=16, **shape, **sizes
    )
    expected = engine.run(fmha, inputs)
    for entry, page in ((0, -1), (9, len(inputs["k"])), (4, WILD[0]), (9, WILD[1])):
        spoilt = changed(inputs, "block_table", (1, entry), page)
        assert_only_these_are_nan(hot_path(fmha, spoilt), expected, slice(rows, 2 * rows) if packed else 1)
    with pytest.raises(InputError, match=r"block_table\[1, 9\]"):
        fmha.run(**engine.place(spoilt))


@SHAPES
@pytest.mark.parametrize("storage", [{}, {"page_size": 16}], ids=str)
def test_so_does_a_wrong_length(engine, hot_path, shape, storage):
    fmha = engine.setup()
    inputs = sample(fmha.config, nhead_q=2, nhead_k=1, seqlens_k=[96, 5, 30], **shape, **storage)
    expected = engine.run(fmha, inputs)
    for length in (*WILD[:3], 97):
        assert_only_these_are_nan(
            hot_path(fmha, changed(inputs, "seqlens_k", 1, length)), expected, 1, OTHER_CUTS
        )
    with pytest.raises(InputError, match="seqlens_k"):
        fmha.run(**engine.place(changed(inputs, "seqlens_k", 1, 97)))


@pytest.mark.parametrize("num_splits", [None, 2])
@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
def test_a_wrong_offset_gives_nan_in_the_sequences_on_both_sides(engine, hot_path, name, num_splits):
    fmha = engine.setup()
    lengths = [140, 3, 70, 1, 20]
    inputs = sample(
        fmha.config, nhead_q=1, seqlens_q=lengths, seqlens_k=[9, 70, 30, 5, 8], num_splits=num_splits
    )
    expected, offsets = engine.run(fmha, inputs), inputs["cu_seqlens_q"]
    for index, wild in zip((0, 1, 2, 5, 3), (*WILD, 235), strict=True):
        rows = slice(offsets[max(index - 1, 0)], offsets[min(index + 1, 5)])
        assert_only_these_are_nan(
            hot_path(fmha, changed(inputs, name, index, wild)), expected, rows, OTHER_CUTS
        )
    assert_only_these_are_nan(hot_path(fmha, changed(inputs, name, 0, 2)), expected, slice(140), OTHER_CUTS)
    with pytest.raises(InputError, match=name):
        fmha.run(**engine.place(changed(inputs, name, 5, 235)))


@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
@pytest.mark.parametrize("offsets", [[0, 60, 20, 80], [0, 60, -1, 20]], ids=str)
def test_offsets_that_fall_leave_no_token_with_one_owner(engine, hot_path, name, offsets):
    fmha = engine.setup()
    inputs = sample(fmha.config, nhead_q=1, seqlens_q=[20, 30, 30], seqlens_k=[9, 41, 30])
    # Sequences that overlap race for their rows, which the guard then overwrites.
    races = name == "cu_seqlens_q" and min(offsets) == 0
    out, lse = hot_path(fmha, inputs | {name: np.int32(offsets)}, sanitized=not races)
    assert np.isnan(out).all() and np.isnan(lse).all()


@pytest.mark.parametrize("shape", [(30, 69), (29, 70), (1, 69)])
def test_a_sequence_that_outgrows_the_bias_gives_nan(engine, hot_path, shape):
    fmha = engine.setup()
    inputs = sample(fmha.config, nhead_q=1, seqlens_q=[20, 30, 29], seqlens_k=[9, 70, 69])
    expected = engine.run(fmha, inputs | {"bias": np.ones((30, 70), bool)})
    assert_only_these_are_nan(
        hot_path(fmha, inputs | {"bias": np.ones(shape, bool)}), expected, slice(20, 50)
    )


@pytest.mark.parametrize("num_splits", [None, 2])
def test_causal_never_guesses_on_the_hot_path(engine, hot_path, num_splits):
    fmha = engine.setup(mask="causal")
    inputs = sample(fmha.config, seqlens_q=[70, 20, 30], seqlens_k=[70, 30, 20], num_splits=num_splits)
    out, lse = hot_path(fmha, inputs)
    assert np.isfinite(out[:70]).all() and np.isnan(out[70:]).all() and np.isnan(lse[:, 70:]).all()


@SHAPES
def test_pages_before_the_window_may_be_freed(engine, hot_path, shape):
    fmha = engine.setup(mask="bottom_right", window_left=37)
    lengths = np.array([400, 250, 190])
    inputs = sample(fmha.config, nhead_q=2, nhead_k=1, seqlens_k=lengths.tolist(), page_size=16, **shape)
    expected, table = engine.run(fmha, inputs), inputs["block_table"]
    freed = (np.arange(table.shape[1]) + 1) * 16 <= (lengths - shape["seqlen_q"] - 37)[:, None]
    for name in "kv":
        inputs = changed(inputs, name, table[freed], np.nan)
    assert freed.any() and same_bits(engine.run(fmha, inputs), expected)
    assert same_bits(engine.run(fmha, changed(inputs, "block_table", freed, -1)), expected)
    first_seen = changed(inputs, "block_table", (0, freed[0].sum()), -1)
    assert_only_these_are_nan(hot_path(fmha, first_seen), expected, 0)


@pytest.mark.parametrize("check", ["full", "sample"])
@pytest.mark.parametrize(
    ("fields", "sizes"),
    [
        ({"mask": "causal"}, {}),
        ({"mask": "causal"}, {"page_size": 16, "num_splits": 2}),
        ({"hdim_v": 43}, {}),
    ],
    ids=str,
)
def test_spare_tokens_after_the_last_sequence_are_zeros(engine, fields, sizes, check):
    fmha = engine.setup(**fields)
    inputs = sample(fmha.config, nhead_q=2, nhead_k=1, seqlens_q=[70, 0, 5], seqlens_k=[70, 0, 5], **sizes)
    expected = engine.run(fmha, inputs)
    for name, spare in (("q", 300), ("k", 9), ("v", 9)):
        if inputs[name].ndim == 3:
            inputs[name] = np.pad(inputs[name], [(0, spare), (0, 0), (0, 0)], constant_values=np.nan)
    out, lse = engine.run(fmha, inputs | {"num_splits": sizes.get("num_splits", 1)}, check)
    np.testing.assert_allclose(out[:75], expected[0], atol=3e-3)
    assert not out[75:].any() and (lse[:, 75:] == -np.inf).all()
    out[200, 1, 7] = 1e-7
    assert fmha.verify((out, lse), **inputs, check=check).worst_index == (200, 1, 7)
