"""What stays the same between the calls of one RoPE."""

from __future__ import annotations

from typing import Literal

from dispatcher.ops.common.rotary.config import RotaryConfig


class RopeConfig(RotaryConfig):
    """Rotary position embedding: pair p of each head turns by `position * base ** (-2 * p / rotary_dim)`."""

    op: Literal["rope"] = "rope"
    inverse: bool = False
    """Turns the other way, which undoes the rotation and is also its gradient."""
