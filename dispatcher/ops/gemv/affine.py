"""The scales and zero points of the int8 format. kernel_src/gemv/common.h is the kernels' side."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from dispatcher.errors import InputError
from dispatcher.ops.common.interface import Interface
from dispatcher.plugin import Array, Call, DType, Scalar, TensorSpec, expect_tensor, expect_within

AFFINE = {"weight_scale": 1, "weight_zero_point": 0, "input_scale": 1, "input_zero_point": 0}
"""With their defaults."""
AFFINE_TYPES = ("number", "float32", "int32", "int8", "uint8")
"""The config's 16-bit type comes after these."""

ZERO_POINT_LIMIT = 2**15
"""With it, 64 bits hold the sum of any row."""
_SCALE = Scalar(-sys.float_info.max, sys.float_info.max, or_axes=True)
_ZERO_POINT = Scalar(-ZERO_POINT_LIMIT, ZERO_POINT_LIMIT, integer=True, or_axes=True)
AFFINE_SCALARS = {name: _SCALE if name.endswith("scale") else _ZERO_POINT for name in AFFINE}
_ZERO_POINT_DTYPES = [np.dtype(name) for name in AFFINE_TYPES[2:]]


def check_affine(arguments: Mapping[str, Any], dtype: DType, rows: int, vectors: int) -> None:
    for name in AFFINE:
        if not isinstance(arguments.get(name), TensorSpec):
            continue
        is_scale = name.endswith("scale")
        dtypes = list(dict.fromkeys([np.dtype(np.float32), dtype])) if is_scale else _ZERO_POINT_DTYPES
        shape = expect_tensor(arguments, name, dtypes).shape
        count, each = (rows, "row of weight") if name.startswith("weight") else (vectors, "vector of x")
        if shape not in ((), (1,), (count,), (count, 1)):
            raise InputError(
                f"{name} has shape {shape}; expected a scalar, or [{count}]: one for each {each}"
            )


def check_zero_points(arguments: Mapping[str, Any], inputs: Mapping[str, Any]) -> None:
    for name in ("weight_zero_point", "input_zero_point"):
        spec = arguments.get(name)
        if isinstance(spec, TensorSpec) and spec.dtype == np.int32:
            expect_within(name, inputs[name], -ZERO_POINT_LIMIT, ZERO_POINT_LIMIT)


def affine_values(inputs: Mapping[str, Any], name: str, chosen: Array) -> Array:
    """float64 [chosen, 1], for some rows or vectors."""
    values = np.asarray(inputs.get(name, AFFINE[name])).reshape(-1)
    picked: Array = values[chosen if values.size > 1 else np.zeros_like(chosen), None]
    return picked.astype(np.float64)


def add_affine(interface: Interface, call: Call[Any, Any]) -> None:
    tensors = {name: x if isinstance(x := call.arguments.get(name), TensorSpec) else None for name in AFFINE}
    kinds = [x.dtype.name if x else "number" for x in tensors.values()]
    strides = [x.strides[0] if x and x.size > 1 else 0 for x in tensors.values()]
    numbers = call.computed(
        lambda given: [0 if tensors[name] else given.get(name, usual) for name, usual in AFFINE.items()]
    )
    interface.add("const void*", **tensors)
    interface.add("f64[4]", affine_numbers=numbers)
    interface.add("i64[4]", affine_strides=strides)
    interface.add("i32[4]", affine_types=[(*AFFINE_TYPES, kind).index(kind) for kind in kinds])
