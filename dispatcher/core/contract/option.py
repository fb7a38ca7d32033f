"""The options of an op, as the conformance suite tries them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Option:
    """A change to a typical call, such that a backend that ignores it gives a wrong result.

    It sets no more than it must: a backend that refuses anything else in it would escape the trial.
    """

    name: str
    config: Mapping[str, Any] = field(default_factory=dict)
    sizes: Mapping[str, Any] = field(default_factory=dict)
    operands: Callable[[Mapping[str, Any]], Mapping[str, Any]] = lambda inputs: {}
    """Given the sample inputs, those to add or replace. None leaves one out."""
