"""Inputs that expose a faulty RoPE kernel."""

from __future__ import annotations

from typing import Any

import numpy as np

from dispatcher.ops.common.rotary.samples import sample_angles
from dispatcher.ops.rope.config import RopeConfig
from dispatcher.ops.rope.problem import shape_of
from dispatcher.ops.rope.sizes import RopeSizes
from dispatcher.plugin import DATA_TYPES, Array


def sample_inputs(config: RopeConfig, rng: np.random.Generator, **sizes: Any) -> dict[str, Any]:
    read = RopeSizes.read(config, sizes)
    batch, seqlen, angles, last = read.batch, read.seqlen, read.angles, read.last_position

    def normal(heads: int) -> Array:
        values = rng.standard_normal(shape_of(config, batch, seqlen, heads), np.float32)
        return values.astype(DATA_TYPES[config.data_type])

    inputs: dict[str, Any] = {"q": normal(read.nhead_q)}
    if read.nhead_k:
        inputs["k"] = normal(read.nhead_k)
    if last:
        inputs["positions"] = rng.integers(0, last + 1, (batch, seqlen)).astype(np.int32)
        inputs["positions"][-1:, -1:] = last
    inputs |= sample_angles(config, rng, angles, read.table_rows)
    return inputs | ({"inplace": True} if read.inplace else {})
