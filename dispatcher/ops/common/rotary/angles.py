"""The operands that give RoPE's angles: their checks, and their form as a kernel's params."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

import numpy as np

from dispatcher.errors import InputError
from dispatcher.ops.common.interface import Interface
from dispatcher.ops.common.rotary.config import RotaryConfig
from dispatcher.plugin import DATA_TYPES, expect_tensor, expect_within

Angles: TypeAlias = Literal["base", "inv_freq", "tables"]

# Together these keep every angle below 2^47 radians, inside what the kernel can reduce.
POSITION_LIMIT = 2**31
FREQUENCY_LIMIT = 2**16

_POSITION_TYPES = (np.dtype(np.int32), np.dtype(np.int64))
_FREQUENCY_TYPES = (np.dtype(np.float32), np.dtype(np.float64))


def angle_source(config: RotaryConfig, arguments: Mapping[str, Any], batch: int, seqlen: int) -> Angles:
    """Checks the operands that give the angles of so many tokens."""
    if "positions" in arguments:
        shape = expect_tensor(arguments, "positions", _POSITION_TYPES).shape
        if shape not in ((seqlen,), (1, seqlen), (batch, seqlen)):
            raise InputError(f"positions has shape {shape}; expected [{seqlen}] or [{batch}, {seqlen}]")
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
    if batch and cos.shape[0] < needed:
        raise InputError(
            f"cos and sin have {cos.shape[0]} rows; expected at least {needed}, for {seqlen} tokens"
        )
    return "tables"


def check_angles(arguments: Mapping[str, Any], inputs: Mapping[str, Any]) -> None:
    """The checks that need the operands' data."""
    if "positions" in arguments:
        if "cos" in arguments:
            rows = arguments["cos"].shape[0]
            expect_within(
                "positions", inputs["positions"], 0, rows - 1, f"for the {rows} rows of cos and sin"
            )
        elif arguments["positions"].dtype == np.int64:
            expect_within("positions", inputs["positions"], -POSITION_LIMIT, POSITION_LIMIT - 1)
    if "inv_freq" in arguments:
        expect_within("inv_freq", inputs["inv_freq"], -FREQUENCY_LIMIT, FREQUENCY_LIMIT)


def add_angles(
    interface: Interface, config: RotaryConfig, arguments: Mapping[str, Any], first_token: int, pairs: int
) -> None:
    """For a kernel whose threads each turn so many `pairs`. Any positions are [batch, tokens]."""
    positions, inv_freq, cos, sin = map(arguments.get, ("positions", "inv_freq", "cos", "sin"))
    interface.constants |= {
        "kFromTables": cos is not None,
        "Table": cos.dtype if cos else DATA_TYPES["fp32"],
        "kFromFrequencies": inv_freq is not None,
        "Frequency": inv_freq.dtype if inv_freq else DATA_TYPES["fp32"],
    }
    interface.add("i32", wide_positions=positions is not None and positions.dtype == np.int64)
    interface.add_tensors("const void*", 2, positions=positions)
    interface.add("i64", first_token=first_token)
    interface.add("f64", pair_ratio=config.base ** (-1 / max(config.pairs, 1)))
    interface.add("f64", chunk_ratio=config.base ** (-pairs / max(config.pairs, 1)))
    interface.add_tensors("const Frequency*", 1, inv_freq=inv_freq)
    interface.add_tensors("const Table*", 2, cos=cos, sin=sin)
    interface.add("i64", table_rows=cos.shape[0] if cos else 0)
