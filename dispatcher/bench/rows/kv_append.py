"""RoPE and an append to shuffled pages. The peers read ready tables, and are told each token's row."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from dispatcher import KvAppendConfig
from dispatcher.bench.row import Arguments, Ours, Peer, Row

_HEADS, _KV_HEADS, _HDIM, _PAGE = 32, 8, 128, 16
_SCALE = 0.02
# Sequences, the new tokens of each, and the room for each.
_WORKLOADS = [(64, 1, 256), (4, 2048, 2048)]


def rows() -> Iterator[Row]:
    for kv_data_type in (None, "fp8"):
        config = KvAppendConfig(data_type="bf16", kv_data_type=kv_data_type, hdim=_HDIM, style="half")
        prepare = partial(_with_tables, config)
        for batch, tokens, room in _WORKLOADS:
            yield Row(
                group="append",
                name=f"B {batch}, {tokens} new, heads {_HEADS}/{_KV_HEADS}, {kv_data_type or 'bf16'} pages",
                ours=Ours(config),
                inputs=partial(_inputs, config, batch, tokens, room),
                peers=[
                    Peer("eager", _append, prepare),
                    Peer("torch.compile", _append, prepare, compiled=True),
                ],
                bytes=batch * tokens * _HDIM * (4 * _HEADS + 2 * _KV_HEADS * (2 + config.kv_dtype.itemsize)),
            )


def _inputs(config: KvAppendConfig, batch: int, tokens: int, room: int) -> Arguments:
    heads = {"q": _HEADS, "k": _KV_HEADS, "v": _KV_HEADS}
    inputs = {name: torch.randn(batch, tokens, count, _HDIM).bfloat16() for name, count in heads.items()}
    pages, dtype = batch * room // _PAGE, getattr(torch, config.kv_dtype.name)
    inputs |= {name: torch.zeros(pages, _PAGE, _KV_HEADS, _HDIM).to(dtype) for name in ("k_cache", "v_cache")}
    inputs["block_table"] = torch.randperm(pages).int().view(batch, -1)
    inputs["seqlens_k"] = torch.randint(tokens, room + 1, (batch,)).int()
    return inputs | (dict.fromkeys(("k_scale", "v_scale"), _SCALE) if config.fp8_cache else {})


def _with_tables(config: KvAppendConfig, block_table: Any, seqlens_k: Any, **given: Any) -> Arguments:
    positions = seqlens_k[:, None] - torch.arange(given["q"].shape[1], 0, -1)
    angles = positions[..., None, None] * config.base ** (-torch.arange(config.pairs) / config.pairs)
    tensors = {name: x for name, x in given.items() if not name.endswith("_scale")}
    slots = block_table.gather(1, positions // _PAGE) * _PAGE + positions % _PAGE
    return tensors | {"cos": angles.cos().bfloat16(), "sin": angles.sin().bfloat16(), "slots": slots}


def _append(q: Any, k: Any, v: Any, k_cache: Any, v_cache: Any, cos: Any, sin: Any, slots: Any) -> Any:
    def turned(tensor: Any) -> Any:
        x, y = tensor.chunk(2, -1)
        return torch.cat((x * cos - y * sin, y * cos + x * sin), -1)

    for cache, new in ((k_cache, turned(k)), (v_cache, v)):
        stored = new if cache.dtype == new.dtype else (new / _SCALE).clamp(-448, 448).to(cache.dtype)
        cache[slots // _PAGE, slots % _PAGE] = stored
    return turned(q)
