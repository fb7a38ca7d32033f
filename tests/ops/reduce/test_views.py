"""Any strides, alignment and rank give what a contiguous copy gives."""

from dataclasses import replace

import numpy as np
import pytest

from dispatcher import fn
from dispatcher.ops.reduce.variants import PortableReduce
from tests.ops.reduce.helpers import IN_GLOBAL, Reduce, gated, total
from tests.support import on_target, shifted, to_host

TENSORS = ("x", "weight", "gate", "out")
GUARD = 1234.0


def sliced(array):
    return np.concatenate([array] * 3, -1)[..., array.shape[-1] : 2 * array.shape[-1]]


VIEWS = {
    "shifted": lambda array: shifted(array, GUARD),
    "sliced": sliced,
    "transposed": lambda array: np.asfortranarray(array),
    "reversed": lambda array: np.flip(np.flip(array).copy()),
    "strided": lambda array: np.repeat(array, 2, -1)[..., ::2],
}


def assert_same(got, want):
    """The order of the sums may differ, and so the last bit."""
    np.testing.assert_allclose(got.astype(np.float32), want.astype(np.float32), rtol=2**-7, atol=1e-5)


@pytest.mark.parametrize("length", [64, 1001, 40_000])
@pytest.mark.parametrize("view", list(VIEWS))
def test_each_tensor_in_turn(target, view, length):
    reduce = Reduce(gated, target)
    inputs = reduce.inputs(3, length)
    want = reduce.run(**inputs)
    for name in TENSORS:
        arguments = inputs | {"out": np.zeros_like(want)}
        assert_same(reduce.run(**arguments | {name: VIEWS[view](arguments[name])}), want)


def test_broadcast_views(target):
    reduce = Reduce(gated, target)
    inputs = reduce.inputs(5, 64)
    for name in TENSORS[:3]:
        for part in (inputs[name][:1], inputs[name][..., :1]):
            view = np.broadcast_to(part, inputs[name].shape)
            assert_same(reduce.run(**inputs | {name: view}), reduce.run(**inputs | {name: view.copy()}))


@pytest.mark.parametrize("length", [5, 64, 1001, 40_001])
def test_nothing_around_the_rows_is_written_or_counted(target, length):
    reduce = Reduce("softmax", target)
    x = reduce.inputs(3, length)["x"]
    for start in (1, 7, 8):
        around = np.full((2, 5, length + 24), GUARD, x.dtype)
        inside = np.s_[1:4, start : start + length]
        around[0][inside] = x
        placed = on_target(around, target)
        reduce.dispatcher.run(placed[0][inside], out=placed[1][inside])
        after = to_host(placed)[1]
        assert_same(after[inside], reduce.run(x=x))
        after[inside] = GUARD
        assert (after == around[0, 0, 0]).all()


@pytest.mark.parametrize("function", ["softmax", total])
def test_any_rank_and_order_of_axes(target, function):
    reduce = Reduce(function, target, "fp32")
    x = reduce.inputs(2 * 3 * 4 * 5 * 3, 24)["x"].reshape(2, 3, 4, 5, 3, 24)
    views = (x[0, 0, 0, 0, 0], x, x[:, 1, 1:, 1:, 0], x.transpose(3, 0, 2, 1, 4, 5), x[:, 1:, 1:, 1:, 1:])
    for view in views:
        want = reduce.run(x=view.copy())
        assert want.shape == (view.shape if function == "softmax" else view.shape[:-1])
        assert_same(reduce.run(x=view), want)
        assert_same(reduce.run(x=view, out=np.zeros(want.shape, want.dtype, order="F")), want)


@pytest.mark.parametrize("variant", [PortableReduce(), IN_GLOBAL])
@pytest.mark.parametrize("length", [24, 20_001])
def test_more_rows_than_one_launch_takes(target, variant, length):
    reduce = Reduce("softmax", target, variant=replace(variant, max_threads=8 if length == 24 else 2048))
    x = reduce.inputs(3 * 6, length)["x"].reshape(3, 6, length)[:, :5]
    assert len(reduce.dispatcher.explain(x).launches) > 1
    reduce.run(x=x)


def test_more_than_2_to_the_31_elements(target):
    reduce = Reduce(gated, target)
    inputs = reduce.inputs(3, 64)
    want = reduce.run(**inputs)
    for name, strides in (("x", (2**30, 1)), ("gate", (1, 2**25 + 2**20)), ("out", (2**30, 1))):
        buffer = np.empty(2**31 + 2**27, want.dtype)
        far = np.ndarray(want.shape, want.dtype, buffer, strides=[2 * step for step in strides])
        far[...] = inputs.get(name, 0)
        assert_same(reduce.run(**inputs | {name: far}), want)


def test_more_than_65535_rows(target):
    reduce = Reduce("softmax", target)
    reduce.run(**reduce.inputs(70_000, 8))


def test_more_than_65535_blocks(gpu_target):
    reduce = Reduce(total, gpu_target)
    reduce.run(check="sample", **reduce.inputs(66_000 * 64, 32))


def test_empty_tensors(target):
    softmax, summed = Reduce("softmax", target, "fp32"), Reduce(total, target, "fp32")
    for shape in ((0, 8), (3, 0), (0,), (2, 0, 5)):
        x = np.zeros(shape, np.float32)
        assert softmax.run(x=x).shape == shape and not softmax.dispatcher.explain(x).launches
        assert np.array_equal(summed.run(x=x), np.zeros(shape[:-1]))
    nothing = np.zeros((2, 0), np.float32)
    assert Reduce(lambda x: fn.max(x), target, "fp32").run(x=nothing).tolist() == [-np.inf] * 2
