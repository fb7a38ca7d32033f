"""The sizes of a reduction's sample inputs, and which of them are scalars."""

import inspect
from typing import Any

import numpy as np
from pydantic import Field

from dispatcher.ops.reduce.config import RowConfig, traced
from dispatcher.plugin import DATA_TYPES, Extent, Sizes, TensorSpec
from dispatcher.tracing.row import RowFunction

_USUAL_SCALARS = {"eps": 1e-5, "epsilon": 1e-5}
_SCALAR = 1.5
RESIDUAL = "residual"
"""The usual name of a tensor like the row."""
_SCALAR_ANNOTATIONS = (float, int, "float", "int")
_DRAWS_PER_ROW = 3
"""Even for an empty one."""


class ReduceSizes(Sizes):
    rows: Extent = 19
    length: Extent = 1000

    def outline(self, config: RowConfig, rng: np.random.Generator) -> dict[str, Any]:
        function, dtype = traced(config), DATA_TYPES[config.data_type]
        (row, *others), length = function.parameters, max(self.length, _DRAWS_PER_ROW)
        outline: dict[str, Any] = {row: TensorSpec.dense(row, (self.rows, length), dtype)}
        for name in others:
            scalar = sample_scalar(function, name)
            shape = (self.rows, length) if name == RESIDUAL else (length,)
            outline[name] = TensorSpec.dense(name, shape, dtype) if scalar is None else scalar
        return outline


class NormSizes(ReduceSizes):
    eps: float | None = Field(default=None, ge=0, le=1e30)
    """The usual one is too small to show in the output."""


def sizes_type(config: RowConfig) -> type[ReduceSizes]:
    return NormSizes if "eps" in traced(config).parameters[1:] else ReduceSizes


def sample_scalar(function: RowFunction, name: str) -> float | None:
    if name in function.defaults:
        return function.defaults[name]
    if name in _USUAL_SCALARS:
        return _USUAL_SCALARS[name]
    annotation = inspect.signature(function.function).parameters[name].annotation
    return _SCALAR if annotation in _SCALAR_ANNOTATIONS else None
