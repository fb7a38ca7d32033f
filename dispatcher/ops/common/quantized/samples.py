"""Random weights in which every code occurs, and neighbouring groups have different factors."""

from __future__ import annotations

import math

import numpy as np

from dispatcher.ops.common.quantized.formats import Format
from dispatcher.plugin import Array


def random_blocks(format: Format, rng: np.random.Generator, rows: int, length: int) -> Array:
    """uint8 [rows, bytes] of a GGUF format, which turns an x of scale 1 into an output of scale 1."""
    blocks = random_bytes(rng, (rows * length // format.block_length, format.block_bytes))
    for at in format.halves:
        halves = random_factors(rng, len(blocks), format.spread, length).astype("<f2")
        blocks[:, at : at + 2] = halves[:, None].view(np.uint8)
    if not format.halves:
        blocks[:, 0] = 127 - int(format.spread**2 * length).bit_length() // 2 + blocks[:, 0] % 3
    return blocks.reshape(rows, format.row_bytes(length))


def random_bytes(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    return rng.integers(0, 256, shape, np.uint8)


def random_factors(rng: np.random.Generator, count: int, spread: float, length: int) -> Array:
    """Of either sign, and none near zero, where it would hide its group."""
    draws = 2 * rng.random(count) - 1
    factors: Array = (draws + np.copysign(0.5, draws)) / (spread * math.sqrt(max(length, 1)))
    return factors
