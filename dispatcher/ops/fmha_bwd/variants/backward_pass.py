"""What the variants share: scratch memory for the rows, and the launches around the main one."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from dispatcher.ops.common.attention.mods import score_function, slots_of
from dispatcher.ops.common.attention.operands import Operands, padded
from dispatcher.ops.common.attention.sparse import TileMap
from dispatcher.ops.common.interface import Interface
from dispatcher.ops.fmha_bwd.problem import BackwardCall, forward_call
from dispatcher.ops.fmha_bwd.tuning import PortableTile, padding
from dispatcher.plugin import DATA_TYPES, Architecture, Launch, Plan, PlanBuilder, TensorSpec

_THREADS = 256
_FLOAT32, _INT32 = DATA_TYPES["fp32"], np.dtype(np.int32)
_SPARE_SEQUENCES = 2
"""Those that survey.cpp adds."""
_ROUNDS_IN_SECTION = 2
"""Blocks of falling lengths even out over so many rounds. More heads at a time would crowd the L2 cache."""


def size_refusal(call: BackwardCall) -> str | None:
    return Operands(forward_call(call)).size_refusal()


class BackwardPass:
    """One call in the terms of `kernel_src/fmha/backward`, with tiles of `rows` queries.

    Q, O and dO have aligned rows: those that came otherwise are copied first.
    """

    def __init__(self, call: BackwardCall, arch: Architecture, rows: int) -> None:
        self.call, self.arch, self.rows, self.builder = call, arch, rows, PlanBuilder()
        self.operands = operands = Operands(forward_call(call))
        operands.column_major_v = False
        self.dout, operands.q, operands.out = (
            self.aligned(tensor)
            for tensor in (operands.by_head(call.arguments["dout"]), operands.q, operands.out)
        )
        self.dq, self.dk = (operands.by_head(call.outputs[name]) for name in ("dq", "dk"))
        self.dv = operands.values_by_head(call.outputs["dv"])

        sizes = call.problem.sizes
        self._unsound: TensorSpec | None = None
        self._surveyed: dict[str, Any] = {}
        self.tile_map = TileMap()
        if operands.packed:
            self._survey()
        self._row_tiles = self._tile_count(sizes.seqlen_q, rows) * operands.q.shape[0]
        tiles = sizes.nhead_q * self._row_tiles
        self.statistics = self.builder.scratch((tiles, 3, rows), _FLOAT32)
        self.dq_totals = self.builder.scratch((tiles, rows * padded(sizes.hdim_q)), _FLOAT32)
        self.turns = self.builder.scratch((tiles,), _INT32)

    def aligned(self, tensor: TensorSpec) -> TensorSpec:
        """The tensor, or a copy with aligned rows. Packed sequences need a stride of 0 along the batch."""
        if tensor.has_aligned_rows():
            return tensor
        return self.builder.staged_input(tensor, aligned_rows=True).broadcast_to(tensor.shape)

    def item_count(self, keys: int) -> int:
        """Of the main launch, with tiles of so many keys: see `find_keys`."""
        batch, heads, tokens, _ = self.operands.k.shape
        return batch * heads * self._tile_count(tokens, keys)

    def main_interface(self, keys: int, blocks: int = 1, rounds: int = _ROUNDS_IN_SECTION) -> Interface:
        """For tiles of so many keys, of which `blocks` fit on a unit. It adds the search of a sparse mask."""
        operands, builder, slots = self.operands, self.builder, self.arch.units * blocks
        tiles = self._tile_count(operands.k.shape[2], keys)
        across = -(-operands.problem.seqlen_q // self.rows)
        tile_map = self.tile_map = TileMap.reserve(operands, tiles, across, True, builder)
        if tile_map.lines:
            if in_turn := self.call.config.deterministic:
                tile_map.takers = builder.scratch(tile_map.lines.shape, np.dtype(np.uint32), zeroed=True)
            interface = self._interface(keys, tile_map, blocks, rounds)
            del interface.constants["kScoreMod"]  # NVRTC warns of an unused constant.
            file, items = "fmha/backward/search.cpp", 0 if in_turn else self.item_count(keys)
            tile_map.search(operands, interface, file, "attention_backward_search", items, slots, builder)
        return self._interface(keys, tile_map, blocks, rounds)

    def _interface(
        self, keys: int, tile_map: TileMap, blocks: int = 1, rounds: int = _ROUNDS_IN_SECTION
    ) -> Interface:
        """`BackwardProblem`."""
        config, operands = self.call.config, self.operands
        interface = operands.interface(self.arch, self.rows, keys, grouped=False)
        batch, heads, tokens, _ = operands.k.shape
        sections = self.item_count(keys) // (rounds * self.arch.units * blocks)
        # Side by side, the blocks of one head would wait for their turns at dQ. Other heads keep them apart.
        by_head = config.mask == "no" and not config.deterministic
        sections = batch * heads if by_head else min(sections, batch * heads)
        operands.add_sections(
            interface, max(self._tile_count(tokens, keys), 1), max(heads, 1), max(sections, 1)
        )
        self._add_rows(interface)
        tile_map.add_to(interface)
        interface.add_tensors("const Element*", 4, dout=self.dout)
        interface.add_tensors("Element*", 4, dk=self.dk, dv=self.dv)
        self._add_host_scale(interface)
        score_mod = score_function(config, self.call.arguments)
        if score_mod:
            slope = score_mod.derivative.cpp("score_mod_slope", slots_of(config))
            interface.headers["fmha/backward/score_mod_slope.h"] = slope
        interface.constants |= {
            "kDeterministic": config.deterministic,
            "kScoreMod": score_mod is not None,
            "kWideDk": _takes_wide_stores(self.dk),
            "kWideDv": _takes_wide_stores(self.dv),
        }
        return interface

    def around(self, main: Launch, **notes: Any) -> Plan:
        """The whole plan, given the launch that writes dK and dV and adds up dQ."""
        self.builder.add(self._prepare(main), main, self._finish(main))
        if self.call.config.sinks_grad:
            self.builder.add(self._sinks(main))
        if self.call.config.bias_grad and self.call.outputs["dbias"].size:
            self.builder.add(self._bias())
        return self.builder.build(**notes)

    def _tile_count(self, tokens: int, size: int) -> int:
        if self.operands.packed:
            return tokens // size + self.call.problem.sizes.batch + _SPARE_SEQUENCES
        return -(-tokens // size)

    def _survey(self) -> None:
        batch = self.call.problem.sizes.batch + _SPARE_SEQUENCES
        q, k, self._unsound = (self.builder.scratch((count,), _INT32) for count in (batch + 1, batch + 1, 1))
        interface = Interface()
        self.operands.add_sequences(interface)
        interface.add("kd::i32*", q_offsets=q, k_offsets=k, unsound=self._unsound)
        self.builder.add(_small_launch(interface, "survey", 1, shared=4 * _THREADS))
        self._surveyed = {"batch": batch, "square_only": False, "cu_seqlens_q": q, "cu_seqlens_k": k}
        self._surveyed |= {"cu_seqlens_q_stride": 1, "cu_seqlens_k_stride": 1}

    def _add_rows(self, interface: Interface) -> None:
        interface.arguments |= self._surveyed
        interface.add("float*", statistics=self.statistics, dq_totals=self.dq_totals)
        interface.add("kd::i32*", turns=self.turns)
        per_sequence = -(-self.call.problem.sizes.seqlen_q // self.rows)
        interface.add("i32", row_tiles=self._row_tiles, tiles_per_sequence=per_sequence)
        interface.add("const kd::i32*", unsound=self._unsound)

    def _add_host_scale(self, interface: Interface) -> None:
        kind, scale = self.call.scalar("scale", default=self.call.problem.sizes.scale)
        interface.add("f32", host_scale=scale if kind == "f32" else 1)

    def _over_rows(self, main: Launch) -> Interface:
        """`Sequences` and `Rows`. With few constants, these kernels serve most configs of a head size."""
        names = ("Element", "kHeadQ", "kHeadV", "kBlockM", "kNaturalUnits", "kDeviceScale", "Scale")
        interface = Interface(constants={name: main.kernel.constants[name] for name in names})
        interface.constants["kWideStores"] = _takes_wide_stores(self.dq)
        self.operands.add_sequences(interface)
        self._add_rows(interface)
        return interface

    def _prepare(self, main: Launch) -> Launch:
        interface, dlse = self._over_rows(main), self.call.arguments.get("dlse")
        interface.add_tensors("const Element*", 4, dout=self.dout, out=self.operands.out)
        interface.add_tensors("const float*", 3, lse=self.operands.lse, dlse=self.operands.rows_by_head(dlse))
        config = self.call.config
        tiles = 2 * 4 * self.rows * (padded(config.hdim_v) + padding(self.arch))
        return _small_launch(interface, "prepare", self.turns.size, tiles if config.dtype == _FLOAT32 else 1)

    def _finish(self, main: Launch) -> Launch:
        interface = self._over_rows(main)
        interface.add_tensors("Element*", 4, dq=self.dq)
        interface.add("const Scale*", scale=main.arguments["scale"])
        self._add_host_scale(interface)
        return _small_launch(interface, "finish", self.turns.size)

    def _sinks(self, main: Launch) -> Launch:
        interface, sinks = self._over_rows(main), self.call.arguments["sinks"]
        interface.constants["Sink"] = sinks.dtype
        interface.add_tensors("const Sink*", 1, sinks=sinks)
        interface.add_tensors("Sink*", 1, dsinks=self.call.outputs["dsinks"])
        return _small_launch(interface, "sinks", sinks.size, shared=4 * _THREADS)

    def _bias(self) -> Launch:
        config, sizes, arch = self.call.config, self.call.problem.sizes, self.arch
        widths = (32, 16) if config.dtype == _FLOAT32 else (64, 32, 16)  # Terms take more registers.
        tiles = (PortableTile(self.rows, keys, _THREADS // arch.wave_size) for keys in widths)
        tile = next(tile for tile in tiles if tile.fits(config, arch))
        dbias = self.call.outputs["dbias"]
        dbias = dbias.broadcast_to((1,) * (4 - dbias.ndim) + dbias.shape)
        interface = self._interface(tile.keys, TileMap())
        interface.constants["BiasGradient"] = dbias.dtype
        interface.add_tensors("BiasGradient*", 4, dbias=dbias)
        interface.add("i32[4]", dbias_shape=dbias.shape)
        interface.add("i32", sequences=sizes.batch, query_heads=sizes.nhead_q)
        steps = (1, 1, tile.rows, tile.keys)
        blocks = math.prod(-(-size // step) for size, step in zip(dbias.shape, steps, strict=True))
        return _small_launch(interface, "bias", blocks, tile.shared_bytes(config, arch))


def _small_launch(interface: Interface, name: str, blocks: int, shared: int = 0) -> Launch:
    return interface.launch(
        f"fmha/backward/{name}.cpp", f"attention_backward_{name}", blocks, _THREADS, shared
    )


def _takes_wide_stores(tensor: TensorSpec) -> bool:
    return tensor.has_aligned_rows() and tensor.shape[-1] % 8 == 0
