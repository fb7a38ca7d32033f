"""Tensors of the array libraries. None is imported here: a tensor's type tells that its library is."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np

from dispatcher.core.spec import ALIGNMENT
from dispatcher.core.tensors.base import Framework
from dispatcher.core.tensors.cupy_arrays import CupyFramework
from dispatcher.core.tensors.dlpack import DLPackFramework
from dispatcher.core.tensors.numpy_arrays import NumpyFramework
from dispatcher.core.tensors.packed import Packed, PackedFramework
from dispatcher.core.tensors.torch_tensors import TorchFramework

NUMPY = NumpyFramework()
_PACKED, _DLPACK = PackedFramework(), DLPackFramework()
_torch_framework, _cupy_framework = cache(TorchFramework), cache(CupyFramework)


@cache
def framework_of(kind: type) -> Framework | None:
    """None for a type that is no tensor."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if issubclass(kind, np.ndarray):
        return NUMPY
    if kind is Packed:
        return _PACKED
    if torch is not None and issubclass(kind, torch.Tensor):
        return _torch_framework(torch)
    if cupy is not None and issubclass(kind, cupy.ndarray):
        return _cupy_framework(cupy)
    return _DLPACK if hasattr(kind, "__dlpack__") and hasattr(kind, "__dlpack_device__") else None


def probe_all(values: Iterable[Any]) -> tuple[tuple[Any, ...], list[int], list[Any]]:
    """For each value: all that a plan can depend on, its address, and what keeps that valid."""
    signatures, pointers, owners = [], [], []
    for value in values:
        kind: type = type(value)
        framework = framework_of(kind)
        if framework is None:
            # 0.0 equals -0.0, and a kernel can tell them apart.
            signature, ptr, owner = (value, kind is float and not value and str(value)), 0, None
        else:
            signature, ptr, owner = framework.probe(value)
        signatures.append((kind, signature, ptr % ALIGNMENT))
        pointers.append(ptr)
        owners.append(owner)
    return tuple(signatures), pointers, owners
