"""The variant `wgmma`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from dispatcher.ops.fmha.config import FmhaKernelConfig
from dispatcher.ops.fmha.problem import FmhaCall, FmhaProblem
from dispatcher.ops.fmha.variants.operands import Interface, Operands, padded
from dispatcher.ops.fmha.variants.tiles import HopperTile, hopper_tile
from dispatcher.plugin import Architecture, Kernel, Plan, PlanBuilder, TensorMap, TensorSpec, Variant

_PANEL, _GROUP_ROWS, _GROUP_THREADS = 64, 64, 128
_MAX_STRIDE_BYTES = 2**40
_FEW_KEYS = 1024
"""Up to here, splitting the keys would not make up for idle multiprocessors."""


class HopperVariant(Variant[FmhaKernelConfig, FmhaProblem]):
    """`forced` is a tile, for tuning."""

    op = "fmha"
    name = "wgmma"

    def __init__(self, forced: HopperTile | None = None) -> None:
        self._forced = forced

    def refusal(self, call: FmhaCall, arch: Architecture) -> str | None:
        operands = Operands(call)
        if refusal := _feature_refusal(operands, arch) or operands.size_refusal():
            return refusal
        if call.arguments.get("num_splits", 1) > 1:
            return "it does not split the keys"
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
        """Above the portable kernel's 0, unless its tiles would be mostly empty or most units idle."""
        operands = Operands(call)
        tile = self._tile(operands)
        few_rows = 2 * operands.typical_queries <= _GROUP_ROWS
        few_items = 2 * operands.item_count(tile.rows, grouped=False) <= arch.units
        return -1 if few_rows or (few_items and operands.typical_keys > _FEW_KEYS) else 1

    def plan(self, call: FmhaCall, arch: Architecture) -> Plan:
        operands, builder = Operands(call), PlanBuilder()
        tile = self._tile(operands)
        items = operands.item_count(tile.rows, grouped=False)
        equal_items = call.config.mask == "no" and not operands.packed and "seqlens_k" not in call.arguments
        tickets = None if equal_items or items <= arch.units else builder.scratch((1,), np.dtype(np.uint64))
        kernel, interface = self._attention(operands, tickets)
        builder.launch(kernel, min(items, arch.units), interface.arguments, early_start=True)
        order = "column" if operands.column_major_v else "row"
        return builder.build(tile=f"{tile.rows} x {tile.keys}", v=f"{order}-major")

    def kernels(self, call: FmhaCall, arch: Architecture) -> Iterable[Kernel]:
        operands = Operands(call)
        return () if _feature_refusal(operands, arch) else [self._attention(operands, None)[0]]

    def _tile(self, operands: Operands) -> HopperTile:
        return self._forced or hopper_tile(operands)

    def _attention(self, operands: Operands, tickets: TensorSpec | None) -> tuple[Kernel, Interface]:
        tile, config, by_column = self._tile(operands), operands.config, operands.column_major_v
        interface = operands.interface(tile.rows, tile.keys, 16, grouped=False)
        panel = tile.value_panel(by_column)
        interface.constants |= {
            "kStages": tile.stages,
            "kQueryStages": tile.query_stages,
            "kQueriesInRegisters": tile.queries_in_registers,
            "kTakeTurns": tile.take_turns,
            "kValuePanel": panel,
            "kPrefetchTiles": 0,
        }
        k, v = operands.k, operands.v_as_read
        if "cu_seqlens_k" in operands.given:
            k, v = map(_from_any_token, (k, v))
        interface.add(
            "TensorMap",
            q_map=TensorMap(operands.q, (1, 1, tile.rows, _PANEL)),
            k_map=TensorMap(k, (1, 1, tile.keys, _PANEL)),
            v_map=TensorMap(v, (1, 1, padded(config.hdim_v) if by_column else tile.keys, panel), 2 * panel),
        )
        interface.add("kd::u64*", tickets=tickets)
        interface.add("i32", items=operands.item_count(tile.rows, grouped=False))
        threads = (tile.rows // _GROUP_ROWS + 1) * _GROUP_THREADS
        shared = tile.shared_bytes(config.hdim_q, config.hdim_v, by_column)
        return interface.kernel("fmha/hopper.cpp", "attention_hopper", threads, shared), interface


def _feature_refusal(operands: Operands, arch: Architecture) -> str | None:
    """The reasons that no size changes."""
    if not {"wgmma", "tma"} <= arch.features:
        found = "the emulator" if arch.name == "sm_90" else arch.name
        return f"it needs a Hopper GPU (sm_90), and this is {found}"
    if operands.paged:
        return "its TMA loads whole tiles, not the pages of block_table"
    if operands.column_major_v and "seqlens_k" in operands.given:
        return "TMA cannot end a tile of column-major V at any key, as seqlens_k needs"
    return None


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
