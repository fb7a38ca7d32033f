"""How an op names its gradient: as one call of another op."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from dispatcher.core.contract.config import OpConfig


@dataclass(frozen=True)
class Gradient:
    """The backward call that belongs to a forward call. It runs on the same target."""

    config: OpConfig | Mapping[str, Any]
    """Of the backward call. In a mapping, the forward config's functions keep their traces."""
    _: KW_ONLY
    incoming: Sequence[str]
    """For each output of the forward call, the backward call's argument that takes its gradient."""
    arguments: Collection[str]
    """The forward call's arguments that it takes too, by the same names."""
    gives: Sequence[str]
    """For each of its outputs, the forward call's argument whose gradient that is."""
    outputs: Sequence[str] = ()
    """Its arguments that take the forward call's outputs, in their order."""
    forward: OpConfig | None = None
    """Runs in place of the forward config, to give further `outputs`. They come last, and users see none."""
