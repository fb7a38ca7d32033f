"""Which columns turn, and how fast."""

from __future__ import annotations

from typing import Literal, Self

from pydantic import Field, model_validator

from dispatcher.plugin import OpConfig

MAX_HDIM = 65536


class RotaryConfig(OpConfig):
    data_type: Literal["fp16", "bf16", "fp32"] = "fp16"
    hdim: int = Field(default=128, ge=2, le=MAX_HDIM)
    style: Literal["interleaved", "half"] = "interleaved"
    """Pair p is columns 2p and 2p + 1, or columns p and p + rotary_dim / 2."""
    base: float = Field(default=10000.0, ge=1, allow_inf_nan=False)
    rotary_dim: int | None = Field(default=None, ge=2)
    """How many leading columns turn; all of them by default. The others are copied."""
    layout: Literal["bshd", "bhsd"] = "bshd"

    @property
    def pairs(self) -> int:
        """How many pairs of a head turn."""
        return (self.rotary_dim or self.hdim) // 2

    @model_validator(mode="after")
    def _check_rotary_width(self) -> Self:
        if self.rotary_dim is None:
            if self.hdim % 2 and self.pairs:
                raise ValueError(
                    f"hdim is {self.hdim}, which is odd; columns turn in pairs, so give an even rotary_dim"
                )
        elif self.rotary_dim % 2:
            raise ValueError(
                f"rotary_dim is {self.rotary_dim}, which is odd; columns turn in pairs, so it must be even"
            )
        elif self.rotary_dim > self.hdim:
            raise ValueError(f"rotary_dim is {self.rotary_dim}; expected at most hdim, {self.hdim}")
        return self
