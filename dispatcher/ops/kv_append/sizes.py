"""The sizes of an append's sample inputs."""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from dispatcher.ops.common.kv_scales import ScaleForm
from dispatcher.ops.common.rotary.angles import Angles
from dispatcher.ops.kv_append.config import KvAppendConfig
from dispatcher.ops.kv_append.problem import INDEX, arranged
from dispatcher.plugin import DATA_TYPES, Extent, Sizes, TensorSpec


class AppendSizes(Sizes):
    batch: Extent = 3
    seqlen_q: Extent = 5
    """The new tokens of a sequence, or packed the most of them."""
    seqlen_k: Extent = 43
    """The room for keys in a sequence. It grows to hold the new tokens, and to whole pages."""
    nhead_q: Extent = 6
    """0 leaves Q out."""
    nhead_k: Extent = 3
    page_size: Annotated[int, Field(ge=1, le=2**31 - 1)] | Literal[False] | None = None
    packed: bool = False
    placed_by: Literal["seqlens_k", "positions", "both", "neither"] = "seqlens_k"
    angles: Angles = "base"
    kv_scales: ScaleForm | None = None
    inplace: bool = False

    @property
    def room(self) -> int:
        least = max(self.seqlen_k, self.seqlen_q)
        return least + -least % (self.page_size or 1)

    def outline(self, config: KvAppendConfig, rng: np.random.Generator) -> dict[str, Any]:
        """Every tensor but the scales and the positions."""
        tokens = (1, self.batch * self.seqlen_q) if self.packed else (self.batch, self.seqlen_q)
        page = self.page_size or self.room
        slots = self.room // page if self.page_size else 1
        heads = {"q": self.nhead_q} if self.nhead_q and config.rope else {}
        tensors: dict[str, Any] = {}
        for name, count in (heads | {"k": self.nhead_k, "v": self.nhead_k}).items():
            row = count, config.columns(name)
            tensors[name] = arranged("shd" if self.packed else config.layout, *tokens, *row), config.dtype
        for name in "kv":
            sizes = self.batch * slots, page, self.nhead_k, config.columns(name)
            tensors[f"{name}_cache"] = (
                arranged("bshd" if self.page_size else config.layout, *sizes),
                config.kv_dtype,
            )
        if self.page_size:
            tensors["block_table"] = (self.batch, slots), INDEX
        if self.packed:
            tensors["cu_seqlens_q"] = (self.batch + 1,), INDEX
        if self.angles == "tables":
            tensors["cos"] = tensors["sin"] = (self.room, config.pairs), DATA_TYPES["fp32"]
        return {name: TensorSpec.dense(name, *tensor) for name, tensor in tensors.items()}
