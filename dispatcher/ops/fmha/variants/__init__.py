"""The ways to run attention."""

from dispatcher.ops.fmha.variants.hopper import HopperVariant
from dispatcher.ops.fmha.variants.portable import PortableVariant

VARIANTS = (PortableVariant("mma"), PortableVariant("mfma"), PortableVariant("wmma"), HopperVariant())
