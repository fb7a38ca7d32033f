"""Plans the launch of a user's kernel."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from numbers import Integral
from typing import Any

from dispatcher.authoring.config import Extent, KernelConfig
from dispatcher.authoring.op import KernelCall, Problem
from dispatcher.authoring.wrapper import wrap
from dispatcher.errors import InputError
from dispatcher.plugin import Architecture, Plan, PlanBuilder, TensorSpec, Variant

_MAX_THREADS = 1024


class Source(Variant[KernelConfig, Problem]):
    op = "kernel"
    name = "source"

    def refusal(self, call: KernelCall, arch: Architecture) -> str | None:
        return None

    def plan(self, call: KernelCall, arch: Architecture) -> Plan:
        own, sizes = call.config.definition, call.problem.sizes
        builder = PlanBuilder()
        values: dict[str, Any] = {**sizes, **call.problem.numbers}
        for name, tensor in call.arguments.items():
            if isinstance(tensor, TensorSpec):
                values[name] = tensor if _is_as_allocated(tensor) else builder.staged_input(tensor)
        for name, tensor in call.outputs.items():
            values[name] = tensor if _is_as_allocated(tensor) else builder.staged_output(tensor)
            if own.zero_outputs:
                builder.fill(values[name], 0)
        block = _triple("threads", own.threads, sizes)
        if not 0 < block[0] * block[1] * block[2] <= _MAX_THREADS:
            raise InputError(f"threads is {block}; expected 1 to {_MAX_THREADS} in all")
        shared_bytes = _triple("shared_bytes", own.shared_bytes, sizes)[0]
        passed = {name: values[name] for name in own.arguments}
        kernel, arguments = wrap(own.name, own.source, passed, block, shared_bytes, own.constants)
        builder.launch(kernel, _triple("grid", own.grid, sizes), arguments)
        return builder.build(threads=block)


def _is_as_allocated(tensor: TensorSpec) -> bool:
    """CUDA kernels count on the alignment of an allocation when they load a float4."""
    return tensor.is_dense and not tensor.misalignment


def _triple(label: str, extent: Extent, sizes: Mapping[str, int]) -> tuple[int, int, int]:
    value: Any = extent
    if callable(extent):
        names = inspect.signature(extent).parameters
        value = extent(**{name: sizes[name] for name in names if name in sizes})
    parts = tuple(value) if isinstance(value, tuple | list) else (value,)
    if not 1 <= len(parts) <= 3 or not all(isinstance(part, Integral) and int(part) >= 0 for part in parts):
        raise InputError(f"{label} is {value!r}; expected one to three integers from 0 up")
    x, y, z = (*map(int, parts), 1, 1)[:3]
    return x, y, z
