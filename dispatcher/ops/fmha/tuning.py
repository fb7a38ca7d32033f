"""The tile of each kernel, by architecture, head size and mask, as `dispatcher tune fmha` finds it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar, Literal, TypeAlias, TypeVar

from dispatcher.ops.common.attention.operands import Operands, padded
from dispatcher.plugin import Architecture
from dispatcher.tuning.table import Table

Shape: TypeAlias = Literal["prefill", "decode"]
"""Many query rows for each KV head, or so few that the keys may be split across blocks."""

SHARE_BYTES = 256
"""Of shared memory: room for `Share` in shares.h."""


@dataclass(frozen=True)
class PortableTile:
    """Of the portable kernel."""

    rows: int
    keys: int
    waves: int
    stages: int = 1
    queries_in_registers: bool = True
    blocks: int = 1
    """That must fit on a unit at once."""
    matrix: int = 16
    """The side of the matrix instruction's result."""
    prefetch: int = 0
    """Tiles of keys that a block asks the L2 cache for while the launch ahead is ending."""

    @property
    def column_parts(self) -> int:
        """Waves beyond those that the rows need divide the output's columns, and so its registers."""
        return max(self.waves * self.matrix // self.rows, 1)

    def shared_bytes(self, arch: Architecture, operands: Operands, shape: Shape) -> int:
        """The size of `Shared` in portable.cpp, and of what follows it."""
        config, cdna = operands.config, arch.generation if arch.matrix == "mfma" else 0
        padding = 4 if 0 < cdna < 4 else 8
        dim_q, dim_v, size = padded(config.hdim_q), padded(config.hdim_v), config.dtype.itemsize
        by_key = (arch.matrix == "mma" or cdna >= 4 or size == 4) and not operands.column_major_v
        values = (
            self.keys * (dim_v + (self.matrix if cdna >= 4 else padding))
            if by_key
            else dim_v * (self.keys + padding)
        )
        queries = 0 if self.queries_in_registers else self.rows * (dim_q + padding)
        share = SHARE_BYTES if shape == "decode" else 0
        return size * (self.stages * (self.keys * (dim_q + padding) + values) + queries) + share


@dataclass(frozen=True)
class HopperTile:
    """Of the wgmma kernel; it has a consumer warpgroup for every 64 rows. One alone is for decoding."""

    rows: int
    keys: int
    stages: int = 2
    query_stages: int = 1
    queries_in_registers: bool = False
    prefetch: int = 0
    """As in `PortableTile`."""
    blocks: ClassVar[int] = 1

    @property
    def slices(self) -> int:
        """In decoding from an fp8 cache, which has 16 rows: the waves that divide a tile's keys."""
        return min(self.keys // 16, 8) if self.rows == 16 else 0

    def threads(self, fp8_cache: bool) -> int:
        return 128 + (32 * self.slices or 2 * self.rows + 128 * fp8_cache)

    def panel(self, hdim: int, fp8_cache: bool) -> int:
        """The columns of a box of K, or of row-major V."""
        return 128 if fp8_cache and (hdim > 64 or not self.slices) else 64

    def shared_bytes(self, hdim_q: int, hdim_v: int, column_major_v: bool, fp8_cache: bool = False) -> int:
        """The size of `Shared` in hopper_buffers.h."""
        dim_q = hdim_q + -hdim_q % 64
        dim_v = padded(hdim_v) if column_major_v else hdim_v + -hdim_v % 64
        common = 2 * self.query_stages * (self.rows * dim_q if self.rows > 64 else 8 * 64) + 1024
        wide_stage = 2 * self.keys * (dim_q + dim_v)
        if not fp8_cache:
            return common + self.stages * wide_stage
        stage = self.keys * sum(hdim + -hdim % self.panel(hdim, True) for hdim in (hdim_q, hdim_v))
        return common + self.stages * stage + (self.slices * 64 * padded(hdim_v) or 2 * wide_stage) + 1024


TileT = TypeVar("TileT", PortableTile, HopperTile)

# The cases "causal", "bias", "dropout" and "sparse", for a `mask_mod`, are prefill with those.
# Decoding by wgmma holds Q in registers: no room for an hdim of 256.
HOPPER = Table("fmha.hopper", HopperTile, """
    case              hdim  | rows  keys  stages  query_stages  queries_in_registers  prefetch
    prefill,causal    64    | 192   128   4       2             no                    0
    prefill,causal    128   | 128   128   3       1             yes                   0
    prefill,causal    256   | 128   64    2       1             no                    0
    sparse            64    | 128   128   4       2             no                    0
    sparse            128   | 128   128   3       1             yes                   0
    sparse            256   | 128   64    2       1             no                    0
    bias              64    | 128   128   4       2             no                    0
    bias              128   | 128   80    3       1             no                    0
    bias              256   | 128   32    4       1             no                    0
    dropout           64    | 192   96    4       2             no                    0
    dropout           128   | 128   128   3       1             no                    0
    dropout           256   | 128   64    2       1             no                    0
    decode            64    | 64    128   2       2             yes                   4
    decode            128   | 64    64    2       2             yes                   4
    paged_decode      64    | 64    128   3       2             yes                   1
    paged_decode      128   | 64    64    3       2             yes                   2
    column_decode     64    | 64    128   3       2             yes                   2
    column_decode     128   | 64    128   2       2             yes                   3
    fp8               64    | 128   128   3       2             no                    0
    fp8               128   | 128   96    3       1             no                    0
    fp8               256   | 128   48    2       1             no                    0
    fp8_decode        64    | 16    256   3       2             yes                   2
    fp8_decode        128   | 16    64    4       2             yes                   2
    fp8_decode        256   | 16    64    3       2             yes                   2
    paged_fp8_decode  64    | 16    256   2       2             yes                   2
    paged_fp8_decode  128   | 16    64    4       2             yes                   2
    paged_fp8_decode  256   | 16    64    3       2             yes                   2
""")  # fmt: skip

# Of alternatives, the first whose blocks fit in shared memory counts, else the last. AMD's are chosen by
# registers and shared memory alone. For "tight" and "tighter", see `_turing_case`.
PORTABLE = Table("fmha.portable", PortableTile, """
    arch         case    hdim    | rows  keys  waves  stages  queries_in_registers  blocks  matrix  prefetch
    sm_75        decode  64      | 64    64    4      1       yes                   2       16      0
    sm_75        decode  128     | 64    32    4      1       yes                   2       16      0
    sm_75        decode  256     | 64    16    8      1       yes                   1       16      0
    sm_75        tight   64      | 128   32    4      1       no                    2       16      0
    sm_75        tight   128     | 128   32    8      1       yes                   1       16      0
    sm_75        tight   256     | 64    16    8      1       yes                   1       16      0
    sm_75        tighter 64,128  | 64    32    4      1       no                    2       16      0
    sm_75        tighter 256     | 64    16    8      1       no                    1       16      0
    sm_75        *       64      | 128   64    4      1       yes                   2       16      0
    sm_75        *       128     | 128   64    8      1       yes                   1       16      0
    sm_75        *       256     | 128   16    8      1       yes                   1       16      0
    shared100    decode  256     | 64    16    4      2       yes                   2       16      0
    mma          decode  64      | 64    128   4      2       yes                   2       16      3
    mma          decode  64      | 64    128   4      1       yes                   2       16      0
    mma          decode  128     | 64    128   4      1       yes                   2       16      1
    mma          decode  128     | 64    64    4      1       yes                   2       16      0
    mma          decode  256     | 64    64    4      1       no                    2       16      2
    mma          decode  256     | 64    32    4      1       yes                   2       16      0
    shared100    bias    64      | 128   64    4      1       no                    2       16      0
    # Two blocks do not fit in 100 KiB, so one has eight waves.
    shared100    *       128     | 128   64    8      2       yes                   1       16      0
    shared100    *       256     | 128   32    8      1       no                    1       16      0
    shared100    *       256     | 64    32    4      1       no                    1       16      0
    mma          *       64      | 128   112   4      1       no                    2       16      0
    mma          *       64      | 128   64    4      2       yes                   2       16      0
    mma          *       128     | 128   64    4      2       no                    2       16      0
    mma          *       128     | 128   64    4      1       no                    2       16      0
    mma          *       256     | 128   128   8      1       no                    1       16      0
    mma          *       256     | 128   96    8      1       no                    1       16      0
    mma          *       256     | 128   64    8      1       no                    1       16      0
    mma          *       256     | 64    32    4      1       no                    1       16      0
    # Two waves would leave each only 128 registers.
    cdna1        decode  64,128  | 64    32    4      1       yes                   1       16      0
    cdna1        *       64,128  | 128   32    4      1       yes                   1       32      0
    cdna1        *       256     | 64    32    4      1       yes                   1       16      0
    mfma         decode  64      | 64    64    4      1       yes                   2       16      0
    mfma         decode  128     | 64    32    4      1       yes                   2       16      0
    mfma         decode  256     | 64    32    4      1       yes                   1       16      0
    cdna4        *       64      | 128   128   4      1       yes                   2       32      0
    cdna4        *       128     | 256   128   8      1       yes                   1       32      0
    cdna4        *       256     | 128   64    8      1       yes                   1       16      0
    mfma         *       64      | 128   64    4      1       yes                   2       32      0
    mfma         *       128     | 256   64    8      1       yes                   1       32      0
    mfma         *       256     | 128   32    8      1       yes                   1       16      0
    # RDNA3's operands take twice the registers.
    rdna2,rdna3  decode  128     | 64    32    4      1       no                    1       16      0
    rdna2,rdna3  *       128     | 128   32    8      1       no                    1       16      0
    wmma,dot     decode  64      | 64    32    4      1       yes                   1       16      0
    wmma,dot     decode  128     | 64    32    4      1       yes                   1       16      0
    wmma,dot     decode  256     | 64    16    4      1       no                    1       16      0
    wmma,dot     *       64      | 128   32    8      1       yes                   1       16      0
    wmma,dot     *       128     | 128   32    8      1       yes                   1       16      0
    wmma,dot     *       256     | 64    16    4      1       no                    1       16      0
""")  # fmt: skip

# A float32 operand takes twice the shared memory and three times the registers.
FLOAT32 = Table("fmha.float32", PortableTile, """
    arch        case            hdim    | rows  keys  waves  queries_in_registers  blocks
    shared100   prefill,causal  64      | 128   32    8      no                    1
    async_copy  decode          64,128  | 64    32    4      no                    1
    async_copy  *               64      | 128   32    4      no                    2
    async_copy  *               64      | 128   32    4      no                    1
    async_copy  *               128     | 128   32    4      no                    2
    async_copy  *               128     | 128   16    8      no                    1
    async_copy  *               256     | 64    16    4      no                    1
    async_copy  *               256     | 32    16    2      no                    1
    cdna1       *               256     | 32    16    4      yes                   1
    mfma        *               64,128  | 64    32    4      yes                   1
    mfma        *               256     | 64    16    4      yes                   1
    *           *               64,128  | 64    16    4      no                    1
    *           *               256     | 16    16    2      no                    1
""")  # fmt: skip

# An fp8 cache passes through registers, as any does on AMD and sm_75, which therefore keep their usual tiles.
# RDNA4's for the widest heads would spill.
FP8_CACHE = Table("fmha.fp8_cache", PortableTile, """
    arch        case    hdim  | rows  keys  waves  queries_in_registers  blocks  prefetch
    async_copy  decode  64    | 64    128   4      yes                   2       1
    async_copy  decode  128   | 64    96    4      yes                   2       1
    async_copy  decode  128   | 64    64    4      yes                   2       1
    async_copy  decode  256   | 64    32    4      no                    2       2
    async_copy  decode  256   | 64    32    4      no                    1       2
    async_copy  *       64    | 128   64    4      no                    2       0
    async_copy  *       128   | 128   64    8      yes                   1       0
    async_copy  *       256   | 64    32    4      no                    1       0
    rdna4       *       256   | 64    16    8      no                    1       0
""")  # fmt: skip

SIZE_CLASSES = (64, 128, 256)
_KEYS_WITH_BIAS = 64


def portable_tile(operands: Operands, arch: Architecture, shape: Shape) -> PortableTile:
    table = FLOAT32 if operands.config.data_type == "fp32" else PORTABLE
    key: dict[str, int | str] = {"case": _case(operands, shape), "hdim": _size_class(operands)}
    if arch.name == "sm_75":
        key["case"] = _turing_case(operands, shape)
    tiles = (operands.config.fp8_cache and FP8_CACHE.choices(arch, **key)) or table.choices(arch, **key)
    room, kept = arch.shared_per_unit, arch.shared_per_unit - arch.shared_per_block
    fitting = (
        tile for tile in tiles if tile.blocks * (tile.shared_bytes(arch, operands, shape) + kept) <= room
    )
    tile = next(fitting, tiles[-1])
    if arch.matrix == "mfma" and (operands.paged or operands.config.score_mod):  # These take registers too.
        tile = replace(tile, keys=min(tile.keys, _KEYS_WITH_BIAS))
    return _with_room_for_bias(tile, operands)


def hopper_tile(operands: Operands, arch: Architecture, shape: Shape) -> HopperTile | None:
    case = _case(operands, shape)
    if operands.config.fp8_cache:
        case = "fp8_decode" if shape == "decode" else "fp8"
    elif case == "decode" and operands.column_major_v:
        case = "column_decode"
    if shape == "decode" and operands.paged:
        case = f"paged_{case}"
    tile = next(iter(HOPPER.choices(arch, case=case, hdim=_size_class(operands))), None)
    has_room = case in ("bias", "fp8_decode", "paged_fp8_decode")
    return _with_room_for_bias(tile, operands) if tile and not has_room else tile


def _case(operands: Operands, shape: Shape) -> str:
    if shape == "decode":
        return "decode"
    if "bias" in operands.given:
        return "bias"
    if operands.config.dropout:
        return "dropout"
    if operands.config.mask_mod:
        return "sparse"
    return "prefill" if operands.config.mask == "no" else "causal"


def _turing_case(operands: Operands, shape: Shape) -> str:
    """On sm_75 the tiles of plain attention take all registers, so whatever needs more gets smaller ones."""
    config, given = operands.config, operands.given
    extras = [config.dropout, config.mask_mod, config.score_mod, "bias" in given, "alibi_slopes" in given]
    if _size_class(operands) == 256:
        extras += [config.data_type == "bf16", config.fp8_cache, operands.paged]
    if sum(map(bool, extras)) > 1:
        return "tighter"
    return "tight" if any(extras) and shape == "prefill" else _case(operands, shape)


def _size_class(operands: Operands) -> int:
    return next(size for size in SIZE_CLASSES if size >= max(operands.config.hdim_q, operands.config.hdim_v))


def _with_room_for_bias(tile: TileT, operands: Operands) -> TileT:
    """A tile of the bias takes as many registers as the scores do."""
    return replace(tile, keys=min(tile.keys, _KEYS_WITH_BIAS)) if "bias" in operands.given else tile
