"""The search for the tiles of keys that a sparse mask leaves to each tile of rows."""

from __future__ import annotations

from dispatcher.ops.common.attention.operands import Operands
from dispatcher.ops.common.attention.sparse import TileMap
from dispatcher.ops.fmha.tuning import HopperTile
from dispatcher.ops.fmha.variants.splitting import Tile, lengths_vary
from dispatcher.ops.fmha.variants.tensor_maps import piece_keys
from dispatcher.plugin import Architecture, PlanBuilder


def search(
    operands: Operands,
    arch: Architecture,
    tile: Tile,
    grouped: bool,
    builder: PlanBuilder,
    ordered: bool = True,
) -> TileMap:
    """Adds its launches, if there is such a mask."""
    if not (operands.config.mask_mod or "bias" in operands.given):
        return TileMap()
    across = -(-operands.problem.seqlen_k // tile.keys)
    tile_map = TileMap.reserve(operands, operands.tile_count(tile.rows, grouped), across, grouped, builder)
    if not tile_map.lines:
        return tile_map
    interface = operands.interface(arch, tile.rows, tile.keys, grouped, tile=("search", tile))
    tile_map.add_params(interface)
    # TMA would read on beyond a sequence, where there may be NaN.
    from_end = isinstance(tile, HopperTile) and lengths_vary(operands)
    interface.add("i32", end_multiple=from_end * (piece_keys(operands, tile) if operands.paged else 1))
    items, slots = operands.item_count(tile.rows, grouped), arch.units * tile.blocks
    items *= ordered and items > slots
    tile_map.search(operands, interface, "fmha/forward/search.cpp", "attention_search", items, slots, builder)
    return tile_map
