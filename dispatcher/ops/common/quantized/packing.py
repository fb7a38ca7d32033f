"""Rearranges a weight so that each lane of a kernel loads its share in whole words, on a device or the host.

A block format becomes [tile][unit], of 16 rows and 256 weights each, padded with zeros.
kernel_src/formats/packed.h describes a unit: it has the same bits as before, in another order. int8 only gets
aligned rows.

Users store these bytes. Another arrangement needs another `VERSION`.
"""

from __future__ import annotations

import re
from functools import cache
from typing import NamedTuple

import numpy as np

from dispatcher.errors import InputError
from dispatcher.ops.common.quantized.formats import INT8, Format
from dispatcher.plugin import Array, Kernel, PlanBuilder, TensorSpec

VERSION = 2
UNIT = 256
TILE_ROWS = 16
CELLS = 4 * TILE_ROWS
"""Of a unit."""
_CHUNK_BYTES = 2**20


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

    @classmethod
    def of_raw(cls, shape: tuple[int, ...], format: Format) -> Packing:
        return cls(format, shape[0], shape[1] // format.block_bytes * format.block_length)

    @property
    def shape(self) -> tuple[int, int]:
        return self.padded(1, 16) if self.format is INT8 else self.padded(TILE_ROWS, UNIT)

    def padded(self, rows: int, length: int) -> tuple[int, int]:
        return self.rows + -self.rows % rows, self.format.row_bytes(self.length + -self.length % length)

    def __str__(self) -> str:
        return f"gemv/v{VERSION}/{self.format.name}/{self.rows}x{self.length}"


def streamable(packed: TensorSpec) -> bool:
    """Whether kernels can read a packed weight where it lies."""
    return packed.is_dense and (packed.misalignment + packed.offset) % 16 == 0


def staged_bytes(format: Format) -> int:
    """The shared memory of kernel_src/formats/staging.h."""
    return TILE_ROWS * 4 * ((format.row_bytes(UNIT) + 7) // 4 | 1)


def packing_kernel(format: Format) -> Kernel:
    params = {"weight": "const kd::u8*", "weight_strides": "i64[2]", "packed": "kd::u8*", "rows": "i64"}
    params |= {"row_bytes": "i64", "units": "Divisor", "flip": "u32"}
    return Kernel(
        "gemv/pack.cpp", "pack_weight", CELLS, params, {"kFormat": format.index}, staged_bytes(format)
    )


def add_packing(
    builder: PlanBuilder, weight: TensorSpec, format: Format, packed: TensorSpec | None = None
) -> TensorSpec:
    """Makes units of any view of a raw weight, in `packed` or in scratch. Those of int8 are signed."""
    packing = Packing.of_raw(weight.shape, format)
    packed = packed or builder.scratch(packing.padded(TILE_ROWS, UNIT), np.dtype(np.uint8))
    units = -(-packing.length // UNIT)
    arguments = {"weight": weight, "weight_strides": weight.strides, "packed": packed, "rows": packing.rows}
    flip = 128 if format is INT8 and weight.dtype == np.uint8 else 0
    builder.launch(
        packing_kernel(format),
        packed.shape[0] // TILE_ROWS * units,
        arguments | {"row_bytes": weight.shape[1], "units": units, "flip": flip},
    )
    return packed


def pack(weight: Array, format: Format) -> tuple[Array, str]:
    packing = Packing.of_raw(weight.shape, format)
    packed = np.zeros(packing.shape, weight.dtype)
    packed[: len(weight), : weight.shape[1]] = weight
    for chunk in _chunks(packed, format):
        units = chunk.reshape(len(chunk), TILE_ROWS, -1, format.row_bytes(UNIT)).transpose(1, 3, 0, 2)
        chunk[...] = _gathered(units, _sources(format)).T.reshape(chunk.shape)
    return packed, str(packing)


def unpack(packed: Array, packing: Packing) -> Array:
    format, weight = packing.format, np.array(packed, order="C")
    for chunk in _chunks(weight, format):
        units = _gathered(chunk.reshape(-1, TILE_ROWS * format.row_bytes(UNIT)).T, _places(format))
        rows = units.reshape(TILE_ROWS, format.row_bytes(UNIT), len(chunk), -1).transpose(2, 0, 3, 1)
        chunk[...] = rows.reshape(chunk.shape)
    return weight[: packing.rows, : format.row_bytes(packing.length)]


def _chunks(array: Array, format: Format) -> list[Array]:
    """Views of [tiles, bytes] that need rearranging."""
    if format is INT8 or not array.size:
        return []
    tiles = array.reshape(len(array) // TILE_ROWS, -1)
    step = max(_CHUNK_BYTES // tiles.shape[1], 1)
    return np.split(tiles, range(step, len(tiles), step))


def _gathered(units: Array, bits: Array) -> Array:
    """Those bits of [bytes, units]. The units come last, so that each step moves a long run."""
    units = np.ascontiguousarray(units).reshape(len(bits) // 8, -1)
    planes, result = np.empty((8, *units.shape), np.uint8), np.zeros_like(units)
    for bit, plane in enumerate(planes):
        np.not_equal(units & 1 << bit, 0, out=plane.view(bool))
    for bit in reversed(range(8)):
        result += result
        result += planes[bits[bit::8] % 8, bits[bit::8] // 8]
    return result


@cache
def _places(format: Format) -> Array:
    return np.argsort(_sources(format))


@cache
def _sources(format: Format) -> Array:
    """For each bit of a packed unit, that of the raw one's 16 rows."""
    row_bits = 8 * format.row_bytes(UNIT)
    # Where a code's bits lie is found by decoding the bits' indices, digit by digit.
    digits = np.arange(row_bits.bit_length())[:, None, None]
    raw = np.packbits(np.arange(row_bits) >> digits & 1, bitorder="little").reshape(-1, format.block_bytes)
    codes = ((format.codes(raw).reshape(-1, UNIT, 1) >> np.arange(format.bits) & 1) << digits).sum(0)

    rows = np.arange(TILE_ROWS)[:, None]
    planes, last_bits = _cells(codes, format)
    parts = [plane[np.arange(4) ^ rows // 2 % 4].reshape(TILE_ROWS, -1) for plane in planes]
    factors = np.setdiff1d(np.arange(row_bits), codes).reshape(-1, 8)
    if format.group == 16 and len(factors) > 16:  # The bytes of the two batches of groups alternate.
        factors[:16] = factors[:16].reshape(2, 8, 8).swapaxes(0, 1).reshape(16, 8)
    ends = np.cumsum([len(factors) & size for size in (32, 16, 8, 4)])
    parts += [part.ravel() for part in (last_bits, *np.split(factors, ends))]
    return np.concatenate([part + rows * row_bits for part in parts], axis=None)


def _cells(codes: Array, format: Format) -> tuple[Array, Array]:
    """From a row's [weight, bit]: [word, cell, the bits of four strands], and the last bits of odd codes."""
    if format.group == 32:
        by_cell = codes.reshape(4, 2, 4, 4, 2, -1)
    else:
        by_cell = codes.reshape(4, 2, 2, 4, 2, 2, -1).swapaxes(2, 3).reshape(4, 2, 4, 4, 2, -1)
    words = by_cell.transpose(0, 2, 3, 4, 1, 5)  # [word of codes, cell, strand, weight of a pair, run, bit]
    count = format.bits // 2
    if format.bits == 6:
        planes = np.concatenate([words[:3], np.stack(np.split(words[3], 3, axis=-1))], axis=-1)
    else:
        stacked = words[..., : 2 * count].reshape(count, -1, 4, 4, 2, 2, 2 * count)
        planes = stacked.transpose((0, 2, 3, 1, 5, 4, 6) if format.table else (0, 2, 3, 4, 5, 1, 6))
    last_bits = words[..., 2 * count :].reshape(4, 8, 2, 4, format.bits % 2).transpose(1, 3, 2, 0, 4)
    return planes.reshape(count, 4, -1), last_bits
