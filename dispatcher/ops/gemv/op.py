"""GEMV as the core sees it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dispatcher.ops.common.quantized.formats import FORMATS, INT8
from dispatcher.ops.common.quantized.op import QuantizedOp
from dispatcher.ops.gemv import mistakes, reference, samples, screen
from dispatcher.ops.gemv.affine import AFFINE, AFFINE_SCALARS, check_zero_points
from dispatcher.ops.gemv.config import GemvConfig
from dispatcher.ops.gemv.options import TYPICAL_SIZES, options
from dispatcher.ops.gemv.problem import GemvCall, GemvProblem, infer_problem
from dispatcher.ops.gemv.sizes import sizes_type
from dispatcher.plugin import (
    DATA_TYPES,
    Output,
    Scalar,
    Work,
)


class GemvOp(QuantizedOp[GemvConfig, GemvProblem]):
    name = "gemv"
    config_type = GemvConfig
    problem = staticmethod(infer_problem)
    expected = staticmethod(reference.expected)
    axes = staticmethod(mistakes.axes)
    mistakes = staticmethod(mistakes.mistakes)
    screen = staticmethod(screen.screen)
    sample_inputs = staticmethod(samples.sample_inputs)
    sizes_type = staticmethod(sizes_type)
    options = staticmethod(options)
    typical_sizes = TYPICAL_SIZES

    def parameters(self, config: GemvConfig) -> tuple[tuple[str, ...], tuple[str, ...]]:
        return ("weight", "x"), tuple(AFFINE) if config.weight_format == INT8.name else ()

    def scalars(self, config: GemvConfig) -> Mapping[str, Scalar]:
        return AFFINE_SCALARS

    def outputs(self, config: GemvConfig, problem: GemvProblem) -> Mapping[str, Output]:
        return {"y": Output((*problem.vector_shape, problem.rows), DATA_TYPES[config.data_type])}

    def tuning_sizes(self, call: GemvCall) -> Mapping[str, int | str]:
        return {"n": str(call.problem.rows), "k": str(call.problem.length), "m": call.problem.vectors}

    def work(self, call: GemvCall) -> Work:
        problem = call.problem
        weight_bytes = problem.rows * FORMATS[call.config.weight_format].row_bytes(problem.length)
        nbytes = weight_bytes + call.arguments["x"].nbytes + call.outputs["y"].nbytes
        rows, length, vectors = problem.rows, problem.length, problem.vectors
        values = rows * length + vectors * (rows + length)
        held = length * (1 + min(vectors, reference.MIN_CHUNK_VECTORS))
        return Work(2 * rows * length * vectors, nbytes, values=values, held=held)

    def check_values(self, call: GemvCall, inputs: Mapping[str, Any]) -> None:
        check_zero_points(call.arguments, inputs)
