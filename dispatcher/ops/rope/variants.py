"""Plans the one RoPE kernel, for every architecture."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from dispatcher.ops.common.interface import Interface
from dispatcher.ops.common.rotary.angles import add_angles
from dispatcher.ops.rope.config import RopeConfig
from dispatcher.ops.rope.problem import RopeCall, RopeProblem, moved_columns, token_major
from dispatcher.ops.rope.tuning import TILES, RopeTile
from dispatcher.plugin import DATA_TYPES, Architecture, Kernel, Launch, Plan, PlanBuilder, TensorSpec, Variant

_ACCESS_BYTES = 16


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
        chunks = dict.fromkeys((_widest_chunk(call), _SCALAR))
        return [self._launch(call, arch, chunk, range(0), range(0)).kernel for chunk in chunks]

    def plan(self, call: RopeCall, arch: Architecture) -> Plan:
        config, problem, builder = call.config, call.problem, PlanBuilder()
        chunk = call.for_any_sizes(_widest_chunk)
        if not _can_access(call, chunk):
            chunk = _SCALAR
        _, heads, chunks = call.for_any_sizes(self._shape, arch, chunk)
        items_per_token = chunks * -(-max(problem.heads.values()) // heads)
        for piece in _pieces(problem, self.max_items // items_per_token):
            builder.add(self._launch(call, arch, chunk, *piece))
        access_bytes = chunk.run * DATA_TYPES[config.data_type].itemsize
        return builder.build(access_bytes=access_bytes, heads_per_thread=heads, angles=problem.angles)

    def _shape(self, call: RopeCall, arch: Architecture, chunk: _Chunk) -> tuple[int, int, int]:
        """The threads of a block, the heads of a thread, and the chunks of a row."""
        tile = self.tile or TILES.choice(arch, access_bytes=chunk.run * call.arguments["q"].dtype.itemsize)
        chunks = -(-moved_columns(call.config, call.problem) // (2 * chunk.pairs))
        return tile.threads, max(tile.loads // chunk.runs, 1), chunks

    def _launch(
        self, call: RopeCall, arch: Architecture, chunk: _Chunk, batches: range, tokens: range
    ) -> Launch:
        config, problem, element = call.config, call.problem, call.arguments["q"].dtype
        threads, heads_per_thread, chunks = call.for_any_sizes(self._shape, arch, chunk)
        views = {name: token_major(config, tensor) for name, tensor in _tensors(call).items()}
        if "positions" in call.arguments:
            views["positions"] = call.arguments["positions"].broadcast_to((problem.batch, problem.seqlen))
        for name, view in (
            views.items() if len(batches) * len(tokens) < problem.batch * problem.seqlen else ()
        ):
            views[name] = view.narrow(0, batches.start, len(batches)).narrow(1, tokens.start, len(tokens))
        interface, blocks = Interface.of(call, "rope", chunk.run), {}
        interface.constants = {
            "Element": element,
            "Word": np.dtype(np.uint32) if element.itemsize == 2 and chunk.run > 1 else element,
            "kHalfSplit": config.style == "half",
            "kInverse": config.inverse,
            "kRun": chunk.run,
            "kRuns": chunk.runs,
            "kHeads": heads_per_thread,
        }
        add_angles(interface, config, {**call.arguments, **views}, tokens.start, chunk.pairs)
        for name in "qk":
            heads = problem.heads.get(name, 0)
            groups = -(-heads // heads_per_thread)
            blocks[name] = -(-len(batches) * len(tokens) * chunks * groups // threads)
            interface.add_tensor("const Element*", name, views.get(name), 4)
            interface.add_tensor("Element*", f"{name}_out", views.get(f"{name}_out"), 4)
            interface.add("i32", **{f"{name}_heads": heads})
            interface.add("Divisor", **{f"{name}_groups": max(groups, 1)})
        interface.add("Divisor", chunks=chunks, tokens=len(tokens))
        interface.add(
            "i32", rotary_chunks=config.pairs // chunk.pairs, hdim=config.hdim, batches=len(batches)
        )
        _, token_stride, head_stride, _ = map(abs, views["q"].strides)
        interface.add("i32", q_blocks=blocks["q"], heads_inner=head_stride <= token_stride)
        return interface.launch("rope/rope.cpp", "rope", sum(blocks.values()), threads, 0)


def _widest_chunk(call: RopeCall) -> _Chunk:
    config = call.config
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
