"""The turn of a row in float64, with the most that a correct kernel can be off."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from dispatcher.ops.common.rotary.config import RotaryConfig
from dispatcher.plugin import DATA_TYPES, Array, rounding_bound

_PRODUCT_ERROR = 2.0**-23 * (1 + 2.0**-20)  # Two float32 roundings reach each product.
_FLUSH_ERROR = 2.0**-124  # Subnormal float32 inputs and products may become zero.
_SINCOS_ERROR = 2.0**-21
_FLOAT64_STEP = 2.0**-52


def frequencies(config: RotaryConfig) -> Array:
    """Radians per position, for each pair."""
    return np.float64(config.base) ** (-np.arange(config.pairs) / config.pairs)


def rotations(
    config: RotaryConfig, inputs: Mapping[str, Any], positions: Array
) -> tuple[Array, Array, Array | float]:
    """The cosines and sines as [tokens, 1, pairs], and how far off a kernel's may be."""
    if "cos" in inputs:
        cos, sin = (inputs[name][positions, None].astype(np.float64) for name in ("cos", "sin"))
        return cos, sin, 0.0
    given = "inv_freq" in inputs
    rates = inputs["inv_freq"].astype(np.float64) if given else frequencies(config)
    angles = positions[:, None, None] * rates
    # Pair p's frequency may be a product of p rounded factors, and its exponent is rounded here.
    steps = 4 + (0 if given else np.arange(config.pairs) - np.log(rates))
    return np.cos(angles), np.sin(angles), _SINCOS_ERROR + np.abs(angles) * steps * _FLOAT64_STEP


def turned(
    config: RotaryConfig, rows: Array, cos: Array, sin: Array, slack: Array | float
) -> tuple[Array, Array]:
    """The turned rows and their bound, which is 0 for the columns that are copied."""
    width = 2 * config.pairs
    if config.style == "half":
        first, second = slice(0, config.pairs), slice(config.pairs, width)
    else:
        first, second = slice(0, width, 2), slice(1, width, 2)
    with np.errstate(invalid="ignore"):  # Inputs may hold infinities and NaN.
        value = rows.astype(np.float64)
        x, y = value[..., first].copy(), value[..., second].copy()
        shared = (np.abs(x) + np.abs(y)) * slack + _FLUSH_ERROR * (1 + np.abs(cos) + np.abs(sin))
        bound = np.zeros_like(value)
        for columns, a, b in ((first, x * cos, -y * sin), (second, y * cos, x * sin)):
            value[..., columns] = a + b
            error = shared + (np.abs(a) + np.abs(b)) * _PRODUCT_ERROR
            bound[..., columns] = rounding_bound(a + b, error, DATA_TYPES[config.data_type])
    return value, bound
