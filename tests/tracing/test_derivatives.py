"""Derivatives of traced functions agree with PyTorch's autograd in float64, and their C++ keeps its bound."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from dispatcher import fn
from dispatcher.tracing import trace_element_function
from tests.tracing.random_functions import build, element_function
from tests.tracing.test_element import PARAMETERS, inputs, run_cpp, within


def _tensors(function):
    return lambda *args: function(*(torch.as_tensor(arg) for arg in args))


TORCH = SimpleNamespace(
    **{
        name: _tensors(getattr(torch, name))
        for name in ("where", "maximum", "minimum", "abs", "exp", "log", "sqrt", "rsqrt", "tanh", "sigmoid")
    }
)


@pytest.fixture(autouse=True)
def _float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def slope_of(function):
    return trace_element_function(function, PARAMETERS, "float").derivative


def test_random_functions_of_an_element(target):
    texts = [text for seed in range(60) if "// (" not in (text := element_function(seed, "F"))]
    texts = [text for text in texts if not any(f"{op} {x}" in text for op in ("/", "%") for x in "hij(af")]
    slopes, values = [slope_of(build(text, fn)) for text in texts], inputs()
    wide = [values[0].astype(np.float64), *(index.astype(np.int64) for index in values[1:])]
    tight = []
    for text, slope, got in zip(texts, slopes, run_cpp(target, slopes, values), strict=True):
        score, *indices = map(torch.tensor, wide)
        (0 * score.requires_grad_() + build(text, TORCH)(score, *indices)).sum().backward()
        value, bound = slope.evaluate(wide, [0.0] * 4)
        np.testing.assert_allclose(value, score.grad, rtol=1e-9, atol=1e-12, err_msg=text)
        assert (within(got, value, bound) | np.isinf(bound)).all(), text
        tight.append(bound <= 1e-4 * (1 + np.abs(value)))
    assert len(texts) > 25 and np.mean(tight) > 0.95


def test_no_nan_comes_from_an_unused_branch_or_a_saturated_sigmoid(target):
    functions = [
        lambda s, h, i, j: fn.where(s > 0, fn.sqrt(s) * fn.log(s), s),
        lambda s, h, i, j: fn.sigmoid(s) + fn.tanh(s),
        lambda s, h, i, j: fn.where(j <= i, s, -np.inf),
        lambda s, h, i, j: fn.maximum(s, 0) + abs(s),
    ]
    values = inputs()
    values[0][:3], values[2][:3], values[3][:3] = (0, -200, -3), 1, (0, 1, 2)
    got = run_cpp(target, [slope_of(function) for function in functions], values)[:, :3]
    np.testing.assert_allclose(got, [[1, 1, 1], [1.25, 0, 0.055043], [1, 1, 0], [0.5, -1, -1]], atol=1e-5)
