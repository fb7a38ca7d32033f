"""What the screens of rows that turn share; kernel_src/screen/rotary.h is the kernels' side."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from dispatcher.ops.common.rotary.config import RotaryConfig
from dispatcher.ops.common.screening import ScreenInterface
from dispatcher.plugin import DType, TensorSpec

_TEAM = 16


def rotary_interface(
    config: RotaryConfig,
    given: Mapping[str, Any],
    shape: Sequence[int],
    distances: TensorSpec,
    dtype: DType,
    turns: bool = True,
) -> ScreenInterface:
    """For the rows of a tensor whose `shape` is [batch, tokens, heads, columns], and an output of `dtype`."""
    interface, positions = (
        ScreenInterface(distances, _TEAM, dtype, math.prod(shape[:3])),
        given.get("positions"),
    )
    interface.constants |= {"kInverse": False, "kInterleaved": config.style == "interleaved"}
    interface.add("i32", pairs=config.pairs * turns, columns=shape[3])
    interface.read("positions", positions and positions.broadcast_to(shape[:2]), 2)
    for table, axes in (("cos", 2), ("sin", 2), ("inv_freq", 1)):
        interface.read(table, given.get(table), axes)
    interface.add("f64", log2_ratio=-math.log2(config.base) / max(config.pairs, 1))
    return interface
