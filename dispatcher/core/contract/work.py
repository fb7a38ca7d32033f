"""What an op counts of a call, and what that costs the host.

The rates are those of one core, for every op. They need only be right within a few times.
"""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

_VALUE_SECONDS = 3e-8
"""For the reference and for the emulator alike."""
_REFERENCE_FLOP_SECONDS, _EMULATED_FLOP_SECONDS = 2.5e-10, 1e-9
_PART_SECONDS = 5e-4
_HELD_BYTES = 48
"""Six float64: a value, its bound, and the temporaries of a step."""


@dataclass(frozen=True)
class Work:
    """What a call must do at the least. `flops` and `bytes` give a result's rates.

    The three costs follow from the counts, unless an op gives its own.
    """

    flops: float
    bytes: float
    reference_seconds: float = 0
    """For the whole reference. It chooses a full or a sampled check."""
    emulator_seconds: float = 0
    working_bytes: float = 0
    """The host memory that the reference takes beside the tensors."""
    _: KW_ONLY
    values: float | None = None
    """Those that are read, formed or written, outside matrix products. By default, one for every 2 bytes."""
    held: float = 0
    """Values that the reference holds at once, where that grows with the call: those of its longest row."""
    parts: float = 0
    """Pieces that the reference must compute apart, however small they are."""

    def __post_init__(self) -> None:
        value_seconds = (self.bytes / 2 if self.values is None else self.values) * _VALUE_SECONDS
        part_seconds = self.parts * _PART_SECONDS
        costs = {
            "reference_seconds": self.flops * _REFERENCE_FLOP_SECONDS + value_seconds + part_seconds,
            "emulator_seconds": self.flops * _EMULATED_FLOP_SECONDS + value_seconds,
            "working_bytes": self.held * _HELD_BYTES,
        }
        for name, cost in costs.items():
            object.__setattr__(self, name, getattr(self, name) or cost)
