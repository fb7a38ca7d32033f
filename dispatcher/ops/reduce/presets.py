"""The functions that a config can name. They are traced like any other."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dispatcher.tracing import fn


def softmax(x: Any) -> Any:
    weights = fn.exp(x - fn.max(x))
    return weights / fn.sum(weights)


def log_softmax(x: Any) -> Any:
    shifted = x - fn.max(x)
    return shifted - fn.log(fn.sum(fn.exp(shifted)))


def rmsnorm(x: Any, weight: Any, eps: float = 1e-6) -> Any:
    return x * fn.rsqrt(fn.mean(x * x) + eps) * weight


def layernorm(x: Any, weight: Any, bias: Any, eps: float = 1e-5) -> Any:
    centred = x - fn.mean(x)
    return centred * fn.rsqrt(fn.mean(centred * centred) + eps) * weight + bias


PRESETS: dict[str, Callable[..., Any]] = {f.__name__: f for f in (softmax, log_softmax, rmsnorm, layernorm)}
