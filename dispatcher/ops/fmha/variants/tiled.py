"""What the variants share: a kernel for prefill, one for decoding, and the launches that follow them."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable
from typing import Generic, get_args

from dispatcher.ops.common.attention.operands import Operands
from dispatcher.ops.common.attention.problem import FmhaProblem
from dispatcher.ops.fmha.config import FmhaKernelConfig
from dispatcher.ops.fmha.problem import FmhaCall
from dispatcher.ops.fmha.tuning import Shape, TileT
from dispatcher.ops.fmha.variants.guard import guard_launches
from dispatcher.ops.fmha.variants.splitting import Split, choose_splits
from dispatcher.plugin import Architecture, Kernel, Launch, Plan, PlanBuilder, Variant


class TiledVariant(Variant[FmhaKernelConfig, FmhaProblem], Generic[TileT]):
    """`forced` is a shape and its tile, for tuning."""

    op = "fmha"
    takes_scalars = True

    def __init__(self, forced: tuple[Shape, TileT] | None = None) -> None:
        self._forced: tuple[Shape, TileT] | None = forced

    @abstractmethod
    def lasting_refusal(self, operands: Operands, arch: Architecture) -> str | None:
        """A reason that no size changes."""

    @abstractmethod
    def table_tile(self, operands: Operands, arch: Architecture, shape: Shape) -> TileT | None: ...

    @abstractmethod
    def suits_decode(self, operands: Operands, arch: Architecture, prefill: TileT) -> bool:
        """Whether the prefill tile would be mostly empty, or leave most units idle."""

    @abstractmethod
    def attention(
        self,
        operands: Operands,
        arch: Architecture,
        shape: Shape,
        tile: TileT,
        split: Split,
        builder: PlanBuilder,
    ) -> Launch:
        """`builder` is for scratch memory."""

    def tiles(self, operands: Operands, arch: Architecture) -> dict[Shape, TileT]:
        if self._forced:
            return dict([self._forced])
        found = {shape: self.table_tile(operands, arch, shape) for shape in get_args(Shape)}
        return {shape: tile for shape, tile in found.items() if tile}

    def operands(self, call: FmhaCall, builder: PlanBuilder) -> Operands:
        """As the kernel reads them, after any copy."""
        return Operands(call)

    def refusal(self, call: FmhaCall, arch: Architecture) -> str | None:
        operands = Operands(call)
        return self.lasting_refusal(operands, arch) or operands.size_refusal()

    def plan(self, call: FmhaCall, arch: Architecture) -> Plan:
        builder = PlanBuilder()
        operands = self.operands(call, builder)
        tiles, splits = self.tiles(operands, arch), int(call.arguments.get("num_splits", 0))
        wants_decode = (
            splits > 1 or "prefill" not in tiles or self.suits_decode(operands, arch, tiles["prefill"])
        )
        shape: Shape = "decode" if wants_decode and "decode" in tiles else "prefill"
        tile = tiles[shape]
        splits = (splits or choose_splits(operands, arch, tile)) if shape == "decode" else 1
        split = Split.reserve(operands, splits, builder)
        builder.add(self.attention(operands, arch, shape, tile, split, builder))
        if splits > 1:
            builder.add(split.merge(operands))
        builder.add(*guard_launches(operands, arch))
        order = "column" if operands.column_major_v else "row"
        copied = ", copied" if operands.copied_v else ""
        return builder.build(
            shape=shape, tile=f"{tile.rows} x {tile.keys}", splits=splits, v=f"{order}-major{copied}"
        )

    def kernels(self, call: FmhaCall, arch: Architecture) -> Iterable[Kernel]:
        operands = self.operands(call, PlanBuilder())
        if self.lasting_refusal(operands, arch):
            return []
        tiles = self.tiles(operands, arch)
        launches = [self.attention(operands, arch, *entry, Split(), PlanBuilder()) for entry in tiles.items()]
        launches += [Split().merge(operands)] if "decode" in tiles else []
        return [launch.kernel for launch in launches + guard_launches(operands, arch)]
