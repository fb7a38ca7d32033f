"""Gradients of row functions: the kernels keep the reference's bound, and the reference is PyTorch's."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from dispatcher import (
    InconclusiveError,
    InputError,
    MismatchError,
    ReduceBackwardConfig,
    fn,
    setup_dispatcher,
)
from dispatcher.ops.reduce.presets import PRESETS
from dispatcher.plugin import get_architecture
from tests.ops.reduce.helpers import gated
from tests.support import compile_cleanly, on_target, planted
from tests.tracing.random_functions import build, row_function
from tests.tracing.test_derivatives import TORCH


def _fold(x, combine, _identity):
    first, *others = x.unbind(-1)
    for other in others:
        first = combine(first, other)
    return first[..., None]


TORCH_ROWS = SimpleNamespace(
    **vars(TORCH),
    sum=lambda x: x.sum(-1, keepdim=True),
    mean=lambda x: x.double().mean(-1, keepdim=True),
    max=lambda x: x.amax(-1, keepdim=True),
    min=lambda x: x.amin(-1, keepdim=True),
    size=lambda x: x.shape[-1],
    reduce=_fold,
)
SPECIAL = [
    "fn.reduce(fn.where(t > 1, 0.0, 1.0) * x + 0 * w * s, lambda a, b: a * b, 1.0)",
    "fn.reduce(x * s, lambda a, b: fn.maximum(a, b) + fn.log(1 + fn.exp(-abs(a - b))), -1e300) * w + t",
    "fn.sum(x + s) * w",
    "fn.max(fn.minimum(x, s)) + fn.min(t * w)",
    "s * 2 + 0 * fn.sum(x)",
]


def backward(function, target="emu:gfx942", variant=None, data_type="bf16", **fields):
    config = ReduceBackwardConfig(data_type=data_type, function=function, **fields)
    return setup_dispatcher(config, target, variant)


def sample(dispatcher, **sizes):
    return dispatcher.op.sample_inputs(dispatcher.config, np.random.default_rng(0), **sizes)


def run(dispatcher, target, inputs):
    return dispatcher.run(check="full", **{name: on_target(x, target) for name, x in inputs.items()})


def test_the_reference_agrees_with_autograd():
    rng = np.random.default_rng(0)
    x, t, seed = rng.standard_normal((3, 6, 9), np.float32)
    inputs = {"x": x, "w": rng.standard_normal(9, np.float32), "t": t, "s": np.array(0.75, np.float32)}
    for text in [*map(row_function, range(40)), *(f"lambda x, w, t, s: {body}" for body in SPECIAL)]:
        leaves = [torch.tensor(value, dtype=torch.float64, requires_grad=True) for value in inputs.values()]
        output = build(text, TORCH_ROWS)(*leaves) + 0 * leaves[0][:, :1]
        dispatcher = backward(build(text, fn), data_type="fp32")
        try:
            incoming, got = seed, dispatcher.reference(seed, **inputs)
        except InputError:
            incoming, got = seed[:, :1], dispatcher.reference(seed[:, 0], **inputs)
        wanted = torch.autograd.grad((output * torch.tensor(incoming)).sum(), leaves, materialize_grads=True)
        for ours, theirs in zip(got, wanted, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-7, err_msg=text)


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.one_in(5, start=2)
def test_a_preset(preset, target):
    dispatcher = backward(preset, target)
    result = run(dispatcher, target, sample(dispatcher, rows=37, length=300))
    assert result.check.passed and not result.check.unbounded


@pytest.mark.sweep
@pytest.mark.parametrize(
    "text", [*map(row_function, range(1, 6)), *(f"lambda x, w, t, s: {s}" for s in SPECIAL)]
)
def test_any_function(text):
    dispatcher = backward(build(text, fn), data_type="fp32")
    inputs = sample(dispatcher, rows=5, length=11)
    inputs |= {"s": 0.75, "t": inputs["x"][::-1] * 0.5}
    if text.endswith("s * 2 + 0 * fn.sum(x)"):  # With a number for s, a row has one output.
        inputs["grad_output"] = inputs["grad_output"][:, 0]
    if "fn.min(fn.tanh(" in text:  # Rounding decides which of nearly equal values gets the gradient.
        with pytest.raises(InconclusiveError):
            dispatcher.run(**inputs)
    else:
        assert dispatcher.run(**inputs).check.passed


@pytest.mark.parametrize("shape", [(3, 5, 40), (40,), (0, 40), (3, 0), (2100, 3), (2, 70_000)])
@pytest.mark.one_in(6)
def test_views_and_sizes_with_an_argument_of_each_kind(shape):
    rng, dispatcher = np.random.default_rng(0), backward(gated, data_type="fp16")
    x, gate = (rng.standard_normal(shape[::-1]).astype(np.float16).T for _ in range(2))
    weight = rng.standard_normal(shape[-1], np.float32).astype(np.float32 if len(shape) > 1 else np.float16)
    ones = np.broadcast_to(np.float16(1), shape)
    outputs = dispatcher.run(ones, x, weight, gate, 0.25, check="full").output
    assert [(each.shape, each.dtype) for each in outputs] == [
        (each.shape, each.dtype) for each in (x, weight, gate, np.float32(0))
    ]


def test_no_rows_give_the_weight_a_gradient_of_zero():
    """As an expert that got no token has it."""
    x, weight = np.zeros((0, 300), np.float32), np.ones(300, np.float32)
    _, dweight = backward("rmsnorm", data_type="fp32", wanted=("x", "weight")).run(x, x, weight).output
    assert dweight.shape == weight.shape and not dweight.any()


@pytest.mark.parametrize(
    ("file", "old", "new", "output"),
    [
        ("gradient.cpp", "shares[r] += results", "shares[r] = results", "grad_weight"),
        ("gradient.cpp", "if (row + k >= end) break;", "if (row + k >= end - 1) break;", "grad_x"),
        ("gradient_sums.cpp", "group < p.groups;", "group < p.groups - 1;", "grad_eps"),
        ("row.h", "[i] = values[i];", "[i] = values[i] * 1.02f;", "grad_x"),
    ],
)
@pytest.mark.one_in(4)
def test_a_planted_fault_is_caught(file, old, new, output):
    variant = planted("reduce_bwd/portable", f"reduce/{file}", old, new)
    dispatcher = backward("rmsnorm", variant=variant, wanted=(output.removeprefix("grad_"),))
    with pytest.raises(MismatchError, match=output):
        dispatcher.run(**sample(dispatcher, rows=37, length=300))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: fn.reduce(x, lambda a, b: fn.where(a > b, a, b), -np.inf), "chooses between"),
        (lambda x: fn.reduce(x, lambda a, b: a * b, 0.0), "neutral"),
        (lambda x, c=1.0: fn.reduce(x, lambda a, b: a + b + c * a * b, 0.0), "needs a gradient"),
    ],
)
def test_what_has_no_derivative_is_refused(function, reason):
    with pytest.raises(InputError, match=f"cannot differentiate.*{reason}"):
        backward(function, data_type="fp32")(np.ones(2, np.float32), np.ones((2, 3), np.float32))


@pytest.mark.sweep
@pytest.mark.parametrize("arch", ["sm_90", "gfx942", "gfx1100"])
@pytest.mark.parametrize("preset", ["rmsnorm", "layernorm"])
def test_nothing_spills(preset, arch):
    dispatcher = backward(preset)
    kernels = dispatcher.kernels(arch)
    for kernel in (kernels[0], *(each for each in kernels if "gradient" in each.entry)):
        compile_cleanly(kernel, get_architecture(arch))
