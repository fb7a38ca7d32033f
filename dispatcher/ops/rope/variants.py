"""Plans the one RoPE kernel, for every architecture."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dispatcher.ops.common.rotary.angles import ANGLE_PARAMS, angle_arguments
from dispatcher.ops.rope.config import RopeConfig
from dispatcher.ops.rope.problem import RopeCall, RopeProblem, moved_columns, token_major
from dispatcher.ops.rope.tuning import TILES, RopeTile
from dispatcher.plugin import DATA_TYPES, Architecture, Kernel, Plan, PlanBuilder, TensorSpec, Variant

_ACCESS_BYTES = 16

_TENSOR_PARAMS = {
    "": "const Element*",
    "_out": "Element*",
    "_strides": "i64[4]",
    "_out_strides": "i64[4]",
    "_heads": "i32",
    "_groups": "Divisor",
}
_PARAMS = {
    **{tensor + suffix: kind for tensor in "qk" for suffix, kind in _TENSOR_PARAMS.items()},
    "chunks": "Divisor",
    "tokens": "Divisor",
    "rotary_chunks": "i32",
    "hdim": "i32",
    "batches": "i32",
    "q_blocks": "i32",
    "heads_inner": "i32",
    "wide_positions": "i32",
    "positions": "const void*",
    "positions_strides": "i64[2]",
    "first_token": "i64",
    **ANGLE_PARAMS,
}


@dataclass(frozen=True)
class _Chunk:
    """A thread's share of one row: `runs` accesses of `run` elements."""

    run: int
    runs: int

    @property
    def pairs(self) -> int:
        return self.run * self.runs // 2


_SCALAR = _Chunk(1, 2)
"""Serves any strides and alignment."""


@dataclass(frozen=True)
class PortableRope(Variant[RopeConfig, RopeProblem]):
    """The fields are for sweeps and tests."""

    op = "rope"
    name = "portable"

    tile: RopeTile | None = None
    """In place of the entry of `TILES`."""
    max_items: int = 2**30
    """Threads for one tensor in one launch. The kernel counts them in 32 bits."""

    def refusal(self, call: RopeCall, arch: Architecture) -> str | None:
        widest = -(-call.config.hdim // 2) * max(call.problem.heads.values())
        if widest > self.max_items:
            return f"one token has {widest} pairs; the limit is {self.max_items}"
        return None

    def kernels(self, call: RopeCall, arch: Architecture) -> Iterable[Kernel]:
        return [
            self._kernel(call, arch, chunk) for chunk in dict.fromkeys((_widest_chunk(call.config), _SCALAR))
        ]

    def plan(self, call: RopeCall, arch: Architecture) -> Plan:
        config, problem = call.config, call.problem
        chunk = _widest_chunk(config)
        if not _can_access(call, chunk):
            chunk = _SCALAR
        kernel, (threads, heads_per_thread) = (
            self._kernel(call, arch, chunk),
            self._shape(config, arch, chunk),
        )
        chunks = -(-moved_columns(config, problem) // (2 * chunk.pairs))
        heads = {name: problem.heads.get(name, 0) for name in "qk"}
        groups = {name: -(-count // heads_per_thread) for name, count in heads.items()}
        views = {name: token_major(config, tensor) for name, tensor in _tensors(call).items()}
        shared = {
            **{f"{name}_heads": count for name, count in heads.items()},
            **{f"{name}_groups": max(count, 1) for name, count in groups.items()},
            "chunks": chunks,
            "rotary_chunks": config.pairs // chunk.pairs,
            "hdim": config.hdim,
            "heads_inner": abs(views["q"].strides[2]) <= abs(views["q"].strides[1]),
            **angle_arguments(config, call.arguments, chunk.pairs),
        }
        if "positions" in call.arguments:
            views["positions"] = call.arguments["positions"].broadcast_to((problem.batch, problem.seqlen))

        builder = PlanBuilder()
        for batches, tokens in _pieces(problem, self.max_items // (chunks * max(groups.values()))):
            items = len(batches) * len(tokens) * chunks
            blocks = {name: -(-items * count // threads) for name, count in groups.items()}
            piece = {"batches": len(batches), "tokens": len(tokens), "first_token": tokens.start}
            arguments = shared | piece | {"q_blocks": blocks["q"]} | _view_arguments(views, batches, tokens)
            builder.launch(kernel, sum(blocks.values()), arguments, early_start=True)
        access_bytes = chunk.run * views["q"].dtype.itemsize
        return builder.build(
            access_bytes=access_bytes, heads_per_thread=heads_per_thread, angles=problem.angles
        )

    def _shape(self, config: RopeConfig, arch: Architecture, chunk: _Chunk) -> tuple[int, int]:
        """The threads of a block, and the heads of a thread."""
        tile = self.tile or TILES.choice(arch, access_bytes=chunk.run * DATA_TYPES[config.data_type].itemsize)
        return tile.threads, max(tile.loads // chunk.runs, 1)

    def _kernel(self, call: RopeCall, arch: Architecture, chunk: _Chunk) -> Kernel:
        element, single = DATA_TYPES[call.config.data_type], DATA_TYPES["fp32"]
        angles, (threads, heads_per_thread) = call.problem.angles, self._shape(call.config, arch, chunk)
        constants = {
            "Element": element,
            "Word": np.dtype(np.uint32) if element.itemsize == 2 and chunk.run > 1 else element,
            "kHalfSplit": call.config.style == "half",
            "kRun": chunk.run,
            "kRuns": chunk.runs,
            "kHeads": heads_per_thread,
            "kFromTables": angles == "tables",
            "Table": call.arguments["cos"].dtype if angles == "tables" else single,
            "kFromFrequencies": angles == "inv_freq",
            "Frequency": call.arguments["inv_freq"].dtype if angles == "inv_freq" else single,
        }
        return Kernel("rope/rope.cpp", "rope", threads, _PARAMS, constants)


def _widest_chunk(config: RopeConfig) -> _Chunk:
    half = config.style == "half"
    limit = _ACCESS_BYTES // DATA_TYPES[config.data_type].itemsize
    run = math.gcd(limit, config.hdim, config.pairs if half else 2 * config.pairs)
    return _Chunk(run, 2 if half or run == 1 else 1)


def _tensors(call: RopeCall) -> dict[str, TensorSpec]:
    return {**{name: call.arguments[name] for name in call.problem.heads}, **call.outputs}


def _can_access(call: RopeCall, chunk: _Chunk) -> bool:
    widths = [(tensor, chunk.run) for tensor in _tensors(call).values()]
    if call.problem.angles == "tables":
        widths += [(call.arguments[name], chunk.pairs) for name in ("cos", "sin")]
    return all(
        width == 1 or tensor.has_aligned_rows(min(width * tensor.dtype.itemsize, _ACCESS_BYTES))
        for tensor, width in widths
    )


def _pieces(problem: RopeProblem, max_tokens: int) -> Iterator[tuple[range, range]]:
    """Batches and tokens for each launch. Only tensors of many gigabytes need more than one."""
    token_step = min(problem.seqlen, max_tokens)
    batch_step = max_tokens // token_step
    for batch in range(0, problem.batch, batch_step):
        for token in range(0, problem.seqlen, token_step):
            yield (
                range(problem.batch)[batch : batch + batch_step],
                range(problem.seqlen)[token : token + token_step],
            )


def _view_arguments(views: dict[str, TensorSpec], batches: range, tokens: range) -> dict[str, Any]:
    arguments: dict[str, Any] = {"k": None, "k_out": None, "positions": None}
    arguments |= {"k_strides": (0,) * 4, "k_out_strides": (0,) * 4, "positions_strides": (0, 0)}
    for name, view in views.items():
        arguments[name] = view.narrow(0, batches.start, len(batches)).narrow(1, tokens.start, len(tokens))
        arguments[f"{name}_strides"] = view.strides
    return arguments
