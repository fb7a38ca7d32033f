"""`out=`, writing in place, and the rules on overlap."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided

from dispatcher import InputError
from dispatcher.core.tensors.overlap import overlaps_itself
from dispatcher.plugin import TensorSpec
from tests.core.lab import OnlyDLPack, numbers

TARGETS = ["emu:sm_80", "remote"]


@pytest.fixture(params=TARGETS)
def where(request, remote):
    """Host arrays are used in place on the first, and travel to the second."""
    return request.param


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy, OnlyDLPack])
def test_out_is_returned_and_nothing_around_it_is_written(axpy, where, wrap):
    add = axpy(where)
    for call in (add, lambda *x, out: add.run(*x, out=out).output):
        whole = np.zeros((8, 21), np.float32)
        out = wrap(whole[1:7, 1::2])
        assert call(numbers(), out=out) is out
        assert np.array_equal(whole[1:7, 1::2], numbers()) and whole.sum() == numbers().sum()


def test_a_pair_of_outputs(axpy, where):
    add, pair = axpy(where, scaled=True), np.zeros((2, 6, 10), np.float32)
    outs = [pair[0], pair[1, ::-1]]
    result = add.run(numbers(), numbers(), scale=2.0, out=outs)
    assert result.output is outs[0] and result.scaled is outs[1]
    assert np.array_equal(outs, [3 * numbers(), 2 * numbers()])
    assert add.verify(outs, numbers(), numbers(), scale=2.0).passed
    with pytest.raises(InputError, match="out has 1 tensors; expected 2: sum, scaled"):
        add(numbers(), out=outs[0])
    with pytest.raises(InputError, match=r"out\[1\] is NoneType"):
        add(numbers(), out=(outs[0], None))
    with pytest.raises(InputError, match=r"out\[0\] is written and overlaps out\[1\]"):
        add(numbers(), out=(pair[0], pair[0]))


def test_in_place_is_checked_against_the_values_before(axpy, where):
    add, x = axpy(where), numbers()
    assert add.run(x[:, ::-1], scale=2.0, inplace=True).check.passed and np.array_equal(x, 2 * numbers())
    with pytest.raises(InputError, match="x is written and overlaps y"):
        add(x, x, inplace=True)
    with pytest.raises(InputError, match="written in place, over x; expected no out"):
        add(x, inplace=True, out=numbers())


def test_overlap_is_judged_at_every_call_and_by_elements(axpy, where):
    add, fused = axpy(where), numbers(12, 20)
    add(fused[:6, :10], out=fused[6:, :10])
    add(fused[:6, :10], out=fused[:6, 10:])  # Their rows interleave.
    before = fused.copy()
    for call in (add, add.run):
        for out in (fused[:6, :10], fused[5:11, 8:18]):
            with pytest.raises(InputError, match="out is written and overlaps x"):
                call(fused[:6, :10], out=out)
    assert np.array_equal(fused, before)


def read_only():
    array = numbers()
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (numbers(6, 9), r"out has shape \(6, 9\); expected \[6, 10\]"),
        (numbers(dtype=np.float16), "out has dtype float16; expected float32"),
        (read_only(), "out is read-only"),
        (OnlyDLPack(read_only()), "out is read-only"),
        (np.zeros((6, 10), "u1,f4")["f1"], "not aligned to its elements"),
        (torch.zeros(10).expand(6, 10), r"out has strides \(0, 1\), so its elements overlap"),
        (3, "out is int 3; expected a tensor"),
        ((), r"out is tuple \(\); expected a tensor"),
    ],
)
def test_a_wrong_out(axpy, out, message):
    add = axpy("emu:sm_80")
    add(numbers())
    with pytest.raises(InputError, match=message):
        add(numbers(), out=out)


@pytest.mark.parametrize("x", [numbers(), torch.from_numpy(numbers())], ids=["numpy", "torch"])
def test_autograd_learns_that_out_was_overwritten(axpy, x):
    weight, out = torch.ones(6, 10, requires_grad=True), torch.ones(6, 10)
    loss = (weight * out).sum()
    axpy("emu:sm_80")(x, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(-9, 9)), max_size=3))
def test_no_view_with_a_repeated_element_passes_as_writable(axes):
    shape, strides = (tuple(axis[side] for axis in axes) for side in (0, 1))
    places = as_strided(np.arange(200, dtype=np.uint8)[100:], shape, strides)
    spec = TensorSpec("x", shape, strides, places.dtype)
    assert overlaps_itself(spec) or np.unique(places).size == places.size
    assert spec.span == ((int(places.min()) - 100, int(places.max()) - 99) if places.size else (0, 0))
