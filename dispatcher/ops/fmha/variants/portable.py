"""The portable kernel, as the variants `mma`, `mfma` and `wmma`."""

from __future__ import annotations

from dispatcher.ops.common.attention.operands import Operands
from dispatcher.ops.fmha.problem import FmhaCall
from dispatcher.ops.fmha.tuning import PortableTile, Shape, portable_tile
from dispatcher.ops.fmha.variants.splitting import Schedule
from dispatcher.ops.fmha.variants.tiled import TiledVariant
from dispatcher.plugin import Architecture, Launch, PlanBuilder

_FEW_ROWS = 64


class PortableVariant(TiledVariant[PortableTile]):
    """Named after the matrix unit that it needs."""

    groups_prefill = True

    def __init__(self, name: str, forced: tuple[Shape, PortableTile] | None = None) -> None:
        super().__init__(forced)
        self.name = name

    def lasting_refusal(self, call: FmhaCall, arch: Architecture) -> str | None:
        return (
            None
            if arch.matrix == self.name
            else f"{arch.name} has {arch.matrix} instructions, not {self.name}"
        )

    def table_tile(self, operands: Operands, arch: Architecture, shape: Shape) -> PortableTile:
        return portable_tile(operands, arch, shape)

    def suits_decode(self, operands: Operands, arch: Architecture, prefill: PortableTile) -> bool:
        few_items = 2 * operands.item_count(prefill.rows, grouped=True) <= arch.units
        return few_items or operands.typical_queries * operands.group <= _FEW_ROWS

    def decode_queries(self, operands: Operands) -> int:
        return max(_FEW_ROWS // operands.group, 1)

    def attention(
        self,
        operands: Operands,
        arch: Architecture,
        shape: Shape,
        tile: PortableTile,
        schedule: Schedule,
        builder: PlanBuilder,
    ) -> Launch:
        interface = operands.interface(arch, tile.rows, tile.keys, grouped=True, tile=(shape, tile))
        blocks = schedule.add_to(interface, operands, arch, shape, tile)
        if interface.is_new:
            prefetch = tile.prefetch if "tma" in arch.features else 0
            interface.constants |= {
                "kMatrixSize": tile.matrix,
                "kColumnParts": tile.column_parts,
                "kStages": tile.stages,
                "kQueriesInRegisters": tile.queries_in_registers,
                "kCanSplit": shape == "decode",
                "kPrefetchTiles": prefetch,
                "kReadsEarly": prefetch > 0,
            }
            interface.add("i32", resident_blocks=arch.units * tile.blocks)
        shared = tile.shared_bytes(arch, operands, shape)
        return interface.launch(
            "fmha/forward/portable.cpp", "attention", blocks, tile.waves * arch.wave_size, shared, tile.blocks
        )
