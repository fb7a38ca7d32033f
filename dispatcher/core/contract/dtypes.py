"""Element types, under the names that configs, NumPy and the kernels use."""

from __future__ import annotations

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

DATA_TYPES: dict[str, DType] = {
    "fp16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "fp32": np.dtype(np.float32),
}

_CPP_NAMES = {"float16": "f16", "bfloat16": "bf16", "float32": "f32", "float64": "f64", "bool": "u8"} | {
    f"{prefix}int{bits}": f"{prefix or 'i'}{bits}" for prefix in ("", "u") for bits in (8, 16, 32, 64)
}

DTYPES_BY_NAME: dict[str, DType] = {name: np.dtype(name) for name in _CPP_NAMES}
"""Every type that a kernel can take, by the name that NumPy and PyTorch share."""


def cpp_type(dtype: DType) -> str:
    """The kernels' name for a NumPy dtype, such as `kd::bf16`."""
    return f"kd::{_CPP_NAMES[dtype.name]}"


def is_float(dtype: DType) -> bool:
    """Whether it is a floating-point type; NumPy's own test does not know bfloat16."""
    return dtype.kind == "f" or dtype == DATA_TYPES["bf16"]


def unit_roundoff(dtype: DType) -> float:
    """The largest relative error of rounding a normal number to nearest."""
    return float(ml_dtypes.finfo(dtype).eps) / 2


def rounding_bound(value: Array, error: Array | float, dtype: DType) -> Array:
    """The bound on a result that is within `error` of `value`, and is then rounded to `dtype` once.

    Below float32's normal range the hardware may flush to zero.
    """
    tiny = max(float(ml_dtypes.finfo(dtype).smallest_subnormal) / 2, 2.0**-126)
    bound: Array = error + np.maximum((np.abs(value) + error) * unit_roundoff(dtype), tiny)
    return bound
