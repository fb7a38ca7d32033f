"""Dropout's mask, as docs/attention.md defines it. kernel_src/tile/random.h is the kernels' side."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from dispatcher.ops.common.attention.problem import AttentionCall
from dispatcher.ops.common.interface import Interface
from dispatcher.plugin import Array, TensorSpec


def seed_of(given: Mapping[str, Any]) -> int:
    return int(given.get("dropout_seed", 0)) % 2**64


def threshold_of(given: Mapping[str, Any]) -> int:
    """An element whose bits are below it is dropped."""
    return min(int(float(np.float32(given.get("dropout_p", 0))) * 2**32), 2**32 - 1)


def factor_of(given: Mapping[str, Any]) -> float:
    """On the weights that are kept."""
    p = float(given.get("dropout_p", 0))
    return 1 / (1 - p) if p < 1 else 0.0


def add_dropout(interface: Interface, call: AttentionCall) -> None:
    """The params of `WithDropout`."""
    seed = call.arguments.get("dropout_seed")
    tensor = seed if isinstance(seed, TensorSpec) else None
    interface.add("const kd::u64*", seed_tensor=tensor)
    interface.add("u64", seed=0 if tensor else call.computed(seed_of))
    interface.add("u32", dropout_threshold=call.computed(threshold_of))
    interface.add("f32", dropout_factor=call.computed(factor_of))


def kept(given: Mapping[str, Any], b: Any, h: Any, i: Any, j: Any) -> Array:
    """Whether query i of head h keeps key j. The indices broadcast; `given` has the two operands."""
    b, h = (np.array(index, np.uint64, ndmin=1) for index in (b, h))
    i, j = (np.array(index, np.uint32, ndmin=1) for index in (i, j))
    key = _split_mix(_split_mix(np.array([seed_of(given)], np.uint64)) + (b << 32 | h))
    x = key.astype(np.uint32) + i * 0xC13FA9A9 + j * 0x91E10DA5
    x = (x ^ x >> 16 ^ ((key >> 32).astype(np.uint32) + i)) * 0x21F0AAAD
    mask: Array = (x ^ x >> 15) * 0x735A2D97 >= threshold_of(given)
    return mask


def _split_mix(x: Array) -> Array:
    x = x + 0x9E3779B97F4A7C15
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    mixed: Array = x ^ x >> 31
    return mixed
