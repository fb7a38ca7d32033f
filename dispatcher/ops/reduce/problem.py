"""The sizes of one call, and the part that each argument plays in it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from dispatcher.errors import InputError
from dispatcher.ops.reduce.config import ReduceConfig, traced
from dispatcher.plugin import DATA_TYPES, REAL_TYPES, Call, Symbolic, TensorSpec, expect_tensor
from dispatcher.tracing.intervals import FLOAT_MAX

OUTPUT = "out"
_VECTOR_DTYPES = [DATA_TYPES[name] for name in ("fp16", "bf16", "fp32")]

MAX_CHAIN = 64
"""How many packets of a row, or partial results, one thread may combine. The error bound counts on it."""


@dataclass(frozen=True)
class ReduceProblem:
    shape: tuple[int, ...]
    tensors: tuple[str, ...]
    """The row itself, and then the other arguments of its shape."""
    vectors: tuple[str, ...]
    mixed: int
    """How many of the vectors have another dtype than the row. They come last."""
    scalars: Mapping[str, float]
    per_element: bool
    """Whether the result varies along the row. If not, there is one value for each row."""

    @property
    def length(self) -> int:
        return self.shape[-1]

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])


ReduceCall: TypeAlias = Call[ReduceConfig, ReduceProblem]


def infer_problem(config: ReduceConfig, arguments: Mapping[str, Any]) -> ReduceProblem:
    function, dtype = traced(config), DATA_TYPES[config.data_type]
    row, *others = function.parameters
    shape = expect_tensor(arguments, row, dtype).shape
    if not shape:
        raise InputError(f"{row} has no axes; expected at least one, the row")
    tensors, scalars = [row], {}
    vectors: list[str] = []
    mixed: list[str] = []
    for name in others:
        value = arguments[name] if name in arguments else function.defaults[name]
        if not isinstance(value, TensorSpec):
            scalars[name] = _scalar(name, value)
        elif value.shape == shape[-1:] and value.dtype != dtype:
            expect_tensor(arguments, name, _VECTOR_DTYPES)
            mixed.append(name)
        elif value.shape in (shape, shape[-1:]):
            expect_tensor(arguments, name, dtype)
            (tensors if value.shape == shape else vectors).append(name)
        else:
            raise InputError(
                f"{name} has shape {value.shape}; expected a vector of length {shape[-1]}, "
                f"a tensor of {row}'s shape {shape}, or a Python number"
            )
    vectors += mixed
    per_element = function.root in function.varying(tensors + vectors)
    return ReduceProblem(shape, tuple(tensors), tuple(vectors), len(mixed), scalars, per_element)


def _scalar(name: str, value: Any) -> float:
    if isinstance(value, Symbolic):
        return math.nan  # Only the outputs' shapes are asked for.
    if isinstance(value, bool) or not isinstance(value, REAL_TYPES):
        raise InputError(f"{name} is {type(value).__name__} {value!r:.60}; expected a number or a tensor")
    if isinstance(value, np.generic):
        value = float(value)  # NumPy would compare in the scalar's own type, where the limit overflows.
    if not (-FLOAT_MAX <= value <= FLOAT_MAX or value in (-math.inf, math.inf)):
        raise InputError(f"{name} is {value!r:.60}; expected a number within float32's range, or an infinity")
    return float(value)
