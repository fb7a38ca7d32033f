"""RoPE in float64, with the most that a correct kernel can be off."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from dispatcher.ops.rope.config import RopeConfig
from dispatcher.ops.rope.problem import RopeCall, output_name, token_major
from dispatcher.plugin import DATA_TYPES, Array, Expected, Sample, rounding_bound

_PART_ELEMENTS = 2**18
_SAMPLED_TOKENS = 64

_PRODUCT_ERROR = 2.0**-23 * (1 + 2.0**-20)  # Two float32 roundings reach each product.
_FLUSH_ERROR = 2.0**-124  # Subnormal float32 inputs and products may become zero.
_SINCOS_ERROR = 2.0**-21
_FLOAT64_STEP = 2.0**-52


def frequencies(config: RopeConfig) -> Array:
    """Radians per position, for each pair."""
    return np.float64(config.base) ** (-np.arange(config.pairs) / config.pairs)


def expected(call: RopeCall, inputs: Mapping[str, Any], sample: Sample | None) -> Iterator[Expected]:
    config, problem = call.config, call.problem
    tensors = {name: token_major(config, inputs[name]) for name, heads in problem.heads.items() if heads}
    if not tensors:
        return
    count = problem.batch * problem.seqlen
    chosen = None if sample is None else _sampled_tokens(call, sample)
    step = max(_PART_ELEMENTS // (max(problem.heads.values()) * config.hdim), 1)
    for start in range(0, count if chosen is None else len(chosen), step):
        part = np.arange(start, min(start + step, count)) if chosen is None else chosen[start : start + step]
        batches, tokens = np.divmod(part, problem.seqlen)
        positions = tokens
        if "positions" in call.arguments:
            positions = np.broadcast_to(inputs["positions"], (problem.batch, problem.seqlen))[batches, tokens]
        rotations = _rotations(call, inputs, positions)
        # With either layout, NumPy gives this index the shape [tokens, heads, hdim].
        index = (batches, tokens) if config.layout == "bshd" else (batches, slice(None), tokens)
        for name, tensor in tensors.items():
            yield Expected(output_name(name), index, *_turned(config, tensor[batches, tokens], *rotations))


def _sampled_tokens(call: RopeCall, sample: Sample) -> Array:
    """Indices into [batch * tokens]."""
    seqlen, axis = call.problem.seqlen, call.config.layout.index("s")
    suspects = [int(at[0] * seqlen + at[axis]) for found in sample.suspects.values() for at in found]
    return sample.rows(call.problem.batch * seqlen, _SAMPLED_TOKENS, [seqlen - 1, seqlen, *suspects])


def _rotations(
    call: RopeCall, inputs: Mapping[str, Any], positions: Array
) -> tuple[Array, Array, Array | float]:
    """The cosines and sines as [tokens, 1, pairs], and how far off a kernel's may be."""
    config, source = call.config, call.problem.angles
    if source == "tables":
        cos, sin = (inputs[name][positions, None].astype(np.float64) for name in ("cos", "sin"))
        return cos, sin, 0.0
    rates = frequencies(config) if source == "base" else inputs["inv_freq"].astype(np.float64)
    angles = positions[:, None, None] * rates
    # Pair p's frequency may be a product of p rounded factors, and its exponent is rounded here.
    steps = 4 + (np.arange(config.pairs) - np.log(rates) if source == "base" else 0)
    return np.cos(angles), np.sin(angles), _SINCOS_ERROR + np.abs(angles) * steps * _FLOAT64_STEP


def _turned(
    config: RopeConfig, rows: Array, cos: Array, sin: Array, slack: Array | float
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
