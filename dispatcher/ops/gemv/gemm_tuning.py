"""The tiles of the kernels for many vectors. `dispatcher tune gemm` measures the candidates for these tables.

Hopper's were timed on an H100. The others only fit each GPU's registers and shared memory.
"""

from __future__ import annotations

from dataclasses import dataclass

from dispatcher.ops.common.quantized.packing import TILE_ROWS, UNIT
from dispatcher.ops.gemv.problem import GemvProblem
from dispatcher.plugin import Architecture
from dispatcher.tuning.table import Table


@dataclass(frozen=True)
class Tile:
    vectors: int
    waves: int
    """Those that compute."""
    strips: int
    """Tiles of 16 rows in each of them."""
    stages: int
    """Of x, in shared memory."""

    @property
    def rows(self) -> int:
        return self.waves * self.strips * TILE_ROWS

    def tiles(self, problem: GemvProblem) -> int:
        return -(-problem.rows // self.rows) * -(-problem.vectors // self.vectors)


@dataclass(frozen=True)
class PortableTuning(Tile):
    min_blocks: int


@dataclass(frozen=True)
class HopperTuning(Tile):
    split: int
    """Blocks of a cluster, which share a tile."""
    span: int
    """Columns of x in a stage."""
    unit_ns: int = 0
    """What a block takes for each 256 weights of a row."""
    tile_ns: int = 0
    """And for the rest of a tile."""
    min_blocks: int = 1
    prefetch: int = 2
    weight_stages: int = 8
    trial: int = 0

    def nanoseconds(self, problem: GemvProblem, arch: Architecture) -> int:
        rounds = -(-self.tiles(problem) // (arch.units // self.split))
        return rounds * (-(-problem.length // (UNIT * self.split)) * self.unit_ns + self.tile_ns)


# The first that holds all vectors, or else the last.
PORTABLE = Table("gemv.portable", PortableTuning, """
    arch    x     | vectors  waves  strips  stages  min_blocks
    rdna3   fp32  | 16       4      1       2       1
    *       fp32  | 32       4      1       2       1
    nvidia  *     | 32       4      1       4       3
    nvidia  *     | 64       4      1       4       3
    nvidia  *     | 128      8      1       4       1
    *       *     | 32       4      1       2       1
    *       *     | 128      8      1       2       1
""")  # fmt: skip

INTEGER = Table("gemv.integer", PortableTuning, """
    arch    | vectors  waves  strips  stages  min_blocks
    nvidia  | 32       2      1       8       1
    nvidia  | 64       4      1       5       2
    nvidia  | 128      4      2       2       2
    *       | 32       2      1       2       1
    *       | 64       4      2       2       1
""")  # fmt: skip

# The one with the least `nanoseconds`.
HOPPER = Table("gemv.hopper", HopperTuning, """
    arch  | vectors  waves      strips  split  span  stages  unit_ns  tile_ns
    *     | 16       8          1       1      128   8       750      1500
    *     | 16       8          1       4      128   8       750      2000
    *     | 32       8          1       1      128   8       780      1500
    *     | 32       8          1       4      128   8       780      2100
    *     | 64       8          1       1      128   8       850      1600
    *     | 64       8          1       2      128   6       850      2300
    *     | 64       8          1       4      128   6       850      2400
    *     | 128      8          1       1      128   4       1400     2000
    *     | 128      8          1       2      128   4       1400     3000
    *     | 256      8          1       1      64    5       2700     3000
""")  # fmt: skip
