"""The usual faults of a decoder."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from dispatcher.ops.common.quantized.formats import Format


def misreadings(format: Format) -> Iterator[tuple[str, Format]]:
    """Each fault's description, and the format that has it."""
    if format.zero:
        dropped = f"the zero point of {format.name} is dropped: the codes are not lowered by {format.zero}"
        yield dropped, replace(format, zero=0)
    if len(format.halves) > 1:
        without = replace(format, factors=lambda raw: (format.factors(raw)[0], 0.0))
        yield f"the offsets of {format.name} are dropped", without
    if format.bits == 4:
        swapped = replace(format, codes=lambda raw: format.codes(raw << 4 | raw >> 4))
        yield "each byte's two codes are swapped", swapped
