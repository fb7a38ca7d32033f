"""A new op, `silu(gate) * up`. Its one kernel runs on every backend that runs kernels."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np

from dispatcher import ReduceBackwardConfig, fn
from dispatcher.plugin import (
    DATA_TYPES,
    Architecture,
    Call,
    Expected,
    Extent,
    Gradient,
    Kernel,
    Op,
    OpConfig,
    Output,
    Plan,
    PlanBuilder,
    Sample,
    Sizes,
    Variant,
    Work,
    expect_tensor,
    hookimpl,
    rounding_bound,
)

__all__ = ["SwigluConfig"]

API_VERSION = 1

_THREADS = 256


class SwigluConfig(OpConfig):
    """`run(gate, up)` takes two tensors of one shape."""

    op: Literal["swiglu"] = "swiglu"
    data_type: Literal["fp16", "bf16", "fp32"] = "bf16"


class SwigluSizes(Sizes):
    rows: Extent = 7
    columns: Extent = 1000


Shape: TypeAlias = tuple[int, ...]
SwigluCall: TypeAlias = Call[SwigluConfig, Shape]


class Swiglu(Op[SwigluConfig, Shape]):
    name = "swiglu"
    config_type = SwigluConfig

    def parameters(self, config: SwigluConfig) -> tuple[tuple[str, ...], tuple[str, ...]]:
        return ("gate", "up"), ()

    def problem(self, config: SwigluConfig, arguments: Mapping[str, Any]) -> Shape:
        gate = expect_tensor(arguments, "gate", DATA_TYPES[config.data_type])
        return expect_tensor(arguments, "up", gate.dtype, gate.shape).shape

    def outputs(self, config: SwigluConfig, problem: Shape) -> Mapping[str, Output]:
        return {"output": Output(problem, DATA_TYPES[config.data_type])}

    def work(self, call: SwigluCall) -> Work:
        count = math.prod(call.problem)
        return Work(flops=5 * count, bytes=3 * call.outputs["output"].nbytes)

    def expected(
        self, call: SwigluCall, inputs: Mapping[str, Any], sample: Sample | None
    ) -> Iterator[Expected]:
        index: tuple[Any, ...] = (...,)
        if sample and call.problem:
            index = (sample.rows(call.problem[0], include=sample.suspects["output"][:, 0]),)
        gate, up = (inputs[name][index].astype(np.float64) for name in ("gate", "up"))
        value = gate * np.exp(-np.logaddexp(0, -gate)) * up
        # The exponent's rounding grows with the gate, and a tiny sigmoid may be flushed to zero.
        error = abs(value) * (abs(gate) + 8) * 2.0**-22 + (abs(gate) + 1) * abs(up) * 2.0**-126
        yield Expected("output", index, value, rounding_bound(value, error, call.outputs["output"].dtype))

    def gradient(
        self, config: SwigluConfig, given: Collection[str], wanted: Collection[str], deterministic: bool
    ) -> Gradient:
        # Any op will do. This one differentiates a Python function, so it takes no kernel of ours.
        backward = ReduceBackwardConfig(
            data_type=config.data_type, function=lambda gate, up: gate * fn.sigmoid(gate) * up
        )
        return Gradient(backward, incoming=["grad_output"], arguments=given, gives=["gate", "up"])

    def sizes_type(self, config: SwigluConfig) -> type[SwigluSizes]:
        return SwigluSizes

    def sample_inputs(self, config: SwigluConfig, rng: np.random.Generator, **sizes: Any) -> dict[str, Any]:
        read = SwigluSizes.read(config, sizes)
        gate, up = (4 * rng.standard_normal((2, read.rows, read.columns))).astype(
            DATA_TYPES[config.data_type]
        )
        return {"gate": gate, "up": up}


class Elementwise(Variant[SwigluConfig, Shape]):
    op = "swiglu"
    name = "elementwise"

    def refusal(self, call: SwigluCall, arch: Architecture) -> str | None:
        return None

    def plan(self, call: SwigluCall, arch: Architecture) -> Plan:
        out = call.outputs["output"]
        params = {"gate": "const Element*", "up": "const Element*", "out": "Element*", "count": "i64"}
        kernel = Kernel(
            "swiglu.cpp",
            "swiglu",
            _THREADS,
            params,
            {"Element": out.dtype},
            include_dirs=(Path(__file__).parent,),
        )
        # The kernel knows dense tensors alone, so any other view goes through a copy.
        builder = PlanBuilder()
        arguments = {name: x if x.is_dense else builder.staged_input(x) for name, x in call.arguments.items()}
        arguments |= {"out": out if out.is_dense else builder.staged_output(out), "count": out.size}
        builder.launch(kernel, min(math.ceil(out.size / _THREADS), 32 * arch.units), arguments)
        return builder.build()


@hookimpl
def dispatcher_ops() -> list[Swiglu]:
    return [Swiglu()]


@hookimpl
def dispatcher_variants() -> list[Elementwise]:
    return [Elementwise()]
