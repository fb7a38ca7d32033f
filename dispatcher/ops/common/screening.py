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
    def __init__(self, distances: TensorSpec, team: int, dtype: DType, rows: int = 0) -> None:
        """`team` lanes take each row of an output of `dtype`, or so many `rows` of it."""
        super().__init__()
        rows = rows or distances.size
        kind = element_type(dtype)
        self.constants = {
            "kTeam": team,
            "kRoundoff": kind.unit_roundoff,
            "kSmallestStep": max(2 * kind.smallest_normal * kind.unit_roundoff, 2.0**-124),
            "kLargest": kind.largest,
        }
        self.add("float*", distances=distances)
        self.add("i64", rows=rows)
        self._blocks = min(math.ceil(rows * team / _THREADS), _MAX_BLOCKS)

    def read(self, name: str, tensor: TensorSpec | None, axes: int) -> None:
        """A tensor of any dtype, or null. The type of `inv_freq` is called `InvFreqType`."""
        dtype = self.constants[f"{name.title().replace('_', '')}Type"] = tensor.dtype if tensor else _FLOAT32
        self.add_tensor(f"const {cpp_type(dtype)}*", name, tensor, axes)

    def screen(self, file: str, entry: str) -> Launch:
        return self.launch(f"screen/{file}", entry, self._blocks, _THREADS, 0)
