"""Quantized GEMV. The peer of q4_0 is PyTorch's int4 kernel, which also has groups of 32."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch

from dispatcher.bench.row import Arguments, Ours, Peer, Row, Sweep, first_compile
from dispatcher.bench.rows._weights import random_weight
from dispatcher.ops.common.quantized.formats import FORMATS, GGUF_FORMATS
from dispatcher.ops.common.quantized.packing import TILE_ROWS
from dispatcher.ops.gemv import GemvConfig
from dispatcher.ops.gemv.tuning import DOT, MATRIX, ONE_ROUND, DotTuning, MatrixTuning
from dispatcher.ops.gemv.variants import VECTORS, DotGemv, MatrixGemv
from dispatcher.plugin import Architecture

_LARGE = (28672, 8192)
SHAPES = [(4096, 4096), (14336, 4096), (4096, 14336), _LARGE]
_UNEVEN_SHAPES = [(11008, 4096), (4096, 11008), (18944, 3584), (6144, 4096)]
_INT_MM_ROWS = 32
"""`torch._int_mm` refuses a single vector."""


def rows() -> Iterator[Row]:
    yield from (gemv_row("gemv q4_0", "q4_0", shape) for shape in SHAPES)
    yield from (gemv_row("gemv q4_0, other sizes", "q4_0", shape) for shape in _UNEVEN_SHAPES)
    yield from (gemv_row("gemv formats", name, _LARGE) for name in FORMATS)
    yield from (
        gemv_row("gemv int8 x", "int8", shape, integer=True) for shape in [*SHAPES, _UNEVEN_SHAPES[0]]
    )
    yield from (gemv_row("gemv raw weights", name, _LARGE, packed=False) for name in GGUF_FORMATS)
    yield from (gemv_row("gemv several vectors", "q4_0", SHAPES[1], vectors) for vectors in (2, 4, 8))
    yield gemv_row("gemv several vectors", "int8", SHAPES[1], 8, integer=True)
    yield first_compile(gemv_row("gemv", "q4_0", SHAPES[0]))


def sweeps(arch: Architecture) -> Iterator[Sweep]:
    choices = [(8, 1, 1, blocks, 1) for blocks in (2, 3, 4, 5)]
    choices += [(8, 1, 2, 3, 1), (8, 2, 1, 2, 0), (16, 1, 1, 2, 1), (16, 1, 1, 3, 1)]
    others = [MatrixTuning(*choice) for choice in choices]
    others += [
        MatrixTuning(waves, 1, 1, blocks, 1, apart=True) for waves, blocks in ((8, 3), (8, 4), (16, 2))
    ]
    others += [replace(other, fence=True) for other in others]
    matrix = partial(Sweep.of, MATRIX, arch, others, MatrixGemv, x="bf16", weight="packed")
    for name, vectors in product(GGUF_FORMATS, VECTORS):
        shapes = SHAPES[1::2] if vectors <= 2 else SHAPES[:2]
        swept = [gemv_row("gemv", name, at, vectors) for at in shapes]
        yield matrix(swept, format=name, vectors=vectors, share=0)
    for tiles in ONE_ROUND:
        n = (tiles * arch.units - arch.units // 4) * TILE_ROWS
        swept = [gemv_row("gemv", "q4_0", (n, k)) for k in (4096, 8192)]
        yield matrix(swept, format="q4_0", vectors=1, share=tiles)
    dot = [DotTuning(*option) for option in product((64, 128), (2, 4), (1, 2), (1, 8), (0, 2048))]
    for vectors in VECTORS:
        swept = [gemv_row("gemv", "int8", at, vectors, integer=True) for at in SHAPES[:3]]
        yield Sweep.of(DOT, arch, dot, DotGemv, swept, vectors=vectors)


def gemv_row(
    group: str,
    name: Any,
    shape: tuple[int, int],
    vectors: int = 1,
    packed: bool = True,
    integer: bool = False,
) -> Row:
    n, k = shape
    peers = [dense_peer(shape, rival=False)]
    if name == "q4_0":
        peers.append(Peer("PyTorch int4", _int4, partial(_for_int4, shape)))
    elif integer:
        peers.append(Peer("PyTorch int8", _int8, _for_int8))
    return Row(
        group=group,
        name=f"{name}, {n} x {k}, M {vectors}, {'int8' if integer else 'bf16'} x",
        ours=Ours(GemvConfig(weight_format=name, data_type="bf16"), pack="weight" if packed else None),
        inputs=partial(_inputs, name, shape, vectors, integer),
        peers=peers,
        bytes=n * FORMATS[name].row_bytes(k) + vectors * (2 * n + (k if integer else 2 * k)),
    )


def _inputs(name: str, shape: tuple[int, int], vectors: int, integer: bool) -> Arguments:
    n, k = shape
    if integer:
        x = torch.randint(-128, 128, (vectors, k), dtype=torch.int8)
    else:
        x = torch.randn(vectors, k, dtype=torch.bfloat16)
    if name == "int8":
        weight = torch.randint(-128, 128, shape, dtype=torch.int8)
        return {"weight": weight, "x": x, "weight_scale": torch.rand(n) / k}
    return {"weight": random_weight(name, shape), "x": x}


def dense_peer(shape: tuple[int, int], rival: bool = True) -> Peer:
    return Peer("bf16 cuBLAS", _dense, partial(_for_dense, shape), rival=rival)


def _for_dense(shape: tuple[int, int], x: Any, **_: Any) -> Arguments:
    return {"weight": torch.randn(shape, dtype=torch.bfloat16), "x": x.bfloat16()}


def _dense(weight: Any, x: Any) -> Any:
    return torch.nn.functional.linear(x, weight)


def _for_int4(shape: tuple[int, int], x: Any, **_: Any) -> Arguments:
    n, k = shape
    nibbles = torch.randint(0, 256, (n, k // 2), dtype=torch.uint8)
    factors = torch.randn(k // 32, n, 2, dtype=torch.bfloat16)
    return {"weight": torch._convert_weight_to_int4pack(nibbles, 8), "x": x, "factors": factors}


def _int4(weight: Any, x: Any, factors: Any) -> Any:
    return torch._weight_int4pack_mm(x, weight, 32, factors)


def _for_int8(weight: Any, x: Any, **_: Any) -> Arguments:
    return {"weight": weight, "x": x.repeat(_INT_MM_ROWS // len(x), 1)}


def _int8(weight: Any, x: Any) -> Any:
    return torch._int_mm(x, weight.T)
