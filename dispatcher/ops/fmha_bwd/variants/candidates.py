"""The tiles that `dispatcher tune` and `fmha_utils` have beside those of the op's tables."""

from dispatcher.ops.fmha_bwd.tuning import PortableTile
from dispatcher.tuning.table import Table

PORTABLE_CANDIDATES = Table("fmha_bwd.portable", PortableTile, """
    arch      hdim  | rows  keys  waves
    mfma      64    | 32    64    4
    mfma      64    | 32    128   4
    mfma      128   | 16    64    4
    mfma      128   | 32    32    4
    wmma,dot  64    | 32    64    8
    wmma,dot  128   | 32    32    8
""")  # fmt: skip
