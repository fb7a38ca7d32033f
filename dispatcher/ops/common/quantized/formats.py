"""The weight formats, as NumPy reads them. kernel_src/formats/ is the kernels' side."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dispatcher.plugin import Array


@dataclass(frozen=True)
class Format:
    """A weight is `scale * (code - zero) + offset`, where `group` consecutive weights share the two factors.

    The functions take uint8 [blocks, block_bytes].
    """

    name: str
    block_length: int
    block_bytes: int
    bits: int
    group: int
    zero: int
    halves: tuple[int, ...]
    """Where a block holds its float16 numbers."""
    codes: Callable[[Array], Array]
    """uint8 [blocks, block_length]; codes of eight bits are two's complement."""
    factors: Callable[[Array], tuple[Array, Array | float]]
    """The scales and the offsets, float64 [blocks, groups]."""

    def row_bytes(self, length: int) -> int:
        return length // self.block_length * self.block_bytes

    def terms(self, weight: Array) -> tuple[Array, Array]:
        """The weights of uint8 [N, bytes], exactly, and the sums of the sizes of their two terms."""
        blocks = np.ascontiguousarray(weight).reshape(-1, self.block_bytes)
        codes = self.codes(blocks).view(np.int8) - np.int8(self.zero)
        scales, offsets = (np.asarray(factor)[..., None] for factor in self.factors(blocks))
        scaled = codes.reshape(len(blocks), self.block_length // self.group, self.group) * scales
        shape = (len(weight), weight.shape[1] // self.block_bytes * self.block_length)
        return (scaled + offsets).reshape(shape), (np.abs(scaled) + np.abs(offsets)).reshape(shape)


def _half(blocks: Array, at: int) -> Array:
    return np.ascontiguousarray(blocks[:, at : at + 2]).view("<f2").astype(np.float64)


def _fields(data: Array, run: int, bits: int) -> Array:
    """The fields of `bits` bits in [blocks, bytes]: of each `run` bytes, all the lowest first."""
    words = np.ascontiguousarray(data).view(f"V{run}")
    count = 8 // bits
    fields = np.empty((*words.shape, count), words.dtype)
    for index in range(count):
        fields[..., index] = (words.view(np.uint8) >> (index * bits) & (2**bits - 1)).view(words.dtype)
    return fields.view(np.uint8).reshape(len(data), data.shape[1] * count)


def _q4_k_factors(blocks: Array) -> tuple[Array, Array]:
    def six_bits(own: Array, nibbles: Array) -> Array:
        return np.concatenate([own & 63, nibbles & 15 | own >> 6 << 4], axis=1)

    last = blocks[:, 12:16]
    scales = _half(blocks, 0) * six_bits(blocks[:, 4:8], last)
    return scales, -_half(blocks, 2) * six_bits(blocks[:, 8:12], last >> 4)


def _q6_k_codes(blocks: Array) -> Array:
    codes: Array = _fields(blocks[:, :128], 64, 4) | _fields(blocks[:, 128:192], 32, 2) << 4
    return codes


INT8 = Format(
    "int8",
    block_length=1,
    block_bytes=1,
    bits=8,
    group=1,
    zero=0,
    halves=(),
    codes=lambda blocks: blocks,
    factors=lambda _: (np.ones((1, 1)), 0.0),
)
_Q4_0 = Format(
    "q4_0",
    block_length=32,
    block_bytes=18,
    bits=4,
    group=32,
    zero=8,
    halves=(0,),
    codes=lambda blocks: _fields(blocks[:, 2:], 16, 4),
    factors=lambda blocks: (_half(blocks, 0), 0.0),
)
_Q4_1 = Format(
    "q4_1",
    block_length=32,
    block_bytes=20,
    bits=4,
    group=32,
    zero=0,
    halves=(0, 2),
    codes=lambda blocks: _fields(blocks[:, 4:], 16, 4),
    factors=lambda blocks: (_half(blocks, 0), _half(blocks, 2)),
)
_Q8_0 = Format(
    "q8_0",
    block_length=32,
    block_bytes=34,
    bits=8,
    group=32,
    zero=0,
    halves=(0,),
    codes=lambda blocks: blocks[:, 2:].copy(),
    factors=lambda blocks: (_half(blocks, 0), 0.0),
)
_Q4_K = Format(
    "q4_k",
    block_length=256,
    block_bytes=144,
    bits=4,
    group=32,
    zero=0,
    halves=(0, 2),
    codes=lambda blocks: _fields(blocks[:, 16:], 32, 4),
    factors=_q4_k_factors,
)
_Q6_K = Format(
    "q6_k",
    block_length=256,
    block_bytes=210,
    bits=6,
    group=16,
    zero=32,
    halves=(208,),
    codes=_q6_k_codes,
    factors=lambda blocks: (_half(blocks, 208) * blocks[:, 192:208].view(np.int8), 0.0),
)

FORMATS = {each.name: each for each in (INT8, _Q4_0, _Q4_1, _Q8_0, _Q4_K, _Q6_K)}
"""The kernels know a format by its place here."""
