"""How far off each element of a call's outputs is, as far as the reference has been."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from dispatcher.core.check.diagnosis.findings import HeatMap
from dispatcher.core.contract.dtypes import Array
from dispatcher.core.contract.op import Expected

WRONG = 3
"""The lowest level that is out of bounds."""
_ROWS, _COLUMNS = 64, 256
_GAP = 4


class ErrorMap:
    def __init__(self, outputs: Mapping[str, Array]) -> None:
        self.outputs = outputs
        self.levels = {name: np.zeros(array.shape, np.uint8) for name, array in outputs.items()}
        """0 where an element is unchecked, else one more than the `HeatMap.LEVELS` that it exceeds."""
        self.distances: Mapping[str, Array] = {}
        """Of the outputs that a screen has looked at."""

    def add(self, part: Expected, ratio: Array) -> None:
        levels = np.asarray((ratio > 0) | (part.bound < np.inf), np.uint8)
        for limit in HeatMap.LEVELS:
            if not (beyond := ratio > limit).any():
                break
            levels += beyond
        self.levels[part.output][part.index] = levels

    def cleared_by_screen(self, output: str) -> Array:
        """For each element, whether the screen found its row no further off than a right one.

        None is, unless the screen tells the known wrong rows from those by a wide gap.
        """
        levels = self.levels[output]
        if (distances := self.distances.get(output)) is None:
            return np.broadcast_to(False, levels.shape)
        rows = levels.reshape(*distances.shape, -1).max(axis=-1)
        right = distances[(rows > 0) & (rows < WRONG) & (distances >= 0)].max(initial=0)
        cleared = (distances <= right) & (distances[rows >= WRONG] > _GAP * right).all()
        return np.broadcast_to(
            cleared.reshape(cleared.shape + (1,) * (levels.ndim - cleared.ndim)), levels.shape
        )

    def heat_maps(self, output: str, names: Sequence[str]) -> tuple[HeatMap, ...]:
        """One for each two neighbours among the last axes that have more than one index."""
        levels = self.levels[output]
        names = [name for at, name in enumerate(names) if levels.shape[at] > 1]
        levels = levels.squeeze()
        if levels.ndim < 2:
            return (_heat_map(output, levels.reshape(1, -1), "", names[0]),) if names else ()
        maps = []
        for down, across in list(itertools.pairwise(range(levels.ndim)))[-3:]:
            plane = levels.max(axis=tuple({*range(levels.ndim)} - {down, across}))
            if across < levels.ndim - 1 and len(plane) > plane.shape[1]:
                plane, down, across = plane.T, across, down
            maps.append(_heat_map(output, plane, names[down], names[across]))
        # Most faults spoil whole rows, so the plane of the rows comes first.
        return (*maps[-2:], *maps[:-2])


def _heat_map(output: str, plane: Array, down: str, across: str) -> HeatMap:
    rows, columns = plane.shape
    # Powers of two, so that a tile's edge falls between cells.
    height, width = 1 << ((rows - 1) // _ROWS).bit_length(), 1 << ((columns - 1) // _COLUMNS).bit_length()
    cells = np.maximum.reduceat(plane, range(0, rows, height))
    cells = np.maximum.reduceat(cells, range(0, columns, width), axis=1)
    text = ["".join(".012345"[level] for level in row) for row in cells.tolist()]
    return HeatMap(output, (rows, columns), height, width, text, (down, across))
