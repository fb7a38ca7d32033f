"""The op behind every `@kernel`: its config holds the signature and the reference."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np

from dispatcher.authoring.config import KernelConfig
from dispatcher.authoring.reference import expected_outputs
from dispatcher.errors import InputError
from dispatcher.plugin import (
    Architecture,
    Call,
    DType,
    Expected,
    Op,
    Output,
    Sample,
    TensorSpec,
    Work,
    expect_number,
    expect_sizes,
    expect_tensor,
)

_SAMPLE_SIZE = 100


@dataclass(frozen=True)
class Problem:
    sizes: Mapping[str, int]
    numbers: Mapping[str, float]
    dtype: DType
    """The first tensor's."""


KernelCall: TypeAlias = Call[KernelConfig, Problem]


class KernelOp(Op[KernelConfig, Problem]):
    name = "kernel"
    config_type = KernelConfig
    sanitized = True

    def parameters(self, config: KernelConfig) -> tuple[tuple[str, ...], tuple[str, ...]]:
        return tuple(config.definition.inputs), ()

    def problem(self, config: KernelConfig, arguments: Mapping[str, Any]) -> Problem:
        own = config.definition
        sizes = {name: value for name, value in own.constants.items() if isinstance(value, int)}
        numbers: dict[str, float] = {}
        dtypes = []
        for name, axes in own.inputs.items():
            value = arguments[name]
            if not axes:
                numbers[name] = int(value) if isinstance(value, Integral) else expect_number(arguments, name)
                continue
            dtypes.append(value.dtype if isinstance(value, TensorSpec) else np.dtype(np.float32))
            if isinstance(value, TensorSpec) and value.ndim == len(axes):
                for axis, extent in zip(axes, value.shape, strict=True):
                    if isinstance(axis, str):
                        sizes.setdefault(axis, extent)
            shape = [sizes.get(axis, axis) if isinstance(axis, str) else axis for axis in axes]
            expect_tensor(arguments, name, dtypes[-1], shape)
        return Problem(sizes, numbers, dtypes[0] if dtypes else np.dtype(np.float32))

    def outputs(self, config: KernelConfig, problem: Problem) -> Mapping[str, Output]:
        own = config.definition
        dtypes = own.out_dtypes or (problem.dtype,) * len(own.outputs)
        return {
            name: Output(
                tuple(problem.sizes[axis] if isinstance(axis, str) else axis for axis in axes), dtype
            )
            for (name, axes), dtype in zip(own.outputs.items(), dtypes, strict=True)
        }

    def work(self, call: KernelCall) -> Work:
        tensors = [
            it for it in (*call.arguments.values(), *call.outputs.values()) if isinstance(it, TensorSpec)
        ]
        return Work(flops=0, bytes=sum(tensor.nbytes for tensor in tensors), reference_seconds=0)

    def expected(
        self, call: KernelCall, inputs: Mapping[str, Any], sample: Sample | None
    ) -> Iterator[Expected]:
        return expected_outputs(call.config.definition, inputs, call.outputs)

    def likely_cause(self, call: KernelCall, arch: Architecture) -> str | None:
        lines = call.config.definition.source.lines_that_assume_32_lanes()
        if arch.wave_size == 32 or not lines:
            return None
        heading = f"A wave of {arch.name} has {arch.wave_size} lanes; these lines may assume 32 for warpSize:"
        return "\n  ".join([heading, *lines])

    def sample_inputs(self, config: KernelConfig, rng: np.random.Generator, **sizes: Any) -> dict[str, Any]:
        own = config.definition
        named = [axis for axes in own.inputs.values() for axis in axes if isinstance(axis, str)]
        expect_sizes(own.name, sizes, named)
        known = dict.fromkeys(named, _SAMPLE_SIZE) | dict(own.constants) | sizes
        if not all(isinstance(known[name], int) for name in named):
            raise InputError(f"the sizes are {sizes}; expected integers")
        arguments: dict[str, Any] = {}
        for name, axes in own.inputs.items():
            shape = [known[axis] if isinstance(axis, str) else axis for axis in axes]
            arguments[name] = rng.standard_normal(shape, np.float32) if axes else rng.standard_normal()
        return arguments
