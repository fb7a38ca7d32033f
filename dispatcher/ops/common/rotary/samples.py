"""Sample operands for the angles. No sine or power makes them: their last bit differs between machines."""

from __future__ import annotations

import numpy as np

from dispatcher.ops.common.rotary.angles import Angles
from dispatcher.ops.common.rotary.config import RotaryConfig
from dispatcher.plugin import Array


def sample_angles(
    config: RotaryConfig, rng: np.random.Generator, angles: Angles, rows: int
) -> dict[str, Array]:
    """`rows` are those of any tables."""
    if angles != "tables":
        return {"inv_freq": rng.random(config.pairs, np.float32)} if angles == "inv_freq" else {}
    t = 4 * rng.random((rows, config.pairs)) - 2
    return {
        "cos": ((1 - t * t) / (1 + t * t)).astype(np.float32),
        "sin": (2 * t / (1 + t * t)).astype(np.float32),
    }
