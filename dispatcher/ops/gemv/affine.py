"""The scales and zero points of the int8 format. kernel_src/gemv/affine.h is the kernels' side."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from dispatcher.errors import InputError
from dispatcher.plugin import (
    Array,
    DType,
    TensorSpec,
    expect_integer,
    expect_number,
    expect_tensor,
    expect_within,
)

AFFINE = {"weight_scale": 1, "weight_zero_point": 0, "input_scale": 1, "input_zero_point": 0}
"""With their defaults."""
AFFINE_TYPES = ("number", "float32", "int32", "int8", "uint8")
"""The config's 16-bit type comes after these."""
AFFINE_PARAMS = dict.fromkeys(AFFINE, "const void*") | {
    "affine_numbers": "f64[4]",
    "affine_strides": "i64[4]",
    "affine_types": "i32[4]",
}

ZERO_POINT_LIMIT = 2**15
"""With it, 64 bits hold the sum of any row."""
_ZERO_POINT_DTYPES = [np.dtype(name) for name in AFFINE_TYPES[2:]]


def check_affine(arguments: Mapping[str, Any], dtype: DType, rows: int, vectors: int) -> None:
    for name in AFFINE:
        if name not in arguments:
            continue
        is_scale = name.endswith("scale")
        if not isinstance(arguments[name], TensorSpec):
            if is_scale:
                expect_number(arguments, name)
            else:
                expect_integer(arguments, name, -ZERO_POINT_LIMIT, ZERO_POINT_LIMIT)
            continue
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


def affine_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The values of `AFFINE_PARAMS`."""
    tensors, fields = {}, []
    for name, default in AFFINE.items():
        value = arguments.get(name, default)
        if isinstance(value, TensorSpec):
            tensors[name] = value
            kind = value.dtype.name
            index = AFFINE_TYPES.index(kind) if kind in AFFINE_TYPES else len(AFFINE_TYPES)
            fields.append((0.0, value.strides[0] if value.size > 1 else 0, index))
        else:
            fields.append((float(value), 0, 0))
    numbers, strides, types = zip(*fields, strict=True)
    arrays = {"affine_numbers": numbers, "affine_strides": strides, "affine_types": types}
    return {**dict.fromkeys(AFFINE), **tensors, **arrays}
