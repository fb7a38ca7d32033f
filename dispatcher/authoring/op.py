"""The op behind every `@kernel`: its config holds the signature and the reference."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from dispatcher.authoring import samples
from dispatcher.authoring.config import KernelConfig, counts, evaluate
from dispatcher.authoring.hints import lines_that_assume_32_lanes
from dispatcher.authoring.reference import expected_outputs
from dispatcher.authoring.wrapper import NUMBER
from dispatcher.errors import InputError
from dispatcher.plugin import (
    Architecture,
    Axis,
    Call,
    DType,
    Expected,
    Op,
    Output,
    Sample,
    Scalar,
    Sizes,
    TensorSpec,
    Work,
    element_type,
    expect_tensor,
)

_STEP_SECONDS = 3e-8


@dataclass(frozen=True)
class Problem:
    sizes: Mapping[str, int]
    dtypes: Mapping[str, DType]
    """Of the input tensors."""


KernelCall: TypeAlias = Call[KernelConfig, Problem]


class KernelOp(Op[KernelConfig, Problem]):
    name = "kernel"
    config_type = KernelConfig
    untrusted = True

    def title(self, config: KernelConfig) -> str:
        return config.definition.name

    def parameters(self, config: KernelConfig) -> tuple[tuple[str, ...], tuple[str, ...]]:
        return tuple(config.definition.inputs), ()

    def scalars(self, config: KernelConfig) -> Mapping[str, Scalar]:
        return {name: NUMBER for name, axes in config.definition.inputs.items() if not axes}

    def problem(self, config: KernelConfig, arguments: Mapping[str, Any]) -> Problem:
        own = config.definition
        sizes, dtypes = own.fixed_sizes, {}
        for name, axes in own.inputs.items():
            value = arguments[name]
            if not axes:
                if isinstance(value, TensorSpec):
                    raise InputError(f"{name} is a tensor on a device; expected a number, passed by value")
                continue
            dtypes[name] = value.dtype if isinstance(value, TensorSpec) else np.dtype(np.float32)
            if isinstance(value, TensorSpec) and value.ndim == len(axes):
                for axis, extent in zip(axes, value.shape, strict=True):
                    if isinstance(axis, str):
                        sizes.setdefault(axis, extent)
            shape = [sizes.get(axis, axis) if isinstance(axis, str) else axis for axis in axes]
            expect_tensor(arguments, name, element_type(dtypes[name]).dtype, shape)
        for name, size in own.out_sizes.items():
            sizes[name] = evaluate(name, size, sizes)
            if not hasattr(sizes[name], "node"):  # PyTorch's symbol for an integer, while it traces.
                sizes[name] = counts(name, sizes[name], sizes, most=1)[0]
        return Problem(sizes, dtypes)

    def outputs(self, config: KernelConfig, problem: Problem) -> Mapping[str, Output]:
        own, first = config.definition, next(iter(problem.dtypes.values()), np.dtype(np.float32))
        return {
            name: Output(
                own.shape(axes, problem.sizes),
                own.out_dtypes.get(name, problem.dtypes.get(own.in_place.get(name, ""), first)),
                own.in_place.get(name),
            )
            for name, axes in own.outputs.items()
        }

    def overwrites(self, config: KernelConfig, given: Collection[str]) -> tuple[str | None, ...]:
        own = config.definition
        return tuple([own.in_place.get(name) for name in own.outputs])

    def work(self, call: KernelCall) -> Work:
        values = (*call.arguments.values(), *call.outputs.values())
        tensors = [value for value in values if isinstance(value, TensorSpec)]
        flops = evaluate("flops", call.config.definition.flops, call.problem.sizes)
        # The reference is one function, so it holds everything at once, and no sample is any quicker.
        held = sum(tensor.size for tensor in tensors)
        return Work(flops, sum(tensor.nbytes for tensor in tensors), reference_seconds=math.ulp(0), held=held)

    def tuning_sizes(self, call: KernelCall) -> Mapping[str, int | str]:
        """Exact, since other constants may be wrong for sizes that they were not checked on."""
        return {name: str(call.problem.sizes[name]) for name in call.config.definition.sizes}

    def expected(
        self, call: KernelCall, inputs: Mapping[str, Any], sample: Sample | None
    ) -> Iterator[Expected]:
        return expected_outputs(call.config.definition, inputs, call.outputs)

    def axes(self, call: KernelCall) -> Mapping[str, Sequence[Axis]]:
        """A fixed size has no name, nor has one that stands twice."""
        return {
            name: [axis if isinstance(axis, str) and axes.count(axis) == 1 else "" for axis in axes]
            for name, axes in call.config.definition.outputs.items()
        }

    def hint(self, call: KernelCall, arch: Architecture) -> str | None:
        lines = lines_that_assume_32_lanes(call.config.definition)
        if arch.wave_size == 32 or not lines:
            return None
        heading = f"A wave of {arch.name} has {arch.wave_size} lanes; these lines may assume 32 for warpSize:"
        return "\n  ".join([heading, *lines])

    def sizes_type(self, config: KernelConfig) -> type[Sizes]:
        return samples.sizes_type(config.definition)

    def sample_work(self, config: KernelConfig, rng: np.random.Generator, **sizes: Any) -> Work | None:
        """Nothing tells a kernel's work, so it counts as a loop over every size, as a matrix product is."""
        work = super().sample_work(config, rng, **sizes)
        steps = math.prod(samples.sizes_of(config.definition, sizes).values())
        return work and replace(work, emulator_seconds=max(work.emulator_seconds, steps * _STEP_SECONDS))

    def sample_inputs(self, config: KernelConfig, rng: np.random.Generator, **sizes: Any) -> dict[str, Any]:
        return samples.sample_inputs(config.definition, rng, sizes)
