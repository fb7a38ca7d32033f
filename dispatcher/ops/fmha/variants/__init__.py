"""The ways to run attention."""

from dispatcher.ops.fmha.variants.hopper import HopperVariant
from dispatcher.ops.fmha.variants.portable import PortableVariant

VARIANTS = (*map(PortableVariant, ("mma", "mfma", "wmma", "dot")), HopperVariant())
