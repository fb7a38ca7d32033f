"""The tile of each kernel, by architecture and head size. `dispatcher tune fmha` measures the candidates."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

from dispatcher.ops.fmha.variants.operands import padded
from dispatcher.plugin import Architecture

Shape: TypeAlias = Literal["prefill", "decode"]
"""Many query rows for each KV head, or so few that the keys may be split across blocks."""


@dataclass(frozen=True)
class Tile:
    """Of the portable kernel."""

    rows: int
    keys: int
    waves: int
    stages: int = 1
    queries_in_registers: bool = True
    blocks: int = 1
    """That must fit on a unit at once."""
    matrix: int = 16
    """The side of the matrix instruction's result."""

    def shared_bytes(self, arch: Architecture, hdim_q: int, hdim_v: int, column_major_v: bool) -> int:
        """The size of `Tiles` in portable.cpp."""
        padding = 4 if arch.matrix == "mfma" else 8
        dim_q, dim_v = padded(hdim_q), padded(hdim_v)
        by_key = arch.matrix == "mma" and not column_major_v
        values = self.keys * (dim_v + padding) if by_key else dim_v * (self.keys + padding)
        queries = 8 if self.queries_in_registers else self.rows * (dim_q + padding)
        return 2 * (self.stages * (self.keys * (dim_q + padding) + values) + queries)


# By matrix unit, shape and head size. Where several are listed, the first that fits in shared memory counts.
_PORTABLE: dict[tuple[str, Shape, int], tuple[Tile, ...]] = {
    ("mma", "prefill", 64): (Tile(128, 64, 4, 2, True, 2),),
    ("mma", "prefill", 128): (Tile(128, 64, 4, 1, False, 2),),
    ("mma", "prefill", 256): (Tile(128, 64, 8, 1, False), Tile(64, 32, 4, 1, False)),
    ("mma", "decode", 64): (Tile(64, 64, 4, 3, True, 3),),
    ("mma", "decode", 128): (Tile(64, 64, 4, 2, True, 2),),
    ("mma", "decode", 256): (Tile(64, 32, 4, 2, True, 2),),
    ("mfma", "prefill", 64): (Tile(128, 64, 4, blocks=2, matrix=32),),
    ("mfma", "prefill", 128): (Tile(128, 32, 4, blocks=2, matrix=32),),
    ("mfma", "prefill", 256): (Tile(64, 32, 4),),
    ("mfma", "decode", 64): (Tile(64, 64, 4, blocks=2),),
    ("mfma", "decode", 128): (Tile(64, 32, 4, blocks=2),),
    ("mfma", "decode", 256): (Tile(64, 32, 4),),
    ("wmma", "prefill", 64): (Tile(128, 32, 8),),
    ("wmma", "prefill", 128): (Tile(128, 32, 8),),
    ("wmma", "prefill", 256): (Tile(64, 16, 4, 1, False),),
    ("wmma", "decode", 64): (Tile(64, 32, 4),),
    ("wmma", "decode", 128): (Tile(64, 32, 4),),
    ("wmma", "decode", 256): (Tile(64, 16, 4, 1, False),),
}

HEAD_SIZES = (64, 128, 256)


def size_class(hdim_q: int, hdim_v: int) -> int:
    return next(size for size in HEAD_SIZES if size >= max(hdim_q, hdim_v))


def portable_tile(arch: Architecture, shape: Shape, hdim_q: int, hdim_v: int, column_major_v: bool) -> Tile:
    tiles = _PORTABLE[arch.matrix, shape, size_class(hdim_q, hdim_v)]
    fitting = (
        t for t in tiles if t.shared_bytes(arch, hdim_q, hdim_v, column_major_v) <= arch.shared_per_block
    )
    return next(fitting, tiles[-1])
