"""The ways to run attention's backward pass."""

from dispatcher.ops.fmha_bwd.variants.portable import PortableVariant

VARIANTS = (PortableVariant("mma"), PortableVariant("mfma"), PortableVariant("wmma"))
