"""Inputs that expose a faulty reduction."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from dispatcher.ops.reduce.config import RowConfig, traced
from dispatcher.ops.reduce.sizes import RESIDUAL, sample_scalar, sizes_type
from dispatcher.plugin import DATA_TYPES, Array


def sample_inputs(config: RowConfig, rng: np.random.Generator, **sizes: Any) -> dict[str, Any]:
    """A parameter is a scalar if it has a default, is annotated `float` or `int`, or has a usual name.

    The others are vectors, but for `residual`.
    """
    read = sizes_type(config).read(config, sizes)
    rows, length = read.rows, read.length
    function, dtype = traced(config), DATA_TYPES[config.data_type]
    row, *others = function.parameters
    inputs: dict[str, Any] = {row: _rows(rng, rows, length).astype(dtype)}
    for name in others:
        if (scalar := sample_scalar(function, name)) is not None:
            inputs[name] = scalar
        elif name == RESIDUAL:
            inputs[name] = _rows(rng, rows, length)[::-1].astype(dtype, order="C")
        else:
            inputs[name] = (0.5 + rng.random(length, np.float32)).astype(dtype)
    return inputs | read.model_dump(include={"eps"}, exclude_none=True)


def _rows(rng: np.random.Generator, rows: int, length: int) -> Array:
    """Rows differ in scale and offset, so that one row's total cannot pass for another's.

    One lost element of a long row would hide in the rounding, so most rows have a peak: first, last, or
    anywhere. A low peak counts in a sum of exponentials without drowning it; a high one counts in any total.
    """
    x = rng.standard_normal((rows, length), np.float32)
    x *= 0.5 + rng.random((rows, 1), np.float32)
    x += rng.random((rows, 1), np.float32) - 0.5
    anywhere = rng.integers(0, max(length, 1), rows)
    if length:
        low, high = 0.75 * length.bit_length(), 4.0 + math.isqrt(length) // 2
        x[0::6, -1], x[1::6, 0], x[3::6, 0], x[4::6, -1] = low, high, low, high
        x[np.arange(5, rows, 6), anywhere[5::6]] = high
    return x
