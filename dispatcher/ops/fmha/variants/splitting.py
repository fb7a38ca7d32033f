"""Splitting the keys across blocks: into how many parts, and the launch that merges them."""

from __future__ import annotations

from dataclasses import dataclass

from dispatcher.ops.common.attention.operands import Operands, padded
from dispatcher.ops.common.interface import Interface
from dispatcher.ops.fmha.tuning import HopperTile, PortableTile
from dispatcher.plugin import DATA_TYPES, Architecture, Launch, PlanBuilder, TensorSpec

_MAX_SPLITS, _MAX_ROUNDS = 128, 8
# Times, as the bytes that one block would load meanwhile.
_BLOCK_START, _MERGE_LAUNCH = 5_000, 10_000
_LONE_BLOCK = 0.25
"""The time of a round with one block, against a full round: memory no longer limits it."""

_THREADS, _THREAD_BYTES, _THREAD_COLUMNS, _PARTS_AT_ONCE, _MAX_BLOCKS = 256, 32, 4, 4, 2**16


def choose_splits(operands: Operands, arch: Architecture, tile: PortableTile | HopperTile) -> int:
    """The number with which the blocks, round after round, should be done first."""
    problem, rows = operands.problem, operands.typical_queries * operands.group
    items = max(problem.batch * problem.nhead_k * -(-rows // tile.rows), 1)
    tiles, slots = -(-operands.typical_keys // tile.keys), arch.units * tile.blocks
    tile_bytes = operands.config.dtype.itemsize * tile.keys * (problem.hdim_q + problem.hdim_v)
    part_bytes = 2 * 4 * min(rows, tile.rows) * problem.hdim_v

    def time(splits: int) -> float:
        overhead, merge = (_BLOCK_START + part_bytes, _MERGE_LAUNCH) if splits > 1 else (_BLOCK_START, 0)
        mean, longest = (count * tile_bytes + overhead for count in (tiles / splits, -(-tiles // splits)))
        rounds = items * splits / slots
        return rounds * mean + _LONE_BLOCK * (-rounds % 1) * longest + _LONE_BLOCK * (longest - mean) + merge

    return min(range(1, max(min(tiles, _MAX_SPLITS, -(-_MAX_ROUNDS * slots // items)), 1) + 1), key=time)


@dataclass(frozen=True)
class Split:
    """The number of parts, and with several, their scratch memory."""

    count: int = 1
    parts: TensorSpec | None = None
    denominators: TensorSpec | None = None
    """For each part, its row maximum and its sum."""

    @classmethod
    def reserve(cls, operands: Operands, count: int, builder: PlanBuilder) -> Split:
        if count == 1:
            return cls()
        parts, denominators = (
            builder.scratch((*operands.out.shape[:3], count, width), DATA_TYPES["fp32"])
            for width in (padded(operands.config.hdim_v), 2)
        )
        return cls(count, parts, denominators)

    def add_to(self, interface: Interface, operands: Operands) -> None:
        batch, head, token = (
            (0, 0, 0) if self.denominators is None else (s // 2 for s in self.denominators.strides[:3])
        )
        interface.add("Divisor", splits=self.count)
        interface.add("float*", parts=self.parts, denominators=self.denominators)
        interface.add("i64[3]", part_strides=(0 if operands.packed else batch, head, token))

    def merge(self, operands: Operands) -> Launch:
        config, (batch, heads, tokens, _) = operands.config, operands.out.shape
        dim, rows = padded(config.hdim_v), batch * heads * tokens
        teams_in_block = _THREADS // (dim // _THREAD_COLUMNS)
        teams = min(-(-self.count // _PARTS_AT_ONCE), teams_in_block)
        interface = Interface(constants={"kPartsAtOnce": _PARTS_AT_ONCE})
        operands.add_outputs(interface)
        interface.add("const float*", parts=self.parts, denominators=self.denominators)
        interface.add("i32", rows=rows, splits=self.count)
        interface.add("Divisor", heads=heads, tokens=tokens, teams=teams)
        blocks = min(-(-rows // (teams_in_block // teams)), _MAX_BLOCKS)
        return interface.launch(
            "fmha/forward/merge.cpp", "attention_merge", blocks, _THREADS, _THREADS * _THREAD_BYTES
        )
