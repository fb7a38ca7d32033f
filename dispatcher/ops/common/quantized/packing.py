"""Rearranges a weight so that each lane of the kernel loads its share, 16 bytes at a time.

A block format becomes [tile][unit], of 16 rows and 256 weights each, padded with zero scales. A unit is
[piece][row][quarter] of 16 bytes, then the rows' factors; kernel_src/formats/unit.h has the terms. It has the
same number of bytes as before, and is the same for every architecture. int8 only gets aligned rows.

Users store these bytes. Another arrangement needs another `VERSION`.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from dispatcher.errors import InputError
from dispatcher.ops.common.quantized.formats import INT8, Format
from dispatcher.plugin import Array

VERSION = 1
UNIT = 256
TILE_ROWS = 16
_CHUNK_BYTES = 2**18  # Small enough for the temporaries to stay in the CPU's cache.
_PAIRS = np.arange(0, 8, 2, dtype=np.uint8)


class Packing(NamedTuple):
    """What a packed weight was made from. As a string it is the weight's tag."""

    format: Format
    rows: int
    length: int

    @classmethod
    def of(cls, tag: object, format: Format) -> Packing:
        start = f"gemv/v{VERSION}/{format.name}/"
        match = re.fullmatch(start + r"(\d{1,18})x(\d{1,18})", str(tag))
        if not match or int(match[2]) % format.block_length:
            raise InputError(f"weight was packed as {tag!r:.60}; expected '{start}NxK', or the raw weight")
        return cls(format, int(match[1]), int(match[2]))

    @property
    def shape(self) -> tuple[int, int]:
        rows, length = (1, 16) if self.format is INT8 else (TILE_ROWS, UNIT)
        return self.rows + -self.rows % rows, self.format.row_bytes(self.length + -self.length % length)

    def __str__(self) -> str:
        return f"gemv/v{VERSION}/{self.format.name}/{self.rows}x{self.length}"


def pack(weight: Array, format: Format) -> tuple[Array, str]:
    rows, row_bytes = weight.shape
    packing = Packing(format, rows, row_bytes // format.block_bytes * format.block_length)
    packed = np.zeros(packing.shape, weight.dtype)
    packed[:rows, :row_bytes] = weight
    return _rearranged(packed, format, _pack_tiles), str(packing)


def unpack(packed: Array, packing: Packing) -> Array:
    weight = _rearranged(np.array(packed, order="C"), packing.format, _unpack_tiles)
    return weight[: packing.rows, : packing.format.row_bytes(packing.length)]


def _rearranged(array: Array, format: Format, rearrange: Callable[[Array, Format], Array]) -> Array:
    if array.size and format is not INT8:
        step = TILE_ROWS * max(_CHUNK_BYTES // (TILE_ROWS * array.shape[1]), 1)
        for chunk in np.split(array, range(step, len(array), step)):
            chunk[...] = rearrange(chunk, format).reshape(chunk.shape)
    return array


def _unpack_tiles(packed: Array, format: Format) -> Array:
    units = packed.reshape(len(packed) // TILE_ROWS, -1, TILE_ROWS * format.row_bytes(UNIT))
    raw = np.zeros_like(units)
    for shift, places in zip(_PAIRS, _places(format).T, strict=True):
        raw |= (units.take(places // 4, axis=2) >> _PAIRS[places % 4] & 3) << shift
    return raw.reshape(*raw.shape[:2], TILE_ROWS, -1).transpose(0, 2, 1, 3)


@cache
def _places(format: Format) -> Array:
    """Where each pair of bits of a raw unit goes: found by packing the pairs' indices, digit by digit."""
    shifts = np.arange(0, 16, 2)[:, None, None]
    digits = np.arange(4 * TILE_ROWS * format.row_bytes(UNIT)).reshape(-1, 4) >> shifts & 3
    units = (digits << _PAIRS).sum(2).astype(np.uint8).reshape(len(shifts) * TILE_ROWS, -1)
    moved = _pack_tiles(units, format).reshape(len(shifts), -1, 1) >> _PAIRS & 3
    places: Array = np.argsort((moved << shifts).sum(0), axis=None).reshape(-1, 4)
    return places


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
