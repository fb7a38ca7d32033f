"""The axes of a reduction's output, and the usual faults of its kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from dispatcher.ops.common.diagnosis import COLUMN, ROW
from dispatcher.ops.reduce.config import traced
from dispatcher.ops.reduce.presets import add_rmsnorm, layernorm, rmsnorm
from dispatcher.ops.reduce.problem import ReduceCall
from dispatcher.plugin import Axis, Mistake
from dispatcher.tracing import fn


def _unshifted(x: Any, weight: Any, bias: Any, eps: float = 1e-5) -> Any:
    return rmsnorm(x, weight, eps) + bias


def _unbiased(x: Any, weight: Any, bias: Any, eps: float = 1e-5) -> Any:
    share = (fn.size(x) - 1) / fn.size(x)
    return layernorm(x, weight * fn.sqrt(share), bias, eps * share)


def _eps_outside(x: Any, weight: Any, eps: float = 1e-6) -> Any:
    return x / (fn.sqrt(fn.mean(x * x)) + eps) * weight


def _swapped(x: Any, residual: Any, weight: Any, eps: float = 1e-6) -> Any:
    return add_rmsnorm(x, residual, weight, eps)[::-1]


def _added_late(x: Any, residual: Any, weight: Any, eps: float = 1e-6) -> Any:
    return rmsnorm(x, weight, eps), x + residual


_OF_PRESETS: dict[object, dict[str, Callable[..., Any]]] = {
    "softmax": {"the exponentials are not divided by their sum": lambda x: fn.fast_exp(x - fn.max(x))},
    "log_softmax": {"the logarithm of the sum is not taken off": lambda x: x - fn.max(x)},
    "rmsnorm": {"eps is added outside the square root": _eps_outside},
    "add_rmsnorm": {"the outputs are swapped": _swapped, "the norm leaves the residual out": _added_late},
    "layernorm": {"the mean is not taken off": _unshifted, "the variance is over n - 1": _unbiased},
}


def axes(call: ReduceCall) -> Mapping[str, tuple[Axis, ...]]:
    count = len(call.problem.shape)
    named: list[Axis] = [""] * count
    named += [ROW, COLUMN]
    outputs = call.problem.outputs.items()
    return {name: tuple(named[-count : None if varies else -1]) for name, varies in outputs}


def mistakes(call: ReduceCall, inputs: Mapping[str, Any]) -> Iterator[Mistake]:
    config, defaults = call.config, traced(call.config).defaults
    for name in (*call.problem.vectors, *call.problem.tensors[1:]):
        for neutral in (0, 1):
            flat = np.broadcast_to(np.array(neutral, inputs[name].dtype), inputs[name].shape)
            yield Mistake(f"{name} is ignored, as if it were {neutral}", inputs={name: flat})
    for name in call.problem.scalars:
        yield Mistake(f"{name} is ignored, as if it were 0", inputs={name: 0.0})
        if name in defaults and name in inputs:
            yield Mistake(f"{name} is ignored, and its default is used", inputs={name: None})
    if isinstance(config.function, str):
        for description, function in _OF_PRESETS[config.function].items():
            yield Mistake(description, config=config.model_copy(update={"function": function}))
