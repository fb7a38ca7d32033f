"""The one table of element types: their names, their poison and their rounding."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache
from numbers import Real
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from dispatcher.errors import UnsupportedError

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]


@dataclass(frozen=True)
class ElementType:
    dtype: DType
    cpp: str
    dlpack_code: int
    poison: int
    """Each byte of an output before `run` launches, so that an unwritten element cannot pass."""
    config_name: str | None = None
    unit_roundoff: float = 0.0
    """The largest relative error of rounding a normal number to nearest."""
    smallest_normal: float = 0.0
    largest: float = math.inf


def _float(kind: Any, cpp: str, dlpack_code: int, config_name: str | None = None) -> ElementType:
    info = ml_dtypes.finfo(kind)
    rounding = float(info.eps) / 2, float(info.smallest_normal), float(info.max)
    return ElementType(np.dtype(kind), cpp, dlpack_code, 0xFF, config_name, *rounding)  # 0xFF makes a NaN.


_TABLE = (
    _float(ml_dtypes.float8_e4m3fn, "fp8", 10, "fp8"),
    _float(np.float16, "f16", 2, "fp16"),
    _float(ml_dtypes.bfloat16, "bf16", 4, "bf16"),
    _float(np.float32, "f32", 2, "fp32"),
    _float(np.float64, "f64", 2),
    ElementType(np.dtype(np.bool_), "u8", 6, 0xFF),
    ElementType(np.dtype(np.uint8), "u8", 1, 0xFF),  # Scratch memory is bytes, and may hold floats.
    # All ones would be -1, which is often the right answer.
    *(ElementType(np.dtype(f"uint{bits}"), f"u{bits}", 1, 0xA5) for bits in (16, 32, 64)),
    *(ElementType(np.dtype(f"int{bits}"), f"i{bits}", 0, 0xA5) for bits in (8, 16, 32, 64)),
)

ELEMENT_TYPES = {row.dtype.name: row for row in _TABLE}
"""Every type that a kernel can take, by the name that NumPy and PyTorch share."""
DATA_TYPES = {row.config_name: row.dtype for row in _TABLE if row.config_name}
"""The floating-point types, by a config's name for them."""
REAL_TYPES: Any = (Real, *(dtype.type for dtype in DATA_TYPES.values()))
"""For `isinstance`: NumPy's own scalars are `Real`, and those of ml_dtypes are not."""


@cache  # NumPy takes microseconds over a name.
def element_type(dtype: DType) -> ElementType:
    if dtype.name not in ELEMENT_TYPES:
        raise UnsupportedError(f"no kernel takes the dtype {dtype}; expected: {', '.join(ELEMENT_TYPES)}")
    return ELEMENT_TYPES[dtype.name]


def cpp_type(dtype: DType) -> str:
    """The kernels' name for a NumPy dtype, such as `kd::bf16`."""
    return f"kd::{element_type(dtype).cpp}"


def is_float(dtype: DType) -> bool:
    """Whether it is a floating-point type; NumPy's own test knows neither bfloat16 nor fp8."""
    return dtype.kind == "f" or dtype in DATA_TYPES.values()


def poison(dtype: DType) -> bytes:
    """One poisoned element."""
    return bytes([element_type(dtype).poison]) * dtype.itemsize


def is_poison(array: Array) -> Array:
    words = array.view(f"u{array.dtype.itemsize}")
    poisoned: Array = words == int.from_bytes(poison(array.dtype))
    return poisoned


def unit_roundoff(dtype: DType) -> float:
    return element_type(dtype).unit_roundoff


def rounding_bound(value: Array, error: Array | float, dtype: DType) -> Array:
    """The bound on a result that is within `error` of `value`, and is then rounded to `dtype` once.

    Below float32's normal range the hardware may flush to zero.
    """
    kind = element_type(dtype)
    tiny = max(kind.smallest_normal * kind.unit_roundoff, 2.0**-126)
    bound: Array = error + np.maximum((np.abs(value) + error) * kind.unit_roundoff, tiny)
    return bound
