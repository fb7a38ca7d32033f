"""Draws lane layouts, for the terminal and as SVG. A hue stands for the lanes that share a row of A."""

from __future__ import annotations

import colorsys
from collections.abc import Iterator, Sequence
from itertools import groupby

from rich.text import Text

from dispatcher.hardware.lanes import Grid, Instruction, Product

_AXES = {"A": "i down, k across", "B": "k down, j across", "C": "i down, j across"}
_MARKED = "#1b2a41"
_CELL, _MARGIN, _GAP, _HEADING = 17, 20, 44, 62


def heading(instruction: Instruction, form: str) -> str:
    chains = instruction.forms[form].chains
    verdict = "C can be the next A as it lies" if chains else "C must change lanes to be the next A"
    return f"{instruction.name}, {'A and B swapped' if form == 'swapped' else form}: {verdict}"


def as_text(product: Product, marked: int, width: int) -> Iterator[Text]:
    """Where two lanes hold an element, the first is shown."""
    colours = _colours(product)
    for name, operand in product.operands.items():
        grid = operand.grid
        copy = f"; lane l + {grid[0][0][1]} holds a copy of lane l" if len(grid[0][0]) > 1 else ""
        cell = 3 if 4 + 3 * len(grid[0]) <= width else 2  # With 2, the colours keep the numbers apart.
        yield Text(f"\n{_caption(name, grid)}{copy}")
        labels = (
            f"{column if cell == 3 or column % 2 == 0 else '':>{cell}}" for column in range(len(grid[0]))
        )
        yield Text("    " + "".join(labels), "dim")
        for index, row in enumerate(grid):
            line = Text.assemble((f"{index:>2} |", "dim"))
            for lanes in row:
                style = f"bold white on {_MARKED}" if marked in lanes else f"black on {colours[lanes[0]]}"
                line.append(f"{lanes[0]:>{cell}}", style)
            yield line


def as_svg(instructions: Sequence[Instruction], marked: int, title: str) -> str:
    parts, right, top = [], 0, _MARGIN
    for instruction in instructions:
        for form, product in instruction.forms.items():
            parts.append(f'<text class="h" x="{_MARGIN}" y="{top + 12}">{heading(instruction, form)}</text>')
            left, height = 2 * _MARGIN, 0
            for name, operand in product.operands.items():
                grid = operand.grid
                parts.append(f'<g transform="translate({left} {top + _HEADING})">')
                parts += [*_matrix(name, grid, _colours(product), marked), "</g>"]
                left, height = left + max(len(grid[0]), 10) * _CELL + _GAP, max(height, len(grid) * _CELL)
            right, top = max(right, left - _GAP + _MARGIN), top + _HEADING + height + _MARGIN + 8
    note = f"{title}. A box is what one lane holds, and its number is the lane. Lane {marked} is dark."
    size = f'width="{right}" height="{top + _MARGIN}" viewBox="0 0 {right} {top + _MARGIN}"'
    lines = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="10">',
        f"<title>Lane layouts of {title}</title>",
        "<style>.h{font-size:15px;font-weight:bold}.c{font-size:12px}.n,.t{text-anchor:middle}"
        ".t{fill:#666}g rect{stroke:#fff}</style>",
        f'<rect width="{right}" height="{top + _MARGIN}" fill="#fff"/>',
        *parts,
        f'<text class="c" x="{_MARGIN}" y="{top}">{note}</text>',
        "</svg>\n",
    )
    return "\n".join(lines)


def _matrix(name: str, grid: Grid, colours: dict[int, str], marked: int) -> Iterator[str]:
    yield f'<text class="c" y="-22">{_caption(name, grid)}</text>'
    for column in range(0, len(grid[0]), 4):
        yield f'<text class="t" x="{(column + 0.5) * _CELL:g}" y="-4">{column}</text>'
    for row in range(0, len(grid), 4):
        yield f'<text class="t" x="-10" y="{row * _CELL + 12}">{row}</text>'
    for row, column, rows, columns, lanes in _boxes(grid):
        x, y, width, height = (_CELL * cells for cells in (column, row, columns, rows))
        fill, ink = (_MARKED, ' fill="#fff"') if marked in lanes else (colours[lanes[0]], "")
        label = " and ".join(map(str, lanes)) if columns > 3 else str(lanes[0])
        if rows > 3 and len(lanes) > 1:
            label += f'<tspan x="{x + width / 2:g}" dy="12">{lanes[1]}</tspan>'
        yield (
            f'<rect x="{x}" y="{y}" width="{width}" height="{height}" fill="{fill}"/>'
            f'<text class="n" x="{x + width / 2:g}" y="{y + height / 2 + 3.5:g}"{ink}>{label}</text>'
        )


def _boxes(grid: Grid) -> list[tuple[int, int, int, int, tuple[int, ...]]]:
    """Runs of one lane, along rows or down columns: the first row and column, the extents, the lanes."""

    def runs(lines: Sequence[Sequence[tuple[int, ...]]]) -> Iterator[tuple[int, int, int, tuple[int, ...]]]:
        for index, line in enumerate(lines):
            start = 0
            for lanes, run in groupby(line):
                length = len(list(run))
                yield index, start, length, lanes
                start += length

    across = [(row, start, 1, length, lanes) for row, start, length, lanes in runs(grid)]
    columns = list(zip(*grid, strict=True))
    down = [(start, column, length, 1, lanes) for column, start, length, lanes in runs(columns)]
    return min(across, down, key=len)


def _caption(name: str, grid: Grid) -> str:
    return f"{name}, {len(grid)} x {len(grid[0])}: {_AXES[name]}"


def _colours(product: Product) -> dict[int, str]:
    """Lighter for a lane that starts further along k."""
    starts = [values[0] for values in product.a.lanes]
    rows, columns = (1 + max(start[axis] for start in starts) for axis in (0, 1))
    colours = {}
    for lane, (row, column) in enumerate(starts):
        channels = colorsys.hls_to_rgb(row / rows, 0.72 + 0.18 * column / columns, 0.65)
        colours[lane] = "#" + "".join(f"{round(255 * channel):02x}" for channel in channels)
    return colours
