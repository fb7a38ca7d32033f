"""A reduction's options, each on inputs where ignoring it shows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from dispatcher.ops.common.options import wide_bf16
from dispatcher.plugin import Option
from dispatcher.tracing import fn

TYPICAL_SIZES: tuple[dict[str, Any], ...] = ({}, {"rows": 16, "length": 256})


def options() -> Iterator[Option]:
    yield wide_bf16("x")
    yield Option("a Python function", {"function": _shrunk})
    yield Option("one value for each row", {"function": _spread})
    yield Option("several outputs", {"function": "add_rmsnorm"})
    yield Option("three axes", {}, {"rows": 16}, lambda given: {"x": given["x"].reshape(2, 8, -1)})
    for norm in ("rmsnorm", "layernorm"):
        config = {"function": norm}
        yield Option(f"eps of {norm}", config, {"eps": 0.5})
        yield Option(f"default eps of {norm}", config, operands=_without_eps)
        yield Option(
            f"float32 weight of {norm}",
            config | {"data_type": "bf16"},
            operands=lambda given: {"weight": given["weight"].astype(np.float32)},
        )


def backward_options() -> Iterator[Option]:
    yield wide_bf16("x")
    yield Option("a Python function", {"function": _shrunk})
    yield Option("one value for each row", {"function": _spread})
    yield Option("several outputs", {"function": "add_rmsnorm"})
    yield Option("wanted", {"function": "layernorm", "wanted": ("bias", "x")})
    yield Option("eps", {"function": "rmsnorm"}, {"eps": 0.5})
    for norm in ("rmsnorm", "layernorm"):
        yield Option(f"default eps of {norm}", {"function": norm}, operands=_without_eps)


def _without_eps(given: Mapping[str, Any]) -> dict[str, Any]:
    """A row's mean square is then about as small as the default."""
    return {"x": (given["x"] * 2.0**-9).astype(given["x"].dtype), "eps": None}


def _shrunk(x: Any, weight: Any, factor: float = 0.5) -> Any:
    return (x - factor * fn.max(x)) * weight


def _spread(x: Any) -> Any:
    return fn.max(x) - fn.min(x)
