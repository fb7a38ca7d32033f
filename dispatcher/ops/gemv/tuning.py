"""How the kernels share out their work. `dispatcher tune gemv` measures the candidates for these tables.

NVIDIA's were timed on an H100. AMD's only fit its registers and shared memory.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from dispatcher.ops.common.quantized.packing import TILE_ROWS, UNIT
from dispatcher.plugin import Architecture
from dispatcher.tuning.table import Table


class Regime(NamedTuple):
    """All that the sizes of a call decide about its kernel."""

    vectors: int
    """In one pass over the weights."""
    aligned: bool
    """Every row of the weights starts on a multiple of 16 bytes."""
    tiles_per_unit: int
    """One of `ONE_ROUND`, or 0."""


@dataclass(frozen=True)
class MatrixTuning:
    waves: int
    tiles: int
    """Tiles of 16 rows in a wave. They share the loads of x."""
    depth: int
    """Units of 256 weights that a wave loads at once."""
    min_blocks: int
    prefetch: int
    """Units that each wave of the first blocks has the cache fetch while the previous launch ends."""
    apart: bool = False
    """Each group has an accumulator of its own, where the registers allow it."""
    fence: bool = False
    """After the loads. Else NVIDIA's compiler may put some off, to save registers, and a wave waits twice."""


@dataclass(frozen=True)
class DotTuning:
    threads: int
    rows: int
    depth: int
    """Pieces of 16 bytes that a thread loads of each row at once."""
    min_blocks: int
    prefetch_bytes: int
    """Of each row."""


# Where `min_blocks` is the `share`, there is room for just the blocks that fall to a multiprocessor, which
# spreads them evenly. More blocks than a row has would make most formats spill.
MATRIX = Table("gemv.matrix", MatrixTuning, """
    arch   x    weight format              vectors share | waves tiles depth min_blocks prefetch apart fence
    sm_75  *    packed q5_1                8       *     | 8     1     1     1          0        no    no
    sm_75  *    *      *                   *       *     | 8     1     1     2          0        no    no
    nvidia fp32 *      *                   *       *     | 8     1     1     2          0        no    no
    nvidia *    raw    int8                2,4     2     | 8     1     1     2          2        no    yes
    nvidia *    raw    *                   *       2     | 8     1     1     2          1        no    no
    nvidia *    raw    *                   1       3     | 8     1     1     3          1        no    no
    nvidia *    raw    q6_k                1       *     | 8     1     1     3          1        no    no
    nvidia *    raw    *                   1       *     | 8     1     1     4          1        no    no
    sm_90  *    raw    int8                2,4     *     | 8     1     1     3          1        no    no
    sm_90  bf16 raw    q6_k                2       3     | 8     1     1     3          1        no    no
    nvidia *    raw    *                   *       *     | 8     1     1     2          1        no    no
    nvidia *    *      q4_0,q4_1           1       2     | 16    1     1     2          1        yes   no
    nvidia *    *      iq4_nl,iq4_xs,mxfp4 1       2     | 16    1     1     2          1        yes   yes
    nvidia *    *      *                   1       2     | 16    1     1     2          1        no    no
    nvidia *    *      q2_k,q3_k,q4_k,q6_k 1       3     | 8     1     1     3          1        no    yes
    nvidia *    *      *                   1       3     | 8     1     1     3          1        yes   no
    nvidia *    *      q2_k,q3_k,q4_k,q6_k 1       *     | 8     1     1     4          1        no    yes
    nvidia *    *      iq4_nl,iq4_xs,mxfp4 1       *     | 8     1     1     4          1        yes   yes
    nvidia *    *      q5_k                1       *     | 8     1     1     4          1        no    no
    nvidia *    *      *                   1       *     | 8     1     1     4          1        yes   no
    nvidia *    *      q4_0,q4_1           2       2     | 16    1     1     2          1        no    no
    nvidia *    *      *                   *       2     | 8     1     1     2          1        no    no
    nvidia *    *      q4_0,iq4_nl,mxfp4   2       0     | 8     1     1     4          1        no    no
    nvidia *    *      q4_k,iq4_xs         2       0     | 8     1     1     4          1        no    yes
    nvidia *    *      q8_0                2       0     | 8     1     1     2          1        no    no
    nvidia *    *      *                   2       *     | 8     1     1     3          1        no    no
    sm_90  bf16 *      q4_0,q4_1,q4_k      4       *     | 8     1     1     3          1        no    no
    nvidia *    *      q6_k                4       *     | 8     1     1     2          0        no    yes
    nvidia *    *      q4_k                8       0     | 8     2     1     2          0        no    no
    nvidia *    *      *                   *       *     | 8     1     1     2          1        no    no
    wave64 *    packed *                   1       *     | 4     1     2     1          0        no    no
    wave64 *    *      *                   *       *     | 4     1     1     1          0        no    no
    *      *    *      *                   *       *     | 8     1     1     1          0        no    no
""")  # fmt: skip

DOT = Table("gemv.dot", DotTuning, """
    arch    vectors  | threads  rows  depth  min_blocks  prefetch_bytes
    nvidia  1        | 128      2     2      1           2048
    nvidia  2        | 128      4     2      1           2048
    nvidia  4        | 128      4     1      1           2048
    nvidia  8        | 64       4     1      8           2048
    *       1,2      | 128      4     2      1           0
    *       *        | 128      4     1      1           0
""")  # fmt: skip

ONE_ROUND = (2, 3)
"""The values of the column `share`: tiles that fall to a multiprocessor."""


def tiles_per_unit(arch: Architecture, rows: int, length: int) -> int:
    """The `share` of a weight of these sizes, or 0 if the table has none for it."""
    tiles = max(-(-rows // (TILE_ROWS * arch.units)), min(ONE_ROUND))
    return tiles if tiles in ONE_ROUND and length > 8 * UNIT else 0
