"""Finds out what a module computes, by running its code on a few values on the CPU."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch

from dispatcher.errors import InputError
from dispatcher.torch.fmha import DATA_TYPES


def data_type(dtype: Any) -> str:
    if dtype not in DATA_TYPES:
        raise InputError(f"model has dtype {dtype}; expected float16, bfloat16 or float32")
    return DATA_TYPES[dtype]


def random(*shape: int) -> Any:
    """From 0 to 1, with PyTorch's own generator left alone."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")


def stand_in(module: Any, dtype: Any = torch.float32, /, **attributes: Any) -> Any:
    """A copy with random tensors. The real ones may be on disk, or be all ones and so hide a difference."""
    probe = copy.copy(module)
    for name in ("_parameters", "_buffers"):
        tensors = {
            key: each if each is None else random(*each.shape).to(dtype)
            for key, each in vars(module)[name].items()
        }
        vars(probe)[name] = tensors
    vars(probe).update(attributes, training=False)
    return probe


def attempt(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """None where the function is of another kind, and so fails in any way that it likes."""
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return function(*arguments, **options)
    except Exception:
        return None


def is_close(got: Any, expected: Any) -> bool:
    if not isinstance(got, torch.Tensor) or (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return False
    return bool(torch.allclose(got, expected, rtol=1e-4, atol=1e-5))
