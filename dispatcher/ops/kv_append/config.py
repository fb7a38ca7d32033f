"""What stays the same between the appends to one cache."""

from __future__ import annotations

from typing import Literal, Self

from pydantic import Field, model_validator

from dispatcher.ops.common.kv_scales import KvCacheConfig
from dispatcher.ops.common.rotary.config import MAX_HDIM, RotaryConfig
from dispatcher.plugin import DATA_TYPES, DType


class KvAppendConfig(KvCacheConfig, RotaryConfig):
    """Turns the new Q and K by RoPE, and writes K and V into a plain or paged cache."""

    other_names = {"hdimq": "hdim"}  # noqa: RUF012

    op: Literal["kv_append"] = "kv_append"
    hdim_v: int | None = Field(default=None, ge=1, le=MAX_HDIM)
    """The head size of V. None is `hdim`."""
    rope: bool = True
    """False stores K as it is, and takes no Q."""

    @property
    def pairs(self) -> int:
        return super().pairs if self.rope else 0

    @property
    def dtype(self) -> DType:
        return DATA_TYPES[self.data_type]

    @property
    def fp8_cache(self) -> bool:
        return self.kv_dtype != self.dtype

    def columns(self, tensor: str) -> int:
        """The head size of `q`, `k` or `v`."""
        return self.hdim_v or self.hdim if tensor == "v" else self.hdim

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in () if self.rope else ("style", "base", "rotary_dim"):
            if getattr(self, name) != RotaryConfig.model_fields[name].default:
                raise ValueError(f"{name} is set, and rope is false; expected one of the two")
        return self
