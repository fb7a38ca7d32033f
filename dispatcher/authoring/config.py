"""All that `@kernel` was told."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from pydantic import InstanceOf

from dispatcher.authoring.signature import Axes
from dispatcher.authoring.source import KernelSource
from dispatcher.plugin import Constant, DType, OpConfig

Extent: TypeAlias = int | tuple[int, ...] | Callable[..., int | tuple[int, ...]]


@dataclass(frozen=True, eq=False)
class Definition:
    name: str
    source: KernelSource
    reference: Callable[..., Any]
    inputs: Mapping[str, Axes]
    outputs: Mapping[str, Axes]
    arguments: tuple[str, ...]
    """The C++ function's, in its order: names of inputs, outputs and sizes."""
    threads: Extent
    grid: Extent
    shared_bytes: Extent
    out_dtypes: tuple[DType, ...] | None
    zero_outputs: bool
    constants: Mapping[str, Constant]
    bound: Callable[..., Any] | None


class KernelConfig(OpConfig):
    op: Literal["kernel"] = "kernel"
    definition: InstanceOf[Definition]
