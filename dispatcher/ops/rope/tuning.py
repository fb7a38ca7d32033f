"""The shape of a block, as `dispatcher tune rope` finds it. Measured on an H100, for every architecture."""

from dataclasses import dataclass

from dispatcher.tuning.table import Table


@dataclass(frozen=True)
class RopeTile:
    threads: int
    loads: int
    """That a thread has under way. Each angle serves all the heads that they reach."""


TILES = Table("rope", RopeTile, """
    access_bytes  | threads  loads
    16            | 128      4
    8             | 256      4
    4             | 256      8
    2             | 128      16
""")  # fmt: skip
