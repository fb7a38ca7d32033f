"""Inputs that expose faults.

On flat scores, one key too many or too few is lost in the rounding of the others. Here each query leans
towards two keys at an edge of what it sees, one inside and one outside. As in real models, K has a channel
with a large mean, and some rows have sharp peaks. Others have only negative scores, beside which a key of
zeros stands out.

Only integer draws and element-wise arithmetic are used, which give the same bytes on every machine.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from dispatcher.ops.common.attention.config import AttentionConfig
from dispatcher.ops.common.attention.sequences import key_range, starts
from dispatcher.ops.common.attention.sizes import MOD_VALUES, FmhaSizes, SampleShape
from dispatcher.ops.common.kv_scales import FP8, sample_scales
from dispatcher.plugin import DATA_TYPES, Array, DType

_LEVELS = 4096
_CHUNK_ELEMENTS = 2**20
_OUTLIER = 16
"""The mean of the first channel of K."""
_PEAK = 3


def sample_inputs(
    config: AttentionConfig, rng: np.random.Generator, given: Mapping[str, Any]
) -> dict[str, Any]:
    read = FmhaSizes.read(config, given)
    sizes = read.shape(config, rng)
    lengths = sizes.lengths
    keys_packed = sizes.packed and not sizes.cached
    stored = lengths.k if keys_packed else np.full_like(lengths.k, sizes.room)
    # Everything starts as [tokens, H, D].
    k = uniform(rng, (stored.sum(), sizes.nhead_k, config.hdim_q), config.dtype)
    v = uniform(rng, (stored.sum(), sizes.nhead_k, config.hdim_v), config.dtype)
    q = uniform(rng, (lengths.q.sum(), sizes.nhead_q, config.hdim_q), config.dtype)
    _lean(config, rng, sizes, q, k, starts(stored))
    _add_extremes(config, sizes, q, k, read.scale)
    scales = sample_scales(read.kv_scales or ("tensor" if config.fp8_cache else "none"), sizes.nhead_k)
    if config.fp8_cache:
        k, v = (_stored(x, scales.get(f"{name}_scale", 1.0)) for name, x in (("k", k), ("v", v)))
    if sizes.cached:
        unused = (np.arange(sizes.room) >= lengths.k[:, None]).ravel()
        k[unused] = v[unused] = np.nan

    def dense(tokens: Array, length: int, order: str) -> Array:
        batches = tokens.reshape(lengths.q.size, length, *tokens.shape[1:])
        return np.ascontiguousarray(batches.transpose(["bshd".index(axis) for axis in order]))

    inputs: dict[str, Any] = {"q": q if sizes.packed else dense(q, sizes.seqlen_q, config.layout)}
    if sizes.page_size is not None:
        inputs |= _paged(rng, k, v, lengths.k, sizes.room, sizes.page_size)
    elif keys_packed:
        inputs |= {"k": k, "v": v}
    else:
        inputs["k"] = dense(k, sizes.room, config.layout)
        inputs["v"] = dense(v, sizes.room, "bhds" if config.vlayout == "c" else config.layout)
    return (
        inputs | scales | sizes.index_tensors() | _modifiers(config, rng, sizes) | read.numbers(config, rng)
    )


def uniform(rng: np.random.Generator, shape: tuple[int, ...], dtype: DType) -> Array:
    """With mean 0 and variance 1."""
    levels = ((np.arange(_LEVELS) * 2 + 1 - _LEVELS) * (math.sqrt(3) / _LEVELS)).astype(np.float32)
    values: Array = levels.astype(dtype)[rng.integers(0, _LEVELS, shape, np.uint16)]
    return values


def _stored(tokens: Array, scale: Any) -> Array:
    stored: Array = (tokens.astype(np.float32) / np.asarray(scale, np.float32)[..., None]).astype(FP8)
    return stored


def _log(count: int) -> float:
    """Near the natural logarithm."""
    return 0.7 * count.bit_length()


def _lean(
    config: AttentionConfig,
    rng: np.random.Generator,
    sizes: SampleShape,
    q: Array,
    k: Array,
    k_starts: Array,
) -> None:
    """Adds two keys to each query, so that each weighs about as much as all the others together."""
    lengths = sizes.lengths
    if not (q.size and k.size):
        return
    strength = np.float32(min((_log(sizes.room) + 1) / math.sqrt(config.hdim_q), 2))
    heads = np.arange(sizes.nhead_q)
    sequences = np.repeat(np.arange(lengths.q.size), lengths.q)
    tokens = np.flatnonzero(lengths.k[sequences])
    step = max(_CHUNK_ELEMENTS // q[0].size, 1)
    for start in range(0, tokens.size, step):
        part = tokens[start : start + step]
        b = sequences[part, None]
        i = part[:, None] - lengths.q_starts[b]
        first, end = key_range(config, i, lengths.q[b], lengths.k[b])
        # In turn: the upper edge, the lower edge, and keys anywhere, which make the running maximum jump.
        turn = (i + heads + b) % 3
        leaning = q[part].astype(np.float32)
        for upper, lower in ((end - 1, first), (end, first - 1)):
            j = np.select([turn == 0, turn == 1], [upper, lower], -1)
            j = np.where((j >= 0) & (j < lengths.k[b]), j, rng.integers(0, lengths.k[b], j.shape))
            leaning += strength * k[k_starts[b] + j, heads * sizes.nhead_k // sizes.nhead_q].astype(
                np.float32
            )
        q[part] = leaning


def _add_extremes(
    config: AttentionConfig, sizes: SampleShape, q: Array, k: Array, scale: float | None
) -> None:
    """Of every four rows, the first sinks below zero as a whole, and the last has its scores stretched."""
    positions = np.arange(len(q)) - np.repeat(sizes.lengths.q_starts, sizes.lengths.q)
    k[..., 0] = k[..., 0].astype(np.float32) + _OUTLIER
    # A key that the query leans towards scores about log(keys) + 1, give or take a few.
    depth = (1.5 * _log(sizes.room) + 5) * math.sqrt(config.hdim_q) / _OUTLIER
    for head in range(min(sizes.nhead_q, 4)):
        rows, turn = q[:, head::4], (positions + head) % 4
        rows[turn == 3] = rows[turn == 3].astype(np.float32) * _PEAK
        if not sizes.sinks:  # A sink would take all the weight of such a row.
            rows[turn == 0, :, 0] = depth if (scale or 0) < 0 else -depth


def _paged(
    rng: np.random.Generator, k: Array, v: Array, lengths: Array, room: int, page: int
) -> dict[str, Array]:
    """Shuffled pages. An entry of the table that no key needs is -1."""
    slots = room // page
    table = rng.permutation(lengths.size * slots)
    order = np.argsort(table)
    k, v = (tokens.reshape(table.size, page, *tokens.shape[1:])[order] for tokens in (k, v))
    table = np.where(np.arange(slots) * page < lengths[:, None], table.reshape(lengths.size, slots), -1)
    return {"k": k, "v": v, "block_table": table.astype(np.int32)}


def _modifiers(config: AttentionConfig, rng: np.random.Generator, sizes: SampleShape) -> dict[str, Array]:
    float32 = DATA_TYPES["fp32"]
    operands: dict[str, Array] = {}
    shape = (sizes.lengths.q.size, sizes.nhead_q, sizes.seqlen_q, sizes.room)
    if sizes.bias == "bool":
        operands["bias"] = (rng.integers(0, 4, shape, np.uint8) > 0) & (
            rng.integers(0, 16, (*shape[:3], 1)) > 0
        )
    elif sizes.bias is not None:
        operands["bias"] = uniform(rng, shape, float32 if sizes.bias == "float32" else config.dtype)
    if sizes.alibi_slopes:
        operands["alibi_slopes"] = np.ldexp(1.0, -2 - np.arange(sizes.nhead_q) % 7).astype(float32)
    if sizes.sinks:
        operands["sinks"] = uniform(rng, (sizes.nhead_q,), float32) + np.float32(_log(sizes.room))
    for name, (extents, dtype) in sizes.mod_tensors(config).items():
        drawn = rng.integers(0, MOD_VALUES, extents or 1, np.uint8)
        values = drawn > 0 if dtype.kind == "b" else np.sort(drawn) if dtype.kind == "i" else drawn - 1.5
        operands[name] = values.astype(dtype).reshape(extents)
    return operands
