"""Softmax and RMSNorm, from short rows to rows that need a cluster, with sizes of real models among them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from dispatcher.bench.row import Arguments, Ours, Peer, Row, Sweep
from dispatcher.ops.reduce import ReduceConfig
from dispatcher.ops.reduce.tiles import Tile, tiles_for
from dispatcher.ops.reduce.variant import PortableReduce
from dispatcher.plugin import Architecture

_POWERS_OF_TWO = [(32768, 1024), (16384, 4096), (8192, 16384), (1024, 131072)]
_SHAPES = {
    "softmax": [*_POWERS_OF_TWO, (20000, 3000), (2048, 50257), (1000, 151936)],
    "rmsnorm": [*_POWERS_OF_TWO, (60000, 576), (12000, 5120), (10000, 11008)],
}
_EPS = 1e-6
_LIGER_LONGEST = 65536


def rows() -> Iterator[Row]:
    return (_row(name, *shape) for name, shapes in _SHAPES.items() for shape in shapes)


def sweeps(arch: Architecture) -> Iterator[Sweep]:
    """For each tile that the rows reach, other tiles that hold as much."""
    smaller = 0
    for tile in tiles_for(arch):
        length = 8 * tile.threads * tile.packets * tile.cluster
        reached = [
            _row(name, *shape)
            for name, shapes in _SHAPES.items()
            for shape in shapes
            if smaller < shape[1] <= length and not (tile.aligned and shape[1] % 8)
        ]
        smaller = max(smaller, length)
        if reached:
            candidates = {repr(other): PortableReduce(tiles=(other,)) for other in _neighbours(tile, arch)}
            yield Sweep(f"up to {length} elements", candidates, reached)


def _neighbours(tile: Tile, arch: Architecture) -> Iterator[Tile]:
    half = -(-tile.packets // 2)
    yield tile
    yield replace(tile, storage="shared" if tile.storage == "registers" else "registers")
    yield replace(tile, min_blocks=tile.min_blocks + 1)
    yield replace(tile, threads=tile.threads // 2, packets=2 * tile.packets)
    if tile.threads < 1024:
        yield replace(tile, threads=2 * tile.threads, packets=half, min_blocks=-(-tile.min_blocks // 2))
    if "clusters" in arch.features and tile.cluster < 8:
        yield replace(tile, cluster=2 * tile.cluster, packets=half)


def _row(function: Any, count: int, length: int) -> Row:
    def inputs() -> Arguments:
        x = torch.randn(count, length, dtype=torch.bfloat16)
        return {"x": x} if function == "softmax" else {"x": x, "weight": torch.randn_like(x[0]), "eps": _EPS}

    plain = _softmax if function == "softmax" else _rmsnorm
    peers = [Peer("eager", plain), Peer("torch.compile", plain, compiled=True)]
    if function == "rmsnorm" and length <= _LIGER_LONGEST:
        peers.append(Peer("Liger", _liger))
    return Row(
        group=function,
        name=f"{count} x {length}",
        ours=Ours(ReduceConfig(data_type="bf16", function=function)),
        inputs=inputs,
        peers=peers,
        bytes=4 * count * length,
    )


def _softmax(x: Any) -> Any:
    return torch.softmax(x, -1)


def _rmsnorm(x: Any, weight: Any, eps: float) -> Any:
    return torch.nn.functional.rms_norm(x, weight.shape, weight, eps)


def _liger(x: Any, weight: Any, eps: float) -> Any:
    from liger_kernel.ops.rms_norm import rms_norm_forward

    return rms_norm_forward(x, weight, eps, 0.0, "llama", None)[0]
