"""The tiles that `dispatcher tune` and `fmha_utils` have beside those of the op's tables."""

from dispatcher.ops.fmha.tuning import HopperTile, PortableTile
from dispatcher.tuning.table import Table

HOPPER_CANDIDATES = Table("fmha.hopper", HopperTile, """
    case              hdim  | rows  keys  stages  query_stages  queries_in_registers  prefetch
    prefill,causal    64    | 192   96    4       1             yes                   0
    prefill,causal    64    | 128   128   4       1             yes                   0
    prefill,causal    128   | 128   128   2       2             no                    0
    prefill,causal    128   | 128   96    4       1             yes                   0
    prefill,causal    128   | 128   64    4       1             yes                   0
    prefill,causal    128   | 192   64    4       2             no                    0
    prefill,causal    256   | 128   80    2       1             no                    0
    bias              64    | 128   96    4       2             no                    0
    bias              64    | 192   64    4       2             no                    0
    bias              128   | 128   64    3       1             yes                   0
    bias              128   | 128   96    3       1             no                    0
    bias              256   | 128   48    2       1             no                    0
    bias              256   | 128   64    2       1             no                    0
    dropout           64    | 192   128   4       2             no                    0
    dropout           64    | 128   128   4       2             no                    0
    dropout           128   | 128   128   3       1             yes                   0
    dropout           128   | 192   64    4       2             no                    0
    dropout           256   | 128   48    3       1             no                    0
    decode            64    | 64    128   2       2             yes                   0
    decode            64    | 64    128   4       2             yes                   2
    decode            64    | 64    192   2       2             yes                   2
    decode            128   | 64    64    2       2             yes                   0
    decode            128   | 64    64    4       2             yes                   2
    decode            128   | 64    128   2       2             yes                   2
    paged_decode      64    | 64    128   2       2             yes                   2
    paged_decode      64    | 64    128   4       2             yes                   1
    paged_decode      64    | 64    192   2       2             yes                   1
    paged_decode      128   | 64    128   2       2             yes                   1
    paged_decode      128   | 64    96    2       2             yes                   2
    column_decode     64    | 64    128   2       2             yes                   4
    column_decode     64    | 64    192   2       2             yes                   2
    column_decode     128   | 64    128   2       2             yes                   2
    column_decode     128   | 64    64    2       2             yes                   4
    fp8               128   | 128   64    4       2             no                    0
    fp8_decode        128   | 16    64    6       2             yes                   2
    paged_fp8_decode  128   | 16    64    6       2             yes                   2
    fp8_decode        128   | 16    128   4       2             yes                   2
    paged_fp8_decode  128   | 16    128   4       2             yes                   2
""")  # fmt: skip

PORTABLE_CANDIDATES = Table("fmha.portable", PortableTile, """
    arch       case           hdim | rows  keys  waves  stages  queries_in_registers  blocks  matrix  prefetch
    sm_75      prefill,causal 64   | 128   128   8      1       yes                   1       16      0
    sm_75      prefill,causal 64   | 64    64    4      1       yes                   2       16      0
    sm_75      prefill,causal 128  | 64    64    4      1       yes                   1       16      0
    sm_75      prefill,causal 128  | 128   32    8      1       yes                   1       16      0
    sm_75      *              256  | 128   16    8      1       yes                   1       16      0
    async_copy prefill,causal 64   | 128   128   4      1       no                    2       16      0
    async_copy prefill,causal 64   | 128   96    4      2       no                    2       16      0
    async_copy prefill,causal 64   | 128   64    4      2       yes                   2       16      0
    async_copy prefill,causal 64   | 64    64    4      1       yes                   2       16      0
    async_copy prefill,causal 128  | 64    64    4      1       yes                   2       16      0
    async_copy prefill,causal 128  | 128   128   8      1       no                    1       16      0
    async_copy prefill,causal 128  | 128   32    4      2       no                    2       16      0
    async_copy prefill,causal 128  | 256   64    8      2       no                    1       16      0
    async_copy prefill,causal 256  | 128   96    8      1       no                    1       16      0
    async_copy prefill,causal 256  | 64    64    4      1       no                    2       16      0
    async_copy decode         64   | 64    128   4      1       yes                   3       16      3
    async_copy decode         64   | 64    192   4      1       yes                   2       16      2
    async_copy decode         128  | 64    128   4      1       yes                   2       16      0
    async_copy decode         128  | 64    64    4      2       yes                   2       16      3
    async_copy decode         256  | 64    32    4      2       yes                   2       16      4
    async_copy decode         256  | 64    128   4      1       no                    1       16      2
    mfma       prefill,causal 64   | 64    64    2      1       yes                   2       32      0
    mfma       prefill,causal 64   | 128   32    4      1       yes                   2       32      0
    mfma       prefill,causal 64   | 128   128   4      1       yes                   1       32      0
    mfma       prefill,causal 64   | 256   64    8      1       yes                   1       32      0
    mfma       prefill,causal 128  | 64    32    2      1       yes                   2       32      0
    mfma       prefill,causal 128  | 64    64    2      1       yes                   1       32      0
    mfma       prefill,causal 128  | 128   64    4      1       yes                   1       32      0
    mfma       prefill,causal 128  | 256   64    8      1       yes                   1       32      0
    mfma       prefill,causal 256  | 64    32    4      1       yes                   1       16      0
    wmma,dot   prefill,causal 64   | 64    32    4      1       yes                   1       16      0
    wmma,dot   prefill,causal 64   | 64    64    4      1       yes                   1       16      0
    wmma,dot   prefill,causal 64   | 128   64    8      1       yes                   1       16      0
    wmma,dot   prefill,causal 128  | 64    32    4      1       no                    1       16      0
    wmma,dot   prefill,causal 128  | 64    64    4      1       no                    1       16      0
    wmma,dot   prefill,causal 256  | 32    16    2      1       no                    1       16      0
""")  # fmt: skip

FLOAT32_CANDIDATES = Table("fmha.float32", PortableTile, """
    arch  hdim  | rows  keys  waves  queries_in_registers  blocks
    mma   64    | 128   64    4      no                    2
    mma   64    | 128   32    4      yes                   2
    mma   128   | 256   32    8      no                    1
    mma   128   | 128   64    8      no                    1
    mma   256   | 128   32    8      no                    1
""")  # fmt: skip
