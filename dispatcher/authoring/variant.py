"""Plans the launch of a user's kernel."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cache, partial
from typing import Any

import numpy as np

from dispatcher.authoring.alternatives import tuned_definition
from dispatcher.authoring.config import KernelConfig, counts
from dispatcher.authoring.hints import declared_types
from dispatcher.authoring.op import KernelCall, Problem
from dispatcher.authoring.tiled import as_tiled_input, matrix_argument
from dispatcher.authoring.wrapper import argument, wrap
from dispatcher.errors import InputError
from dispatcher.plugin import (
    Architecture,
    DType,
    Plan,
    PlanBuilder,
    TensorSpec,
    Variant,
    element_type,
    is_float,
)

_MAX_THREADS = 1024


class Source(Variant[KernelConfig, Problem]):
    op = "kernel"
    name = "source"
    takes_scalars = True

    def refusal(self, call: KernelCall, arch: Architecture) -> str | None:
        return None

    def plan(self, call: KernelCall, arch: Architecture) -> Plan:
        own, sizes = call.config.definition, call.problem.sizes
        if own.alternatives:
            own = call.for_any_sizes(tuned_definition, arch)
            sizes = {**sizes, **own.fixed_sizes}
        block = counts("threads", own.threads, sizes)
        if not 0 < math.prod(block) <= _MAX_THREADS:
            raise InputError(f"threads is {block}; expected 1 to {_MAX_THREADS} in all")
        builder = PlanBuilder()
        values: dict[str, Any] = {**sizes, **call.arguments}
        for name, tensor in call.arguments.items():
            if name in own.tiled:
                values[name] = as_tiled_input(tensor, builder)
            elif isinstance(tensor, TensorSpec) and not _is_as_allocated(tensor):
                values[name] = builder.staged_input(tensor)
        for name, tensor in call.outputs.items():
            if name in own.in_place:
                values[name] = values[own.in_place[name]]
                continue
            values[name] = tensor if _is_as_allocated(tensor) else builder.staged_output(tensor)
            if own.zero_outputs:
                builder.fill(values[name], 0)
        arguments = [
            (partial(matrix_argument, arch) if name in own.tiled else argument)(
                own, index, name, values[name]
            )
            for index, name in enumerate(own.arguments)
        ]
        shared = counts("shared_bytes", own.shared_bytes, sizes, most=1)[0]
        kernel = wrap(own, arguments, block, shared or (arch.shared_per_block if own.tiled else 0))
        types, passed = declared_types(own), dict[str, Any]()
        for name, each in zip(own.arguments, arguments, strict=True):
            passed |= each.values
            if name in call.scalars:
                passed[each.field] = call.computed(partial(_number, name, types.get(name)))
            elif name in sizes:
                _number(name, types.get(name), sizes)
        builder.launch(kernel, counts("grid", own.grid, sizes), passed)
        for name in own.in_place:
            if not _is_as_allocated(call.outputs[name]):
                builder.copy(values[name], call.outputs[name])
        dtypes = (values[name].dtype.name for name in own.tiled if name in own.inputs)
        products = "; ".join(dict.fromkeys(map(arch.describe_products, dtypes)))
        notes = {"products": products} if products else {}
        if own.alternatives:
            notes["constants"] = " ".join(f"{name}={own.constants[name]}" for name in own.alternatives)
        return builder.build(threads=block, **notes)


def _is_as_allocated(tensor: TensorSpec) -> bool:
    """CUDA kernels count on the alignment of an allocation when they load a float4."""
    return tensor.is_dense and not tensor.misalignment


def _number(name: str, declared: DType | None, numbers: Mapping[str, Any]) -> Any:
    """The compiler knows no more of a number than which integer types of 32 or 64 bits hold it."""
    value = numbers[name]
    low, high = _range(declared)
    if not low <= value <= high and not math.isinf(value):
        raise InputError(f"{name} is {value}, which does not fit its parameter's type, {declared}")
    return value


@cache
def _range(dtype: DType | None) -> tuple[float, float]:
    if dtype is not None and is_float(dtype):
        kind = element_type(dtype)
        largest = kind.largest * (1 + kind.unit_roundoff / 2)  # As 3.4028235e38 is, which rounds down.
        return -largest, largest
    if dtype is None or dtype.itemsize >= 4:
        return -math.inf, math.inf
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
