"""Inputs that expose a faulty RoPE kernel."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, get_args

import numpy as np

from dispatcher.errors import InputError
from dispatcher.ops.rope.config import RopeConfig
from dispatcher.ops.rope.problem import POSITION_LIMIT, Angles, shape_of
from dispatcher.plugin import DATA_TYPES, Array, Work, expect_integer, expect_sizes

_COUNTS = {"batch": 2, "seqlen": 37, "nhead_q": 6, "nhead_k": 2}
_SIZES = (*_COUNTS, "angles", "max_position")


def sample_work(config: RopeConfig, sizes: Mapping[str, Any]) -> Work:
    batch, seqlen, nhead_q, nhead_k = (expect_integer({**_COUNTS, **sizes}, name, 0) for name in _COUNTS)
    rows = batch * seqlen * (nhead_q + nhead_k)
    return Work(6 * rows * config.pairs, 2 * rows * config.hdim * DATA_TYPES[config.data_type].itemsize, 0)


def sample_inputs(config: RopeConfig, rng: np.random.Generator, sizes: Mapping[str, Any]) -> dict[str, Any]:
    """`nhead_k=0` leaves K out. `max_position=0` leaves the positions out; else they reach that far."""
    expect_sizes("rope", sizes, _SIZES)
    angles = sizes.get("angles", "base")
    if angles not in get_args(Angles):
        raise InputError(f"angles is {angles!r}; expected one of {', '.join(get_args(Angles))}")
    # Far positions show an angle that lost its precision.
    sizes = {**_COUNTS, "max_position": 255 if angles == "tables" else 2**24 - 1, **sizes}
    batch, seqlen, nhead_q, nhead_k = (expect_integer(sizes, name, 0) for name in _COUNTS)
    last = expect_integer(sizes, "max_position", 0, POSITION_LIMIT - 1)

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
        t = 4 * rng.random((last + 1 if last else seqlen, config.pairs)) - 2
        inputs["cos"] = ((1 - t * t) / (1 + t * t)).astype(np.float32)
        inputs["sin"] = (2 * t / (1 + t * t)).astype(np.float32)
    return inputs
