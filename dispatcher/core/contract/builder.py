"""Assembles a plan, with copies around the kernel for views that it cannot read or write."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from dispatcher.core.contract.dtypes import DType
from dispatcher.core.contract.expect import describe
from dispatcher.core.contract.kernel import Kernel
from dispatcher.core.contract.plan import Launch, Plan
from dispatcher.core.contract.spec import ALIGNMENT, TensorSpec, dense_strides
from dispatcher.errors import DispatcherError, UnsupportedError

_MAX_RANK = 8
_THREADS = 256
_MAX_BLOCKS = 8192
_SCRATCH_ALIGNMENT = 256
_WORD = np.dtype(np.uint32)
_serials = itertools.count()


@cache
def copy_kernel(itemsize: int, fill: bool = False) -> Kernel:
    """The kernel behind `PlanBuilder`'s copies and fills, for `Variant.kernels` to list."""
    axes = f"i64[{_MAX_RANK}]"
    params = {"source": "const Word*", "target": "Word*", "value": "u64", "count": "i64", "rank": "i32"}
    params |= {"shape": axes, "source_strides": axes, "target_strides": axes}
    constants = {"Word": np.dtype(f"u{itemsize}"), "kFill": fill, "kMaxRank": _MAX_RANK}
    return Kernel("copy.cpp", "strided_copy", _THREADS, params, constants)  # type: ignore[arg-type]


class PlanBuilder:
    """Collects launches in order, and lays out the scratch memory that they use."""

    def __init__(self) -> None:
        self._launches: list[Launch] = []
        self._write_backs: list[tuple[TensorSpec, TensorSpec]] = []
        self._buffer = f"<scratch {next(_serials)}>"  # So that an included plan can be handed a part of it.
        self._starts, self._scratch_bytes = {self._buffer: 0}, 0

    def launch(
        self,
        kernel: Kernel,
        grid: int | tuple[int, int, int],
        arguments: Mapping[str, Any],
        early_start: bool = False,
    ) -> None:
        """Adds a launch, unless its grid is empty."""
        blocks = (grid, 1, 1) if isinstance(grid, int) else grid
        self.add(Launch(kernel, blocks, arguments, early_start))

    def add(self, *launches: Launch) -> None:
        """Adds those launches whose grids are not empty."""
        for launch in launches:
            if all(launch.grid):
                self._launches.append(launch)

    def include(self, plan: Plan) -> None:
        """Adds another plan's launches, and its scratch memory. It may use this one's too."""
        start = self._reserve(plan.scratch_bytes)
        self._starts |= {buffer: start + own for buffer, own in plan.scratch_starts.items()}
        self.add(*plan.launches)

    def scratch(
        self, shape: Sequence[int], dtype: DType, aligned_rows: bool = False, zeroed: bool = False
    ) -> TensorSpec:
        """Dense scratch memory; with `aligned_rows`, each row is padded to a multiple of 16 bytes.

        It starts undefined, unless `zeroed`: then `copy_kernel(4, fill=True)` clears it here, on every call.
        """
        padded = shape
        if aligned_rows:
            padded = (*shape[:-1], shape[-1] + -shape[-1] % (ALIGNMENT // dtype.itemsize))
        nbytes = math.prod(padded) * dtype.itemsize
        offset = self._reserve(max(nbytes, 1))  # An empty tensor needs an address too.
        if zeroed:
            self.fill(TensorSpec(self._buffer, (-(-nbytes // 4),), (1,), _WORD, 0, offset), bytes(4))
        return TensorSpec(self._buffer, tuple(shape), dense_strides(padded), dtype, 0, offset)

    def staged_input(self, tensor: TensorSpec, aligned_rows: bool = False) -> TensorSpec:
        """A copy of `tensor` in scratch memory, made before the launches that follow."""
        staged = self.scratch(tensor.shape, tensor.dtype, aligned_rows)
        self.copy(tensor, staged)
        return staged

    def staged_output(self, tensor: TensorSpec, aligned_rows: bool = False) -> TensorSpec:
        """Scratch memory that is copied to `tensor` after all launches."""
        staged = self.scratch(tensor.shape, tensor.dtype, aligned_rows)
        self._write_backs.append((staged, tensor))
        return staged

    def copy(self, source: TensorSpec, target: TensorSpec) -> None:
        """Copies between any two views of one shape and dtype."""
        if (source.shape, source.dtype) != (target.shape, target.dtype):
            raise DispatcherError(
                f"a plan copies {describe(source)} to {describe(target)}; expected its like"
            )
        self._move(source, target, None)

    def fill(self, target: TensorSpec, value: float | bytes) -> None:
        """Sets every element to a number, or to these bytes."""
        raw = value if isinstance(value, bytes) else np.array(value, target.dtype).tobytes()
        self._move(target, target, int.from_bytes(raw, "little"))

    def build(self, **notes: Any) -> Plan:
        """The plan, ending with the copies that `staged_output` promised. `explain` shows the notes."""
        while self._write_backs:
            self.copy(*self._write_backs.pop(0))
        return Plan(tuple(self._launches), self._scratch_bytes, notes, self._starts)

    def _reserve(self, nbytes: int) -> int:
        start = self._scratch_bytes
        self._scratch_bytes += nbytes + -nbytes % _SCRATCH_ALIGNMENT
        return start

    def _move(self, source: TensorSpec, target: TensorSpec, value: int | None) -> None:
        axes = _merged_axes(source, target)
        if len(axes) > _MAX_RANK:
            raise UnsupportedError(f"a view with {len(axes)} unmergeable axes; the limit is {_MAX_RANK}")
        shape, source_strides, target_strides = zip(*axes, strict=True) if axes else ((), (), ())
        count, spare = math.prod(shape), _MAX_RANK - len(axes)
        arguments = {
            "source": source if value is None else None,
            "target": target,
            "value": value or 0,
            "count": count,
            "rank": len(axes),
            "shape": shape + (1,) * spare,
            "source_strides": source_strides + (0,) * spare,
            "target_strides": target_strides + (0,) * spare,
        }
        blocks = min(-(-count // _THREADS), _MAX_BLOCKS)
        self.launch(
            copy_kernel(target.dtype.itemsize, value is not None), blocks, arguments, early_start=True
        )


def _merged_axes(source: TensorSpec, target: TensorSpec) -> list[tuple[int, int, int]]:
    """Extent and both strides of each axis, in the order of the target's memory, innermost first."""
    merged: list[tuple[int, int, int]] = []
    axes = zip(target.shape, source.strides, target.strides, strict=True)
    for extent, step_from, step_to in sorted(axes, key=lambda axis: abs(axis[2])):
        if extent == 1:
            continue
        if merged and (step_from, step_to) == (merged[-1][0] * merged[-1][1], merged[-1][0] * merged[-1][2]):
            merged[-1] = (merged[-1][0] * extent, *merged[-1][1:])
        else:
            merged.append((extent, step_from, step_to))
    return merged
