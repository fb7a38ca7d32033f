"""What the ops' axes and mistakes share."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from dispatcher.plugin import Array, Mistake

BATCH, HEAD, COLUMN = ("batch", "batches"), ("head", "heads"), ("column", "columns")
TOKEN, ROW = ("token", "tokens"), ("row", "rows")


def ignored(inputs: Mapping[str, Any], *names: str) -> Iterator[Mistake]:
    """For each of these optional operands that the call has."""
    return (Mistake(f"{name} is ignored", inputs={name: None}) for name in names if name in inputs)


def ragged_tiles(lengths: Array | int, tiles: Iterable[int], sign: int = 1) -> Iterator[tuple[int, Array]]:
    """Each tile, with how far the lengths go beyond a multiple of it, or with `sign=-1` fall short of one.

    A tile is left out where that is 0, or the same as for the one before.
    """
    before = np.zeros_like(lengths)
    for tile in tiles:
        rest = np.asarray(sign * lengths % tile)
        if (rest != before).any():
            yield tile, rest
        before = rest
