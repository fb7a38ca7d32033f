"""The weight formats, as NumPy reads them. kernel_src/formats/ is the kernels' side."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

import numpy as np

from dispatcher.plugin import Array

GgufFormat: TypeAlias = Literal[
    "q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k",
    "iq4_nl", "iq4_xs", "mxfp4",
]  # fmt: skip
GGUF_FORMATS: tuple[GgufFormat, ...] = get_args(GgufFormat)


@dataclass(frozen=True)
class Format:
    """A weight is `scale * value + offset`, where `group` consecutive weights share the two factors.

    The functions take uint8 [blocks, block_bytes].
    """

    name: str
    block_length: int
    block_bytes: int
    bits: int
    group: int
    zero: int
    halves: tuple[int, ...]
    """Where a block holds its float16 numbers. With none, it starts with a byte of exponent."""
    spread: float
    """The root mean square of random weights, where those numbers are 1."""
    codes: Callable[[Array], Array]
    """uint8 [blocks, block_length]; codes of eight bits are two's complement."""
    factors: Callable[[Array], tuple[Array, Array | float]]
    """The scales and the offsets, float64 [blocks, groups]."""
    table: tuple[int, ...] = ()
    """The value of each code. With none, it is `code - zero`."""

    @property
    def index(self) -> int:
        """What the kernels know it by."""
        return list(FORMATS).index(self.name)

    def values(self, blocks: Array) -> Array:
        codes = self.codes(blocks)
        return (
            np.array(self.table, np.int8)[codes] if self.table else codes.view(np.int8) - np.int8(self.zero)
        )

    def row_bytes(self, length: int) -> int:
        return length // self.block_length * self.block_bytes

    def terms(self, weight: Array) -> tuple[Array, Array]:
        """The weights of uint8 [N, bytes], exactly, and the sums of the sizes of their two terms."""
        blocks = np.ascontiguousarray(weight).reshape(-1, self.block_bytes)
        scales, offsets = (np.asarray(factor)[..., None] for factor in self.factors(blocks))
        scaled = (
            self.values(blocks).reshape(len(blocks), self.block_length // self.group, self.group) * scales
        )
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


def _six_bit_factors(blocks: Array) -> tuple[Array, Array]:
    def six_bits(own: Array, nibbles: Array) -> Array:
        return np.concatenate([own & 63, nibbles & 15 | own >> 6 << 4], axis=1)

    last = blocks[:, 12:16]
    scales = _half(blocks, 0) * six_bits(blocks[:, 4:8], last)
    return scales, -_half(blocks, 2) * six_bits(blocks[:, 8:12], last >> 4)


def _stacked(low: Array, count: int, high: Array) -> Array:
    stacked: Array = low | high << count
    return stacked


def _q5_codes(blocks: Array) -> Array:
    return _stacked(_fields(blocks[:, -16:], 16, 4), 4, _fields(blocks[:, -20:-16], 1, 1))


def _less_32(common: Array, nibbles: Array, tops: Array) -> tuple[Array, float]:
    return common * (_stacked(nibbles, 4, tops) - 32.0), 0.0


def _scale(blocks: Array) -> tuple[Array, float]:
    return _half(blocks, 0), 0.0


def _scale_and_offset(blocks: Array) -> tuple[Array, Array]:
    return _half(blocks, 0), _half(blocks, 2)


def _nibbles(blocks: Array) -> Array:
    return _fields(blocks[:, -16:], 16, 4)


_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

# fmt: off
INT8 = Format("int8", 1, 1, 8, 1, 0, (), 74, lambda b: b, lambda _: (np.ones((1, 1)), 0.0))
_ROWS = (
    INT8,
    #      name   weights bytes bits group zero halves spread
    Format("q4_0",    32,  18,  4,   32,   8,   (0,),     5,    _nibbles, _scale),
    Format("q4_1",    32,  20,  4,   32,   0,   (0, 2),   9,    _nibbles, _scale_and_offset),
    Format("q8_0",    32,  34,  8,   32,   0,   (0,),     74,   lambda b: b[:, 2:].copy(), _scale),
    Format("q4_k",    256, 144, 4,   32,   0,   (0, 2),   320,
           lambda b: _fields(b[:, 16:], 32, 4), _six_bit_factors),
    Format("q6_k",    256, 210, 6,   16,   32,  (208,),   1400,
           lambda b: _stacked(_fields(b[:, :128], 64, 4), 4, _fields(b[:, 128:192], 32, 2)),
           lambda b: (_half(b, 208) * b[:, 192:208].view(np.int8), 0.0)),
    Format("q5_0",    32,  22,  5,   32,   16,  (0,),     9,    _q5_codes, _scale),
    Format("q5_1",    32,  24,  5,   32,   0,   (0, 2),   18,   _q5_codes, _scale_and_offset),
    Format("q2_k",    256, 84,  2,   16,   0,   (80, 82), 19,
           lambda b: _fields(b[:, 16:80], 32, 2),
           lambda b: (_half(b, 80) * (b[:, :16] & 15), -_half(b, 82) * (b[:, :16] >> 4))),
    Format("q3_k",    256, 110, 3,   16,   4,   (108,),   43,
           lambda b: _stacked(_fields(b[:, 32:96], 32, 2), 2, _fields(b[:, :32], 32, 1)),
           lambda b: _less_32(_half(b, 108), _fields(b[:, 96:104], 8, 4), _fields(b[:, 104:108], 4, 2))),
    Format("q5_k",    256, 176, 5,   32,   0,   (0, 2),   660,
           lambda b: _stacked(_fields(b[:, 48:], 32, 4), 4, _fields(b[:, 16:48], 32, 1)), _six_bit_factors),
    Format("iq4_nl",  32,  18,  4,   32,   0,   (0,),     68,   _nibbles, _scale, _IQ4),
    Format("iq4_xs",  256, 136, 4,   32,   0,   (0,),     1260,
           lambda b: _fields(b[:, 8:], 16, 4),
           lambda b: _less_32(_half(b, 0), _fields(b[:, 4:8], 1, 4), _fields(b[:, 2:4], 1, 2)), _IQ4),
    Format("mxfp4",   32,  17,  4,   32,   0,   (),       6,
           _nibbles, lambda b: (np.exp2(b[:, :1] - 128.0), 0.0), _DOUBLED_FP4),
)
# fmt: on

FORMATS = {each.name: each for each in _ROWS}
