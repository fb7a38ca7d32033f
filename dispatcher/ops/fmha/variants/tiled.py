"""What the variants share: a kernel for prefill, one for decoding, and the launches that follow them."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, ClassVar, Generic, get_args

from dispatcher.ops.common.attention.operands import Operands
from dispatcher.ops.common.attention.problem import FmhaProblem
from dispatcher.ops.common.attention.sparse import TileMap
from dispatcher.ops.fmha.config import FmhaKernelConfig
from dispatcher.ops.fmha.problem import FmhaCall
from dispatcher.ops.fmha.tuning import Shape, TileT
from dispatcher.ops.fmha.variants.guard import guard_launches
from dispatcher.ops.fmha.variants.search import search
from dispatcher.ops.fmha.variants.splitting import Schedule, lengths_vary, longest_queries
from dispatcher.plugin import Architecture, Kernel, Launch, Plan, PlanBuilder, Variant


class TiledVariant(Variant[FmhaKernelConfig, FmhaProblem], Generic[TileT]):
    """`forced` is a shape and its tile, for tuning."""

    op = "fmha"
    takes_scalars = True
    groups_prefill: ClassVar[bool]
    """The query heads of one KV head share a tile in prefill too."""

    def __init__(self, forced: tuple[Shape, TileT] | None = None) -> None:
        self._forced: tuple[Shape, TileT] | None = forced

    @abstractmethod
    def lasting_refusal(self, call: FmhaCall, arch: Architecture) -> str | None:
        """A reason that no size changes."""

    @abstractmethod
    def table_tile(self, operands: Operands, arch: Architecture, shape: Shape) -> TileT | None: ...

    @abstractmethod
    def suits_decode(self, operands: Operands, arch: Architecture, prefill: TileT) -> bool:
        """Whether the prefill tile would be mostly empty, or leave most units idle."""

    @abstractmethod
    def decode_queries(self, operands: Operands) -> int:
        """The most of a sequence that takes the tile for decoding, in a call that has both."""

    @abstractmethod
    def attention(
        self,
        operands: Operands,
        arch: Architecture,
        shape: Shape,
        tile: TileT,
        schedule: Schedule,
        builder: PlanBuilder,
    ) -> Launch:
        """`builder` is for scratch memory."""

    def tiles(self, operands: Operands, arch: Architecture) -> dict[Shape, TileT]:
        return operands.call.for_any_sizes(self._tiles, arch, operands.column_major_v)

    def _tiles(self, call: FmhaCall, arch: Architecture, column_major_v: bool) -> dict[Shape, TileT]:
        if self._forced:
            return dict([self._forced])
        operands = Operands(call)
        operands.column_major_v = column_major_v
        found = {shape: self.table_tile(operands, arch, shape) for shape in get_args(Shape)}
        return {shape: tile for shape, tile in found.items() if tile}

    def operands(self, call: FmhaCall, builder: PlanBuilder | None = None) -> Operands:
        """As the kernel reads them, after any copy."""
        return Operands.of(call)

    def refusal(self, call: FmhaCall, arch: Architecture) -> str | None:
        return self.lasting_refusal(call, arch) or Operands.of(call).size_refusal()

    def decoder(self, tiles: dict[Shape, TileT]) -> TiledVariant[Any]:
        """Whose kernel decodes in a call that also has prompts."""
        return self

    def is_mixed(self, operands: Operands, arch: Architecture, tiles: dict[Shape, TileT]) -> bool:
        """Whether packed sequences may need both tiles, and are too many for the small one alone."""
        problem = operands.problem
        if self._forced or not operands.packed or problem.batch < 2 or "num_splits" in operands.given:
            return False
        if longest_queries(operands) <= self.decode_queries(operands) or not operands.out.size:
            return False
        if self.suits_decode(operands, arch, tiles["prefill"]):
            return operands.item_count(tiles["prefill"].rows, grouped=True) * 2 > arch.units
        return operands.config.mask != "causal" and (operands.paged or problem.seqlen_k > problem.seqlen_q)

    def plan(self, call: FmhaCall, arch: Architecture) -> Plan:
        builder = PlanBuilder()
        operands = self.operands(call, builder)
        tiles = self.tiles(operands, arch)
        if self.is_mixed(operands, arch, tiles):
            return self._plan_both(operands, arch, tiles, builder)
        wants_decode = (
            call.arguments.get("num_splits", 1) > 1
            or "prefill" not in tiles
            or self.suits_decode(operands, arch, tiles["prefill"])
        )
        shape: Shape = "decode" if wants_decode and "decode" in tiles else "prefill"
        tile = tiles[shape]
        if shape == "decode":
            schedule = Schedule.for_decoding(operands, arch, tile, builder)
        else:
            schedule = Schedule(tile, tile_map=search(operands, arch, tile, self.groups_prefill, builder))
        builder.add(self.attention(operands, arch, shape, tile, schedule, builder))
        return _finish(operands, arch, schedule, builder, {shape: tile})

    def _plan_both(
        self, operands: Operands, arch: Architecture, tiles: dict[Shape, TileT], builder: PlanBuilder
    ) -> Plan:
        decoder, prefill = self.decoder(tiles), tiles["prefill"]
        decode = tiles.get("decode") or decoder.tiles(operands, arch)["decode"]
        schedule = Schedule.for_decoding(operands, arch, decode, builder, self.decode_queries(operands))
        schedule.tile_map = search(operands, arch, prefill, self.groups_prefill, builder, ordered=False)
        schedule = schedule.surveyed(operands, arch, prefill, self.groups_prefill, builder)
        builder.add(decoder.attention(operands, arch, "decode", decode, schedule, builder))
        builder.add(self.attention(operands, arch, "prefill", prefill, schedule, builder))
        return _finish(operands, arch, schedule, builder, {"prefill": prefill, "decode": decode})

    def kernels(self, call: FmhaCall, arch: Architecture) -> Iterable[Kernel]:
        builder = PlanBuilder()
        operands = self.operands(call)
        if self.lasting_refusal(call, arch):
            return []
        tiles = self.tiles(operands, arch)
        sparse, tile_map = PlanBuilder(), TileMap()
        if prefill := tiles.get("prefill"):  # With no slots, it lists the launch that orders the items too.
            tile_map = search(operands, replace(arch, units=0), prefill, self.groups_prefill, sparse)
        launches = [
            self.attention(operands, arch, shape, tile, Schedule(tile, tile_map=tile_map), builder)
            for shape, tile in tiles.items()
        ]
        launches += sparse.build().launches
        if tile := tiles.get("decode"):
            launches.append(Schedule(tile).merge(operands, arch))
        if tile and lengths_vary(operands):
            shares = Schedule(tile, teams=2)
            launches += [
                self.attention(operands, arch, "decode", tile, shares, builder),
                shares.merge(operands, arch),
            ]
        if operands.packed and not self._forced:
            launches += self._plan_both(operands, arch, tiles, builder).launches
        launches += guard_launches(operands, arch)
        return {launch.kernel.key: launch.kernel for launch in launches}.values()


def _finish(
    operands: Operands, arch: Architecture, schedule: Schedule, builder: PlanBuilder, tiles: dict[Shape, Any]
) -> Plan:
    builder.add(*schedule.last_launches(operands, arch))
    order = "column" if operands.column_major_v else "row"
    return builder.build(
        shape=" and ".join(tiles),
        tile=" and ".join([f"{tile.rows} x {tile.keys}" for tile in tiles.values()]),
        splits="by length" if schedule.teams else schedule.splits,
        v=f"{order}-major{', copied' * operands.copied_v}",
    )
