"""The portable kernel, as the variants `mma`, `mfma` and `wmma`."""

from __future__ import annotations

from dispatcher.ops.fmha_bwd.config import FmhaBackwardConfig
from dispatcher.ops.fmha_bwd.problem import BackwardCall, BackwardProblem
from dispatcher.ops.fmha_bwd.tuning import PortableTile, portable_tile
from dispatcher.ops.fmha_bwd.variants.backward_pass import BackwardPass, size_refusal
from dispatcher.plugin import Architecture, Plan, Variant


class PortableVariant(Variant[FmhaBackwardConfig, BackwardProblem]):
    """Named after the matrix unit that it needs. `forced` is a tile, for tuning."""

    op = "fmha_bwd"
    takes_scalars = True

    def __init__(self, name: str, forced: PortableTile | None = None) -> None:
        self.name, self._forced = name, forced

    def refusal(self, call: BackwardCall, arch: Architecture) -> str | None:
        if arch.matrix != self.name:
            return f"{arch.name} has {arch.matrix} instructions, not {self.name}"
        if portable_tile(call, arch) is None:
            return f"{call.config.data_type} tiles of these head sizes do not fit {arch.name}'s shared memory"
        return size_refusal(call)

    def plan(self, call: BackwardCall, arch: Architecture) -> Plan:
        tile = self._forced or portable_tile(call, arch)
        assert tile
        backward = BackwardPass(call, arch, tile.rows)
        interface = backward.main_interface(tile.keys, tile.blocks)
        interface.constants |= {"kStages": tile.stages, "kStagger": tile.stagger}
        launch = interface.launch(
            "fmha/backward/portable.cpp",
            "attention_backward",
            backward.item_count(tile.keys),
            tile.waves * arch.wave_size,
            tile.shared_bytes(call.config, arch),
            tile.blocks,
        )
        return backward.around(launch, tile=f"{tile.rows} x {tile.keys}")
