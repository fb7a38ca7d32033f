"""How large a long sum gets on its way, which is what its additions lose digits of."""

from __future__ import annotations

import numpy as np

from dispatcher.plugin import Array

_STRETCH = 256


def product_and_swing(a: Array, b: Array) -> tuple[Array, Array]:
    """`a @ b`, and for each of its elements the largest sum of consecutive terms, in whole stretches."""
    stretches = a.shape[-1] // _STRETCH
    if stretches < 2:
        product = a @ b
        return product, np.abs(product)
    whole = stretches * _STRETCH
    left = a[..., :whole].reshape(*a.shape[:-1], stretches, _STRETCH).swapaxes(-2, -3)
    sums = left @ b[..., :whole, :].reshape(*b.shape[:-2], stretches, _STRETCH, b.shape[-1])
    if whole < a.shape[-1]:
        sums[..., -1, :, :] += a[..., whole:] @ b[..., whole:, :]
    np.cumsum(sums, axis=-3, out=sums)
    return sums[..., -1, :, :].copy(), sums.max(axis=-3, initial=0) - sums.min(axis=-3, initial=0)
