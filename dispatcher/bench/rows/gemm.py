"""Quantized weights times many vectors. The peer of q4_0 is Humming's int4 kernel, with groups of 32 too."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch

from dispatcher.bench.row import Arguments, Peer, Row, Sweep, first_compile
from dispatcher.bench.rows.gemv import SHAPES, dense_peer, gemv_row
from dispatcher.ops.common.quantized.formats import GGUF_FORMATS
from dispatcher.ops.gemv.gemm import HopperGemm, PortableGemm
from dispatcher.ops.gemv.gemm_tuning import HOPPER, INTEGER, PORTABLE, best_tile
from dispatcher.ops.gemv.integer_gemm import IntegerGemm
from dispatcher.ops.gemv.problem import GemvProblem
from dispatcher.plugin import Architecture
from dispatcher.tuning.table import describe

_VECTORS = (16, 32, 64, 128, 512, 4096)
_STREAMING_VECTORS = 64
"""Up to here memory sets the pace."""


def rows() -> Iterator[Row]:
    for shape, vectors in product(SHAPES, _VECTORS):
        humming = Peer("Humming", _humming, partial(_for_humming, shape))
        yield _row("gemm q4_0", "q4_0", shape, vectors, [humming, dense_peer(shape, rival=False)])
    for name, shape in product(("q4_0", "q4_k"), SHAPES):
        yield _row("gemm against bf16", name, shape, 4096)
    for shape, vectors in product([(1024, 4096), *SHAPES[:3]], (64, 2048)):
        yield _row("gemm of Llama-8B", "q4_k", shape, vectors)
    for shape, vectors in [
        ((11008, 4096), 24),
        ((18944, 3584), 100),
        ((3584, 18944), 300),
        ((5120, 5120), 700),
    ]:
        yield _row("gemm, other sizes", "q4_k", shape, vectors)
    yield from (
        _row("gemm formats", name, SHAPES[1], vectors) for name in GGUF_FORMATS for vectors in (32, 2048)
    )
    for vectors in (32, 128, 4096):
        yield _row("gemm int8 x", "int8", SHAPES[1], vectors, [Peer("PyTorch int8", _int8)], integer=True)
    yield first_compile(_row("gemm", "q4_0", SHAPES[0], 512))


def sweeps(arch: Architecture) -> Iterator[Sweep]:
    """Each races the tiles of a table against the one that its costs choose."""
    portable = ("portable", PORTABLE.choices(arch, x="bf16", bits=4), PortableGemm)
    floats = ("hopper", HOPPER.choices(arch), HopperGemm) if "wgmma" in arch.features else portable
    kinds: list[tuple[str, Any, Any]] = [floats, ("integer", INTEGER.choices(arch), IntegerGemm)]
    for (name, tiles, force), (n, k), vectors in product(kinds, SHAPES[:2], (16, 64, 256, 2048)):
        integer = name == "integer"
        current = best_tile(tiles, GemvProblem(n, k, vectors, (vectors,), integer), arch)
        candidates = {describe(tile): force(tile) for tile in tiles}
        row = _row("gemm", "int8" if integer else "q4_k", (n, k), vectors, integer=integer)
        yield Sweep(f"gemv.{name} {row.name}", candidates, [row], describe(current))


def _row(
    group: str,
    name: str,
    shape: tuple[int, int],
    vectors: int,
    peers: list[Peer] | None = None,
    integer: bool = False,
) -> Row:
    row = replace(gemv_row(group, name, shape, vectors, integer=integer), peers=peers or [dense_peer(shape)])
    if vectors <= _STREAMING_VECTORS:
        return row
    return replace(row, bytes=0, flops=2 * vectors * shape[0] * shape[1])


def _int8(weight: Any, x: Any, **_: Any) -> Any:
    return torch._int_mm(x, weight.T)


def _for_humming(shape: tuple[int, int], x: Any, **_: Any) -> Arguments:
    from humming.layer import HummingLayer

    layer = HummingLayer(*shape, {"dtype": "int4", "group_size": 32}, torch_dtype=x.dtype).to(x.device)
    layer.load_from_unquantized(torch.randn(shape, dtype=x.dtype))
    layer.transform()
    return {"layer": layer, "x": x, **dict(layer.named_parameters())}  # They count among the bytes of a set.


def _humming(layer: Any, x: Any, **_: Any) -> Any:
    return layer(x)
