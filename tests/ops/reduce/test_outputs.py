"""Functions that return a tuple."""

import numpy as np
import pytest
import torch

from dispatcher import InputError, MismatchError, ReduceBackwardConfig, ReduceConfig, fn, setup_dispatcher
from dispatcher.ops.reduce.variants import PortableReduce
from dispatcher.torch import Operator
from tests.ops.reduce.helpers import IN_GLOBAL, IN_SHARED
from tests.support import on_target, planted, to_host

EMU = "emu:gfx942"


def moments(x, weight, scale=2.0):
    """Both kinds of output, in another order than the kernel's. One feeds another, and comes twice."""
    mean = fn.mean(x * scale)
    return mean, (x - mean) * weight, fn.max(x), x, mean


def plain_moments(x, weight, scale):
    mean = (x * scale).mean(-1)
    return mean, (x - mean[..., None]) * weight, x.amax(-1), x * 1, mean


def setup(function, target=EMU, variant=None, data_type="fp32", kind=ReduceConfig):
    return setup_dispatcher(kind(data_type=data_type, function=function), target, variant)


def sample(dispatcher, **sizes):
    return dispatcher.op.sample_inputs(dispatcher.config, np.random.default_rng(0), **sizes)


@pytest.mark.one_in(4)
@pytest.mark.parametrize("length", [1001, 576, 9001, 150_000])
def test_a_residual_add_and_its_norm(target, length):
    norm = setup("add_rmsnorm", target, data_type="fp16")
    inputs = sample(norm, rows=5, length=length)
    result = norm.run(check="full", **{name: on_target(x, target) for name, x in inputs.items()})
    normed, total = map(to_host, result.output)
    np.testing.assert_array_equal(total, inputs["x"] + inputs["residual"])
    exact = inputs["x"].astype(float) + inputs["residual"]
    exact *= inputs["weight"] / np.sqrt((exact**2).mean(-1, keepdims=True) + 1e-6)
    np.testing.assert_allclose(normed, exact, rtol=1e-3, atol=1e-6)
    assert list(result.outputs) == ["out0", "out1"]
    assert length > 10_000 or len(norm.explain(**inputs).launches) == 1


@pytest.mark.one_in(12, start=1)
@pytest.mark.parametrize("variant", [None, IN_SHARED, IN_GLOBAL])
@pytest.mark.parametrize("shape", [(2, 3, 203), (40,), (3, 0), (1, 40_001)])
def test_outputs_of_both_kinds_into_views_that_are_aligned_differently(variant, shape):
    rng, dispatcher = np.random.default_rng(0), setup(moments, variant=variant)
    x, weight = rng.standard_normal(shape, np.float32), rng.standard_normal(shape[-1], np.float32)
    fresh = dispatcher.run(x, weight, check="full").output
    assert [each.shape for each in fresh] == [shape[:-1], shape, shape[:-1], shape, shape[:-1]]
    np.testing.assert_array_equal(fresh[3], x)
    buffers = [np.full(each.size + 8, 7, np.float32) for each in fresh]
    out = tuple(buffers[n][n : n + each.size].reshape(each.shape) for n, each in enumerate(fresh))
    assert all(got is given for got, given in zip(dispatcher(x, weight, out=out), out, strict=True))
    assert dispatcher.verify(out, x, weight).passed
    for n, each in enumerate(out):
        assert (np.delete(buffers[n], slice(n, n + each.size)) == 7).all()


def test_the_check_names_the_output_that_is_wrong(target):
    """On a GPU, a sample finds the row through that output's screen."""
    dispatcher = setup(moments, target)
    inputs = sample(dispatcher, rows=3000 if "emu" not in target else 20, length=64)
    for wrong in range(5):
        outputs = [each.astype(np.float32) for each in dispatcher.reference(**inputs)]
        outputs[wrong][11] += 0.01
        check = dispatcher.verify(tuple(outputs), check="full" if "emu" in target else "sample", **inputs)
        assert not check.passed and f"out{wrong}" in str(check)


@pytest.mark.sweep
def test_a_kernel_that_writes_one_result_twice_is_caught():
    fault = planted(PortableReduce(), "reduce/row.h", "= results[e][o];", "= results[e][0];")
    norm = setup("add_rmsnorm", variant=fault)
    with pytest.raises(MismatchError, match="out1"):
        norm.run(**sample(norm))


@pytest.mark.one_in(2)
@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_gradients_flow_back_from_every_output(target, backend):
    device, operator = "cpu" if "emu" in target else "cuda", Operator(setup(moments).config, target)
    if backend:
        torch.compiler.reset()  # Each target counts against Dynamo's limit of recompilations.
        operator = torch.compile(operator.__call__, backend=backend, fullgraph=True)
    torch.manual_seed(0)
    leaves = [torch.randn(shape, device=device, requires_grad=True) for shape in ((2, 3, 50), (50,), ())]
    got, expected = operator(*leaves), plain_moments(*leaves)
    torch.testing.assert_close(got, expected)
    for used in (range(5), [1]):
        seeds = [torch.randn_like(expected[n]) for n in used]
        ours, theirs = (
            torch.autograd.grad([each[n] for n in used], leaves, seeds, retain_graph=True)
            for each in (got, expected)
        )
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.sweep
def test_the_backward_op_takes_a_gradient_for_each_output():
    backward = setup(moments, kind=ReduceBackwardConfig)
    inputs = sample(backward, rows=37, length=50)
    assert [inputs[f"grad_output{n}"].ndim for n in range(5)] == [1, 2, 1, 2, 1]
    assert backward.run(**inputs).check.passed
    with pytest.raises(InputError, match="grad_output2 has shape"):
        backward(**inputs | {"grad_output2": inputs["x"]})


def test_refusals():
    with pytest.raises(ValueError, match="parameter 'out1'"):
        ReduceConfig(function=lambda x, out1: (x, x * out1))
    with pytest.raises(ValueError, match="flat tuple"):
        ReduceConfig(function=lambda x: [x, x])
    with pytest.raises(ValueError, match="a tuple of one value"):
        ReduceConfig(function=lambda x: (x,))
    norm = setup("add_rmsnorm")
    inputs = sample(norm, rows=2, length=8)
    out = np.empty_like(inputs["x"])
    with pytest.raises(InputError, match="overlaps"):
        norm(out=(out, out), **inputs)
