"""The ways to run attention."""

from dispatcher.ops.fmha.variants import candidates  # noqa: F401  (Its tables join those of their names.)
from dispatcher.ops.fmha.variants.hopper import HopperVariant
from dispatcher.ops.fmha.variants.portable import PortableVariant

VARIANTS: tuple[PortableVariant | HopperVariant, ...] = (
    *map(PortableVariant, ("mma", "mfma", "wmma", "dot")),
    HopperVariant(),
)
