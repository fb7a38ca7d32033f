"""The portable kernel, as the variants `mma`, `mfma` and `wmma`."""

from __future__ import annotations

from collections.abc import Iterable

from dispatcher.ops.fmha.config import FmhaKernelConfig
from dispatcher.ops.fmha.problem import FmhaCall, FmhaProblem
from dispatcher.ops.fmha.variants.operands import Interface, Operands, padded
from dispatcher.ops.fmha.variants.splitting import choose_splits, merge_launch
from dispatcher.ops.fmha.variants.tiles import Shape, Tile, portable_tile
from dispatcher.plugin import DATA_TYPES, Architecture, Kernel, Plan, PlanBuilder, TensorSpec, Variant


class PortableVariant(Variant[FmhaKernelConfig, FmhaProblem]):
    """Named after the matrix unit that it needs. `forced` is a shape and its tile, for tuning."""

    op = "fmha"

    def __init__(self, name: str, forced: tuple[Shape, Tile] | None = None) -> None:
        self.name = name
        self._forced = forced

    def refusal(self, call: FmhaCall, arch: Architecture) -> str | None:
        if arch.matrix != self.name:
            return f"{arch.name} has {arch.matrix} instructions, not {self.name}"
        return Operands(call).size_refusal()

    def plan(self, call: FmhaCall, arch: Architecture) -> Plan:
        operands, builder = Operands(call), PlanBuilder()
        shape = self._shape(operands, arch)
        tile = self._tile(operands, arch, shape)
        items = operands.item_count(tile.rows, grouped=True)
        splits = int(call.arguments.get("num_splits", 0)) or (
            choose_splits(operands, arch, tile) if shape == "decode" else 1
        )
        parts = lses = None
        if splits > 1:
            lses = builder.scratch((*operands.out.shape[:3], splits), DATA_TYPES["fp32"])
            parts = builder.scratch((*lses.shape, padded(call.config.hdim_v)), DATA_TYPES["fp32"])
        kernel, interface = self._attention(operands, arch, shape, splits, parts, lses)
        builder.launch(kernel, items * splits, interface.arguments, early_start=True)
        if splits > 1:
            kernel, blocks, interface = merge_launch(operands, splits, parts, lses)
            builder.launch(kernel, blocks, interface.arguments, early_start=True)
        order = "column" if operands.column_major_v else "row"
        return builder.build(
            shape=shape, tile=f"{tile.rows} x {tile.keys}", splits=splits, v=f"{order}-major"
        )

    def kernels(self, call: FmhaCall, arch: Architecture) -> Iterable[Kernel]:
        if arch.matrix != self.name:
            return ()
        operands = Operands(call)
        shapes: tuple[Shape, ...] = (self._forced[0],) if self._forced else ("prefill", "decode")
        return [*(self._attention(operands, arch, shape)[0] for shape in shapes), merge_launch(operands)[0]]

    def _shape(self, operands: Operands, arch: Architecture) -> Shape:
        if operands.given.get("num_splits", 1) > 1:
            return "decode"
        if self._forced:
            return self._forced[0]
        few_rows = operands.typical_queries * operands.group <= self._tile(operands, arch, "decode").rows
        items = operands.item_count(self._tile(operands, arch, "prefill").rows, grouped=True)
        return "decode" if few_rows or 2 * items <= arch.units else "prefill"

    def _tile(self, operands: Operands, arch: Architecture, shape: Shape) -> Tile:
        return self._forced[1] if self._forced else portable_tile(operands, arch, shape)

    def _attention(
        self,
        operands: Operands,
        arch: Architecture,
        shape: Shape,
        splits: int = 1,
        parts: TensorSpec | None = None,
        lses: TensorSpec | None = None,
    ) -> tuple[Kernel, Interface]:
        tile, config = self._tile(operands, arch, shape), operands.config
        interface = operands.interface(tile.rows, tile.keys, tile.matrix, grouped=True)
        interface.constants |= {
            "kStages": tile.stages,
            "kQueriesInRegisters": tile.queries_in_registers,
            "kCanSplit": shape == "decode",
            "kPaged": operands.paged,
            "kPrefetchTiles": tile.prefetch if "tma" in arch.features else 0,
        }
        for name, tensor in (("q", operands.q), ("k", operands.k), ("v", operands.v)):
            interface.add_tensor("const Element*", name, tensor, 4)
        interface.add("i32", q_aligned=operands.q.has_aligned_rows(), k_aligned=operands.k.has_aligned_rows())
        interface.add(
            "i32", v_aligned=operands.v_as_read.has_aligned_rows(), last_page=operands.k.shape[0] - 1
        )
        interface.add_tensor("const kd::i32*", "block_table", operands.given.get("block_table"), 2)
        interface.add("Divisor", page_size=operands.k.shape[2] if operands.paged else 1, splits=splits)
        interface.add("i32", resident_blocks=arch.units * tile.blocks)
        interface.add("float*", parts=parts, part_lse=lses)
        strides = (
            (0, 0, 0) if lses is None else (0 if operands.packed else lses.strides[0], *lses.strides[1:3])
        )
        interface.add("i64[3]", part_strides=strides)
        shared = tile.shared_bytes(arch, config.hdim_q, config.hdim_v, operands.column_major_v)
        threads = tile.waves * arch.wave_size
        return interface.kernel(
            "fmha/portable.cpp", "attention", threads, shared, min_blocks=tile.blocks
        ), interface
