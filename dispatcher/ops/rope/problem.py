"""The arguments of a RoPE call, checked, and its sizes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np

from dispatcher.errors import InputError
from dispatcher.ops.common.rotary.angles import POSITION_LIMIT, Angles, angle_source
from dispatcher.ops.rope.config import RopeConfig
from dispatcher.plugin import DATA_TYPES, Array, Call, TensorSpec, expect_tensor

T = TypeVar("T", TensorSpec, Array)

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
    angles = angle_source(config, arguments, batch, seqlen)
    heads = {name: shape[2] for name, shape in shapes.items()}
    return RopeProblem(batch, seqlen, heads, angles, bool(inplace))
