"""Packs every matrix of a Llama-8B, from the host's memory. The peer only uploads the same bytes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from dispatcher import GemvConfig, setup_dispatcher
from dispatcher.bench.row import Arguments, DropIn, Peer, Row
from dispatcher.bench.rows._weights import random_weight
from dispatcher.ops.common.quantized.formats import FORMATS

_LAYER = [(4096, 4096), (1024, 4096), (1024, 4096), (4096, 4096), (14336, 4096), (14336, 4096), (4096, 14336)]
_SHAPES = [*_LAYER * 32, (128256, 4096), (128256, 4096)]


def rows() -> Iterator[Row]:
    nbytes = sum(n * FORMATS["q4_k"].row_bytes(k) for n, k in _SHAPES)
    gemv = setup_dispatcher(GemvConfig(weight_format="q4_k", data_type="bf16"))
    yield Row(
        group="packing",
        name=f"Llama 8B in q4_k, {nbytes / 1e9:.1f} GB",
        ours=DropIn("ours", partial(_load, gemv, gemv.pack), tolerance=0.01),
        inputs=_inputs,
        peers=[Peer("upload", partial(_load, gemv, torch.Tensor.cuda))],
        bytes=nbytes,
        captured=False,
    )


def _inputs() -> Arguments:
    weights = [random_weight("q4_k", shape).cpu() for shape in _SHAPES]
    return {"weights": weights, "x": torch.randn(_SHAPES[-1][1], dtype=torch.bfloat16)}


def _load(gemv: Callable[..., Any], place: Callable[[Any], Any], weights: list[Any], x: Any) -> Any:
    """Gives one product, by which the two are compared."""
    placed = [place(weight) for weight in weights]
    return gemv(placed[-1], x)
