"""The variant `wgmma`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from dispatcher.ops.common.attention.operands import Operands
from dispatcher.ops.fmha.problem import FmhaCall
from dispatcher.ops.fmha.tuning import HopperTile, Shape, hopper_tile
from dispatcher.ops.fmha.variants.portable import PortableVariant
from dispatcher.ops.fmha.variants.splitting import Schedule, lengths_vary
from dispatcher.ops.fmha.variants.tensor_maps import add_maps, needs_copy, tma_refusal
from dispatcher.ops.fmha.variants.tiled import TiledVariant
from dispatcher.plugin import Architecture, Kernel, Launch, PlanBuilder, copy_kernel

_GROUP_ROWS = 64
_FEW_KEYS = 1024
"""Up to here, splitting the keys would not make up for idle multiprocessors."""
_COUNTER = np.dtype(np.int32)


class HopperVariant(TiledVariant[HopperTile]):
    name = "wgmma"
    groups_prefill = False

    def refusal(self, call: FmhaCall, arch: Architecture) -> str | None:
        if refusal := super().refusal(call, arch):
            return refusal
        operands = self.operands(call)
        if call.arguments.get("num_splits", 1) > 1 and "decode" not in self.tiles(operands, arch):
            return "it does not split the keys at this head size"
        return tma_refusal(operands)

    def rank(self, call: FmhaCall, arch: Architecture) -> float:
        """Above the portable kernel's 0, unless decoding lacks a tile, or a copy of V would not pay."""
        operands = self.operands(call)
        tiles = self.tiles(operands, arch)
        if self.is_mixed(operands, arch, tiles):
            return 1
        if "prefill" not in tiles or _needs_decode(operands, arch, tiles["prefill"]):
            return 1 if "decode" in tiles and not operands.copied_v else -1
        return -1 if operands.copied_v and "seqlens_k" in operands.given else 1

    def kernels(self, call: FmhaCall, arch: Architecture) -> Iterable[Kernel]:
        own = list(super().kernels(call, arch))
        copies = [copy_kernel(call.config.dtype.itemsize)] if Operands(call).column_major_v else []
        return own and [*own, copy_kernel(_COUNTER.itemsize, fill=True), *copies]

    def lasting_refusal(self, call: FmhaCall, arch: Architecture) -> str | None:
        if "wgmma" not in arch.features or "tma" not in arch.features:
            return f"it needs a Hopper GPU (sm_90), and this is {arch.name}"
        if call.config.kv_data_type and Operands.of(call).column_major_v:
            return "it takes no column-major V in fp8"
        return "it takes fp16 and bf16, not fp32" if call.config.data_type == "fp32" else None

    def table_tile(self, operands: Operands, arch: Architecture, shape: Shape) -> HopperTile | None:
        return hopper_tile(operands, arch, shape)

    def operands(self, call: FmhaCall, builder: PlanBuilder | None = None) -> Operands:
        """Only the tiles of row-major V end with their sequence."""
        operands = Operands.of(call)
        if needs_copy(operands) and not call.config.fp8_cache:
            return operands.with_copy_of_v(builder or PlanBuilder(), "seqlens_k" not in operands.given)
        return operands

    def suits_decode(self, operands: Operands, arch: Architecture, prefill: HopperTile) -> bool:
        """Also where each of the smaller tiles gets a multiprocessor of its own."""
        one_round = operands.item_count(_GROUP_ROWS, grouped=True) <= arch.units
        return one_round or _needs_decode(operands, arch, prefill)

    def decode_queries(self, operands: Operands) -> int:
        return _GROUP_ROWS

    def decoder(self, tiles: dict[Shape, HopperTile]) -> TiledVariant[Any]:
        return self if "decode" in tiles else PortableVariant("mma")

    def attention(
        self,
        operands: Operands,
        arch: Architecture,
        shape: Shape,
        tile: HopperTile,
        schedule: Schedule,
        builder: PlanBuilder,
    ) -> Launch:
        config, decode, fp8_cache = operands.config, shape == "decode", operands.k.dtype != operands.q.dtype
        interface = operands.interface(arch, tile.rows, tile.keys, grouped=decode, tile=tile)
        items = schedule.add_to(interface, operands, arch, shape, tile)
        if interface.is_new:
            interface.constants |= {
                "kStages": tile.stages,
                "kQueryStages": tile.query_stages,
                "kQueriesInRegisters": tile.queries_in_registers,
                "kCanSplit": decode,
                "kPrefetchTiles": tile.prefetch,
                "kReadsEarly": tile.prefetch > 0,
            }
        add_maps(interface, operands, tile, with_q=not decode)
        has_shares = decode and schedule.teams > 0
        blocks = items if has_shares else min(items, arch.units)
        counter = None if decode else schedule.item_counter
        take_as_long = (config.mask == "no" or decode) and not lengths_vary(operands)
        if not counter and items > blocks and not take_as_long:
            counter = builder.scratch((1,), _COUNTER, zeroed=True)
        next_items = counter and builder.scratch((items + blocks,), _COUNTER)
        interface.add("kd::i32*", item_counter=counter, next_items=next_items)
        # Decoding takes half the registers, so that the merge can start beside it. Shared memory must then
        # keep a second block of its own away, or that one would leave another multiprocessor idle.
        used = tile.shared_bytes(config.hdim_q, config.hdim_v, operands.column_major_v, fp8_cache)
        shared = max(used, arch.shared_per_unit // 2)
        threads = tile.threads(fp8_cache)
        halved = decode and threads == 256 and max(config.hdim_q, config.hdim_v) <= 128
        return interface.launch(
            "fmha/forward/hopper.cpp", "attention_hopper", blocks, threads, shared, 1 + halved
        )


def _needs_decode(operands: Operands, arch: Architecture, prefill: HopperTile) -> bool:
    few_rows = operands.typical_queries * min(operands.group, 2) <= _GROUP_ROWS
    few_items = 2 * operands.item_count(prefill.rows, grouped=False) <= arch.units
    return few_rows or (few_items and operands.typical_keys > _FEW_KEYS)
