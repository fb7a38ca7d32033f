"""Strides, alignment, guards and extreme sizes."""

import numpy as np
import pytest

from tests.ops.gemv.helpers import KINDS, Gemv
from tests.support import on_target, to_host

GUARD = 0xFF
"""As every byte of a scale or of x, a NaN."""


def embedded(array, before=64, gap=0):
    """A copy of `array` that starts `before` elements into a buffer of guard bytes, and that buffer."""
    rows = np.atleast_2d(array)
    pitch = rows.shape[1] + gap
    buffer = np.full((before + len(rows) * pitch + 64) * array.itemsize, GUARD, np.uint8).view(array.dtype)
    view = buffer[before : before + len(rows) * pitch].reshape(-1, pitch)[:, : rows.shape[1]]
    view[...] = rows
    return view if array.ndim == 2 else view[0], buffer


def inside(buffer, shape):
    """Where `embedded` put an array of that shape, by default."""
    return buffer[64:-64].reshape(shape)


def tensors(inputs):
    return [name for name, value in inputs.items() if isinstance(value, np.ndarray)]


@pytest.mark.parametrize("kind", KINDS)
def test_guards_stay_untouched(target, kind):
    gemv = Gemv(kind, target)
    for k in (96, 576) if gemv.block < 256 else (256, 768):
        inputs = gemv.inputs(n=3, k=k)
        want = gemv.run(inputs)
        guarded = {name: embedded(inputs[name])[1] for name in tensors(inputs)}
        for packed in (False, True):
            buffer = on_target(embedded(np.zeros_like(want))[1], target)
            whole = {name: on_target(value.copy(), target) for name, value in guarded.items()}
            placed = inputs | {name: inside(whole[name], inputs[name].shape) for name in whole}
            if packed:
                placed["weight"] = gemv.dispatcher.pack(placed["weight"])
            gemv.dispatcher.run(**placed, out=buffer[64:67])
            written = to_host(buffer)
            np.testing.assert_allclose(written[64:67].astype(float), want.astype(float), rtol=2**-7)
            assert (np.delete(written, [64, 65, 66]).view(np.uint8) == GUARD).all()
            for name, before in guarded.items():
                assert to_host(whole[name]).tobytes() == before.tobytes(), name


@pytest.mark.parametrize("kind", KINDS)
def test_weights_of_every_alignment_are_read_in_place(target, kind):
    gemv = Gemv(kind, target)
    inputs = gemv.inputs(n=19)
    want = gemv.run(inputs)
    for before, gap in [(1, 0), (2, 16), (15, 1), (0, 7), (8, 4)]:
        view = inputs | {"weight": embedded(inputs["weight"], before, gap)[0]}
        assert np.array_equal(gemv.run(view), want)
        placed = {name: on_target(value, target) for name, value in view.items()}
        assert gemv.dispatcher.explain(**placed).scratch_bytes == 0


VIEWS = {
    "one element in": lambda array: embedded(array, before=1)[0],
    "sliced": lambda array: embedded(array, gap=5)[0],
    "transposed": lambda array: np.ascontiguousarray(array.T).T,
    "every other": lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
    "reversed rows": lambda array: array[::-1].copy()[::-1],
    "reversed columns": lambda array: array[..., ::-1].copy()[..., ::-1],
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("kind", ["q4_0", "int8", "dot"])
def test_a_view_gives_what_a_copy_gives(target, kind, view):
    gemv = Gemv(kind, target)
    inputs = gemv.inputs(m=5, k=288 if kind == "q4_0" else 301)
    want = gemv.run(inputs)
    for name in tensors(inputs):
        assert np.array_equal(gemv.run(inputs | {name: VIEWS[view](inputs[name])}), want), name
    assert np.array_equal(gemv.run(inputs | {"out": VIEWS[view](np.zeros_like(want))}), want)
    repacked = gemv.run(inputs | {"weight": VIEWS[view](inputs["weight"])}, packed=True)
    assert np.array_equal(repacked, gemv.run(inputs, packed=True))


@pytest.mark.parametrize("kind", ["q4_0", "int8", "dot"])
def test_broadcast_inputs(target, kind):
    gemv = Gemv(kind, target)
    inputs = gemv.inputs(m=5)
    for name in tensors(inputs):
        wide = np.broadcast_to(inputs[name][:1], inputs[name].shape)
        assert np.array_equal(gemv.run(inputs | {name: wide}), gemv.run(inputs | {name: wide.copy()})), name


@pytest.mark.parametrize("kind", ["q4_0", "dot"])
def test_more_than_2_to_the_31_elements(target, kind):
    gemv = Gemv(kind, target)
    inputs = gemv.inputs(n=3, m=3)
    want = gemv.run(inputs)
    for name, array in {"weight": inputs["weight"], "x": inputs["x"], "out": np.zeros_like(want)}.items():
        buffer = np.empty(2**31 + array.shape[1], array.dtype)
        far = np.ndarray(array.shape, array.dtype, buffer, strides=(2**30 * array.itemsize, array.itemsize))
        far[...] = array
        assert np.array_equal(gemv.run(inputs | {name: far}), want), name


@pytest.mark.parametrize("kind", ["q4_0", "dot"])
def test_more_than_65535_blocks(gpu_target, kind):
    gemv = Gemv(kind, gpu_target)
    gemv.run(gemv.inputs(n=3, k=32, m=8 * 66_000), packed=True)
    gemv.run(gemv.inputs(n=66_000 * (4 if kind == "dot" else 128), k=32), check="sample")


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("kind", ["q6_k", "int8", "dot"])
def test_empty_sizes(target, kind, packed):
    gemv = Gemv(kind, target)
    assert gemv.run(gemv.inputs(n=0), packed).shape == (0,)
    assert gemv.run(gemv.inputs(m=0), packed).shape == (0, 37)
    assert gemv.run(gemv.inputs(k=0, m=2), packed).tolist() == [[0] * 37] * 2
    for sizes in ({"n": 0}, {"m": 0}):
        inputs = gemv.inputs(**sizes)
        if packed:
            inputs["weight"] = gemv.dispatcher.pack(inputs["weight"])
        assert gemv.dispatcher.explain(**inputs).launches == ()


@pytest.mark.parametrize("kind", ["q4_0", "dot"])
def test_x_may_have_any_leading_axes(target, kind):
    gemv = Gemv(kind, target)
    inputs = gemv.inputs(m=6)
    if kind == "dot":
        inputs["input_scale"] = np.arange(1, 7, dtype=np.float32) / 256
    want = gemv.run(inputs).reshape(2, 1, 3, 37)
    names = ["x", "input_scale"][: 1 + (kind == "dot")]
    shaped = {name: inputs[name].reshape(2, 1, 3, -1) for name in names}
    assert np.array_equal(gemv.run(inputs | shaped, check="sample"), want)
    assert len(gemv.dispatcher.explain(**inputs | shaped).launches) == 1
    shaped["out"] = np.zeros_like(want)
    apart = {name: value.swapaxes(0, 2).copy().swapaxes(0, 2) for name, value in shaped.items()}
    assert np.array_equal(gemv.run(inputs | apart), want)
