"""The variant `wgmma`."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dispatcher.ops.common.attention.operands import Operands
from dispatcher.ops.common.attention.tma import NEEDS, PANEL, suits_tma
from dispatcher.ops.fmha_bwd.config import FmhaBackwardConfig
from dispatcher.ops.fmha_bwd.problem import BackwardCall, BackwardProblem
from dispatcher.ops.fmha_bwd.tuning import HopperTile, count_mods, hopper_tile, size_class
from dispatcher.ops.fmha_bwd.variants.backward_pass import BackwardPass, size_refusal
from dispatcher.plugin import Architecture, Plan, TensorMap, TensorSpec, Variant

_THREADS = 384
_MAX_MODS = 2
_MAX_ROUNDS, _TILES_IN_ROUND = 4, 8


class HopperVariant(Variant[FmhaBackwardConfig, BackwardProblem]):
    """`forced` is a tile, for tuning."""

    op = "fmha_bwd"
    name = "wgmma"
    takes_scalars = True

    def __init__(self, forced: HopperTile | None = None) -> None:
        self._forced = forced

    def refusal(self, call: BackwardCall, arch: Architecture) -> str | None:
        if not {"wgmma", "tma"} <= arch.features:
            return f"it needs a Hopper GPU (sm_90), and this is {arch.name}"
        if call.config.dtype.itemsize != 2:
            return f"it takes fp16 and bf16, not {call.config.data_type}"
        if "seqlens_k" in call.arguments:
            return "TMA cannot leave out the keys beyond seqlens_k"
        if count_mods(call) > _MAX_MODS:
            return "it lacks the registers for so many changes to the scores"
        return size_refusal(call) or _tma_refusal(call, arch)

    def rank(self, call: BackwardCall, arch: Architecture) -> float:
        """Above the portable kernel's 0."""
        return 1

    def plan(self, call: BackwardCall, arch: Architecture) -> Plan:
        config = call.config
        tile = self._forced or hopper_tile(call, arch)
        backward = BackwardPass(call, arch, tile.rows)
        operands, interface = (
            backward.operands,
            backward.main_interface(tile.keys, rounds=_rounds(call, tile)),
        )
        interface.constants |= {
            "kWidth": size_class(config),
            "kStages": tile.stages,
            "kStagedDq": tile.staged_dq,
        }
        statistics = backward.statistics.broadcast_to((1, *backward.statistics.shape))
        interface.add(
            "TensorMap",
            q_map=_map(operands, operands.q, tile.rows),
            k_map=_map(operands, operands.k, tile.keys),
            v_map=_map(operands, operands.v, tile.keys),
            dout_map=_map(operands, backward.dout, tile.rows),
            statistics_map=TensorMap(statistics, (1, 1, *statistics.shape[2:]), 0),
        )
        items = backward.item_count(tile.keys)
        counter = backward.tile_map.counter or backward.builder.scratch((1,), np.dtype("i4"), zeroed=True)
        interface.add("kd::i32*", item_counter=counter)
        interface.add("i32", items=items)
        blocks, shared = min(items, arch.units), tile.shared_bytes(config)
        launch = interface.launch(
            "fmha/backward/hopper.cpp", "attention_backward_hopper", blocks, _THREADS, shared
        )
        return backward.around(launch, tile=f"{tile.rows} x {tile.keys}")


def _rounds(call: BackwardCall, tile: HopperTile) -> int:
    """Of a section. This kernel loses more by a crowded L2 cache than by blocks that end unevenly.

    But the short jobs of a mask follow each other too closely to take turns at dQ. More rounds part them, and
    cost little while enough tiles of a head run together to share its queries.
    """
    if not call.config.deterministic or call.config.mask == "no":
        return 1
    sizes = call.problem.sizes
    keys = sizes.seqlen_k // (max(sizes.batch, 1) if "cu_seqlens_k" in call.arguments else 1)
    return min(max(keys // tile.keys // _TILES_IN_ROUND, 1), _MAX_ROUNDS)


def _tma_refusal(call: BackwardCall, arch: Architecture) -> str | None:
    backward = BackwardPass(call, arch, PANEL)
    operands = backward.operands
    for name, tensor in {"q": operands.q, "k": operands.k, "v": operands.v, "dout": backward.dout}.items():
        if not tensor.size or (operands.packed and tensor.shape[2] == 1):
            return f"TMA cannot describe {name}, whose shape is {call.arguments[name].shape}"
        if not suits_tma(tensor):
            return f"TMA cannot read {name}, with strides {call.arguments[name].strides}: it needs {NEEDS}"
    return None


def _map(operands: Operands, tensor: TensorSpec, rows: int) -> TensorMap:
    """Packed, batch b is the `rows` tokens before token b: see `tile_at`."""
    if operands.packed:
        (_, heads, tokens, columns), (_, _, step, _) = tensor.shape, tensor.strides
        tensor = replace(
            tensor,
            shape=(tokens + 1, heads, rows, columns),
            strides=(step, tensor.strides[1], step, 1),
            offset=tensor.offset - rows * step * tensor.dtype.itemsize,
        )
    return TensorMap(tensor, (1, 1, rows, PANEL))
