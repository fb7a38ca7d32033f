"""How the kernels share out their work. `dispatcher tune gemv` measures the candidates for these tables.

NVIDIA's were timed on an H100. AMD's only fit its registers and shared memory.
"""

from __future__ import annotations

from typing import NamedTuple

from dispatcher.ops.gemv.config import GemvConfig
from dispatcher.ops.gemv.packing import TILE_ROWS, UNIT
from dispatcher.plugin import Architecture


class Regime(NamedTuple):
    """All that the sizes of a call decide about its kernel."""

    vectors: int
    """In one pass over the weights."""
    aligned: bool
    """Every row of the weights starts on a multiple of 16 bytes."""
    tiles_per_unit: int
    """A key of `ONE_ROUND`, or 0."""


class MatrixTuning(NamedTuple):
    waves: int
    tiles: int
    """Tiles of 16 rows in a wave. They share the loads of x."""
    depth: int
    """Units of 256 weights that a wave loads at once."""
    min_blocks: int
    prefetch: int
    """Units that each wave of the first blocks has the cache fetch while the previous launch ends."""


class DotTuning(NamedTuple):
    threads: int
    rows: int
    depth: int
    """Pieces of 16 bytes that a thread loads of each row at once."""
    min_blocks: int
    prefetch_bytes: int
    """Of each row."""


# Packed weights with a 16-bit x, by format and vectors in a pass. The others are `ROOMY`.
ROOMY = (8, 1, 1, 2, 0)
PACKED = {
    ("q4_0", 1): (8, 1, 1, 5, 0),
    ("q4_1", 1): (8, 1, 1, 4, 0),
    ("q8_0", 1): (8, 1, 1, 4, 0),
    ("q4_k", 1): (8, 1, 1, 4, 0),
    ("q6_k", 1): (8, 1, 1, 4, 0),
    ("q4_0", 2): (8, 1, 1, 4, 0),
    ("q4_1", 2): (8, 1, 1, 4, 0),
    ("q4_k", 8): (8, 2, 1, 2, 0),
}
# One vector and long rows, by the tiles that fall to a multiprocessor. Room for just that many blocks spreads
# them evenly, and leaves none for a second round.
ONE_ROUND = {2: (16, 1, 1, 2, 1), 3: (16, 1, 1, 3, 1), 4: (8, 1, 1, 4, 0), 6: (8, 1, 1, 6, 0)}
# An 8-bit x, by vectors in a pass.
DOT = {1: (128, 2, 2, 1, 2048), 2: (128, 4, 2, 1, 2048), 4: (128, 4, 1, 1, 2048), 8: (64, 4, 1, 8, 2048)}


def tiles_per_unit(arch: Architecture, rows: int, length: int) -> int:
    """The key of `ONE_ROUND` for a weight of these sizes, or 0 if it has none."""
    tiles = max(-(-rows // (TILE_ROWS * arch.units)), min(ONE_ROUND))
    return tiles if tiles in ONE_ROUND and length > 8 * UNIT else 0


def matrix_tuning(arch: Architecture, config: GemvConfig, packed: bool, regime: Regime) -> MatrixTuning:
    single = regime.vectors == 1
    if arch.vendor != "nvidia":
        depth = 2 if packed and single and arch.wave_size == 64 else 1
        return MatrixTuning(waves=256 // arch.wave_size, tiles=1, depth=depth, min_blocks=1, prefetch=0)
    roomy = MatrixTuning(*ROOMY)
    if config.data_type == "fp32":
        return roomy
    if not packed:
        return roomy._replace(min_blocks=3 if config.weight_format == "q6_k" else 4) if single else roomy
    if single and regime.tiles_per_unit:
        tuning = MatrixTuning(*ONE_ROUND[regime.tiles_per_unit])
        # The formats with blocks of 256 spill where more than 32 waves share the registers.
        if tuning.waves * tuning.min_blocks <= 32 or not config.weight_format.endswith("k"):
            return tuning
    return MatrixTuning(*PACKED.get((config.weight_format, regime.vectors), roomy))


def dot_tuning(arch: Architecture, vectors: int) -> DotTuning:
    if arch.vendor != "nvidia":
        return DotTuning(threads=128, rows=4, depth=2 if vectors <= 2 else 1, min_blocks=1, prefetch_bytes=0)
    return DotTuning(*DOT[vectors])
