"""Rearranges a weight so that each lane of the kernel loads its share, 16 bytes at a time.

A block format becomes [tile][unit], of 16 rows and 256 weights each, padded with zero scales. A unit is
[piece][row][quarter] of 16 bytes, then the rows' factors; kernel_src/gemv/formats.h has the terms. It has the
same number of bytes as before, and is the same for every architecture. int8 only gets aligned rows.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dispatcher.ops.gemv.formats import INT8, Format
from dispatcher.plugin import Array

UNIT = 256
TILE_ROWS = 16
_CHUNK_BYTES = 2**18  # Small enough for the temporaries to stay in the CPU's cache.


@dataclass(frozen=True)
class Packing:
    """What a packed weight was made from."""

    weight_format: str
    rows: int
    length: int

    @property
    def padded_length(self) -> int:
        return self.length + -self.length % (16 if self.weight_format == INT8.name else UNIT)


def pack(weight: Array, format: Format) -> tuple[Array, Packing]:
    rows, row_bytes = weight.shape
    packing = Packing(format.name, rows, row_bytes // format.block_bytes * format.block_length)
    padded_bytes = format.row_bytes(packing.padded_length)
    if format is INT8:
        return np.pad(weight, ((0, 0), (0, padded_bytes - row_bytes))), packing
    packed = np.zeros((rows + -rows % TILE_ROWS, padded_bytes), np.uint8)
    packed[:rows, :row_bytes] = weight
    if packed.size:
        step = TILE_ROWS * max(_CHUNK_BYTES // (TILE_ROWS * padded_bytes), 1)
        for first in range(0, len(packed), step):
            chunk = packed[first : first + step]
            chunk[...] = _pack_tiles(chunk, format).reshape(chunk.shape)
    return packed, packing


def _pack_tiles(weight: Array, format: Format) -> Array:
    blocks = weight.reshape(-1, format.block_bytes)
    shape = (len(weight) // TILE_ROWS, TILE_ROWS, weight.shape[1] // format.row_bytes(UNIT))
    pieces = _cells(format.codes(blocks), format).reshape(*shape, 4, -1).view("V16")
    parts = [pieces.transpose(0, 2, 4, 1, 3)]
    parts += [part.reshape(*shape, -1).transpose(0, 2, 1, 3) for part in _factors(blocks, format)]
    flat = [np.ascontiguousarray(part).view(np.uint8).reshape(shape[0], shape[2], -1) for part in parts]
    return np.concatenate(flat, axis=2)


def _cells(codes: Array, format: Format) -> Array:
    """The words of each [unit, quarter]."""
    quarters = codes.view(f"u{format.group // 4}").reshape(-1, UNIT // format.group, 4)
    words: Array = np.ascontiguousarray(quarters.transpose(0, 2, 1)).view(np.uint32).reshape(-1, 4)
    if format.bits == 4:
        flat = words.reshape(-1)
        words = flat[::2] | flat[1::2] << 4
    elif format.bits == 6:
        words = np.stack([words[:, i] | words[:, 3] << (6 - 2 * i) & 0xC0C0C0C0 for i in range(3)], axis=1)
    return words


def _factors(blocks: Array, format: Format) -> list[Array]:
    """What is left of each block beside its codes."""
    if format.bits == 6:
        return [blocks[:, 192:208].reshape(-1, 2, 8).transpose(0, 2, 1), blocks[:, 208:]]
    header = format.block_bytes - format.block_length * format.bits // 8
    return [blocks[:, :header].view(f"V{header}")]
