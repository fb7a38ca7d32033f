"""The sizes of one call, and the part that each argument plays in it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from dispatcher.errors import InputError
from dispatcher.ops.reduce.config import ReduceConfig, RowConfig, numbered, traced
from dispatcher.plugin import DATA_TYPES, Call, DType, Scalar, TensorSpec, expect_tensor

OUTPUT = "out"
SEED = "grad_output"
"""The backward pass's name for the gradient of the output."""
SCALAR = Scalar(infinite=True, or_axes=True)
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
    scalars: tuple[str, ...]
    per_element: tuple[bool, ...]
    """For each output, whether it varies along the row. If not, it has one value for each row."""
    vector_dtypes: tuple[DType, ...]
    as_floats: bool = False
    """For the backward pass: each row has several values, in float32 from its element of the output on."""

    @property
    def length(self) -> int:
        return self.shape[-1]

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def outputs(self) -> dict[str, bool]:
        """`per_element` by name."""
        return dict(zip(numbered(OUTPUT, len(self.per_element)), self.per_element, strict=True))

    @property
    def seeds(self) -> dict[str, bool]:
        """The same by the names of the outputs' gradients."""
        return dict(zip(numbered(SEED, len(self.per_element)), self.per_element, strict=True))

    def output_shape(self, per_element: bool) -> tuple[int, ...]:
        return self.shape if per_element else self.shape[:-1]


ReduceCall: TypeAlias = Call[ReduceConfig, ReduceProblem]


def seeds_of(config: RowConfig) -> tuple[str, ...]:
    return numbered(SEED, len(traced(config).roots))


def infer_problem(config: RowConfig, arguments: Mapping[str, Any]) -> ReduceProblem:
    function, dtype = traced(config), DATA_TYPES[config.data_type]
    row, *others = function.parameters
    shape = expect_tensor(arguments, row, dtype).shape
    if not shape:
        raise InputError(f"{row} has no axes; expected at least one, the row")
    tensors, scalars = [row], []
    vectors: list[str] = []
    mixed: list[str] = []
    for name in others:
        value = arguments.get(name)
        if not isinstance(value, TensorSpec) or not value.shape:
            scalars.append(name)
            if value is None:
                SCALAR.check(name, function.defaults[name])
        elif value.shape == shape[-1:] and value.dtype != dtype:
            expect_tensor(arguments, name, _VECTOR_DTYPES)
            mixed.append(name)
        elif value.shape in (shape, shape[-1:]):
            expect_tensor(arguments, name, dtype)
            (tensors if value.shape == shape else vectors).append(name)
        else:
            raise InputError(
                f"{name} has shape {value.shape}; expected a vector of length {shape[-1]}, "
                f"a tensor of {row}'s shape {shape}, or a scalar"
            )
    vectors += mixed
    per_element = tuple(map(function.varying(tensors + vectors).__contains__, function.roots))
    dtypes = tuple(arguments[name].dtype for name in vectors)
    return ReduceProblem(
        shape, tuple(tensors), tuple(vectors), len(mixed), tuple(scalars), per_element, dtypes
    )
