"""Where a row waits between the passes over it, as data. `dispatcher tune reduce` measures the choices."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from dispatcher.plugin import Architecture

PACKET_BYTES = 16


@dataclass(frozen=True)
class Tile:
    """One kernel. A call gets the first tile of its architecture's list that can hold its rows.

    `global` holds nothing, so it takes any row, and reads it again in each pass.
    """

    storage: Literal["registers", "shared", "global"]
    threads: int
    packets: int = 4
    """Of 16 bytes, that a thread holds of all tensors together. For `global`, that it fetches at once."""
    cluster: int = 1
    """Blocks that share a row."""
    min_blocks: int = 1
    """That must fit on a unit, which caps the registers."""
    aligned: bool = False
    """Takes only rows of whole, aligned packets, and so needs no code for their ends."""


GLOBAL = Tile("global", 256, min_blocks=4)

# For the memory's ceiling a unit must hold about 64 KiB of rows, in blocks that load while others compute.
_SHORT_ROWS = (
    Tile("registers", 256, 4, aligned=True),
    Tile("registers", 256, 4, min_blocks=4),
)
_WITH_CLUSTERS = (
    *_SHORT_ROWS,
    Tile("shared", 256, 6, min_blocks=4),
    Tile("registers", 256, 4, cluster=2, aligned=True),
    Tile("shared", 256, 8, min_blocks=4),
    Tile("shared", 512, 14, min_blocks=2),
    Tile("shared", 256, 8, cluster=4, min_blocks=4),
    Tile("shared", 256, 8, cluster=8, min_blocks=5),
    Tile("shared", 256, 12, cluster=8, min_blocks=4),
    Tile("shared", 512, 8, cluster=8, min_blocks=2),
    Tile("shared", 512, 14, cluster=8, min_blocks=2),
)
_WITHOUT_CLUSTERS = (
    *_SHORT_ROWS,
    Tile("shared", 256, 8, min_blocks=4),
    Tile("shared", 512, 8, min_blocks=2),
    Tile("shared", 1024, 9),
)
# These units have several times more registers than shared memory, and no asynchronous copy into it.
_AMD = (
    Tile("registers", 256, 4, aligned=True),
    Tile("registers", 256, 4),
    Tile("registers", 512, 8, aligned=True),
    Tile("registers", 1024, 8, aligned=True),
    Tile("shared", 512, 7),
)


def tiles_for(arch: Architecture) -> tuple[Tile, ...]:
    if arch.vendor != "nvidia":
        return _AMD
    return _WITH_CLUSTERS if "clusters" in arch.features else _WITHOUT_CLUSTERS
