"""Inputs that expose faults.

The check's bound is a worst case, so on flat scores it cannot see one key too many or too few. Here each
query leans towards two keys at an edge of what it sees, one inside and one outside.

Only integer draws and element-wise arithmetic are used, which give the same bytes on every machine.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from dispatcher.ops.common.attention.sequences import key_range, starts
from dispatcher.ops.fmha.config import FmhaKernelConfig
from dispatcher.ops.fmha.sizes import PASSED_ON, Sizes, read_sizes
from dispatcher.ops.fmha.work import emulator_seconds, working_bytes
from dispatcher.plugin import DATA_TYPES, Array, DType, Work

_LEVELS = 4096
_CHUNK_ELEMENTS = 2**20
_COUNTED = 256
_INDEX_BYTES = 32
"""Of the 64-bit indices that drawing needs for each token."""


def sample_inputs(
    config: FmhaKernelConfig, rng: np.random.Generator, given: Mapping[str, Any]
) -> dict[str, Any]:
    sizes = read_sizes(config, rng, given)
    lengths = sizes.lengths
    keys_packed = sizes.packed and not sizes.cached
    stored = lengths.k if keys_packed else np.full_like(lengths.k, sizes.room)
    # Everything starts as [tokens, H, D].
    k = _uniform(rng, (stored.sum(), sizes.nhead_k, config.hdim_q), config.dtype)
    v = _uniform(rng, (stored.sum(), sizes.nhead_k, config.hdim_v), config.dtype)
    q = _uniform(rng, (lengths.q.sum(), sizes.nhead_q, config.hdim_q), config.dtype)
    _lean(config, rng, sizes, q, k, starts(stored))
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
        inputs |= {"k": k, "v": v, "cu_seqlens_k": _offsets(lengths.k)}
    else:
        inputs["k"] = dense(k, sizes.room, config.layout)
        inputs["v"] = dense(v, sizes.room, "bhds" if config.vlayout == "c" else config.layout)
    if sizes.packed:
        inputs["cu_seqlens_q"] = _offsets(lengths.q)
    if sizes.cached:
        inputs["seqlens_k"] = lengths.k.astype(np.int32)
    passed_on = {name: given[name] for name in PASSED_ON if given.get(name) is not None}
    return inputs | _modifiers(config, rng, sizes) | passed_on


def sample_work(config: FmhaKernelConfig, rng: np.random.Generator, given: Mapping[str, Any]) -> Work:
    """The visible pairs are counted in evenly spaced rows of evenly spaced sequences."""
    sizes = read_sizes(config, rng, given)
    lengths, both_sizes = sizes.lengths, config.hdim_q + config.hdim_v
    batch, pairs, seen = lengths.q.size, 0.0, 0.0
    if batch:
        seqlen_q, seqlen_k = (each[:: max(batch // _COUNTED, 1), None] for each in (lengths.q, lengths.k))
        rows = seqlen_q * (2 * np.arange(_COUNTED) + 1) // (2 * _COUNTED)
        first, end = key_range(config, rows, seqlen_q, seqlen_k)
        pairs = batch * sizes.nhead_q * float(((end - first) * seqlen_q).mean())
        seen = batch * sizes.nhead_k * float(((end[:, -1:] - first[:, :1]) * (seqlen_q > 0)).mean())
    keys = int(lengths.k.sum()) if sizes.packed and not sizes.cached else batch * sizes.room
    tokens = int(lengths.q.sum())
    queries = tokens * sizes.nhead_q
    nbytes = (queries + keys * sizes.nhead_k) * both_sizes * config.dtype.itemsize
    if sizes.bias is not None:
        itemsize = {"bool": 1, "float32": 4}.get(sizes.bias, config.dtype.itemsize)
        nbytes += batch * sizes.nhead_q * sizes.seqlen_q * sizes.room * itemsize
    seconds = emulator_seconds(config, pairs, queries, seen, batch * sizes.nhead_k)
    working = working_bytes(config, lengths, sizes.nhead_q, sizes.nhead_k) + _INDEX_BYTES * (tokens + keys)
    return Work(2 * pairs * both_sizes, nbytes, 0, seconds, working)


def _uniform(rng: np.random.Generator, shape: tuple[int, ...], dtype: DType) -> Array:
    """With mean 0 and variance 1."""
    levels = ((np.arange(_LEVELS) * 2 + 1 - _LEVELS) * (math.sqrt(3) / _LEVELS)).astype(np.float32)
    values: Array = levels.astype(dtype)[rng.integers(0, _LEVELS, shape, np.uint16)]
    return values


def _log(count: int) -> float:
    """Near the natural logarithm."""
    return 0.7 * count.bit_length()


def _lean(
    config: FmhaKernelConfig, rng: np.random.Generator, sizes: Sizes, q: Array, k: Array, k_starts: Array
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


def _offsets(lengths: Array) -> Array:
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)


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


def _modifiers(config: FmhaKernelConfig, rng: np.random.Generator, sizes: Sizes) -> dict[str, Array]:
    float32 = DATA_TYPES["fp32"]
    operands: dict[str, Array] = {}
    shape = (sizes.lengths.q.size, sizes.nhead_q, sizes.seqlen_q, sizes.room)
    if sizes.bias == "bool":
        operands["bias"] = (rng.integers(0, 4, shape, np.uint8) > 0) & (
            rng.integers(0, 16, (*shape[:3], 1)) > 0
        )
    elif sizes.bias is not None:
        operands["bias"] = _uniform(rng, shape, float32 if sizes.bias == "float32" else config.dtype)
    if sizes.alibi_slopes:
        operands["alibi_slopes"] = np.ldexp(1.0, -2 - np.arange(sizes.nhead_q) % 7).astype(float32)
    if sizes.sinks:
        operands["sinks"] = _uniform(rng, (sizes.nhead_q,), float32) + np.float32(_log(sizes.room))
    return operands
