"""GEMV's options, each on inputs where ignoring it shows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from dispatcher.ops.common.options import wide_bf16
from dispatcher.ops.gemv.affine import AFFINE
from dispatcher.plugin import Option

_INT8 = {"weight_format": "int8"}
_ROUND = {"n": 128, "k": 1024}

TYPICAL_SIZES: tuple[dict[str, Any], ...] = ({}, _ROUND, _ROUND | {"m": 16}, {"x_type": "float"})


def options() -> Iterator[Option]:
    yield wide_bf16("x")
    yield Option("several vectors", sizes={"m": 5})
    yield Option("many vectors", sizes={"m": 40})
    for kind in ("int8", "uint8"):
        yield Option(f"weight_type={kind}", _INT8, {"weight_type": kind}, _weight_scale_only)
    for kind in ("int8", "uint8", "float"):
        yield Option(f"x_type={kind}", _INT8, {"x_type": kind}, _weight_scale_only)
    # Each alone, or refusing a zero point would hide an ignored scale.
    for name in AFFINE:
        for kind in ("int8", "float") if name.startswith("weight") else ("int8",):
            sizes = {"x_type": kind}
            yield Option(f"{name} with {kind} x", _INT8, sizes, partial(_alone, name, False))
            rows = {"m": 5} if name.startswith("input") else {}
            yield Option(f"{name} by row with {kind} x", _INT8, sizes | rows, partial(_alone, name, True))


def _weight_scale_only(given: Mapping[str, Any]) -> dict[str, Any]:
    return dict.fromkeys(AFFINE) | {"weight_scale": given["weight_scale"]}


def _alone(name: str, by_row: bool, given: Mapping[str, Any]) -> dict[str, Any]:
    """With a small x, so that fp16 holds the sums that no scale shrinks."""
    rows = np.arange(len(given["weight" if name.startswith("weight") else "x"]), dtype=np.int32)
    values = (rows + 3).astype(np.float32) / 256 if name.endswith("scale") else rows % 7 - 3
    x = given["x"] // 32 if given["x"].dtype == np.int8 else given["x"]
    return dict.fromkeys(AFFINE) | {"x": x, name: values if by_row else values[0].item()}
