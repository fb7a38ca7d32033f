"""What an op may tell of itself, so that a failure can say where and why."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

from dispatcher.core.contract.config import OpConfig

if TYPE_CHECKING:
    from dispatcher.core.contract.op import Expected, Sample

Axis: TypeAlias = tuple[str, str] | str
"""A noun and its plural, as `("query", "queries")`, or a symbol, as `"n"`."""


@dataclass(frozen=True)
class Mistake:
    """A usual fault of a kernel, as a changed reference. The changed call keeps its problem and outputs."""

    description: str
    """What such a kernel does, in the config's words: "bias is ignored"."""
    _: KW_ONLY
    config: OpConfig | None = None
    inputs: Mapping[str, Any] = field(default_factory=dict)
    """Those that change; None leaves one out."""
    expected: Callable[[Any, Mapping[str, Any], Sample | None], Iterable[Expected]] | None = None
    """In place of the op's own."""
