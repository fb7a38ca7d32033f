"""Inputs that expose a faulty append: the caches are full of other values, and the pages shuffled."""

from __future__ import annotations

from typing import Any

import numpy as np

from dispatcher.ops.common.attention.sequences import starts
from dispatcher.ops.common.kv_scales import sample_scales
from dispatcher.ops.common.rotary.samples import sample_angles
from dispatcher.ops.kv_append.config import KvAppendConfig
from dispatcher.ops.kv_append.problem import INDEX, NEEDED
from dispatcher.ops.kv_append.sizes import AppendSizes
from dispatcher.plugin import Array

_FAR_POSITION = 2**24
_OUTLIER = 1000


def sample_inputs(config: KvAppendConfig, rng: np.random.Generator, **given: Any) -> dict[str, Any]:
    sizes = AppendSizes.read(config, given)
    outline = sizes.outline(config, rng)
    inputs: dict[str, Any] = {
        name: rng.standard_normal(spec.shape, np.float32).astype(spec.dtype)
        for name, spec in outline.items()
        if name in ("q", *NEEDED)
    }
    for name in "kv" if config.fp8_cache else "":  # These must be clamped.
        inputs[name].flat[::97] = inputs[name].flat[::97].astype(np.float32) * _OUTLIER
    inputs |= {name: table.astype(INDEX) for name, table in _places(sizes, rng).items()}
    inputs |= sample_angles(config, rng, sizes.angles, sizes.room)
    inputs |= sample_scales(sizes.kv_scales or ("tensor" if config.fp8_cache else "none"), sizes.nhead_k)
    return inputs | ({"inplace": True} if sizes.inplace else {})


def _places(sizes: AppendSizes, rng: np.random.Generator) -> dict[str, Array]:
    """The first sequence fills its room, and the second was empty. Packed, some tokens are spare."""
    batch, room, tables = sizes.batch, sizes.room, {}
    counts = np.full(batch, sizes.seqlen_q)
    if sizes.packed:
        counts[1:] = rng.integers(0, sizes.seqlen_q + 1, batch)[1:]
        tables["cu_seqlens_q"] = np.concatenate([[0], np.cumsum(counts)])
    old = rng.integers(0, room - counts + 1)
    old[:1], old[1:2] = room - counts[:1], 0
    old *= sizes.placed_by != "neither"
    if sizes.placed_by in ("seqlens_k", "both"):
        tables["seqlens_k"] = old + counts
    if sizes.placed_by in ("positions", "both"):
        positions = np.full(batch * sizes.seqlen_q, -1)
        # Backwards, so that they cannot be told from the first alone.
        positions[: counts.sum()] = np.repeat(old + counts + starts(counts) - 1, counts) - np.arange(
            counts.sum()
        )
        if sizes.placed_by == "both":
            positions = rng.integers(0, room if sizes.angles == "tables" else _FAR_POSITION, positions.size)
        tables["positions"] = positions if sizes.packed else positions.reshape(batch, sizes.seqlen_q)
    if page := sizes.page_size:
        firsts = np.arange(0, room, page)
        used = (firsts + page > old[:, None]) & (firsts < (old + counts)[:, None])
        tables["block_table"] = np.where(used, rng.permutation(used.size).reshape(used.shape), -1)
    return tables
