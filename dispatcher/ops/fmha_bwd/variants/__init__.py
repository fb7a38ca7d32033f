"""The ways to run attention's backward pass."""

from dispatcher.ops.fmha_bwd.variants.hopper import HopperVariant
from dispatcher.ops.fmha_bwd.variants.portable import PortableVariant

VARIANTS = (HopperVariant(), *map(PortableVariant, ("mma", "mfma", "wmma", "dot")))
