"""Rows of a quantized table. PyTorch's lookup in a bf16 table moves more bytes, and decodes nothing."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import product

import torch

from dispatcher.bench.row import Arguments, Ours, Peer, Row
from dispatcher.bench.rows._weights import random_weight
from dispatcher.ops.common.quantized.formats import FORMATS, GgufFormat
from dispatcher.ops.dequantize import DequantizeConfig

_LENGTH = 4096
_TABLES = {"tokens": (128256, 8192), "a slab": (14336, 14336)}
"""The rows that each has, and those that are taken."""
_FORMATS: tuple[GgufFormat, ...] = ("q4_k", "q6_k")


def rows() -> Iterator[Row]:
    for (kind, (n, count)), name in product(_TABLES.items(), _FORMATS):
        yield Row(
            group="dequantize",
            name=f"{name}, {kind}: {count} of {n} x {_LENGTH}",
            ours=Ours(DequantizeConfig(weight_format=name, data_type="bf16"), pack="weight"),
            inputs=partial(_inputs, name, n, count),
            peers=[Peer("bf16 embedding", torch.embedding, _for_dense)],
            bytes=count * (FORMATS[name].row_bytes(_LENGTH) + 2 * _LENGTH),
        )


def _inputs(name: str, n: int, count: int) -> Arguments:
    indices = torch.arange(n) if count == n else torch.randint(n, (count,))
    return {"weight": random_weight(name, (n, _LENGTH)), "indices": indices}


def _for_dense(weight: torch.Tensor, indices: torch.Tensor) -> Arguments:
    return {"weight": torch.randn(len(weight), _LENGTH, dtype=torch.bfloat16), "indices": indices}
