"""The tiles that `dispatcher tune fmha` holds against each entry of the tables in `tiles`.

Those for `"prefill"` serve `"causal"` too.
"""

from __future__ import annotations

from dispatcher.ops.fmha.tuning import Case, HopperCase, HopperTile, Tile

HOPPER: dict[tuple[HopperCase, int], tuple[HopperTile, ...]] = {
    ("prefill", 64): (
        HopperTile(192, 128, 4, 2),
        HopperTile(192, 96, 4, 1, True),
        HopperTile(128, 128, 4, 1, True),
    ),
    ("prefill", 128): (
        HopperTile(128, 128, 3, 1, True),
        HopperTile(128, 128, 2, 2),
        HopperTile(128, 96, 4, 1, True),
        HopperTile(192, 64, 4, 2),
    ),
    ("prefill", 256): (
        HopperTile(128, 64),
        HopperTile(128, 80),
    ),
    ("bias", 64): (HopperTile(128, 128, 4, 2), HopperTile(128, 96, 4, 2), HopperTile(192, 64, 4, 2)),
    ("bias", 128): (HopperTile(128, 64, 3, 1, True), HopperTile(128, 96, 3), HopperTile(128, 80, 3)),
    ("bias", 256): (HopperTile(128, 48), HopperTile(128, 64), HopperTile(128, 32, 4)),
    ("decode", 64): (
        HopperTile(64, 128, 2, 2, True, 4),
        HopperTile(64, 128, 2, 2, True, 0),
        HopperTile(64, 128, 4, 2, True, 2),
        HopperTile(64, 192, 2, 2, True, 2),
    ),
    ("decode", 128): (
        HopperTile(64, 64, 2, 2, True, 4),
        HopperTile(64, 64, 2, 2, True, 0),
        HopperTile(64, 64, 4, 2, True, 2),
        HopperTile(64, 128, 2, 2, True, 2),
    ),
    ("paged decode", 64): (
        HopperTile(64, 128, 3, 2, True, 1),
        HopperTile(64, 128, 2, 2, True, 2),
        HopperTile(64, 128, 4, 2, True, 1),
        HopperTile(64, 192, 2, 2, True, 1),
    ),
    ("paged decode", 128): (
        HopperTile(64, 64, 3, 2, True, 1),
        HopperTile(64, 128, 2, 2, True, 1),
        HopperTile(64, 96, 2, 2, True, 2),
    ),
    ("column decode", 64): (
        HopperTile(64, 128, 2, 2, True, 4),
        HopperTile(64, 128, 3, 2, True, 2),
        HopperTile(64, 192, 2, 2, True, 2),
    ),
    ("column decode", 128): (
        HopperTile(64, 128, 2, 2, True, 2),
        HopperTile(64, 128, 2, 2, True, 3),
        HopperTile(64, 64, 2, 2, True, 4),
    ),
    ("staged", 64): (
        HopperTile(192, 128, 3, 2, False, 0, 3),
        HopperTile(192, 128, 4, 2, False, 0, 2),
        HopperTile(128, 128, 3, 1, True, 0, 3),
    ),
    ("staged", 128): (
        HopperTile(128, 128, 2, 1, True, 0, 3),
        HopperTile(128, 128, 2, 1, True, 0, 2),
        HopperTile(128, 96, 3, 1, True, 0, 3),
    ),
    ("staged", 256): (
        HopperTile(128, 64, 2, 1, False, 0, 3),
        HopperTile(128, 48, 2, 1, False, 0, 5),
    ),
    ("staged decode", 64): (
        HopperTile(64, 128, 2, 2, True, 2, 2),
        HopperTile(64, 128, 3, 2, True, 4, 3),
        HopperTile(64, 192, 2, 2, True, 2, 2),
    ),
    ("staged decode", 128): (
        HopperTile(64, 128, 2, 2, True, 1, 2),
        HopperTile(64, 128, 2, 2, True, 2, 3),
        HopperTile(64, 64, 2, 2, True, 3, 2),
    ),
}

MMA: dict[tuple[Case, int], tuple[Tile, ...]] = {
    ("prefill", 64): (
        Tile(128, 128, 4, 1, False, 2),
        Tile(128, 112, 4, 1, False, 2),
        Tile(128, 96, 4, 2, False, 2),
        Tile(128, 64, 4, 2, True, 2),
    ),
    ("prefill", 128): (
        Tile(128, 64, 4, 2, False, 2),
        Tile(128, 32, 4, 2, False, 2),
        Tile(256, 64, 8, 2, False, 1),
    ),
    ("prefill", 256): (
        Tile(128, 128, 8, 1, False),
        Tile(128, 96, 8, 1, False),
        Tile(64, 64, 4, 1, False, 2),
    ),
    ("decode", 64): (
        Tile(64, 128, 4, 2, True, 2, 16, 3),
        Tile(64, 128, 4, 1, True, 3, 16, 3),
        Tile(64, 192, 4, 1, True, 2, 16, 2),
    ),
    ("decode", 128): (
        Tile(64, 128, 4, 1, True, 2, 16, 1),
        Tile(64, 128, 4, 1, True, 2, 16, 0),
        Tile(64, 64, 4, 2, True, 2, 16, 3),
    ),
    ("decode", 256): (
        Tile(64, 64, 4, 1, False, 2, 16, 2),
        Tile(64, 32, 4, 2, True, 2, 16, 4),
        Tile(64, 128, 4, 1, False, 1, 16, 2),
    ),
}
