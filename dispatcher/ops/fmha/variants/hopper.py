"""The variant `wgmma`."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dispatcher.ops.fmha.problem import FmhaCall
from dispatcher.ops.fmha.variants.operands import Operands, padded
from dispatcher.ops.fmha.variants.splitting import Split
from dispatcher.ops.fmha.variants.tiled import TiledVariant
from dispatcher.ops.fmha.variants.tiles import HopperTile, Shape, hopper_tile
from dispatcher.plugin import Architecture, Launch, PlanBuilder, TensorMap, TensorSpec

_PANEL, _GROUP_ROWS, _GROUP_THREADS = 64, 64, 128
_MAX_STRIDE_BYTES = 2**40
_FEW_KEYS = 1024
"""Up to here, splitting the keys would not make up for idle multiprocessors."""


class HopperVariant(TiledVariant[HopperTile]):
    name = "wgmma"

    def refusal(self, call: FmhaCall, arch: Architecture) -> str | None:
        if refusal := super().refusal(call, arch):
            return refusal
        operands = Operands(call)
        if call.arguments.get("num_splits", 1) > 1 and "decode" not in self.tiles(operands, arch):
            return "it does not split the keys at this head size"
        if not operands.k.size:
            return "TMA cannot describe an empty k"
        for name, tensor in (("q", operands.q), ("k", operands.k), ("v", operands.v_as_read)):
            if not _suits_tma(tensor):
                return (
                    f"TMA cannot read {name}, with strides {call.arguments[name].strides}: it needs "
                    "contiguous rows that start on multiples of 16 bytes, and no negative stride"
                )
        return None

    def rank(self, call: FmhaCall, arch: Architecture) -> float:
        """Above the portable kernel's 0, unless the call wants a tile for decoding and there is none."""
        operands = Operands(call)
        tiles = self.tiles(operands, arch)
        return -1 if "decode" not in tiles and _needs_decode(operands, arch, tiles["prefill"]) else 1

    def lasting_refusal(self, operands: Operands, arch: Architecture) -> str | None:
        if not {"wgmma", "tma"} <= arch.features:
            found = "the emulator" if arch.name == "sm_90" else arch.name
            return f"it needs a Hopper GPU (sm_90), and this is {found}"
        if operands.paged:
            return "its TMA loads whole tiles, not the pages of block_table"
        if operands.column_major_v and "seqlens_k" in operands.given:
            return "TMA cannot end a tile of column-major V at any key, as seqlens_k needs"
        return None

    def table_tile(self, operands: Operands, arch: Architecture, shape: Shape) -> HopperTile | None:
        return hopper_tile(operands, shape)

    def suits_decode(self, operands: Operands, arch: Architecture, prefill: HopperTile) -> bool:
        """Also where each of the smaller tiles gets a multiprocessor of its own."""
        one_round = operands.item_count(_GROUP_ROWS, grouped=True) <= arch.units
        return one_round or _needs_decode(operands, arch, prefill)

    def attention(
        self,
        operands: Operands,
        arch: Architecture,
        shape: Shape,
        tile: HopperTile,
        split: Split,
        builder: PlanBuilder,
    ) -> Launch:
        config, by_column, decode = operands.config, operands.column_major_v, shape == "decode"
        interface = operands.interface(arch, tile.rows, tile.keys, 16, grouped=decode)
        split.add_to(interface, operands)
        panel = tile.value_panel(by_column)
        interface.constants |= {
            "kStages": tile.stages,
            "kQueryStages": tile.query_stages,
            "kQueriesInRegisters": tile.queries_in_registers,
            "kTakeTurns": tile.take_turns,
            "kValuePanel": panel,
            "kCanSplit": decode,
            "kPrefetchTiles": tile.prefetch,
        }
        k, v = operands.k, operands.v_as_read
        if "cu_seqlens_k" in operands.given:
            k, v = map(_from_any_token, (k, v))
        interface.add(
            "TensorMap",
            q_map=None if decode else TensorMap(operands.q, (1, 1, tile.rows, _PANEL)),
            k_map=TensorMap(k, (1, 1, tile.keys, _PANEL)),
            v_map=TensorMap(v, (1, 1, padded(config.hdim_v) if by_column else tile.keys, panel), 2 * panel),
        )
        items = operands.item_count(tile.rows, grouped=decode) * split.count
        take_as_long = config.mask == "no" and not (
            decode or operands.packed or "seqlens_k" in operands.given
        )
        dealt = items > arch.units and not take_as_long
        interface.add("kd::u64*", tickets=builder.scratch((1,), np.dtype(np.uint64)) if dealt else None)
        interface.add("i32", items=items)
        threads = (tile.rows // _GROUP_ROWS + 1) * _GROUP_THREADS
        # Decoding takes half the registers, so that the merge can start beside it. Shared memory must then
        # keep a second block of its own away, or that one would leave another multiprocessor idle.
        shared = max(tile.shared_bytes(config.hdim_q, config.hdim_v, by_column), arch.shared_per_unit // 2)
        return interface.launch(
            "fmha/hopper.cpp", "attention_hopper", min(items, arch.units), threads, shared, 2 if decode else 1
        )


def _needs_decode(operands: Operands, arch: Architecture, prefill: HopperTile) -> bool:
    few_rows = operands.typical_queries * min(operands.group, 2) <= _GROUP_ROWS
    few_items = 2 * operands.item_count(prefill.rows, grouped=False) <= arch.units
    return few_rows or (few_items and operands.typical_keys > _FEW_KEYS)


def _suits_tma(tensor: TensorSpec) -> bool:
    steps = (
        stride * tensor.dtype.itemsize
        for n, stride in zip(tensor.shape, tensor.strides, strict=True)
        if n > 1
    )
    return tensor.has_aligned_rows() and all(0 <= step < _MAX_STRIDE_BYTES for step in steps)


def _from_any_token(packed: TensorSpec) -> TensorSpec:
    """Batch b starts at token b. Tokens before a sequence then have negative indices, and read as 0."""
    return replace(
        packed, shape=(packed.shape[2], *packed.shape[1:]), strides=(packed.strides[2], *packed.strides[1:])
    )
