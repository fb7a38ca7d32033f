"""The sizes of one lookup, and the checks of its arguments."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from dispatcher.errors import InputError
from dispatcher.ops.common.quantized.formats import FORMATS
from dispatcher.ops.common.quantized.op import weight_sizes
from dispatcher.ops.dequantize.config import DequantizeConfig
from dispatcher.plugin import Call, expect_tensor


@dataclass(frozen=True)
class DequantizeProblem:
    rows: int
    length: int
    chosen: tuple[int, ...]
    """The shape of `indices`."""


DequantizeCall: TypeAlias = Call[DequantizeConfig, DequantizeProblem]


def infer_problem(config: DequantizeConfig, arguments: Mapping[str, Any]) -> DequantizeProblem:
    rows, length = weight_sizes(FORMATS[config.weight_format], arguments)
    indices = expect_tensor(arguments, "indices", (np.dtype(np.int32), np.dtype(np.int64)))
    if indices.packing is not None:
        raise InputError("indices is a packed weight; expected a tensor")
    return DequantizeProblem(rows, length, indices.shape)
