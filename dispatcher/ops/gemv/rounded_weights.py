"""What the rounding of the weights adds to the error of a product with many vectors."""

from __future__ import annotations

import numpy as np

from dispatcher.ops.common.quantized.formats import Format
from dispatcher.plugin import Array, DType, element_type


def rounded_blocks(format: Format, raw: Array, dtype: DType) -> Array:
    """The weights as kernel_src/gemv/gemm/weights.h forms them: both factors are rounded, then the result."""
    blocks = np.ascontiguousarray(raw).reshape(-1, format.block_bytes)
    values = format.values(blocks).reshape(len(blocks), -1, format.group)
    scales, offsets = (np.asarray(factor)[..., None] for factor in format.factors(blocks))
    middle = 2 ** (format.bits - 1) if len(format.halves) > 1 else 0
    return rounded_terms(values - middle, scales, offsets + middle * scales, dtype).reshape(len(raw), -1)


def rounded_terms(values: Array, scales: Array | float, offsets: Array, dtype: DType) -> Array:
    def rounded(exact: Array | float) -> Array:
        return np.asarray(exact).astype(np.float32).astype(dtype).astype(np.float64)

    return rounded(values * rounded(scales) + rounded(offsets))


def rounding_errors(x: Array, weight: Array, rounded: Array, dtype: DType) -> tuple[Array, Array, Array]:
    """[vectors, rows]: the worst error, the noise and the drift.

    The drift is what `rounded` does to these very inputs, so it holds where weights repeat and their errors
    add up. The noise is one more rounding of each weight that the type does not hold, for kernels that round
    in another way.
    """
    kind, off = element_type(dtype), rounded - weight
    step = np.where(off == 0, 0, np.maximum(np.abs(weight), kind.smallest_normal) * kind.unit_roundoff)
    worst = np.abs(x) @ (np.abs(off) + 2 * step).T
    return worst, np.sqrt(np.square(x) @ np.square(step).T / 3), np.abs(x @ off.T)
