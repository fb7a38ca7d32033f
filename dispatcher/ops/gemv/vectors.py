"""The kernels see one axis of vectors, however many leading axes x has."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import pairwise

from dispatcher.ops.gemv.problem import GemvCall, per_vector_tensors
from dispatcher.plugin import Call, Kernel, PlanBuilder, TensorSpec, copy_kernel


def flat_call(call: GemvCall, builder: PlanBuilder, reads_y: bool = False) -> GemvCall:
    """The call with x as [M, K] and y as [M, N]. A view whose axes do not merge goes through a copy."""
    axes = len(call.problem.vector_shape)
    if axes == 1:
        return call

    def flat(tensor: TensorSpec, stage: Callable[[TensorSpec], TensorSpec]) -> TensorSpec:
        merged = _merged(tensor, axes) or _merged(stage(tensor), axes)
        assert merged
        return merged

    tensors = {"x": call.arguments["x"], **per_vector_tensors(call.arguments, call.problem.vector_shape)}
    arguments = {name: flat(tensor, builder.staged_input) for name, tensor in tensors.items()}
    y = flat(call.outputs["y"], builder.staged_input if reads_y else builder.staged_output)
    return with_tensors(call, y, **arguments)


def with_tensors(call: GemvCall, y: TensorSpec, **arguments: TensorSpec) -> GemvCall:
    return Call(call.config, call.problem, {**call.arguments, **arguments}, {"y": y}, call.scalars)


def readable_x(call: GemvCall, builder: PlanBuilder) -> TensorSpec:
    """A flat call's x, with aligned rows. Floats are read eight at a time, so zeros may follow K."""
    problem = call.problem
    x: TensorSpec = call.arguments["x"]
    padding = 0 if problem.integer else -problem.length % 8
    if x.has_aligned_rows() and not padding:
        return x
    staged = builder.scratch((problem.vectors, problem.length + padding), x.dtype, aligned_rows=True)
    builder.copy(x, staged.narrow(1, 0, problem.length))
    builder.fill(staged.narrow(1, problem.length, padding), 0)
    return staged


def copy_kernels(call: GemvCall) -> list[Kernel]:
    """Those that the two functions above may launch, and the one that clears y."""
    y = call.outputs["y"]
    copied = [call.arguments["x"], *per_vector_tensors(call.arguments, call.problem.vector_shape).values()]
    copied += [y] if y.ndim > 2 else []
    return [*(copy_kernel(each.dtype.itemsize) for each in copied), copy_kernel(y.dtype.itemsize, fill=True)]


def _merged(tensor: TensorSpec, axes: int) -> TensorSpec | None:
    """The view with its first `axes` axes as one, if there is one."""
    long = [(n, stride) for n, stride in zip(tensor.shape[:axes], tensor.strides, strict=False) if n > 1]
    if any(outer != n * stride for (_, outer), (n, stride) in pairwise(long)):
        return None
    shape = (math.prod(tensor.shape[:axes]), *tensor.shape[axes:])
    return tensor.view(shape, (long[-1][1] if long else 0, *tensor.strides[axes:]))
