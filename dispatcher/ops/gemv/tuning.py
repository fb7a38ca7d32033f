"""How the kernels share out their work. `dispatcher tune gemv` measures the candidates for these tables."""

from __future__ import annotations

from typing import NamedTuple

from dispatcher.plugin import Architecture


class MatrixTuning(NamedTuple):
    waves: int
    tiles: int
    """Tiles of 16 rows in a wave. They share the loads of x."""
    depth: int
    """Units of 256 weights that a wave loads at once."""
    min_blocks: int
    prefetch: int
    """How far ahead, in units, a wave has the cache fetch. That starts before the previous launch ends."""


class DotTuning(NamedTuple):
    threads: int
    rows: int
    depth: int
    """Pieces of 16 bytes that a thread loads of each row at once."""
    prefetch_bytes: int
    """Of each row."""


# NVIDIA, by format, packed or raw, and vectors in a pass.
_MATRIX: dict[tuple[str, bool, int], tuple[int, int, int, int, int]] = {("q4_0", True, 1): (8, 1, 1, 4, 0)}

_DOT = {1: (128, 4, 2, 4096), 2: (128, 4, 2, 4096), 4: (128, 4, 1, 4096), 8: (64, 4, 1, 4096)}


def matrix_tuning(arch: Architecture, weight_format: str, packed: bool, vectors: int) -> MatrixTuning:
    if arch.vendor != "nvidia":
        # By registers and shared memory alone: none of it was timed.
        return MatrixTuning(
            256 // arch.wave_size, 1, 2 if packed and vectors == 1 and arch.wave_size == 64 else 1, 1, 0
        )
    if (weight_format, packed, vectors) in _MATRIX:
        return MatrixTuning(*_MATRIX[weight_format, packed, vectors])
    if not packed:
        return MatrixTuning(8, 1, 1, 2, 0)
    return MatrixTuning(8, 1, 1, 3, 0) if vectors == 1 else MatrixTuning(8, 1, 1, 2, 1)


def dot_tuning(vectors: int) -> DotTuning:
    return DotTuning(*_DOT[vectors])
