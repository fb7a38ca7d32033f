"""Which lane holds which element of a matrix instruction's operands, as data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from dispatcher.hardware.architecture import Architecture

Place: TypeAlias = Callable[[int, int], tuple[int, int]]
"""From a lane and an index into that lane's values, to a row and a column."""
Grid: TypeAlias = list[list[tuple[int, ...]]]
"""For each row and column, the lanes that hold the element."""


@dataclass(frozen=True)
class Fragment:
    lanes: list[list[tuple[int, int]]]
    """For each lane, the row and the column of its values, in the order of its registers."""

    @property
    def transposed(self) -> Fragment:
        return Fragment([[(column, row) for row, column in values] for values in self.lanes])

    @property
    def grid(self) -> Grid:
        rows, columns = (1 + max(place[axis] for values in self.lanes for place in values) for axis in (0, 1))
        grid: Grid = [[()] * columns for _ in range(rows)]
        for lane, values in enumerate(self.lanes):
            for row, column in values:
                grid[row][column] += (lane,)
        return grid


@dataclass(frozen=True)
class Product:
    """C[i][j] += A[i][k] * B[k][j]."""

    a: Fragment
    b: Fragment
    c: Fragment

    @property
    def operands(self) -> dict[str, Fragment]:
        return {"A": self.a, "B": self.b, "C": self.c}

    @property
    def swapped(self) -> Product:
        """With A given as the instruction's B and B as its A, it computes C transposed."""
        return Product(self.b.transposed, self.a.transposed, self.c.transposed)

    @property
    def chains(self) -> bool:
        """Whether C can be the next product's A with no value leaving its lane. Any order of k will do."""
        return set(zip(*self.c.grid, strict=True)) <= set(zip(*self.a.grid, strict=True))


@dataclass(frozen=True)
class Instruction:
    family: str
    shape: str
    plain: Product

    @property
    def name(self) -> str:
        return f"{self.family} {self.shape}"

    @property
    def forms(self) -> dict[str, Product]:
        return {"plain": self.plain, "swapped": self.plain.swapped}


def instructions(arch: Architecture) -> list[Instruction]:
    """Those that the portable kernels use. fp16 and bf16 share their layouts."""

    def operand(values: int, place: Place) -> Fragment:
        return Fragment([[place(lane, e) for e in range(values)] for lane in range(arch.wave_size)])

    def amd(family: str, shape: str, a: Fragment, c: Fragment) -> Instruction:
        return Instruction(family, shape, Product(a, a.transposed, c))

    def mfma(n: int, own: int = 4) -> Instruction:
        a = operand(own, lambda lane, e: (lane % n, lane // n * own + e))
        c = operand(n * n // 64, lambda lane, e: (e // 4 * 8 + lane // n * 4 + e % 4, lane % n))
        return amd("MFMA", f"{n}x{n}x{64 * own // n}", a, c)

    if arch.matrix == "mfma":
        return [mfma(32, 8), mfma(16, 8), mfma(16)] if arch.generation >= 4 else [mfma(32), mfma(16)]
    if arch.family == "rdna" and arch.generation <= 3:
        a = operand(16, lambda lane, e: (lane % 16, e))
        c = operand(8, lambda lane, e: (2 * e + lane // 16, lane % 16))
        return [amd("WMMA" if arch.matrix == "wmma" else "dot products as WMMA", "16x16x16", a, c)]
    if arch.matrix == "wmma":
        a = operand(8, lambda lane, e: (lane % 16, e // 4 * 8 + lane // 16 * 4 + e % 4))
        return [amd("WMMA", "16x16x16", a, operand(8, lambda lane, e: (lane // 16 * 8 + e, lane % 16)))]
    a = operand(8, lambda lane, e: (lane // 4 + e // 2 % 2 * 8, e // 4 * 8 + lane % 4 * 2 + e % 2))
    b = operand(4, lambda lane, e: (e // 2 * 8 + lane % 4 * 2 + e % 2, lane // 4))
    c = operand(4, lambda lane, e: (lane // 4 + e // 2 * 8, lane % 4 * 2 + e % 2))
    return [Instruction("mma.sync", "16x8x16", Product(a, b, c))]
