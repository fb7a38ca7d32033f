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
        """A coarser picture, in which like rows are one line. Nothing where it would show little."""
        marks = np.array([[(cell != ".") + (cell > "1") for cell in row] for row in self.cells])
        across = -(-marks.shape[1] // _TEXT_WIDTH)
        marks = np.maximum.reduceat(marks, range(0, marks.shape[1], across), axis=1)
        for step in itertools.count(1):
            wrong = np.maximum.reduceat(marks, range(0, len(marks), step)) == 2
            starts = step * np.flatnonzero([True, *(wrong[1:] != wrong[:-1]).any(axis=1)])
            if len(starts) <= _TEXT_LINES:
                break
        marks = np.maximum.reduceat(marks, starts)
        if len(starts) == 1 or 16 * (marks == 1).sum() < (marks == 2).sum():
            return ""
        edges = [*(starts * self.rows_per_cell), self.rows]
        labels = [f"{a}" if b - a == 1 else f"{a}-{b - 1}" for a, b in itertools.pairwise(edges)]
        key = "# where wrong" if marks.all() else "# where wrong, blank where unchecked"
        lines = [(self.axes[0], f"{self.axes[1]} from 0 to {self.columns - 1}, {key}")]
        lines += zip(labels, ("".join(" .#"[mark] for mark in row) for row in marks), strict=True)
        width = max(len(label) for label, _ in lines)
        return "\n".join(f"{label:>{width}}  {text}".rstrip() for label, text in lines)


@dataclass(frozen=True, slots=True)
class Diagnosis:
    """Where a failed check's errors lie, and likely why."""

    causes: tuple[str, ...] = ()
    """The op's mistakes that the output matches. Several are alike on these inputs."""
    places: tuple[str, ...] = ()
    """For each output, where along its axes it is wrong. That with the worst element is first."""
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
