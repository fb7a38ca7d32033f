"""RMSNorm's gradients. The peer is handed each row's 1 / RMS from its forward pass; we compute it again."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from dispatcher.bench.row import Arguments, Ours, Peer, Row
from dispatcher.ops.reduce import ReduceBackwardConfig

_ROWS, _LENGTH = 4096, 2048


def rows() -> Iterator[Row]:
    shapes = {"grad_output": (_ROWS, _LENGTH), "x": (_ROWS, _LENGTH), "weight": (_LENGTH,)}
    yield Row(
        group="rmsnorm-backward",
        name=f"{_ROWS} x {_LENGTH}",
        ours=Ours(ReduceBackwardConfig(data_type="bf16", function="rmsnorm", wanted=("x", "weight"))),
        inputs=lambda: {name: torch.randn(shape, dtype=torch.bfloat16) for name, shape in shapes.items()},
        peers=[Peer("PyTorch's fused kernel", _fused, _with_factor)],
        bytes=6 * _ROWS * _LENGTH,
    )


def _with_factor(**tensors: Any) -> Arguments:
    return tensors | {"factor": (tensors["x"].float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()}


def _fused(grad_output: Any, x: Any, weight: Any, factor: Any) -> Any:
    return torch.ops.aten._fused_rms_norm_backward(grad_output, x, [_LENGTH], factor, weight, [True, True])
