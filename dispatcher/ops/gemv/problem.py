"""The sizes of one GEMV call, and the checks of its arguments."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from dispatcher.errors import InputError
from dispatcher.ops.common.quantized.formats import FORMATS, INT8, Format
from dispatcher.ops.common.quantized.op import BYTES, MAX_EXTENT, weight_sizes
from dispatcher.ops.gemv.affine import check_affine
from dispatcher.ops.gemv.config import GemvConfig
from dispatcher.plugin import DATA_TYPES, Call, TensorSpec, expect_tensor

EXACT_VECTORS = 8
"""With more, a kernel may round the weights to the type of x."""
_PER_VECTOR = ("input_scale", "input_zero_point")


@dataclass(frozen=True)
class GemvProblem:
    rows: int
    length: int
    vectors: int
    vector_shape: tuple[int, ...]
    """The leading axes of x and of y."""
    integer: bool
    """x has 8 bits."""


GemvCall: TypeAlias = Call[GemvConfig, GemvProblem]


def infer_problem(config: GemvConfig, arguments: Mapping[str, Any]) -> GemvProblem:
    format, dtype = FORMATS[config.weight_format], DATA_TYPES[config.data_type]
    rows, length = weight_sizes(format, arguments)
    x = expect_tensor(arguments, "x", (dtype, *BYTES) if format is INT8 else dtype)
    if x.packing is not None:
        raise InputError("x is a packed weight; expected a tensor")
    if not x.ndim:
        raise InputError(f"x has shape {x.shape}; expected [..., {length}]")
    if x.shape[-1] != length:
        raise InputError(_length_mismatch(format, length, x.shape[-1]))
    problem = GemvProblem(rows, length, math.prod(x.shape[:-1]), x.shape[:-1], x.dtype in BYTES)
    if problem.vectors > MAX_EXTENT:
        raise InputError(f"M is {problem.vectors}; expected at most {MAX_EXTENT}")
    for name in _PER_VECTOR:
        if name in arguments and not problem.integer:
            raise InputError(f"{name} is for an int8 or uint8 x; x has dtype {x.dtype}, and is used as it is")
    shaped = per_vector_tensors(arguments, problem.vector_shape)
    flat = {name: replace(tensor, shape=(problem.vectors,)) for name, tensor in shaped.items()}
    check_affine({**arguments, **flat}, dtype, rows, problem.vectors)
    return problem


def per_vector_tensors(arguments: Mapping[str, Any], vector_shape: tuple[int, ...]) -> dict[str, TensorSpec]:
    """The scales and zero points that have the several leading axes of x."""
    shapes = (vector_shape, (*vector_shape, 1)) if len(vector_shape) > 1 else ()
    given = ((name, arguments.get(name)) for name in _PER_VECTOR)
    return {name: value for name, value in given if isinstance(value, TensorSpec) and value.shape in shapes}


def _length_mismatch(format: Format, length: int, given: int) -> str:
    message = f"x has length {given}; expected {length}, the K of weight"
    if format is INT8:
        return message
    message += f", whose rows have {format.row_bytes(length)} bytes of {format.name}. "
    if given % format.block_length:
        return message + f"In that format K is a multiple of {format.block_length}"
    return message + f"K = {given} takes {format.row_bytes(given)} bytes"
