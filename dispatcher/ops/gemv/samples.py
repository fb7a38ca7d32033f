"""Inputs that expose a GEMV's faults: every code occurs, and no two groups or rows share a factor."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from dispatcher.ops.common.quantized.formats import FORMATS, Format
from dispatcher.ops.gemv.config import GemvConfig
from dispatcher.ops.gemv.sizes import Int8Sizes, sizes_type
from dispatcher.plugin import DATA_TYPES, Array

_SPREAD = {"q4_0": 5, "q4_1": 9, "q8_0": 74, "q4_k": 320, "q6_k": 1400}
"""The root mean square of random weights whose float16 numbers are 1."""


def sample_inputs(config: GemvConfig, rng: np.random.Generator, **sizes: Any) -> dict[str, Any]:
    format, read = FORMATS[config.weight_format], sizes_type(config).read(config, sizes)
    rows, length, x_type = read.n, read.k, read.x_type if isinstance(read, Int8Sizes) else "float"
    if x_type == "float":
        x = rng.standard_normal(read.x_shape, np.float32).astype(DATA_TYPES[config.data_type])
    else:
        x = _random_bytes(rng, read.x_shape).view(x_type)
    if not isinstance(read, Int8Sizes):
        return {"weight": random_blocks(format, rng, rows, length), "x": x}

    weight = _random_bytes(rng, (rows, length)).view(read.weight_type)
    inputs: dict[str, Any] = {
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
