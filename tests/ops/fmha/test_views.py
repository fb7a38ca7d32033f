"""Any strides and alignment give what contiguous copies give, and nothing else is touched."""

import itertools
import mmap

import numpy as np
import pytest

from tests.ops.fmha.inputs import same_bits, sample
from tests.support import on_target, shifted, to_host


def transposed(array):
    return array.T.copy().T


def last_two_swapped(array):
    return array.swapaxes(-1, -2).copy().swapaxes(-1, -2) if array.ndim > 1 else array


def reversed_(array):
    return np.flip(np.flip(array).copy())


def outer_axes_reversed(array):
    axes = tuple(range(array.ndim - 1))
    return np.flip(np.flip(array, axes).copy(), axes)


def every_other(array):
    return np.repeat(array, 2, axis=-1)[..., ::2]


def amid_nan(array):
    """Aligned rows, with something harmful before and after each row and each head."""
    margins = [(1, 1)] * (array.ndim - 1) + [(16, 16 + -array.shape[-1] % 8)]
    padded = np.pad(array, margins, constant_values=-(2**30) if array.dtype == np.int32 else np.nan)
    return padded[tuple(slice(before, -after) for before, after in margins)]


VIEWS = [shifted, transposed, last_two_swapped, reversed_, outer_axes_reversed, every_other, amid_nan]


def assert_close(got, expected):
    for a, b in zip(got, expected, strict=True):
        np.testing.assert_allclose(a, b, atol=3e-3)


@pytest.mark.one_in(2, start=1)
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("seqlen_q", [1, 70])
def test_each_of_q_k_and_v_as_a_view(engine, view, seqlen_q):
    fmha = engine.setup()
    inputs = sample(fmha.config, seqlen_q=seqlen_q, seqlen_k=88)
    expected, *others = engine.run_each(fmha, [inputs, *(inputs | {n: view(inputs[n])} for n in "qkv")])
    for outputs in others:
        assert_close(outputs, expected)


@pytest.mark.parametrize("hdim_v", [64, 43])
def test_column_major_v_whose_rows_start_anywhere(engine, hdim_v):
    """Each row has another distance from a multiple of 16 bytes, and NaN on both sides."""
    fmha = engine.setup(vlayout="c", hdim_v=hdim_v)
    calls = []
    for sizes in ({"seqlen_q": 70, "seqlen_k": 393}, {"seqlen_q": 1, "seqlen_k": 519, "num_splits": 2}):
        inputs = sample(fmha.config, batch=1, **sizes)
        padded = np.pad(inputs["v"], [(0, 0)] * 3 + [(1, 1)], constant_values=np.nan)
        calls += [inputs, inputs | {"v": padded[..., 1:-1]}]
    engine.run_each(fmha, calls)


@pytest.mark.parametrize("view", VIEWS)
def test_column_major_v_as_a_view(engine, view):
    fmha = engine.setup(vlayout="c")
    calls = [sample(fmha.config, seqlen_q=70, seqlen_k=seqlen_k) for seqlen_k in (88, 75)]
    engine.run_each(fmha, [inputs | {"v": view(inputs["v"])} for inputs in calls])


@pytest.mark.one_in(2)
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("storage", [{"packed": True}, {"page_size": 16}], ids=str)
def test_each_operand_as_a_view(engine, view, storage):
    fmha = engine.setup()
    features = {"bias": "additive", "alibi_slopes": True, "sinks": True}
    inputs = sample(fmha.config, seqlen_q=70, seqlen_k=88, **storage, **features)
    inputs["alibi_slopes"] = np.float16([[0.1], [0.3]]) * np.arange(4, dtype=np.float16)
    inputs["sinks"] = inputs["sinks"].astype(np.float16)
    engine.run_each(fmha, [inputs | {name: view(array)} for name, array in inputs.items()])


@pytest.mark.one_in(2)
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("sizes", [{"seqlen_q": 70}, {"seqlen_q": 1, "num_splits": 3}], ids=str)
def test_out_as_a_view(engine, view, sizes):
    fmha = engine.setup()
    inputs = sample(fmha.config, seqlen_k=200, **sizes)
    expected = engine.run(fmha, inputs)
    out = tuple(on_target(view(np.zeros_like(array)), engine.target) for array in expected)
    engine.run(fmha, inputs | {"out": out})
    assert_close(to_host(out), expected)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("hdim", [64, 40, 37])
@pytest.mark.parametrize("sizes", [{"seqlen_q": 70}, {"seqlen_q": 1, "num_splits": 3}], ids=str)
def test_guards_around_the_outputs_and_inputs_unchanged(engine, hdim, sizes):
    fmha = engine.setup(hdim_q=hdim)
    inputs = {
        name: amid_nan(x) if name in "qkv" else x
        for name, x in sample(fmha.config, seqlen_k=75, **sizes).items()
    }
    rows = sizes["seqlen_q"]
    guarded = [
        np.full(shape, 7, dtype) for shape, dtype in (((4, 6, rows + 2, 80), "f2"), ((4, 6, rows + 2), "f4"))
    ]
    inside = (np.s_[1:3, 1:5, 1:-1, 8 : 8 + hdim], np.s_[1:3, 1:5, 1:-1])
    guarded = [on_target(array, engine.target) for array in guarded]
    placed = engine.place(inputs)
    engine.run(
        fmha, placed | {"out": tuple(array[index] for array, index in zip(guarded, inside, strict=True))}
    )
    for array, index in zip(map(to_host, guarded), inside, strict=True):
        array[index] = 7
        assert (array == 7).all()
    fresh = sample(fmha.config, seqlen_k=75, **sizes)
    assert all(same_bits(to_host(placed[name]), fresh[name]) for name in "qkv")


def test_slices_of_a_fused_qkv_need_no_copy(engine):
    fmha = engine.setup(layout="bshd")
    fused = np.concatenate(list(sample(fmha.config, seqlen_q=150).values()), axis=2)
    inputs = dict(zip("qkv", np.split(fused, [4, 6], axis=2), strict=True)) | {"num_splits": 1}
    engine.run(fmha, inputs)
    assert fmha.explain(**engine.place(inputs)).scratch_bytes == 0


@pytest.mark.parametrize("vlayout", ["r", "c"])
@pytest.mark.parametrize("view", [np.asarray, last_two_swapped])
def test_either_v_layout_is_read_in_place(engine, vlayout, view):
    fmha = engine.setup(vlayout=vlayout)
    inputs = sample(fmha.config, seqlen_q=70, seqlen_k=200, num_splits=1)
    inputs["v"] = view(inputs["v"])
    engine.run(fmha, inputs)
    plan = fmha.explain(**engine.place(inputs))
    assert (len(plan.launches), plan.scratch_bytes) == (1, 0)


@pytest.mark.parametrize("axis", [0, 1, 2, 3])
def test_broadcast_inputs(engine, axis):
    fmha = engine.setup()
    inputs = sample(fmha.config, seqlen_q=70, seqlen_k=88)
    views = {name: np.broadcast_to(array.take([0], axis), array.shape) for name, array in inputs.items()}
    engine.run_each(fmha, [inputs | {name: view} for name, view in views.items()])


@pytest.mark.one_in(2)
@pytest.mark.parametrize("shape", [(), (88,), (70, 1), (70, 88), (4, 1, 88), (2, 1, 1, 88), (2, 1, 70, 88)])
@pytest.mark.parametrize("dtype", [np.float32, bool])
def test_a_bias_is_broadcast_without_a_copy(engine, shape, dtype):
    fmha = engine.setup()
    inputs = sample(fmha.config, seqlen_q=70, seqlen_k=88, num_splits=1)
    inputs["bias"] = np.asarray(np.random.default_rng(0).integers(0, 4, shape), dtype)
    engine.run(fmha, inputs)
    # A boolean one is searched for empty tiles, whose lists are small.
    assert fmha.explain(**engine.place(inputs)).scratch_bytes <= (2048 if dtype is bool else 0)


def test_offsets_beyond_2_to_the_31(engine):
    """One test for all, so that parallel workers do not each hold 4 GiB of the GPU."""
    fmha = engine.setup()
    inputs = sample(fmha.config, batch=3, nhead_q=3, seqlen_q=3)
    expected = engine.run(fmha, inputs)
    memory = np.frombuffer(mmap.mmap(-1, 2**32 + 4096), np.float16)  # Only touched pages exist.
    for name, axis in itertools.product(["q", "k", "v", "out"], range(3)):
        strides = list(expected[0].strides)
        strides[axis] = 2**31  # Three slices, 2^30 elements apart.
        far = np.ndarray(expected[0].shape, np.float16, memory, strides=strides)
        far[...] = inputs.get(name, 0)
        if name == "out":
            far = tuple(on_target(array, engine.target) for array in (far, expected[1].copy()))
        assert_close(engine.run(fmha, inputs | {name: far}), expected)
