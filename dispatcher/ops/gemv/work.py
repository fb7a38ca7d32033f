"""The least work that a GEMV needs, and what it costs the host. The rates are measured."""

from __future__ import annotations

import math

from dispatcher.plugin import Work

MIN_CHUNK_VECTORS = 8
"""How many vectors the reference holds at once, however long they are."""


def count_work(rows: int, length: int, vectors: int, integer: bool, nbytes: int) -> Work:
    """`integer` is for an 8-bit x."""
    weights, outputs = rows * length, rows * vectors
    # Vectors go several at a time, and a short row costs as much as one that fills a wave's step.
    if integer:
        computed = rows * max(length, 4000) * math.ceil(vectors / 2)
    else:
        computed = math.ceil(rows / 16) * 16 * max(length, 400) * math.ceil(vectors / 8)
    return Work(
        flops=2 * weights * vectors,
        bytes=nbytes,
        reference_seconds=weights * (1.2e-8 + vectors * (1e-9 if integer else 3e-10)) + outputs * 5e-8,
        emulator_seconds=computed * 2.4e-8 if length else 0,
        working_bytes=length * (32 + 16 * min(vectors, MIN_CHUNK_VECTORS)) + 8 * (rows + vectors),
    )
