"""Softmax and RMSNorm, from short rows to rows that need a cluster, with sizes of real models among them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from dispatcher.bench.row import Arguments, Ours, Peer, Row, Sweep, first_compile
from dispatcher.ops.reduce import ReduceConfig
from dispatcher.ops.reduce.tuning import GLOBAL, PACKET_BYTES, TILES, RowTile
from dispatcher.ops.reduce.variants import PortableReduce
from dispatcher.plugin import DATA_TYPES, Architecture
from dispatcher.tuning.table import describe

_POWERS_OF_TWO = [(32768, 1024), (16384, 4096), (8192, 16384), (1024, 131072)]
_SHAPES = {
    "softmax": [*_POWERS_OF_TWO, (20000, 3000), (2048, 50257), (1000, 151936)],
    "rmsnorm": [*_POWERS_OF_TWO, (60000, 576), (12000, 5120), (10000, 11008)],
}
_WORKLOADS = [(function, *shape) for function, shapes in _SHAPES.items() for shape in shapes]
_WITH_RESIDUAL = [(32768, 1024), (16384, 4096), (60000, 576), (12000, 5120), (4096, 16384)]
_FEW_LONG_ROWS = ("softmax", 8, 4194304)
_PACKET_ELEMENTS = PACKET_BYTES // DATA_TYPES["bf16"].itemsize
_SWEEP_ELEMENTS = 2**26
_EPS = 1e-6
_LIGER_LONGEST = 65536


def rows() -> Iterator[Row]:
    yield from (_row(*workload) for workload in _WORKLOADS)
    yield replace(_row(*_FEW_LONG_ROWS), group="softmax, few long rows")
    yield from (_residual_row(*shape) for shape in _WITH_RESIDUAL)
    yield first_compile(_row("softmax", *_POWERS_OF_TWO[1]))


def sweeps(arch: Architecture) -> Iterator[Sweep]:
    """For each tile, others that hold as much."""
    tiles = [tile for tile in TILES.choices(arch) if _fits(tile, arch)]
    for tile in tiles:
        key = f"reduce, up to {_longest(tile)} elements{', aligned' if tile.aligned else ''}"
        yield Sweep(key, _candidates(tile, arch), _rows_reaching(tile, tiles), describe(tile))
    yield Sweep("reduce, longer rows", _candidates(GLOBAL, arch), [_row(*_FEW_LONG_ROWS)], describe(GLOBAL))


def _rows_reaching(tile: RowTile, tiles: Sequence[RowTile]) -> list[Row]:
    """The benchmark's own, or else one that fills the tile."""
    if reached := [_row(*workload) for workload in _WORKLOADS if _tile_for(workload[2], tiles) == tile]:
        return reached
    length = _longest(tile)
    if _tile_for(length, tiles) != tile:  # An earlier tile takes the rows of whole packets.
        length -= 1
    return [_row("softmax", _SWEEP_ELEMENTS // length, length)]


def _tile_for(length: int, tiles: Sequence[RowTile]) -> RowTile:
    whole_packets = length % _PACKET_ELEMENTS == 0
    holding = (tile for tile in tiles if length <= _longest(tile) and (whole_packets or not tile.aligned))
    return next(holding, GLOBAL)


def _longest(tile: RowTile) -> int:
    return _PACKET_ELEMENTS * tile.threads * tile.packets * tile.cluster


def _fits(tile: RowTile, arch: Architecture) -> bool:
    """The variant would pass over one that does not, and `GLOBAL` would be timed under its name."""
    return tile.storage != "shared" or PACKET_BYTES * tile.threads * tile.packets < arch.shared_per_block


def _candidates(tile: RowTile, arch: Architecture) -> dict[str, PortableReduce]:
    others = (other for other in _neighbours(tile, arch) if _fits(other, arch))
    return {describe(other): PortableReduce(tiles=(other,)) for other in others}


def _neighbours(tile: RowTile, arch: Architecture) -> Iterator[RowTile]:
    half = -(-tile.packets // 2)
    yield tile
    yield replace(tile, min_blocks=tile.min_blocks + 1)
    yield replace(tile, threads=tile.threads // 2, packets=2 * tile.packets)
    if tile.threads < 1024:
        yield replace(tile, threads=2 * tile.threads, packets=half, min_blocks=-(-tile.min_blocks // 2))
    if tile.storage == "global":
        return
    yield replace(tile, storage="shared" if tile.storage == "registers" else "registers")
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


def _residual_row(count: int, length: int) -> Row:
    def inputs() -> Arguments:
        x, residual = (torch.randn(count, length, dtype=torch.bfloat16) for _ in range(2))
        return {"x": x, "residual": residual, "weight": torch.randn_like(x[0]), "eps": _EPS}

    return Row(
        group="residual add and rmsnorm",
        name=f"{count} x {length}",
        ours=Ours(ReduceConfig(data_type="bf16", function="add_rmsnorm")),
        inputs=inputs,
        peers=[
            Peer("eager", _add_rmsnorm),
            Peer("torch.compile", _add_rmsnorm, compiled=True),
            Peer("Liger", _liger_add),
        ],
        bytes=8 * count * length,
    )


def _add_rmsnorm(x: Any, residual: Any, weight: Any, eps: float) -> Any:
    total = x + residual
    return _rmsnorm(total, weight, eps), total


def _liger_add(x: Any, residual: Any, weight: Any, eps: float) -> Any:
    from liger_kernel.ops.fused_add_rms_norm import fused_add_rms_norm_forward

    return fused_add_rms_norm_forward(x, residual, weight, eps, 0.0, "llama")[:2]


def _softmax(x: Any) -> Any:
    return torch.softmax(x, -1)


def _rmsnorm(x: Any, weight: Any, eps: float) -> Any:
    return torch.nn.functional.rms_norm(x, weight.shape, weight, eps)


def _liger(x: Any, weight: Any, eps: float) -> Any:
    from liger_kernel.ops.rms_norm import rms_norm_forward

    return rms_norm_forward(x, weight, eps, 0.0, "llama", None)[0]
