"""The functions that a config can name. They are traced like any other."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dispatcher.tracing import fn


def softmax(x: Any) -> Any:
    weights = fn.fast_exp(x - fn.max(x))
    return weights * (1.0 / fn.sum(weights))


def log_softmax(x: Any) -> Any:
    shifted = x - fn.max(x)
    return shifted - fn.log(fn.sum(fn.fast_exp(shifted)))


def rmsnorm(x: Any, weight: Any, eps: float = 1e-6) -> Any:
    return x * fn.rsqrt(fn.dot(x, x) / fn.size(x) + eps) * weight


def add_rmsnorm(x: Any, residual: Any, weight: Any, eps: float = 1e-6) -> tuple[Any, Any]:
    total = x + residual
    return rmsnorm(total, weight, eps), total


def layernorm(x: Any, weight: Any, bias: Any, eps: float = 1e-5) -> Any:
    # Far from zero, the mean's rounding would drown the spread. Moving the row's range to zero loses nothing.
    shifted = x - fn.minimum(fn.maximum(fn.min(x), 0.0), fn.max(x))
    centred = shifted - fn.mean(shifted)
    return centred * fn.rsqrt(fn.dot(centred, centred) / fn.size(x) + eps) * weight + bias


PRESETS: dict[str, Callable[..., Any]] = {
    f.__name__: f for f in (softmax, log_softmax, rmsnorm, add_rmsnorm, layernorm)
}
