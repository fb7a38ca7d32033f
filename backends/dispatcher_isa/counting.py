"""Counts of the instructions that were executed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

counters: ContextVar[tuple[Counter[str], ...]] = ContextVar("counters", default=())


@contextmanager
def count_instructions() -> Iterator[Counter[str]]:
    """Counts, by class, the instructions of this thread's launches on `isa`: one for each wave that runs one.

    The classes are `matrix`, `vector`, `scalar`, `lds`, `vector_memory`, `scalar_memory`, `branch`, `wait`
    and `barrier`.
    """
    counts = Counter[str]()
    token = counters.set((*counters.get(), counts))
    try:
        yield counts
    finally:
        counters.reset(token)
