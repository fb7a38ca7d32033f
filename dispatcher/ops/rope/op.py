"""The RoPE op."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from dispatcher.ops.common.rotary.angles import check_angles
from dispatcher.ops.rope import mistakes, reference, samples, screen
from dispatcher.ops.rope.config import RopeConfig
from dispatcher.ops.rope.options import TYPICAL_SIZES, options
from dispatcher.ops.rope.problem import (
    RopeCall,
    RopeProblem,
    infer_problem,
    moved_columns,
    output_name,
    shape_of,
)
from dispatcher.ops.rope.sizes import RopeSizes
from dispatcher.plugin import DATA_TYPES, Gradient, Op, Output, Work


class RopeOp(Op[RopeConfig, RopeProblem]):
    name = "rope"
    config_type = RopeConfig
    problem = staticmethod(infer_problem)
    expected = staticmethod(reference.expected)
    axes = staticmethod(mistakes.axes)
    mistakes = staticmethod(mistakes.mistakes)
    screen = staticmethod(screen.screen)
    sample_inputs = staticmethod(samples.sample_inputs)
    options = staticmethod(options)
    typical_sizes = TYPICAL_SIZES
    autocast_operands = ("k",)

    def parameters(self, config: RopeConfig) -> tuple[tuple[str, ...], tuple[str, ...]]:
        return ("q",), ("k", "positions", "inv_freq", "cos", "sin", "inplace")

    def outputs(self, config: RopeConfig, problem: RopeProblem) -> Mapping[str, Output]:
        return {
            output_name(name): Output(
                shape_of(config, problem.batch, problem.seqlen, heads),
                DATA_TYPES[config.data_type],
                in_place=name if problem.inplace else None,
            )
            for name, heads in problem.heads.items()
        }

    def overwrites(self, config: RopeConfig, given: Collection[str]) -> tuple[str, ...]:
        return tuple(name for name in ("q", "k") if name in given and "inplace" in given)

    def gradient(
        self, config: RopeConfig, given: Collection[str], wanted: Collection[str], deterministic: bool
    ) -> Gradient:
        turned = tuple(name for name in ("q", "k") if name in given)
        backward = config.model_copy(update={"inverse": not config.inverse})
        return Gradient(backward, incoming=turned, arguments=set(given) - set(turned), gives=turned)

    def work(self, call: RopeCall) -> Work:
        config, problem = call.config, call.problem
        rows = problem.batch * problem.seqlen * sum(problem.heads.values())
        values = 2 * rows * moved_columns(config, problem)
        nbytes = values * DATA_TYPES[config.data_type].itemsize
        token = 2 * min(max(problem.heads.values()), rows) * config.hdim  # The reference takes whole ones.
        return Work(6 * rows * config.pairs, nbytes, values=values, held=token)

    def sizes_type(self, config: RopeConfig) -> type[RopeSizes]:
        return RopeSizes

    def check_values(self, call: RopeCall, inputs: Mapping[str, Any]) -> None:
        check_angles(call.arguments, inputs)
