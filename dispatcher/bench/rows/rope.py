"""RoPE of Q and K. The peers read ready tables of cosines and sines; we find the angles in the kernel."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import torch

from dispatcher.bench.row import Arguments, Ours, Peer, Row, Sweep, first_compile
from dispatcher.ops.rope import RopeConfig
from dispatcher.ops.rope.problem import shape_of
from dispatcher.ops.rope.tuning import TILES, RopeTile
from dispatcher.ops.rope.variants import PortableRope
from dispatcher.plugin import Architecture

# Batch, tokens, query heads, KV heads, head size, style, layout.
_WORKLOADS: list[tuple[Any, ...]] = [
    (4, 4096, 32, 8, 128, "half", "bshd"),
    (4, 4096, 32, 8, 128, "interleaved", "bshd"),
    (4, 4096, 32, 8, 128, "half", "bhsd"),
    (5, 3000, 28, 4, 128, "half", "bshd"),
    (3, 3000, 32, 32, 96, "half", "bshd"),
    (32, 3000, 9, 3, 64, "half", "bshd"),
]


def rows() -> Iterator[Row]:
    yield from (_row(*workload) for workload in _WORKLOADS)
    yield first_compile(_row(*_WORKLOADS[0]))


def sweeps(arch: Architecture) -> Iterator[Sweep]:
    others = [RopeTile(*tile) for tile in product((64, 128, 256), (2, 4, 8, 16))]
    workloads = {16: _WORKLOADS}
    # Half of these head sizes is a multiple of 8, 4 and 2 bytes, and of no more.
    for access_bytes, hdim in ((8, 72), (4, 100), (2, 90)):
        workloads[access_bytes] = [(4, 4096, 32, 8, hdim, "half", "bshd")]
    for key, each in workloads.items():
        yield Sweep.of(TILES, arch, others, PortableRope, [_row(*at) for at in each], access_bytes=key)


def _row(batch: int, seqlen: int, nhead_q: int, nhead_k: int, hdim: int, style: Any, layout: Any) -> Row:
    config = RopeConfig(data_type="bf16", hdim=hdim, style=style, layout=layout)
    tables = partial(_with_tables, config, seqlen)
    turn = _turn_halves if style == "half" else _turn_neighbours
    peers = [Peer("eager", turn, tables), Peer("torch.compile", turn, tables, compiled=True)]
    if style == "half" and layout == "bshd":
        peers.append(Peer("Liger", _liger, partial(_for_liger, config, seqlen)))
    return Row(
        group="rope",
        name=f"B {batch}, S {seqlen}, heads {nhead_q}/{nhead_k}, D {hdim}, {style}, {layout}",
        ours=Ours(config),
        inputs=lambda: {
            name: torch.randn(shape_of(config, batch, seqlen, heads), dtype=torch.bfloat16)
            for name, heads in (("q", nhead_q), ("k", nhead_k))
        },
        peers=peers,
        bytes=4 * batch * seqlen * (nhead_q + nhead_k) * hdim,
    )


def _with_tables(config: RopeConfig, seqlen: int, **tensors: Any) -> Arguments:
    """Tables with a value for each column, as transformers makes them."""
    angles = torch.outer(torch.arange(seqlen), config.base ** (-torch.arange(config.pairs) / config.pairs))
    angles = angles.repeat(1, 2) if config.style == "half" else angles.repeat_interleave(2, 1)
    if config.layout == "bshd":
        angles = angles[:, None]
    return tensors | {"cos": angles.cos().bfloat16(), "sin": angles.sin().bfloat16()}


def _turn_halves(q: Any, k: Any, cos: Any, sin: Any) -> tuple[Any, ...]:
    half = q.shape[-1] // 2
    return tuple(x * cos + torch.cat((-x[..., half:], x[..., :half]), -1) * sin for x in (q, k))


def _turn_neighbours(q: Any, k: Any, cos: Any, sin: Any) -> tuple[Any, ...]:
    return tuple(x * cos + torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) * sin for x in (q, k))


def _for_liger(config: RopeConfig, seqlen: int, **tensors: Any) -> Arguments:
    """It works in place, so it gets copies."""
    copies = {name: tensor.clone().transpose(1, 2) for name, tensor in tensors.items()}
    return copies | {name: table.transpose(0, 1) for name, table in _with_tables(config, seqlen).items()}


def _liger(q: Any, k: Any, cos: Any, sin: Any) -> Any:
    from liger_kernel.ops.rope import rope_forward

    return rope_forward(q, k, cos, sin)[:2]
