"""The tile of each kernel, by architecture, head size and mask, as `dispatcher tune fmha` finds it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import product
from typing import ClassVar, Literal, TypeAlias, TypeVar

from dispatcher.ops.common.attention.operands import Operands, padded
from dispatcher.plugin import Architecture

Shape: TypeAlias = Literal["prefill", "decode"]
"""Many query rows for each KV head, or so few that the keys may be split across blocks."""
Case: TypeAlias = Literal["prefill", "causal", "bias", "decode"]
"""The middle two are prefill under a mask and with a bias. Where a table lacks them, `"prefill"` serves."""
HopperCase: TypeAlias = Case | Literal["staged", "paged decode", "column decode", "staged decode"]
"""Column-major V is read as TMA leaves it, or is staged; staged prefill has one tile for every mask."""


@dataclass(frozen=True)
class Tile:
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
    staging_buffers: ClassVar[int] = 0

    def shared_bytes(self, arch: Architecture, hdim_q: int, hdim_v: int, column_major_v: bool) -> int:
        """The size of `Tiles` in portable.cpp."""
        padding = 4 if arch.matrix == "mfma" else 8
        dim_q, dim_v = padded(hdim_q), padded(hdim_v)
        by_key = arch.matrix == "mma" and not column_major_v
        values = self.keys * (dim_v + padding) if by_key else dim_v * (self.keys + padding)
        queries = 8 if self.queries_in_registers else self.rows * (dim_q + padding)
        return 2 * (self.stages * (self.keys * (dim_q + padding) + values) + queries)


@dataclass(frozen=True)
class HopperTile:
    """Of the wgmma kernel; it has a consumer warpgroup for every 64 rows. One alone is for decoding."""

    rows: int
    keys: int
    stages: int = 2
    query_stages: int = 1
    queries_in_registers: bool = False
    prefetch: int = 0
    """As in `Tile`."""
    staging_buffers: int = 0
    """With any, V passes through so many buffers, each the size of 64 columns: see hopper_staging.h."""
    blocks: ClassVar[int] = 1

    def shared_bytes(self, hdim_q: int, hdim_v: int, column_major_v: bool) -> int:
        """The size of `Shared` in hopper_buffers.h."""
        dim_q = hdim_q + -hdim_q % 64
        dim_v = padded(hdim_v) if column_major_v and not self.staging_buffers else hdim_v + -hdim_v % 64
        queries = self.rows * dim_q if self.rows > 64 else 8 * 64
        staging = self.staging_buffers * 64 * (self.keys + 8)
        return 2 * (self.query_stages * queries + self.stages * self.keys * (dim_q + dim_v) + staging) + 1024


TileT = TypeVar("TileT", Tile, HopperTile)

# By case and head size. Decoding holds Q in registers, which leaves no room for a head size of 256.
HOPPER: dict[tuple[HopperCase, int], HopperTile] = {
    ("prefill", 64): HopperTile(192, 128, 4, 2),
    ("prefill", 128): HopperTile(128, 128, 3, 1, True),
    ("prefill", 256): HopperTile(128, 64),
    ("causal", 64): HopperTile(192, 128, 4, 2),
    ("causal", 128): HopperTile(128, 128, 3, 1, True),
    ("causal", 256): HopperTile(128, 64),
    ("bias", 64): HopperTile(128, 128, 4, 2),
    ("bias", 128): HopperTile(128, 80, 3),
    ("bias", 256): HopperTile(128, 32, 4),
    ("decode", 64): HopperTile(64, 128, 2, 2, True, 4),
    ("decode", 128): HopperTile(64, 64, 2, 2, True, 4),
    ("paged decode", 64): HopperTile(64, 128, 3, 2, True, 1),
    ("paged decode", 128): HopperTile(64, 64, 3, 2, True, 1),
    ("column decode", 64): HopperTile(64, 128, 3, 2, True, 2),
    ("column decode", 128): HopperTile(64, 128, 2, 2, True, 3),
    ("staged", 64): HopperTile(192, 128, 3, 2, False, 0, 3),
    ("staged", 128): HopperTile(128, 128, 2, 1, True, 0, 3),
    ("staged", 256): HopperTile(128, 64, 2, 1, False, 0, 3),
    ("staged decode", 64): HopperTile(64, 128, 2, 2, True, 2, 2),
    ("staged decode", 128): HopperTile(64, 128, 2, 2, True, 1, 2),
}

# By matrix unit (or generation), case and head size. Where several are listed, the first whose blocks fit in
# shared memory counts, else the last. AMD's are chosen by registers and shared memory alone.
PORTABLE: dict[tuple[str, Case, int], tuple[Tile, ...]] = {
    ("mma", "prefill", 64): (Tile(128, 112, 4, 1, False, 2), Tile(128, 64, 4, 2, True, 2)),
    ("mma", "prefill", 128): (Tile(128, 64, 4, 2, False, 2), Tile(128, 64, 4, 1, False, 2)),
    ("mma", "prefill", 256): (
        Tile(128, 128, 8, 1, False),
        Tile(128, 96, 8, 1, False),
        Tile(128, 64, 8, 1, False),
        Tile(64, 32, 4, 1, False),
    ),
    ("mma", "decode", 64): (Tile(64, 128, 4, 2, True, 2, 16, 3), Tile(64, 128, 4, 1, True, 2)),
    ("mma", "decode", 128): (Tile(64, 128, 4, 1, True, 2, 16, 1), Tile(64, 64, 4, 1, True, 2)),
    ("mma", "decode", 256): (Tile(64, 64, 4, 1, False, 2, 16, 2), Tile(64, 32, 4, 1, True, 2)),
    ("mfma", "prefill", 64): (Tile(128, 64, 4, blocks=2, matrix=32),),
    ("mfma", "prefill", 128): (Tile(128, 32, 4, blocks=2, matrix=32),),
    ("mfma", "prefill", 256): (Tile(128, 32, 8),),
    ("mfma", "decode", 64): (Tile(64, 64, 4, blocks=2),),
    ("mfma", "decode", 128): (Tile(64, 32, 4, blocks=2),),
    ("mfma", "decode", 256): (Tile(64, 32, 4),),
    ("wmma", "prefill", 64): (Tile(128, 32, 8),),
    ("wmma", "prefill", 128): (Tile(128, 32, 8),),
    ("wmma", "prefill", 256): (Tile(64, 16, 4, 1, False),),
    ("wmma", "decode", 64): (Tile(64, 32, 4),),
    ("wmma", "decode", 128): (Tile(64, 32, 4),),
    ("wmma", "decode", 256): (Tile(64, 16, 4, 1, False),),
    # RDNA3's operands take twice the registers.
    ("rdna3", "prefill", 128): (Tile(128, 32, 8, 1, False),),
    ("rdna3", "decode", 128): (Tile(64, 32, 4, 1, False),),
}

SIZE_CLASSES = (64, 128, 256)
_KEYS_WITH_BIAS = 64
_STAGED_KEYS_WITH_BIAS = {64: 96, 128: 80, 256: 48}
"""Staging takes at least 48."""


def portable_entry(arch: Architecture, case: Case, size: int) -> tuple[Tile, ...]:
    cases: tuple[Case, ...] = (case,) if case == "decode" else (case, "prefill")
    keys = product((f"{arch.family}{arch.generation}", arch.matrix), cases, [size])
    return next(PORTABLE[key] for key in keys if key in PORTABLE)


def portable_tile(operands: Operands, arch: Architecture, shape: Shape) -> Tile:
    config, tiles = operands.config, portable_entry(arch, _case(operands, shape), _size_class(operands))
    sizes = (config.hdim_q, config.hdim_v, operands.column_major_v)
    room, kept = arch.shared_per_unit, arch.shared_per_unit - arch.shared_per_block
    fitting = (tile for tile in tiles if tile.blocks * (tile.shared_bytes(arch, *sizes) + kept) <= room)
    return _with_room_for_bias(next(fitting, tiles[-1]), operands)


def hopper_tile(operands: Operands, shape: Shape, staged: bool) -> HopperTile | None:
    case, size = _case(operands, shape), _size_class(operands)
    if case == "decode":
        tile = HOPPER.get((_decode_case(operands, staged), size))
        return tile and _with_room_for_bias(tile, operands)
    if staged and case == "bias":
        tile = HOPPER[case, size]
        return replace(tile, keys=_STAGED_KEYS_WITH_BIAS[size], stages=2, staging_buffers=3)
    return HOPPER["staged" if staged else case, size]


def _decode_case(operands: Operands, staged: bool) -> HopperCase:
    if operands.column_major_v:
        return "staged decode" if staged else "column decode"
    return "paged decode" if operands.paged else "decode"


def _case(operands: Operands, shape: Shape) -> Case:
    if shape == "decode":
        return "decode"
    if "bias" in operands.given:
        return "bias"
    return "prefill" if operands.config.mask == "no" else "causal"


def _size_class(operands: Operands) -> int:
    return next(size for size in SIZE_CLASSES if size >= max(operands.config.hdim_q, operands.config.hdim_v))


def _with_room_for_bias(tile: TileT, operands: Operands) -> TileT:
    """A tile of the bias takes as many registers as the scores do."""
    return replace(tile, keys=min(tile.keys, _KEYS_WITH_BIAS)) if "bias" in operands.given else tile
