"""The sizes of RoPE's sample inputs."""

from typing import Any

import numpy as np

from dispatcher.ops.common.rotary.angles import Angles
from dispatcher.ops.rope.config import RopeConfig
from dispatcher.ops.rope.problem import shape_of
from dispatcher.plugin import DATA_TYPES, Extent, Sizes, TensorSpec


class RopeSizes(Sizes):
    batch: Extent = 2
    seqlen: Extent = 37
    nhead_q: Extent = 6
    nhead_k: Extent = 2
    """0 leaves K out."""
    angles: Angles = "base"
    max_position: Extent | None = None
    """0 leaves the positions out."""
    inplace: bool = False

    @property
    def last_position(self) -> int:
        """Far positions show an angle that lost its precision."""
        far = 255 if self.angles == "tables" else 2**24 - 1
        return far if self.max_position is None else self.max_position

    @property
    def table_rows(self) -> int:
        return self.last_position + 1 if self.last_position else self.seqlen

    def outline(self, config: RopeConfig, rng: np.random.Generator) -> dict[str, Any]:
        dtype, tokens = DATA_TYPES[config.data_type], (self.batch, self.seqlen)
        tensors = {
            "q": (shape_of(config, *tokens, self.nhead_q), dtype),
            "k": (shape_of(config, *tokens, self.nhead_k), dtype),
            "positions": (tokens, np.dtype(np.int32)),
        }
        if self.angles == "tables":  # They are drawn in float64, which takes twice the room.
            tensors["cos"] = tensors["sin"] = (2 * self.table_rows, config.pairs), DATA_TYPES["fp32"]
        return {name: TensorSpec.dense(name, *tensor) for name, tensor in tensors.items()}
