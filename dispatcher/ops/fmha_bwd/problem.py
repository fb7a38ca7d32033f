"""A backward call, and the forward call that it belongs to."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from dispatcher.errors import InputError
from dispatcher.ops.common.attention import arguments as forward
from dispatcher.ops.common.attention.problem import AttentionCall, FmhaProblem
from dispatcher.ops.fmha_bwd.config import FmhaBackwardConfig
from dispatcher.plugin import DATA_TYPES, Call, Output, TensorSpec, expect_tensor

REQUIRED = ("dout", *forward.REQUIRED, "o", "lse")
OPTIONAL = (*(name for name in forward.OPTIONAL if name not in ("block_table", "num_splits")), "dlse")


@dataclass(frozen=True)
class BackwardProblem:
    sizes: FmhaProblem
    gradients: tuple[tuple[str, Output], ...]


BackwardCall: TypeAlias = Call[FmhaBackwardConfig, BackwardProblem]


def infer_problem(config: FmhaBackwardConfig, arguments: Mapping[str, Any]) -> BackwardProblem:
    sizes = forward.infer_problem(config, arguments)
    for name in ("dout", "o"):
        expect_tensor(arguments, name, config.dtype, sizes.o_shape(config.layout))
    for name in {"lse", "dlse"} & arguments.keys():
        expect_tensor(arguments, name, DATA_TYPES["fp32"], sizes.lse_shape())
    return BackwardProblem(sizes, tuple(gradients(config, arguments).items()))


def gradients(config: FmhaBackwardConfig, arguments: Mapping[str, Any]) -> dict[str, Output]:
    """Each has the shape and the dtype of its argument."""
    outputs = {}
    for name in config.differentiated:
        if not isinstance(tensor := arguments.get(name), TensorSpec):
            raise InputError(f"the config asks for d{name}, and the call has no tensor {name}; expected one")
        if tensor.dtype == np.dtype(bool):
            raise InputError(f"the config asks for d{name}, and {name} is boolean; expected an additive one")
        outputs[f"d{name}"] = Output(tensor.shape, tensor.dtype)
    return outputs


def forward_call(call: BackwardCall) -> AttentionCall:
    outputs = {"out": call.arguments["o"], "lse": call.arguments["lse"]}
    return Call(call.config, call.problem.sizes, call.arguments, outputs, call.scalars)
