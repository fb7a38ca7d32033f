"""The least work that a RoPE call needs, and what it costs the host. The rates are measured."""

from __future__ import annotations

from collections.abc import Collection

from dispatcher.ops.rope.config import RopeConfig
from dispatcher.plugin import Work


def count_work(config: RopeConfig, tokens: int, heads: Collection[int], nbytes: int) -> Work:
    """`heads` are those of Q and of K. They share each token's angles."""
    rows = tokens * sum(heads)
    elements, angles = rows * config.hdim, min(tokens, rows) * config.pairs
    return Work(
        flops=6 * rows * config.pairs,
        bytes=nbytes,
        reference_seconds=elements * 5.5e-8 + angles * 5e-8,
        emulator_seconds=elements * 1.2e-8 + angles * 6e-8,
        working_bytes=64 * min(max(heads), rows) * config.hdim,  # The reference takes whole tokens.
    )
