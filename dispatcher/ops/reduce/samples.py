"""Inputs that expose a faulty reduction."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from dispatcher.ops.reduce.config import ReduceConfig, traced
from dispatcher.ops.reduce.work import count_work
from dispatcher.plugin import DATA_TYPES, Array, Work, expect_integer, expect_sizes
from dispatcher.tracing.row import RowFunction

_SIZES = {"rows": 19, "length": 1000}
_USUAL_SCALARS = {"eps": 1e-5, "epsilon": 1e-5}
_SCALAR = 1.5
_SCALAR_ANNOTATIONS = (float, int, "float", "int")
_DRAWS_PER_ROW = 3


def sample_work(config: ReduceConfig, sizes: Mapping[str, Any]) -> Work:
    """The rows are drawn as float32, which takes at least the room of the output."""
    rows, length = _extents(sizes)
    function = traced(config)
    row, *others = function.parameters
    vectors = [name for name in others if _scalar(function, name) is None]
    # Vectors, and the factors of each row, are drawn even where the tensor is empty.
    drawn = (rows + len(vectors)) * (length + _DRAWS_PER_ROW)
    nbytes = drawn * (4 + DATA_TYPES[config.data_type].itemsize)
    return count_work(function, [row, *vectors], rows, length, nbytes)


def sample_inputs(config: ReduceConfig, rng: np.random.Generator, sizes: Mapping[str, Any]) -> dict[str, Any]:
    """A parameter is a scalar if it has a default, is annotated `float` or `int`, or has a usual name.

    The others are vectors.
    """
    rows, length = _extents(sizes)
    function, dtype = traced(config), DATA_TYPES[config.data_type]
    row, *others = function.parameters
    inputs: dict[str, Any] = {row: _rows(rng, rows, length).astype(dtype)}
    for name in others:
        scalar = _scalar(function, name)
        inputs[name] = (0.5 + rng.random(length, np.float32)).astype(dtype) if scalar is None else scalar
    return inputs


def _extents(sizes: Mapping[str, Any]) -> tuple[int, int]:
    expect_sizes("reduce", sizes, _SIZES)
    sizes = {**_SIZES, **sizes}
    return expect_integer(sizes, "rows", 0), expect_integer(sizes, "length", 0)


def _scalar(function: RowFunction, name: str) -> float | None:
    if name in function.defaults:
        return function.defaults[name]
    if name in _USUAL_SCALARS:
        return _USUAL_SCALARS[name]
    annotation = inspect.signature(function.function).parameters[name].annotation
    return _SCALAR if annotation in _SCALAR_ANNOTATIONS else None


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
