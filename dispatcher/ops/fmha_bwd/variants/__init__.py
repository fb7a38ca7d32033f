"""The ways to run attention's backward pass."""

from dispatcher.ops.fmha_bwd.variants import candidates  # noqa: F401  (Its table joins that of its name.)
from dispatcher.ops.fmha_bwd.variants.hopper import HopperVariant
from dispatcher.ops.fmha_bwd.variants.portable import PortableVariant

VARIANTS = (HopperVariant(), *map(PortableVariant, ("mma", "mfma", "wmma", "dot")))
