"""The arguments of a RoPE call, checked, and its sizes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np

from dispatcher.errors import InputError
from dispatcher.ops.rope.config import RopeConfig
from dispatcher.plugin import DATA_TYPES, Array, Call, TensorSpec, expect_tensor, expect_within

Angles: TypeAlias = Literal["base", "inv_freq", "tables"]
T = TypeVar("T", TensorSpec, Array)

# Together these keep every angle below 2^47 radians, inside what the kernel can reduce.
POSITION_LIMIT = 2**31
FREQUENCY_LIMIT = 2**16

_POSITION_TYPES = (np.dtype(np.int32), np.dtype(np.int64))
_FREQUENCY_TYPES = (np.dtype(np.float32), np.dtype(np.float64))
_AXES = {"bshd": ("batch", "tokens", "heads"), "bhsd": ("batch", "heads", "tokens")}


@dataclass(frozen=True)
class RopeProblem:
    batch: int
    seqlen: int
    heads: Mapping[str, int]
    """Of `q`, and of `k` if it was given."""
    angles: Angles
    inplace: bool


RopeCall: TypeAlias = Call[RopeConfig, RopeProblem]


def output_name(tensor: str) -> str:
    return f"{tensor}_out"


def token_major(config: RopeConfig, tensor: T) -> T:
    """A view as [batch, tokens, heads, hdim] of a tensor in the config's layout."""
    return tensor if config.layout == "bshd" else tensor.transpose(0, 2, 1, 3)


def shape_of(config: RopeConfig, batch: int, seqlen: int, heads: int) -> tuple[int, ...]:
    if config.layout == "bshd":
        return batch, seqlen, heads, config.hdim
    return batch, heads, seqlen, config.hdim


def moved_columns(config: RopeConfig, problem: RopeProblem) -> int:
    """In place, the columns that do not turn need no copy."""
    return 2 * config.pairs if problem.inplace else config.hdim


def infer_problem(config: RopeConfig, arguments: Mapping[str, Any]) -> RopeProblem:
    dtype, axes = DATA_TYPES[config.data_type], _AXES[config.layout]
    shapes = {
        name: token_major(config, expect_tensor(arguments, name, dtype, (*axes, config.hdim))).shape
        for name in ("q", "k")
        if name in arguments
    }
    batch, seqlen = shapes["q"][:2]
    if "k" in shapes and shapes["k"][:2] != (batch, seqlen):
        raise InputError(
            f"k has shape {arguments['k'].shape}; expected q's batch of {batch} and its {seqlen} tokens, "
            f"as [{', '.join(axes)}, hdim] for layout {config.layout!r}"
        )
    if seqlen >= POSITION_LIMIT:
        raise InputError(f"q has {seqlen} tokens; expected fewer than 2^31")
    inplace = arguments.get("inplace", False)
    if not isinstance(inplace, bool | np.bool_):
        raise InputError(f"inplace is {inplace!r:.60}; expected True or False")
    if "positions" in arguments:
        shape = expect_tensor(arguments, "positions", _POSITION_TYPES).shape
        if shape not in ((seqlen,), (1, seqlen), (batch, seqlen)):
            raise InputError(f"positions has shape {shape}; expected [{seqlen}] or [{batch}, {seqlen}]")
    angles = _angle_source(config, arguments, seqlen if batch else 0)
    heads = {name: shape[2] for name, shape in shapes.items()}
    return RopeProblem(batch, seqlen, heads, angles, bool(inplace))


def _angle_source(config: RopeConfig, arguments: Mapping[str, Any], seqlen: int) -> Angles:
    if "cos" not in arguments and "sin" not in arguments:
        if "inv_freq" not in arguments:
            return "base"
        expect_tensor(arguments, "inv_freq", _FREQUENCY_TYPES, (config.pairs,))
        return "inv_freq"
    if "inv_freq" in arguments:
        raise InputError("inv_freq came with a cos or sin table; expected one source of angles")
    for given, missing in (("cos", "sin"), ("sin", "cos")):
        if missing not in arguments:
            raise InputError(f"{given} came without {missing}; expected both tables")
    dtypes = tuple(dict.fromkeys((DATA_TYPES["fp32"], DATA_TYPES[config.data_type])))
    cos = expect_tensor(arguments, "cos", dtypes, ("positions", config.pairs))
    expect_tensor(arguments, "sin", cos.dtype, cos.shape)
    needed = min(seqlen, 1) if "positions" in arguments else seqlen
    if cos.shape[0] < needed:
        raise InputError(
            f"cos and sin have {cos.shape[0]} rows; expected at least {needed}, for {seqlen} tokens"
        )
    return "tables"


def check_values(call: RopeCall, inputs: Mapping[str, Any]) -> None:
    if "positions" in call.arguments:
        if call.problem.angles == "tables":
            rows = call.arguments["cos"].shape[0]
            expect_within(
                "positions", inputs["positions"], 0, rows - 1, f"for the {rows} rows of cos and sin"
            )
        elif call.arguments["positions"].dtype == np.int64:
            expect_within("positions", inputs["positions"], -POSITION_LIMIT, POSITION_LIMIT - 1)
    if call.problem.angles == "inv_freq":
        expect_within("inv_freq", inputs["inv_freq"], -FREQUENCY_LIMIT, FREQUENCY_LIMIT)
