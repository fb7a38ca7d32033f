"""Inputs that expose a GEMV's faults: every code occurs, and no two groups or rows share a factor."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from dispatcher.errors import InputError
from dispatcher.ops.gemv.config import GemvConfig
from dispatcher.ops.gemv.formats import FORMATS, INT8, Format
from dispatcher.ops.gemv.problem import MAX_EXTENT
from dispatcher.ops.gemv.work import count_work
from dispatcher.plugin import DATA_TYPES, Array, Work, expect_choice, expect_integer, expect_sizes

_TYPES = {"x_type": ("int8", "uint8", "float"), "weight_type": ("int8", "uint8")}
_AFFINE_DRAW_BYTES = 16
"""A row's scale and zero point are drawn in 64 bits each, even where K is 0."""
_SPREAD = {"q4_0": 5, "q4_1": 9, "q8_0": 74, "q4_k": 320, "q6_k": 1400}
"""The root mean square of random weights whose float16 numbers are 1."""


def _extents(format: Format, sizes: Mapping[str, Any]) -> tuple[int, int, list[int]]:
    """N, K, and the axes of x before K."""
    known = ["n", "k", "m", *(_TYPES if format is INT8 else ())]
    expect_sizes(f"gemv in {format.name}", sizes, known)
    for name, choices in _TYPES.items():
        if name in sizes:
            expect_choice(sizes, name, choices)
    sizes = {"n": 37, "k": 768 if format.block_length == 256 else 576, **sizes}
    rows, length, *vectors = (expect_integer(sizes, name, 0, MAX_EXTENT) for name in "nkm" if name in sizes)
    if length % format.block_length:
        raise InputError(f"k is {length}; expected a multiple of {format.block_length} for {format.name}")
    return rows, length, vectors


def sample_work(config: GemvConfig, sizes: Mapping[str, Any]) -> Work:
    format = FORMATS[config.weight_format]
    rows, length, vectors = _extents(format, sizes)
    count, itemsize = math.prod(vectors), DATA_TYPES[config.data_type].itemsize
    integer = format is INT8 and sizes.get("x_type") != "float"
    x_itemsize = 1 if integer else itemsize
    nbytes = rows * format.row_bytes(length) + count * (length * x_itemsize + rows * itemsize)
    if format is INT8:
        nbytes += rows * _AFFINE_DRAW_BYTES
    work = count_work(rows, length, count, integer, nbytes)
    float32_x = 0 if integer else 4 * count * length
    return replace(work, working_bytes=max(work.working_bytes, float32_x))


def sample_inputs(config: GemvConfig, rng: np.random.Generator, sizes: Mapping[str, Any]) -> dict[str, Any]:
    """Sizes: `n`, `k`, and `m` for an x of [m, k]. The int8 format also has `x_type` and `weight_type`."""
    format = FORMATS[config.weight_format]
    rows, length, vectors = _extents(format, sizes)
    x_type = sizes.get("x_type", "int8" if format is INT8 else "float")
    if x_type == "float":
        x = rng.standard_normal((*vectors, length), np.float32).astype(DATA_TYPES[config.data_type])
    else:
        x = _random_bytes(rng, (*vectors, length)).view(x_type)
    if format is not INT8:
        return {"weight": random_blocks(format, rng, rows, length), "x": x}

    weight = _random_bytes(rng, (rows, length)).view(sizes.get("weight_type", "int8"))
    inputs = {
        "weight": weight,
        "x": x,
        "weight_scale": _factors(rng, rows, 74, length).astype(np.float32),
        "weight_zero_point": _near_middle(rng, weight, rows),
    }
    if x_type != "float":
        inputs |= {"input_scale": 3 / 256, "input_zero_point": int(_near_middle(rng, x, 1)[0])}
    return inputs


def random_blocks(format: Format, rng: np.random.Generator, rows: int, length: int) -> Array:
    """uint8 [rows, bytes] of a GGUF format, which turns an x of scale 1 into an output of scale 1."""
    blocks = _random_bytes(rng, (rows * length // format.block_length, format.block_bytes))
    for at in format.halves:
        halves = _factors(rng, len(blocks), _SPREAD[format.name], length).astype("<f2")
        blocks[:, at : at + 2] = halves[:, None].view(np.uint8)
    return blocks.reshape(rows, format.row_bytes(length))


def _random_bytes(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    return rng.integers(0, 256, shape, np.uint8)


def _factors(rng: np.random.Generator, count: int, spread: float, length: int) -> Array:
    """Of either sign, and none near zero, where it would hide its group."""
    draws = 2 * rng.random(count) - 1
    factors: Array = (draws + np.copysign(0.5, draws)) / (spread * math.sqrt(max(length, 1)))
    return factors


def _near_middle(rng: np.random.Generator, values: Array, count: int) -> Array:
    middle = 128 if values.dtype == np.uint8 else 0
    return (middle + rng.integers(1, 32, count) * (2 * rng.integers(0, 2, count) - 1)).astype(np.int32)
