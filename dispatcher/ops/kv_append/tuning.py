"""The shape of a block. The first row is the usual one, and the others are for `dispatcher tune`."""

from dataclasses import dataclass

from dispatcher.tuning.table import Table


@dataclass(frozen=True)
class AppendTile:
    threads: int
    heads: int
    """Of a thread. They share its angles."""


TILES = Table("kv_append", AppendTile, """
    arch  | threads  heads
    *     | 128      2
    *     | 64       1
    *     | 256      4
""")  # fmt: skip
