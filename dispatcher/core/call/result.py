"""What `run` gives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dispatcher.core.check.verdict import Check
from dispatcher.support.json_values import jsonable


def one_or_tuple(values: Sequence[Any]) -> Any:
    return values[0] if len(values) == 1 else tuple(values)


@dataclass(frozen=True, eq=False)
class Result:
    """A side output, such as attention's `lse`, is an attribute too; None unless the config asks for it.

    The time and the rates are NaN when the device is emulated.
    """

    outputs: Mapping[str, Any] = field(repr=False)
    """All of them, by name."""
    time_ms: float
    """Device time of the launches alone."""
    tflops: float
    gbps: float
    target: str
    arch: str | None
    variant: str
    emulated: bool
    check: Check | None
    """None with `check="off"`."""
    _side_outputs: tuple[str, ...] = field(default=(), repr=False)

    @property
    def output(self) -> Any:
        """The output, or a tuple where the op has several."""
        return one_or_tuple(
            [tensor for name, tensor in self.outputs.items() if name not in self._side_outputs]
        )

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("_side_outputs", ()):
            return self.outputs.get(name)
        raise AttributeError(f"Result has no attribute {name!r}")

    def to_json(self) -> dict[str, Any]:
        """Everything but the tensors."""
        names = ("target", "arch", "variant", "emulated", "time_ms", "tflops", "gbps", "check")
        return {name: jsonable(getattr(self, name)) for name in names}
