"""What a diagnosis finds, and its text."""

from __future__ import annotations

import itertools
import math
import textwrap
from dataclasses import dataclass

import numpy as np

_TEXT_LINES, _TEXT_WIDTH = 8, 64


@dataclass(frozen=True, slots=True)
class HeatMap:
    """An output along two of its axes. A cell has the worst error over its bound, whatever the other axes."""

    output: str
    shape: tuple[int, ...]
    """The extents of the two. Older saved validations have more, of which the leading count as rows."""
    rows_per_cell: int
    columns_per_cell: int
    cells: list[str]
    """A character for each cell: how many of `LEVELS` it exceeds, or `.` where nothing was checked."""
    axes: tuple[str, str] = ("row", "column")

    LEVELS = (0.5, 1, 10, 100, 1000)

    @property
    def rows(self) -> int:
        """Of the output."""
        return math.prod(self.shape[:-1])

    @property
    def columns(self) -> int:
        """Of the output."""
        return math.prod(self.shape[-1:])

    def __str__(self) -> str:
        """A coarser picture, in which equal rows are one line. Nothing where all of it would be wrong."""
        marks = np.array([[(cell != ".") + (cell > "1") for cell in row] for row in self.cells])
        marks = np.maximum.reduceat(
            marks, range(0, marks.shape[1], -(-marks.shape[1] // _TEXT_WIDTH)), axis=1
        )
        for step in itertools.count(1):
            pooled = np.maximum.reduceat(marks, range(0, len(marks), step))
            rows = ["".join(" .#"[mark] for mark in row) for row in pooled]
            starts = [at for at, row in enumerate(rows) if not at or row != rows[at - 1]]
            if len(starts) <= _TEXT_LINES:
                break
        if len(starts) == 1 or not (pooled == 1).any():
            return ""
        edges = [*(at * step * self.rows_per_cell for at in starts), self.rows]
        labels = [f"{a}" if b - a == 1 else f"{a}-{b - 1}" for a, b in itertools.pairwise(edges)]
        width = max(map(len, [self.axes[0], *labels]))
        lines = [f"{self.axes[0]:>{width}}  {self.axes[1]} from 0 to {self.columns - 1}, # where wrong"]
        lines += [f"{label:>{width}}  {rows[at]}".rstrip() for label, at in zip(labels, starts, strict=True)]
        return "\n".join(lines)


@dataclass(frozen=True, slots=True)
class Diagnosis:
    """Where a failed check's errors lie, and likely why."""

    causes: tuple[str, ...] = ()
    """The op's mistakes that the output matches. Several are alike on these inputs."""
    places: tuple[str, ...] = ()
    """For each output, where along its axes it is wrong."""
    heat_maps: tuple[HeatMap, ...] = ()
    """Of the output with the worst element, the most telling first."""
    sanitizer: str | None = None
    """What it found when the call ran again on the emulator."""
    notes: tuple[str, ...] = ()

    def entries(self) -> list[tuple[str, str]]:
        """All but the pictures, each under its label."""
        entries = [("or" if at else "likely cause", cause) for at, cause in enumerate(self.causes)]
        entries += [("where", place) for place in self.places]
        entries += [("sanitizer", self.sanitizer)] if self.sanitizer else []
        return entries + [("note", note) for note in self.notes]

    def __str__(self) -> str:
        lines = [f"{label}: {text}" for label, text in self.entries()]
        picture = next(filter(None, map(str, self.heat_maps)), "")
        return "\n".join([*lines, *textwrap.indent(picture, "  ").splitlines()])
