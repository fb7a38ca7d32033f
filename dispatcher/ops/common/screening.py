"""What the ops' screens share; kernel_src/screen/screen.h is the kernels' side."""

from __future__ import annotations

import math
from collections.abc import Sequence

from dispatcher.ops.common.interface import Interface
from dispatcher.plugin import DATA_TYPES, DType, Launch, TensorSpec, cpp_type, element_type

_THREADS, _MAX_BLOCKS = 128, 2**20
_FLOAT32 = DATA_TYPES["fp32"]


def distances_of(output: str, shape: Sequence[int]) -> TensorSpec:
    return TensorSpec.dense(f"<distances of {output}>", shape, _FLOAT32)


class ScreenInterface(Interface):
    def read(self, name: str, tensor: TensorSpec | None, axes: int) -> None:
        """A tensor of any dtype, or null."""
        self.add_tensor(f"const {cpp_type(tensor.dtype if tensor else _FLOAT32)}*", name, tensor, axes)

    def screen(self, file: str, entry: str, distances: TensorSpec, team: int, dtype: DType) -> Launch:
        """`team` lanes take each row of an output of `dtype`."""
        kind = element_type(dtype)
        self.constants |= {
            "kTeam": team,
            "kRoundoff": kind.unit_roundoff,
            "kSmallestStep": max(2 * kind.smallest_normal * kind.unit_roundoff, 2.0**-124),
            "kLargest": kind.largest,
        }
        self.add("float*", distances=distances)
        self.add("i64", rows=distances.size)
        blocks = min(math.ceil(distances.size * team / _THREADS), _MAX_BLOCKS)
        return self.launch(f"screen/{file}", entry, blocks, _THREADS, 0)
