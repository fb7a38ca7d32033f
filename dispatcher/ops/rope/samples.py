"""Inputs that expose a faulty RoPE kernel."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, get_args

import numpy as np

from dispatcher.ops.common.rotary.angles import POSITION_LIMIT, Angles
from dispatcher.ops.rope.config import RopeConfig
from dispatcher.ops.rope.problem import shape_of
from dispatcher.ops.rope.work import count_work
from dispatcher.plugin import DATA_TYPES, Array, Work, expect_choice, expect_integer, expect_sizes

_COUNTS = {"batch": 2, "seqlen": 37, "nhead_q": 6, "nhead_k": 2}


class _Sizes(NamedTuple):
    batch: int
    seqlen: int
    nhead_q: int
    nhead_k: int
    """0 leaves K out."""
    angles: Angles
    max_position: int
    """0 leaves the positions out."""

    @property
    def table_rows(self) -> int:
        if self.angles != "tables":
            return 0
        return self.max_position + 1 if self.max_position else self.seqlen


def _read(sizes: Mapping[str, Any]) -> _Sizes:
    expect_sizes("rope", sizes, _Sizes._fields)
    angles = sizes.get("angles", "base")
    expect_choice({"angles": angles}, "angles", get_args(Angles))
    # Far positions show an angle that lost its precision.
    sizes = {**_COUNTS, "max_position": 255 if angles == "tables" else 2**24 - 1, **sizes}
    batch, seqlen, nhead_q, nhead_k = (expect_integer(sizes, name, 0) for name in _COUNTS)
    max_position = expect_integer(sizes, "max_position", 0, POSITION_LIMIT - 1)
    return _Sizes(batch, seqlen, nhead_q, nhead_k, angles, max_position)


def sample_work(config: RopeConfig, sizes: Mapping[str, Any]) -> Work:
    read = _read(sizes)
    tokens = read.batch * read.seqlen
    rows = tokens * (read.nhead_q + read.nhead_k)
    tensor_bytes = 2 * rows * config.hdim * DATA_TYPES[config.data_type].itemsize
    # Positions are drawn in 64 bits, and the two tables come from as many float64 numbers.
    angle_bytes = 8 * (tokens + 2 * read.table_rows * config.pairs)
    return count_work(config, tokens, (read.nhead_q, read.nhead_k), tensor_bytes + angle_bytes)


def sample_inputs(config: RopeConfig, rng: np.random.Generator, sizes: Mapping[str, Any]) -> dict[str, Any]:
    batch, seqlen, nhead_q, nhead_k, angles, last = read = _read(sizes)

    def normal(heads: int) -> Array:
        values = rng.standard_normal(shape_of(config, batch, seqlen, heads), np.float32)
        return values.astype(DATA_TYPES[config.data_type])

    inputs = {"q": normal(nhead_q)}
    if nhead_k:
        inputs["k"] = normal(nhead_k)
    if last:
        inputs["positions"] = rng.integers(0, last + 1, (batch, seqlen)).astype(np.int32)
        inputs["positions"][-1:, -1:] = last
    # No sine or power below: their last bit differs between machines.
    if angles == "inv_freq":
        inputs["inv_freq"] = rng.random(config.pairs, np.float32)
    elif angles == "tables":
        t = 4 * rng.random((read.table_rows, config.pairs)) - 2
        inputs["cos"] = ((1 - t * t) / (1 + t * t)).astype(np.float32)
        inputs["sin"] = (2 * t / (1 + t * t)).astype(np.float32)
    return inputs
