"""Plans the one reduction skeleton, for every architecture."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from dispatcher.ops.common.interface import Interface
from dispatcher.ops.reduce.config import ReduceConfig, traced
from dispatcher.ops.reduce.problem import MAX_CHAIN, ReduceCall, ReduceProblem
from dispatcher.ops.reduce.program import RowProgram, program_of
from dispatcher.ops.reduce.tuning import GLOBAL, PACKET_BYTES, TILES, RowTile
from dispatcher.ops.reduce.views import merge_rows, pieces
from dispatcher.plugin import (
    DATA_TYPES,
    Architecture,
    Constant,
    Kernel,
    Launch,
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


@dataclass(slots=True)
class _RowShares:
    """A row has `slices` blocks, and in each `lanes` threads that share `packets` packets."""

    tile: RowTile
    slices: int = 1
    lanes: int = 1
    packets: int = 1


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
        views = _row_views(call, PlanBuilder())
        splits = [_RowShares(tile) for tile in self._tiles(call, arch)]
        kernels = [self._launch(call, arch, split, views, None, _EVERY_STAGE).kernel for split in splits]
        may_copy = len(call.problem.shape) - 1 > _AXES
        return [*kernels, copy_kernel(views[0].dtype.itemsize)] if may_copy else kernels

    def plan(self, call: ReduceCall, arch: Architecture) -> Plan:
        problem, program, builder = call.problem, _program(call), PlanBuilder()
        views = _row_views(call, builder)
        vectors = [call.arguments[name] for name in problem.vectors]
        along_rows = views[: program.tensors + sum(problem.per_element)]
        split = self._split(call, arch, [*along_rows, *vectors])
        staged = split.tile.storage == "global" and split.slices > 1 and program.stages > 0
        max_rows = max(self.max_threads // (split.slices * split.lanes), 1)
        partials_shape = (min(problem.rows, max_rows), program.reductions, split.slices)
        partials = builder.scratch(partials_shape, DATA_TYPES["fp32"]) if staged else None
        for piece in pieces(views, max_rows):
            for stage in range(program.stages + 1) if staged else (_EVERY_STAGE,):
                builder.add(self._launch(call, arch, split, piece, partials, stage))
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
        *holding, streaming = call.for_any_sizes(self._tiles, arch)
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

    def _launch(
        self,
        call: ReduceCall,
        arch: Architecture,
        split: _RowShares,
        views: Sequence[TensorSpec],
        partials: TensorSpec | None,
        stage: int,
    ) -> Launch:
        problem, program, tile = call.problem, _program(call), split.tile
        outputs, shape = views[program.tensors :], views[0].shape[:-1]
        inputs = [*views[: program.tensors], *(call.arguments[name] for name in problem.vectors)]
        strides = [
            step for view in (*inputs, *outputs) for step in (0,) * (_AXES + 1 - view.ndim) + view.strides
        ]
        *_, middle, inner = (1, 1, *shape)
        rows, lanes_log2 = math.prod(shape), split.lanes.bit_length() - 1
        slices = 1 if stage == program.stages and not program.per_element else split.slices
        interface = Interface.of(call, len(strides))
        interface.add("float*", partials=partials)
        interface.add(f"i64[{len(strides)}]", strides=strides)
        interface.add("Divisor", inner_rows=inner, middle_rows=middle, slices=slices)
        interface.add("i32", rows=rows, length=problem.length, slice_packets=split.packets)
        interface.add("i32", lanes_log2=lanes_log2, stage=stage, partial_slices=split.slices)
        own = _add_operands(interface, call, inputs, outputs)
        interface.headers = {"reduce/function.h": call.for_any_sizes(_header, *own.items())}
        interface.constants, shared = call.for_any_sizes(_constants, arch, tile)
        kernel = interface.kernel(
            "reduce/reduce.cpp", "reduce_rows", tile.threads, shared, tile.min_blocks, tile.cluster
        )
        grid = (_ceil_div(rows * split.lanes, tile.threads) * slices, 1, 1)
        return Launch(kernel, grid, interface.arguments, early_start=True)


def _header(call: ReduceCall, *params: tuple[str, str]) -> str:
    return _program(call).header(dict(params))


def _constants(call: ReduceCall, arch: Architecture, tile: RowTile) -> tuple[dict[str, Constant], int]:
    """With the bytes of shared memory."""
    program, mixed = _program(call), call.problem.mixed
    return {
        "Element": DATA_TYPES[call.config.data_type],
        "kOperands": program.operands,
        "kTensors": program.tensors,
        "kMixed": mixed,
        "kStages": program.stages,
        "kReductions": program.reductions,
        "kOutputs": len(call.outputs),
        "kPerElement": sum(call.problem.per_element),
        "kInRegisters": tile.storage == "registers",
        "kInShared": tile.storage == "shared",
        "kAligned": tile.aligned,
        "kCluster": tile.cluster,
        "kPackets": _packets_held(tile, program) if tile.storage == "registers" else 1,
        "kBatch": _batch(tile, program, mixed),
        "kExchangeBytes": _exchange_bytes(tile, program, arch),
        "kAxes": _AXES,
    }, _shared_bytes(tile, program, arch)


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _program(call: ReduceCall) -> RowProgram:
    return call.for_any_sizes(_written)


def _written(call: ReduceCall) -> RowProgram:
    problem = call.problem
    return program_of(traced(call.config), problem.tensors, problem.vectors, problem.mixed, problem.as_floats)


def _add_operands(
    interface: Interface, call: ReduceCall, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
) -> dict[str, str]:
    """The params that only this function has. Gives their types."""
    defaults = traced(call.config).defaults
    own = {f"input{n}": (f"const {cpp_type(view.dtype)}*", view) for n, view in enumerate(inputs)}
    own |= {f"output{n}": ("Element*", view) for n, view in enumerate(outputs)}
    for number, name in enumerate(call.problem.scalars):
        own[f"scalar{number}"] = call.scalar(name, "f32", defaults.get(name))
    for name, (kind, value) in own.items():
        interface.add(kind, **{name: value})
    return {name: interface.params[name] for name in own}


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
    """The tensors and then the outputs, in the kernel's order, with at most `_AXES` axes before the row."""
    tensors, kinds = [call.arguments[name] for name in call.problem.tensors], call.problem.outputs.items()
    values = [call.outputs[name] for name, varies in kinds if not varies]
    outputs = [call.outputs[name] for name, varies in kinds if varies]
    outputs += [each.view((*each.shape, 1), (*each.strides, 1)) for each in values]
    views = merge_rows([*tensors, *outputs])
    if views[0].ndim - 1 <= _AXES:
        return views
    dense = [tensor if tensor.is_dense else builder.staged_input(tensor) for tensor in tensors]
    return merge_rows([*dense, *(each if each.is_dense else builder.staged_output(each) for each in outputs)])
