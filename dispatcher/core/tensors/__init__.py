"""Tensors of the array libraries. None is imported here: a tensor's type tells that its library is."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np

from dispatcher.core.contract.dtypes import DATA_TYPES
from dispatcher.core.contract.spec import ALIGNMENT
from dispatcher.core.tensors.base import Framework
from dispatcher.core.tensors.cupy_arrays import CupyFramework
from dispatcher.core.tensors.dlpack import DLPACK, OWN, DLPackTensor
from dispatcher.core.tensors.numpy_arrays import NumpyFramework
from dispatcher.core.tensors.packed import Packed
from dispatcher.core.tensors.torch_tensors import OpaqueTorchFramework, TorchFramework, redefines
from dispatcher.errors import InputError

NUMPY = NumpyFramework()
_torch_framework, _cupy_framework = cache(TorchFramework), cache(CupyFramework)


@cache
def framework_of(kind: type) -> Framework | None:
    """None for a type that is no tensor. Another thread may be halfway through importing a library."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if issubclass(kind, np.ndarray):
        return NUMPY
    if kind is DLPackTensor:
        return OWN
    if issubclass(kind, getattr(torch, "Tensor", ())):
        if any(redefines(kind, hook, torch) for hook in ("__torch_function__", "__torch_dispatch__")):
            return OpaqueTorchFramework(torch)
        return _torch_framework(torch)
    if issubclass(kind, getattr(cupy, "ndarray", ())):
        return _cupy_framework(cupy)
    return DLPACK if hasattr(kind, "__dlpack__") and hasattr(kind, "__dlpack_device__") else None


def _probe_plain(value: Any) -> tuple[Any, int, Any]:
    return value, 0, None


def _probe_float(value: Any) -> tuple[Any, int, Any]:
    return value or str(value), 0, None  # 0.0 equals -0.0, and a kernel can tell them apart.


def _probe_changeable(value: Any) -> tuple[Any, int, Any]:
    return [], 0, None  # It has no hash, so the call is planned each time.


def _probe_packed(value: Packed) -> tuple[Any, int, Any]:
    kind = type(value.data)
    signature, ptr, owner = _probes[kind](value.data)
    return (signature, kind, value.tag), ptr, owner


def _probe_tuple(value: Any) -> tuple[Any, int, Any]:
    """By the items' signatures, since to Python (1, 0.0) equals (True, -0.0)."""
    kinds: list[type] = [type(item) for item in value]
    return ([] if Packed in kinds or any(map(framework_of, kinds)) else tuple(probe_all(value)[0])), 0, None


class _Probes(dict[type, Callable[[Any], tuple[Any, int, Any]]]):
    def __missing__(self, kind: type) -> Callable[[Any], tuple[Any, int, Any]]:
        if framework := framework_of(kind):
            self[kind] = framework.probe
        elif issubclass(kind, (float, np.floating, *(dtype.type for dtype in DATA_TYPES.values()))):
            self[kind] = _probe_float
        elif issubclass(kind, tuple):
            self[kind] = _probe_tuple
        elif kind.__hash__ is object.__hash__ and kind is not type(None):  # Equal to itself after any change.
            self[kind] = _probe_changeable
        else:
            self[kind] = _probe_plain
        return self[kind]


_probes = _Probes({Packed: _probe_packed})


def probe_all(values: Iterable[Any], names: Sequence[str] = ()) -> tuple[list[Any], list[int], list[Any]]:
    """For each value: all that a plan can depend on, its address, and what keeps that valid."""
    signatures: list[Any] = []
    pointers, owners = [], []
    try:
        for value in values:
            kind = type(value)
            signature, ptr, owner = _probes[kind](value)
            signatures.append((kind, signature, ptr % ALIGNMENT if ptr else None))
            pointers.append(ptr)
            owners.append(owner)
    except InputError as error:
        raise InputError(f"{names[len(signatures)] if names else 'a tensor'} {error}") from error.__cause__
    return signatures, pointers, owners
