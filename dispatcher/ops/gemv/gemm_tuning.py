"""The tiles of the kernels for many vectors. `dispatcher tune gemm` measures the candidates for these tables.

Those of `async_copy` and Hopper were timed on an H100. The others only fit registers and shared memory.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from dispatcher.ops.common.quantized.packing import TILE_ROWS, UNIT
from dispatcher.ops.gemv.problem import GemvProblem
from dispatcher.plugin import Architecture
from dispatcher.tuning.table import Table


@dataclass(frozen=True)
class Tile(ABC):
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

    @abstractmethod
    def cost(self, problem: GemvProblem, arch: Architecture) -> float:
        """Of the tiles of a table's entry, a call takes the first with the least."""


TileT = TypeVar("TileT", bound=Tile)


def best_tile(tiles: Sequence[TileT], problem: GemvProblem, arch: Architecture) -> TileT:
    return min(tiles, key=lambda tile: tile.cost(problem, arch))


@dataclass(frozen=True)
class PortableTuning(Tile):
    min_blocks: int

    def cost(self, problem: GemvProblem, arch: Architecture) -> float:
        """Each pass decodes the weights, which takes about as long as their products with 64 vectors."""
        return -(-problem.vectors // self.vectors) * (64 + self.vectors)


@dataclass(frozen=True)
class IntegerTuning(PortableTuning):
    def cost(self, problem: GemvProblem, arch: Architecture) -> float:
        """What the busiest multiprocessor loads in a step, and a little for each block's barrier."""
        return -(-self.tiles(problem) // arch.units) * (self.rows + self.vectors + 32)


@dataclass(frozen=True)
class HopperTuning(Tile):
    span: int
    """Columns of x in a stage."""
    cluster: int
    teams: int
    """Of `waves` each, in a block. Those of a cluster share a tile."""
    unit_ns: int = 0
    """What a team takes for each 256 weights of a row."""
    tile_ns: int = 0
    """And for the rest of a tile."""

    @property
    def parts(self) -> int:
        return self.cluster * self.teams

    def cost(self, problem: GemvProblem, arch: Architecture) -> float:
        if -(-problem.length // UNIT) < self.parts:
            return math.inf
        # A cluster lies within one group of multiprocessors, so large ones leave some idle.
        usable = arch.units if self.cluster <= 2 else arch.units * 10 // 11
        rounds = -(-self.tiles(problem) // max(usable // self.cluster, 1))
        return rounds * (-(-problem.length // (UNIT * self.parts)) * self.unit_ns + self.tile_ns)


PORTABLE = Table("gemv.portable", PortableTuning, """
    arch         x     bits   | vectors  waves  strips  stages  min_blocks
    rdna2,rdna3  fp32  *      | 16       8      1       2       1
    *            fp32  *      | 32       4      1       2       1
    sm_75        *     *      | 32       8      1       2       1
    sm_75        *     *      | 64       8      1       2       1
    shared100    *     2,3,4  | 16       4      2       4       3
    shared100    *     2,3,4  | 32       4      1       4       3
    shared100    *     2,3,4  | 64       4      2       3       2
    shared100    *     2,3,4  | 128      8      1       3       1
    shared100    *     *      | 32       4      1       4       2
    shared100    *     *      | 64       8      2       3       1
    async_copy   *     2,3,4  | 16       4      2       4       3
    async_copy   *     2,3,4  | 32       4      1       4       4
    async_copy   *     2,3,4  | 64       4      2       4       2
    async_copy   *     2,3,4  | 128      4      2       3       2
    async_copy   *     *      | 32       4      1       4       3
    async_copy   *     *      | 64       4      2       4       2
    cdna4        *     *      | 32       4      1       2       1
    cdna4        *     *      | 128      4      2       2       1
    cdna4        *     *      | 256      8      1       2       1
    # With registers for one block alone, hiprtc 6 copies the sums to and fro in every step.
    cdna3        *     2,3,4  | 32       4      1       2       1
    cdna3        *     2,3,4  | 128      4      2       2       2
    mfma         *     *      | 32       4      1       2       1
    mfma         *     *      | 128      4      2       2       1
    rdna2,rdna3  *     5,6,8  | 32       8      1       2       1
    *            *     *      | 64       8      1       2       1
""")  # fmt: skip

INTEGER = Table("gemv.integer", IntegerTuning, """
    arch        | vectors  waves  strips  stages  min_blocks
    shared100   | 32       4      1       3       2
    shared100   | 64       4      1       2       2
    shared100   | 128      8      1       2       1
    async_copy  | 32       2      1       8       1
    async_copy  | 64       4      1       5       2
    async_copy  | 128      4      2       2       2
    *           | 32       2      1       2       1
    *           | 64       4      2       2       1
""")  # fmt: skip

HOPPER = Table("gemv.hopper", HopperTuning, """
    arch  | vectors  waves  strips  stages  span  cluster  teams  unit_ns  tile_ns
    *     | 16       8      1       8       128   1        1      770      1500
    *     | 16       4      1       8       128   2        2      800      2300
    *     | 32       8      1       8       128   1        1      860      1700
    *     | 32       8      1       8       128   2        1      860      2100
    *     | 32       4      1       4       128   2        2      960      2400
    *     | 32       4      1       4       128   4        2      960      2400
    *     | 64       8      2       4       128   1        1      1820     2600
    *     | 64       8      1       4       128   1        1      1040     1900
    *     | 64       8      1       4       128   2        1      1040     2400
    *     | 64       4      1       4       128   2        2      1100     2700
    *     | 128      8      1       4       128   1        1      1440     2300
    *     | 128      8      1       4       128   2        1      1470     3000
    *     | 128      4      1       4       64    2        2      1660     3200
    *     | 192      8      1       5       64    1        1      2000     2600
    *     | 256      8      1       4       64    1        1      2450     3000
    *     | 256      8      1       3       64    2        1      2550     4800
""")  # fmt: skip
