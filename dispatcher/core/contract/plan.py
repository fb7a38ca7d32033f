"""What a variant asks a backend to do: launches and scratch memory, with no address in them yet."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dispatcher.core.contract.kernel import Kernel
from dispatcher.core.contract.spec import TensorSpec

SCRATCH = "<scratch>"
"""The name of the buffer that holds all of a plan's scratch memory."""


@dataclass(slots=True, unsafe_hash=True)
class TensorMap:
    """A kernel argument that lets TMA move tiles of `tensor`. Needs the `tma` feature.

    The last axis must be contiguous. Elements outside the tensor read as zero.
    """

    tensor: TensorSpec
    box: tuple[int, ...]
    """The tile's shape."""
    swizzle_bytes: int = 128


@dataclass(slots=True)
class Launch:
    """One kernel on one grid of blocks."""

    kernel: Kernel
    grid: tuple[int, int, int]
    arguments: Mapping[str, Any]
    """A value for each of the kernel's params. A pointer takes a `TensorSpec`, or None for null."""
    early_start: bool = False
    """The kernel may start before the launch ahead of it has ended, because it calls
    `kd::await_previous_launch()` before it touches memory. A backend is free to start it later."""


@dataclass(slots=True)
class Plan:
    """Launches that run in order on one stream."""

    launches: tuple[Launch, ...] = ()
    scratch_bytes: int = 0
    notes: Mapping[str, Any] = field(default_factory=dict)
    """Choices that `explain` shows, such as the tile."""
    scratch_starts: Mapping[str, int] = field(default_factory=dict)
    """Where in the scratch memory the buffer of each `PlanBuilder` starts: its own, and any included one."""
