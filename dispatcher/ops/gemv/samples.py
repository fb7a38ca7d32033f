"""Inputs that expose a GEMV's faults: every code occurs, and no two groups or rows share a factor."""

from __future__ import annotations

from typing import Any

import numpy as np

from dispatcher.ops.common.quantized.formats import FORMATS
from dispatcher.ops.common.quantized.samples import random_blocks, random_bytes, random_factors
from dispatcher.ops.gemv.config import GemvConfig
from dispatcher.ops.gemv.sizes import Int8Sizes, sizes_type
from dispatcher.plugin import DATA_TYPES, Array


def sample_inputs(config: GemvConfig, rng: np.random.Generator, **sizes: Any) -> dict[str, Any]:
    format, read = FORMATS[config.weight_format], sizes_type(config).read(config, sizes)
    rows, length, x_type = read.n, read.k, read.x_type if isinstance(read, Int8Sizes) else "float"
    if x_type == "float":
        x = rng.standard_normal(read.x_shape, np.float32).astype(DATA_TYPES[config.data_type])
    else:
        x = random_bytes(rng, read.x_shape).view(x_type)
    if not isinstance(read, Int8Sizes):
        return {"weight": random_blocks(format, rng, rows, length), "x": x}

    weight = random_bytes(rng, (rows, length)).view(read.weight_type)
    inputs: dict[str, Any] = {
        "weight": weight,
        "x": x,
        "weight_scale": random_factors(rng, rows, format.spread, length).astype(np.float32),
        "weight_zero_point": _near_middle(rng, weight, rows),
    }
    if x_type != "float":
        inputs |= {"input_scale": 3 / 256, "input_zero_point": int(_near_middle(rng, x, 1)[0])}
    return inputs


def _near_middle(rng: np.random.Generator, values: Array, count: int) -> Array:
    middle = 128 if values.dtype == np.uint8 else 0
    return (middle + rng.integers(1, 32, count) * (2 * rng.integers(0, 2, count) - 1)).astype(np.int32)
