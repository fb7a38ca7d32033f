"""Where a row waits between the passes over it, as data. `dispatcher tune reduce` measures the choices."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from dispatcher.tuning.table import Table

PACKET_BYTES = 16


@dataclass(frozen=True)
class RowTile:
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


GLOBAL = RowTile("global", 256, min_blocks=4)

# For the memory's ceiling a unit must hold about 64 KiB of rows, in blocks that load while others compute.
TILES = Table("reduce", RowTile, """
    arch      | storage    threads  packets  cluster  min_blocks  aligned
    clusters  | registers  256      4        1        1           yes
    clusters  | registers  256      4        1        4           no
    clusters  | shared     256      6        1        4           no
    clusters  | registers  256      4        2        1           yes
    clusters  | shared     256      8        1        4           no
    clusters  | shared     512      14       1        2           no
    clusters  | shared     256      8        4        4           no
    clusters  | shared     256      8        8        5           no
    clusters  | shared     256      12       8        4           no
    clusters  | shared     512      8        8        2           no
    clusters  | shared     512      14       8        2           no
    sm_75     | registers  256      4        1        1           yes
    sm_75     | registers  256      4        1        1           no
    sm_75     | registers  512      8        1        1           yes
    sm_75     | shared     512      7        1        1           no
    sm_75     | global     256      4        1        2           no
    nvidia    | registers  256      4        1        1           yes
    nvidia    | registers  256      4        1        4           no
    nvidia    | shared     256      8        1        4           no
    nvidia    | shared     512      8        1        2           no
    nvidia    | shared     1024     9        1        1           no
    # AMD's units have several times more registers than shared memory, and no asynchronous copy into it.
    *         | registers  256      4        1        1           yes
    *         | registers  256      4        1        1           no
    *         | registers  512      8        1        1           yes
    *         | registers  1024     8        1        1           yes
    *         | shared     512      7        1        1           no
""")  # fmt: skip
