"""Plans the one reduction skeleton, for every architecture."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dispatcher.ops.reduce.config import ReduceConfig, traced
from dispatcher.ops.reduce.problem import MAX_CHAIN, OUTPUT, ReduceCall, ReduceProblem
from dispatcher.ops.reduce.program import RowProgram, program_of
from dispatcher.ops.reduce.tuning import GLOBAL, PACKET_BYTES, TILES, RowTile
from dispatcher.ops.reduce.views import merge_rows, pieces
from dispatcher.plugin import (
    DATA_TYPES,
    Architecture,
    Constant,
    Kernel,
    Plan,
    PlanBuilder,
    TensorSpec,
    Variant,
    copy_kernel,
    cpp_type,
)

MAX_LENGTH = 2**30

_AXES = 3
_EVERY_STAGE = -1
_BATCH = 4
_BLOCKS_PER_UNIT = 4
_LONG_SLICE_BYTES = 2**16
_MIN_LANES = 4
"""Threads for a short row. Fewer keep more loads in flight each; more touch fewer cache lines at once."""


@dataclass(frozen=True)
class _RowShares:
    """A row has `slices` blocks, and in each `lanes` threads that share `packets` packets."""

    tile: RowTile
    slices: int
    lanes: int
    packets: int


@dataclass(frozen=True)
class PortableReduce(Variant[ReduceConfig, ReduceProblem]):
    """The fields are for sweeps and tests."""

    op = "reduce"
    name = "portable"
    takes_scalars = True

    tiles: tuple[RowTile, ...] | None = None
    """In place of the architecture's list. These are used however few the rows are."""
    max_threads: int = 2**30
    """In one launch."""

    def refusal(self, call: ReduceCall, arch: Architecture) -> str | None:
        length = call.problem.length
        return f"a row has {length} elements; the limit is {MAX_LENGTH}" if length > MAX_LENGTH else None

    def kernels(self, call: ReduceCall, arch: Architecture) -> Iterable[Kernel]:
        kernels = [self._kernel(call, tile, arch) for tile in self._tiles(call, arch)]
        may_copy = len(call.problem.shape) - 1 > _AXES
        return [*kernels, copy_kernel(call.outputs[OUTPUT].dtype.itemsize)] if may_copy else kernels

    def plan(self, call: ReduceCall, arch: Architecture) -> Plan:
        problem, program, builder = call.problem, _program(call), PlanBuilder()
        views = _row_views(call, builder)
        vectors = [call.arguments[name] for name in problem.vectors]
        along_rows = views if program.per_element else views[:-1]
        split = self._split(call, arch, [*along_rows, *vectors])
        kernel = self._kernel(call, split.tile, arch)
        staged = split.tile.storage == "global" and split.slices > 1 and program.stages > 0
        max_rows = max(self.max_threads // (split.slices * split.lanes), 1)
        partials_shape = (min(problem.rows, max_rows), program.reductions, split.slices)
        shared: dict[str, Any] = {
            **{name: argument for name, (_, argument) in _scalars(call).items()},
            "partials": builder.scratch(partials_shape, DATA_TYPES["fp32"]) if staged else None,
            "partial_slices": split.slices,
            "length": problem.length,
            "slice_packets": split.packets,
            "lanes_log2": split.lanes.bit_length() - 1,
        }
        for *tensors, output in pieces(views, max_rows):
            arguments = shared | _view_arguments(tensors, vectors, output)
            for stage in range(program.stages + 1) if staged else (_EVERY_STAGE,):
                slices = 1 if stage == program.stages and not program.per_element else split.slices
                blocks = _ceil_div(arguments["rows"] * split.lanes, kernel.threads) * slices
                builder.launch(
                    kernel, blocks, arguments | {"stage": stage, "slices": slices}, early_start=True
                )
        return builder.build(
            row_kept_in=split.tile.storage,
            blocks_per_row=split.slices,
            threads_per_row=split.slices * split.lanes,
            passes=program.passes,
        )

    def _tiles(self, call: ReduceCall, arch: Architecture) -> list[RowTile]:
        """Those that this function can use, of which the last takes any row."""
        program = _program(call)
        usable = [
            tile
            for tile in (TILES.choices(arch) if self.tiles is None else self.tiles)
            if (tile.storage == "global" or _packets_held(tile, program))
            and (tile.storage != "shared" or program.passes > 1)
            and (tile.cluster == 1 or program.stages > 0)
            and _shared_bytes(tile, program, arch) <= arch.shared_per_block
        ]
        return usable if usable and usable[-1].storage == "global" else [*usable, GLOBAL]

    def _split(self, call: ReduceCall, arch: Architecture, accessed: Sequence[TensorSpec]) -> _RowShares:
        problem, program = call.problem, _program(call)
        row_bytes = problem.length * accessed[0].dtype.itemsize
        aligned = row_bytes % PACKET_BYTES == 0 and all(view.has_aligned_rows() for view in accessed)
        packets = max(row_bytes // PACKET_BYTES, 1)
        *holding, streaming = self._tiles(call, arch)
        for tile in holding:
            share, held = _ceil_div(packets, tile.cluster), _packets_held(tile, program)
            # A few blocks with much to do each are slower than several launches over the whole device.
            few = self.tiles is None and problem.rows * tile.cluster * 4 < arch.units
            idle = few and share * PACKET_BYTES > _LONG_SLICE_BYTES
            if share <= tile.threads * held and (aligned or not tile.aligned) and not idle:
                return self._spread(tile, tile.cluster, packets, held)
        wanted = min(_BLOCKS_PER_UNIT * arch.units // problem.rows, packets // (streaming.threads * _BATCH))
        slices = max(_ceil_div(packets, streaming.threads * MAX_CHAIN), wanted)
        return self._spread(streaming, slices, packets, 2 * _BATCH)

    def _spread(self, tile: RowTile, slices: int, packets: int, per_thread: int) -> _RowShares:
        if slices > 1:
            # Slices end on whole lines of the cache.
            return _RowShares(tile, slices, tile.threads, _ceil_div(packets, slices * 8) * 8)
        needed = 1 << (_ceil_div(packets, per_thread) - 1).bit_length()
        useful = min(_MIN_LANES, 1 << (packets.bit_length() - 1))
        return _RowShares(tile, 1, min(max(needed, useful), tile.threads), packets)

    def _kernel(self, call: ReduceCall, tile: RowTile, arch: Architecture) -> Kernel:
        program, problem = _program(call), call.problem
        dtypes = [call.arguments[name].dtype for name in problem.tensors + problem.vectors]
        counts = ("rows", "length", "slice_packets", "lanes_log2", "stage", "partial_slices")
        own = {f"input{number}": f"const {cpp_type(dtype)}*" for number, dtype in enumerate(dtypes)}
        own |= {name: kind for name, (kind, _) in _scalars(call).items()}
        params = {
            "output": "Element*",
            "partials": "float*",
            "strides": f"i64[{(program.operands + 1) * (_AXES + 1)}]",
            **dict.fromkeys(("inner_rows", "middle_rows", "slices"), "Divisor"),
            **dict.fromkeys(counts, "i32"),
            **own,
        }
        constants: dict[str, Constant] = {
            "Element": DATA_TYPES[call.config.data_type],
            "kOperands": program.operands,
            "kTensors": program.tensors,
            "kMixed": problem.mixed,
            "kStages": program.stages,
            "kReductions": program.reductions,
            "kPerElement": program.per_element,
            "kInRegisters": tile.storage == "registers",
            "kInShared": tile.storage == "shared",
            "kAligned": tile.aligned,
            "kCluster": tile.cluster,
            "kPackets": _packets_held(tile, program) if tile.storage == "registers" else 1,
            "kBatch": _batch(tile, program, problem.mixed),
            "kExchangeBytes": _exchange_bytes(tile, program, arch),
            "kAxes": _AXES,
        }
        return Kernel(
            "reduce/reduce.cpp",
            "reduce_rows",
            tile.threads,
            params,
            constants,
            shared_bytes=_shared_bytes(tile, program, arch),
            min_blocks=tile.min_blocks,
            cluster=tile.cluster,
            headers={"reduce/function.h": program.header(own)},
        )


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _program(call: ReduceCall) -> RowProgram:
    return program_of(traced(call.config), call.problem.tensors, call.problem.vectors, call.problem.mixed)


def _scalars(call: ReduceCall) -> dict[str, tuple[str, Any]]:
    defaults, names = traced(call.config).defaults, call.problem.scalars
    return {f"scalar{n}": call.scalar(name, "f32", defaults.get(name)) for n, name in enumerate(names)}


def _batch(tile: RowTile, program: RowProgram, mixed: int) -> int:
    """Positions for which a thread fetches the operands before it uses any."""
    packets = program.operands + mixed  # A vector of another dtype takes up to two for each position.
    if tile.storage == "global":
        return max(min(tile.packets, 2 * tile.packets // packets), 1)
    return max(_BATCH // max(packets - program.tensors, 1), 1)


def _packets_held(tile: RowTile, program: RowProgram) -> int:
    """By each thread, of each tensor."""
    return tile.packets // program.tensors


def _exchange_bytes(tile: RowTile, program: RowProgram, arch: Architecture) -> int:
    """A mailbox for each stage, and for each reduction a float from every wave of the row."""
    waves = tile.threads // arch.wave_size * tile.cluster
    return _ceil_div(8 * program.stages + 4 * program.reductions * waves, 128) * 128


def _shared_bytes(tile: RowTile, program: RowProgram, arch: Architecture) -> int:
    held = _packets_held(tile, program) * program.tensors if tile.storage == "shared" else 0
    return _exchange_bytes(tile, program, arch) + held * tile.threads * PACKET_BYTES


def _row_views(call: ReduceCall, builder: PlanBuilder) -> list[TensorSpec]:
    """The tensors and then the output, with at most `_AXES` axes before the row."""
    tensors, output = [call.arguments[name] for name in call.problem.tensors], call.outputs[OUTPUT]
    if not call.problem.per_element:
        output = replace(output, shape=(*output.shape, 1), strides=(*output.strides, 1))
    views = merge_rows([*tensors, output])
    if views[0].ndim - 1 <= _AXES:
        return views
    dense = [tensor if tensor.is_dense else builder.staged_input(tensor) for tensor in tensors]
    return merge_rows([*dense, output if output.is_dense else builder.staged_output(output)])


def _view_arguments(
    tensors: Sequence[TensorSpec], vectors: Sequence[TensorSpec], output: TensorSpec
) -> dict[str, Any]:
    *_, middle, inner = (1, 1, *output.shape[:-1])
    views = (*tensors, *vectors, output)
    return {
        **{f"input{number}": view for number, view in enumerate(views[:-1])},
        "output": output,
        "strides": [step for view in views for step in (0,) * (_AXES + 1 - view.ndim) + view.strides],
        "inner_rows": inner,
        "middle_rows": middle,
        "rows": math.prod(output.shape[:-1]),
    }
