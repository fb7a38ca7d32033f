"""The axes of a GEMV's output, and the usual faults of its kernels."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from dispatcher.ops.common.diagnosis import ROW, ignored, ragged_tiles
from dispatcher.ops.common.quantized.formats import FORMATS, INT8, Format
from dispatcher.ops.common.quantized.mistakes import misreadings
from dispatcher.ops.gemv.affine import AFFINE, affine_values
from dispatcher.ops.gemv.problem import GemvCall
from dispatcher.ops.gemv.reference import expected
from dispatcher.plugin import Axis, Mistake

_STEPS = (16, 32, 64, 128, 256, 512, 1024)


def axes(call: GemvCall) -> Mapping[str, tuple[Axis, ...]]:
    leading = len(call.problem.vector_shape)
    named: tuple[Axis, ...] = ("",) * leading + (("vector", "vectors"), ROW)
    return {"y": named[-leading - 1 :]}


def mistakes(call: GemvCall, inputs: Mapping[str, Any]) -> Iterator[Mistake]:
    format, problem = FORMATS[call.config.weight_format], call.problem
    yield from _of_int8(inputs) if format is INT8 else _of_blocks(format)
    for step, rest in ragged_tiles(problem.length, _STEPS):
        x = inputs["x"].astype(np.int32 if problem.integer else inputs["x"].dtype).reshape(-1, problem.length)
        x[:, -rest:] = affine_values(inputs, "input_zero_point", np.arange(len(x)))
        yield Mistake(
            f"the end of K is left out, after the last whole step of {step}",
            inputs={"x": x.reshape(inputs["x"].shape)},
        )


def _of_int8(inputs: Mapping[str, Any]) -> Iterator[Mistake]:
    yield from ignored(inputs, *AFFINE)
    for name in AFFINE:
        if np.size(inputs.get(name, 0)) > 1:
            yield Mistake(
                f"the first value of {name} is used for all", inputs={name: inputs[name].ravel()[:1]}
            )
    for name in ("weight", "x"):
        if inputs[name].dtype.kind in "iu":
            other = "uint8" if inputs[name].dtype == np.int8 else "int8"
            yield Mistake(f"{name} is read as {other}", inputs={name: inputs[name].view(other)})


def _of_blocks(format: Format) -> Iterator[Mistake]:
    for description, misread in misreadings(format):
        yield Mistake(description, expected=partial(expected, format=misread))
