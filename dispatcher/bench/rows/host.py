"""What a call with new sizes costs the host, against one that is remembered."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from dispatcher import FmhaKernelConfig, ReduceConfig, RopeConfig
from dispatcher.bench.row import Arguments, Ours, Row

_TOKENS, _PAGE = 768, 16
"""The sizes are small, so that the GPU keeps up with the host."""


def rows() -> Iterator[Row]:
    plain, causal = (
        FmhaKernelConfig(data_type="bf16", layout="bshd", mask=mask) for mask in ("no", "causal")
    )
    keys, row = (1, 4 * _TOKENS, 2, 128), (1, _TOKENS, 2, 128)
    yield _row("decode, new KV length", plain, partial(_draw, q=(1, 1, 8, 128), k=keys, v=keys), "k", "v")
    yield _row("new prompt length", causal, partial(_draw, q=row, k=row, v=row), "q", "k", "v")
    yield replace(_row("packed, new total", causal, _packed), resized=_fewer_tokens)
    yield replace(_row("paged decode, new batch", plain, _paged), resized=_smaller_batch)
    rmsnorm = ReduceConfig(data_type="bf16", function="rmsnorm")
    yield _row("RMSNorm, new length", rmsnorm, partial(_draw, x=(1, _TOKENS, 1024), weight=(1024,)), "x")
    rope = RopeConfig(data_type="bf16", hdim=128)
    yield _row("RoPE, new length", rope, partial(_draw, q=row, k=row), "q", "k")


def _row(name: str, config: Any, inputs: Callable[[], Arguments], *shortened: str) -> Row:
    def resized(n: int, **given: Any) -> Arguments:
        return given | {name: given[name][:, n:].clone() for name in shortened}

    peer = Ours(config, name="ours, remembered")
    return Row("host", name, Ours(config), inputs, [peer], clock="host", resized=resized)


def _draw(**shapes: tuple[int, ...]) -> Arguments:
    return {name: torch.randn(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}


def _offsets(tokens: int) -> Arguments:
    offsets = (torch.arange(5) * tokens // 4).int()
    return {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}


def _packed() -> Arguments:
    return _draw(**dict.fromkeys("qkv", (_TOKENS, 2, 128))) | _offsets(_TOKENS)


def _fewer_tokens(n: int, **given: Any) -> Arguments:
    with given["q"].device:
        return {name: given[name][n:] for name in "qkv"} | _offsets(_TOKENS - n)


def _paged(batch: int = 32, pages: int = 48) -> Arguments:
    pool = (batch * pages, _PAGE, 2, 128)
    table = torch.randperm(batch * pages).int().view(batch, pages)
    lengths = torch.full((batch,), 8 * _PAGE, dtype=torch.int32)
    return _draw(q=(batch, 1, 8, 128), k=pool, v=pool) | {"block_table": table, "seqlens_k": lengths}


def _smaller_batch(n: int, q: Any, k: Any, v: Any, block_table: Any, seqlens_k: Any) -> Arguments:
    """And fewer pages, as there are too few sizes of batch."""
    batch, pages = len(q) - n % 24, block_table.shape[1] - n // 24
    table = block_table[:batch, :pages].contiguous()
    return {"q": q[:batch], "k": k, "v": v, "block_table": table, "seqlens_k": seqlens_k[:batch]}
