"""Attention as a server calls it: paged, in bf16, with heads 32/8 of size 128, and lengths that differ."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import accumulate
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from dispatcher import FmhaKernelConfig, setup_dispatcher
from dispatcher.bench.row import Arguments, Ours, Peer, Row

UNEVEN = {
    "1 x 32768, 31 x 512": [32768] + [512] * 31,
    "1 x 131072, 63 x 512": [131072] + [512] * 63,
    "1 x 131072, 255 x 256": [131072] + [256] * 255,
    "64 that fall as 60000 / rank": [60000 // rank for rank in range(1, 65)],
}
MIXED = [
    ([(2048, 2048)], 64, 4096),
    ([(4096, 4096)], 32, 1024),
    ([(512, 8192)], 128, 2048),
    ([(300, 300), (700, 700), (1000, 3000)], 253, 512),
    ([(100, 30000)], 64, 2048),
    ([(128, 128)], 200, 1024),
]
"""The queries and keys of each prompt; how many sequences decode, and their keys."""

_HEADS, _KV_HEADS, _HDIM, _PAGE = 32, 8, 128, 16
_CONFIG = FmhaKernelConfig(data_type="bf16", hdim_q=_HDIM, mask="bottom_right")


def rows() -> Iterator[Row]:
    for name, keys in UNEVEN.items():
        even = Ours(_CONFIG, name="ours, even", prepare=partial(_spread_evenly, sum(keys)))
        yield Row("uneven", name, Ours(_CONFIG), partial(_decodes, keys), [even], bytes=_bytes(keys))
    for prompts, decodes, length in MIXED:
        queries, keys = map(list, zip(*[(1, length)] * decodes, *prompts, strict=True))
        name = f"{', '.join(f'{q} on {k}' for q, k in prompts)}; {decodes} x {length}"
        apart = Peer("ours, two calls", _two_calls, partial(_apart, decodes, max(queries), length))
        yield Row("mixed", name, Ours(_CONFIG), partial(_packed, queries, keys), [apart], bytes=_bytes(keys))


def _bytes(keys: Sequence[int]) -> int:
    return 4 * sum(keys) * _KV_HEADS * _HDIM


def _tables(keys: Sequence[int], pool: int) -> Arguments:
    """The pages lie in random order, as in a cache that has been in use."""
    pages = [-(-length // _PAGE) for length in keys]
    drawn = torch.randperm(pool, dtype=torch.int32)[: sum(pages)].split(pages)
    return {
        "block_table": pad_sequence(list(drawn), True),
        "seqlens_k": torch.tensor(keys, dtype=torch.int32),
    }


def _decodes(keys: Sequence[int]) -> Arguments:
    pool = sum(keys) // _PAGE + len(keys)
    k, v = torch.randn(2, pool, _PAGE, _KV_HEADS, _HDIM, dtype=torch.bfloat16)
    q = torch.randn(len(keys), _HEADS, 1, _HDIM, dtype=torch.bfloat16)
    return {"q": q, "k": k, "v": v} | _tables(keys, pool)


def _spread_evenly(total: int, /, **inputs: Any) -> Arguments:
    batch = len(inputs["q"])
    return inputs | _tables([(total + index) // batch for index in range(batch)], len(inputs["k"]))


def _packed(queries: Sequence[int], keys: Sequence[int]) -> Arguments:
    return _decodes(keys) | {
        "q": torch.randn(sum(queries), _HEADS, _HDIM, dtype=torch.bfloat16),
        "cu_seqlens_q": torch.tensor([0, *accumulate(queries)], dtype=torch.int32),
    }


def _apart(decodes: int, queries: int, keys: int, /, **inputs: Any) -> Arguments:
    """Each call gets the hint that the host would then have."""
    q, table, lengths, offsets = (inputs[name] for name in ("q", "block_table", "seqlens_k", "cu_seqlens_q"))
    first = {"q": q[:decodes, :, None], "block_table": table[:decodes], "seqlens_k": lengths[:decodes]}
    rest = {"q": q[decodes:], "block_table": table[decodes:], "seqlens_k": lengths[decodes:]}
    rest |= {"cu_seqlens_q": offsets[decodes:] - decodes, "max_seqlen_q": queries}
    return {"k": inputs["k"], "v": inputs["v"], "calls": (first | {"max_seqlen_k": keys}, rest)}


@cache
def _attention() -> Any:
    return setup_dispatcher(_CONFIG)


def _two_calls(k: Any, v: Any, calls: Sequence[Arguments]) -> Any:
    return [_attention()(k=k, v=v, **call) for call in calls]
