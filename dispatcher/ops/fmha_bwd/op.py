"""The op that gives attention's gradients."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from dispatcher.ops.common.attention.arguments import SCALARS
from dispatcher.ops.common.attention.mod_indices import check_indices
from dispatcher.ops.common.attention.mods import mod_tensors
from dispatcher.ops.common.attention.sequences import Lengths, lengths_of
from dispatcher.ops.common.attention.work import count_work, even_lengths
from dispatcher.ops.fmha_bwd.config import FmhaBackwardConfig
from dispatcher.ops.fmha_bwd.options import TYPICAL_SIZES, options
from dispatcher.ops.fmha_bwd.problem import (
    OPTIONAL,
    REQUIRED,
    BackwardCall,
    BackwardProblem,
    forward_call,
    gradients,
    infer_problem,
)
from dispatcher.ops.fmha_bwd.sizes import BackwardSizes
from dispatcher.plugin import Architecture, Axis, Expected, Mistake, Op, Output, Sample, Scalar, Screen, Work


class FmhaBackwardOp(Op[FmhaBackwardConfig, BackwardProblem]):
    name = "fmha_bwd"
    config_type = FmhaBackwardConfig
    problem = staticmethod(infer_problem)
    symbolic_outputs = staticmethod(gradients)
    options = staticmethod(options)
    typical_sizes = TYPICAL_SIZES

    def parameters(self, config: FmhaBackwardConfig) -> tuple[tuple[str, ...], tuple[str, ...]]:
        return REQUIRED, (*OPTIONAL, *mod_tensors(config))

    def scalars(self, config: FmhaBackwardConfig) -> Mapping[str, Scalar]:
        return SCALARS

    def outputs(self, config: FmhaBackwardConfig, problem: BackwardProblem) -> Mapping[str, Output]:
        return dict(problem.gradients)

    def check_values(self, call: BackwardCall, inputs: Mapping[str, Any]) -> None:
        check_indices(forward_call(call), inputs)

    def work(self, call: BackwardCall) -> Work:
        return _work(call, even_lengths(forward_call(call)))

    def work_of_values(self, call: BackwardCall, inputs: Mapping[str, Any]) -> Work:
        return _work(call, lengths_of(forward_call(call), inputs))

    def expected(
        self, call: BackwardCall, inputs: Mapping[str, Any], sample: Sample | None
    ) -> Iterable[Expected]:
        from dispatcher.ops.fmha_bwd.reference import expected

        return expected(call, inputs, sample)

    def axes(self, call: BackwardCall) -> Mapping[str, tuple[Axis, ...]]:
        from dispatcher.ops.fmha_bwd.mistakes import axes

        return axes(call)

    def mistakes(self, call: BackwardCall, inputs: Mapping[str, Any]) -> Iterable[Mistake]:
        from dispatcher.ops.fmha_bwd.mistakes import mistakes

        return mistakes(call, inputs)

    def screen(self, call: BackwardCall, arch: Architecture) -> Screen | None:
        from dispatcher.ops.fmha_bwd.screen import screen

        return screen(call)

    def sample_inputs(
        self, config: FmhaBackwardConfig, rng: np.random.Generator, **sizes: Any
    ) -> dict[str, Any]:
        from dispatcher.ops.fmha_bwd.samples import sample_inputs

        return sample_inputs(config, rng, sizes)

    def sizes_type(self, config: FmhaBackwardConfig) -> type[BackwardSizes]:
        return BackwardSizes


def _work(call: BackwardCall, lengths: Lengths) -> Work:
    """Five products for the forward pass's two. The reference passes over the pairs for each kind of sum."""
    forward, passes = count_work(forward_call(call), lengths), 2 + call.config.bias_grad
    moved = forward.bytes + call.arguments["dout"].nbytes + sum(each.nbytes for each in call.outputs.values())
    return Work(
        2.5 * forward.flops,
        moved,
        reference_seconds=1.5 * passes * forward.reference_seconds,
        emulator_seconds=1.5 * passes * forward.emulator_seconds,
        working_bytes=2 * forward.working_bytes,
    )
