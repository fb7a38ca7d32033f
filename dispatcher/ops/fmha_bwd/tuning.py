"""The tile of each backward kernel, by architecture and head size."""

from __future__ import annotations

from dataclasses import dataclass

from dispatcher.ops.common.attention.config import AttentionConfig
from dispatcher.ops.common.attention.operands import padded
from dispatcher.ops.fmha_bwd.problem import BackwardCall
from dispatcher.plugin import Architecture
from dispatcher.tuning.table import Table

SIZE_CLASSES = (64, 128, 256)


@dataclass(frozen=True)
class PortableTile:
    """Of the portable kernel."""

    rows: int
    keys: int
    waves: int
    stages: int = 1
    blocks: int = 1
    """That must fit on a unit at once."""
    stagger: int = 0
    """See `kStagger` in portable.cpp."""

    def shared_bytes(self, config: AttentionConfig, arch: Architecture) -> int:
        """The size of `Shared` in portable.cpp."""
        more, size = padding(arch), config.dtype.itemsize
        row = size * (padded(config.hdim_q) + padded(config.hdim_v) + 2 * more)
        return self.keys * row + self.rows * (self.stages * (row + 12) + 2 * size * (self.keys + more))

    def fits(self, config: AttentionConfig, arch: Architecture) -> bool:
        kept = arch.shared_per_unit - arch.shared_per_block
        return self.blocks * (self.shared_bytes(config, arch) + kept) <= arch.shared_per_unit


@dataclass(frozen=True)
class HopperTile:
    """Of the wgmma kernel: hopper_buffers.h has the meanings."""

    rows: int
    keys: int
    stages: int = 2
    staged_dq: bool = True

    def shared_bytes(self, config: AttentionConfig) -> int:
        """The size of `Shared` in hopper_buffers.h."""
        operands = 4 * size_class(config) * (self.keys + self.stages * self.rows)
        scores = 2 * 2 * 128 * self.rows
        floats = 4 * self.rows * (3 * self.stages + self.staged_dq * padded(config.hdim_q))
        rest = floats + (256 if self.staged_dq else 512)
        return operands + scores + rest + -rest % 1024


# The case "modified" has dropout or a step that changes the scores, which take registers. Alternatives are
# for `dispatcher tune`.
HOPPER = Table("fmha_bwd.hopper", HopperTile, """
    hdim  case           | rows  keys  stages  staged_dq
    64    plain          | 128   128   3       no
    64    plain          | 128   128   2       yes
    64    plain          | 64    128   4       yes
    64    deterministic  | 128   128   2       yes
    64    modified       | 64    128   4       yes
    128   *              | 64    128   3       yes
    128   *              | 64    128   3       no
    256   *              | 64    64    2       no
""")  # fmt: skip


# `mods` counts the steps that change the scores or P, which take registers; a `score_mod` counts twice.
# Of alternatives, the first that fits in shared memory counts. AMD's are chosen by registers and that alone.
PORTABLE = Table("fmha_bwd.portable", PortableTile, """
    arch        hdim  mods  | rows  keys  waves  stages  blocks  stagger
    async_copy  64    0,1   | 32    128   4      2       2       0
    async_copy  64    0,1   | 64    128   8      1       1       0
    async_copy  64    *     | 64    128   8      2       1       0
    async_copy  64    *     | 64    128   8      1       1       0
    async_copy  128   0     | 64    128   8      2       1       2
    async_copy  128   0     | 64    128   8      1       1       0
    async_copy  128   0     | 64    64    8      1       1       0
    async_copy  128   1     | 64    128   8      2       1       0
    async_copy  128   1     | 64    64    8      1       1       0
    async_copy  128   *     | 64    64    8      2       1       0
    async_copy  128   *     | 64    64    8      1       1       0
    async_copy  256   *     | 64    64    8      2       1       1
    async_copy  256   *     | 64    64    8      1       1       0
    async_copy  256   *     | 32    32    8      1       1       0
    cdna4       64    0,1   | 128   128   8      1       1       0
    cdna4       128   *     | 64    128   8      1       1       0
    cdna4       256   *     | 64    64    8      1       1       0
    mfma        64    *     | 64    64    4      1       1       0
    mfma        128   *     | 32    64    4      1       1       0
    mfma        256   *     | 16    32    4      1       1       0
    *           64    0,1   | 64    64    8      1       1       0
    *           64    *     | 32    64    8      1       1       0
    *           128   *     | 32    64    8      1       1       0
    *           256   *     | 16    32    8      1       1       0
""")  # fmt: skip

FLOAT32 = Table("fmha_bwd.float32", PortableTile, """
    arch        hdim  mods     | rows  keys  waves  stages
    async_copy  64    *        | 64    64    8      1
    async_copy  64    *        | 32    64    8      1
    async_copy  128   *        | 64    32    8      1
    async_copy  128   *        | 32    32    8      1
    async_copy  256   *        | 32    32    8      1
    async_copy  256   *        | 16    16    8      1
    mfma        64    *        | 32    32    4      1
    mfma        128   *        | 16    32    4      1
    mfma        256   *        | 16    16    4      1
    *           64    *        | 32    32    8      1
    *           128   0,1,2,3  | 16    32    8      1
    *           128   *        | 16    16    8      1
    *           256   *        | 16    16    8      1
""")  # fmt: skip


def padding(arch: Architecture) -> int:
    """The elements that follow each row of a `SharedTile`."""
    return 4 if arch.matrix == "mfma" and arch.generation < 4 else 8


def size_class(config: AttentionConfig) -> int:
    return next(size for size in SIZE_CLASSES if size >= max(config.hdim_q, config.hdim_v))


def portable_tile(call: BackwardCall, arch: Architecture) -> PortableTile | None:
    config = call.config
    table = FLOAT32 if config.dtype.itemsize == 4 else PORTABLE
    tiles = table.choices(arch, hdim=size_class(config), mods=count_mods(call))
    return next((tile for tile in tiles if tile.fits(config, arch)), None)


def hopper_tile(call: BackwardCall, arch: Architecture) -> HopperTile:
    config = call.config
    case = "modified" if count_mods(call) else "deterministic" if config.deterministic else "plain"
    return HOPPER.choice(arch, hdim=size_class(config), case=case)


def count_mods(call: BackwardCall) -> int:
    config, operands = call.config, {"bias", "alibi_slopes"} & call.arguments.keys()
    fields = (config.softcap, config.mask_mod, config.dropout)
    return len(operands) + 2 * bool(config.score_mod) + sum(map(bool, fields))
