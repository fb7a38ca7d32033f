"""What honest rounding does to attention's output on given inputs, as opposed to the most that it could do.

Rounding P to 16 bits moves each weight by a factor 1 + d, with d about uniform in [-u, u] and mostly
independent from key to key. That adds a variance of at most u^2 / 3 * sum(p^2 v^2), which falls as the keys
grow in number where the worst case, u * sum(p |v|), does not. Keys that round alike count as one heavy key.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dispatcher.plugin import Array, DType, Rounding, unit_roundoff

_LEAN = 2.0**-25
"""What a float32 sum loses for each term, on average, of its size so far. RDNA3's matrix unit loses the most,
a quarter of this. Where the terms repeat, so do the losses, and each may be `_REPEATED` times as large."""
_REPEATED = 4
_PADDING = 64
"""The zeros that fill a tile cost RDNA3 as much as so many terms."""
_WITHIN_STRETCH = 2.0**-20
"""Of sum(p |v|): the losses that `product_and_swing` does not see, and those of aligning the products."""
_DEPTH = 32
"""A key that scores so far below the maximum does not count."""
SCORE_NOISE, SCORE_DRIFT = 1 / 16, 1 / 32
"""The shares of its bound that a score's error takes: as a standard deviation, and leaning one way."""


def repeats(v: Array) -> Array:
    """[heads, 1, Sk]: how many keys of its head have each one's value."""
    marks = np.einsum("hkd,d->hk", v, np.sqrt(np.arange(v.shape[2]) + np.pi))
    order = np.argsort(marks, axis=1)
    ranked = np.take_along_axis(marks, order, axis=1)
    first = np.ones(marks.shape, bool)
    first[:, 1:] = ranked[:, 1:] != ranked[:, :-1]
    group = np.cumsum(first) - 1
    counts = np.empty(marks.shape, np.float32)
    np.put_along_axis(counts, order, np.bincount(group)[group].reshape(marks.shape), axis=1)
    return counts[:, None]


def ties(scores: Array, dtype: DType) -> Array:
    """For each of the scores, which are 0 at most, about how many in its row get the same rounding of P.

    Scores that merely lie densely round up and down in turn. So this counts them in bins of one step of P,
    and takes only a bin's excess over its neighbours. Far bins share a counter, and so do their neighbours.
    """
    step = 2 * unit_roundoff(dtype)
    rows, keys = scores.shape[0] * scores.shape[1], scores.shape[2]
    bins = min(max(1 << (keys // 2).bit_length(), 8), int(_DEPTH / step))
    places = np.fmin(scores * (-1 / step), _DEPTH / step).astype(np.intp).reshape(rows, keys)
    ignored = places == _DEPTH / step
    places &= bins - 1
    places += np.arange(rows)[:, None] * bins
    np.copyto(places, rows * bins, where=ignored)
    excess = np.bincount(places.ravel(), minlength=rows * bins + 1).astype(np.float32)
    own = excess[:-1].reshape(rows, bins)
    around = np.concatenate([own[:, -2:], own, own[:, :2]], axis=1)
    rise, both = np.square(around[:, 2:] - around[:, :-2]), around[:, 2:] + around[:, :-2]
    # That is m for m equal scores, and 1 on average for independent ones.
    own[...] = (rise[:, 2:] + rise[:, :-2]) / (both[:, 2:] + both[:, :-2] + 1e-9) - 1
    excess[-1] = 0
    found: Array = excess.take(places).reshape(scores.shape)
    return found


def honest_rounding(
    shares: Array, alike: Array, squares: Array, out: Array, swing: Array, certain: Array, dtype: DType
) -> Rounding:
    """`shares` are the softmax, and `alike` counts the keys that round as each one does, itself included.

    `squares` are V's. `swing` is the largest partial sum of `out`, and `certain` bounds the errors that are
    no roundings, such as flushed subnormals.
    """
    u = unit_roundoff(dtype)
    variances = np.square(shares)
    variances *= alike
    spread = np.sqrt(variances @ squares)
    # 1 where one key has all the weight. A few roundings may all be near their worst, and many may not.
    fourth = np.vecdot(variances * alike, variances)[..., None]
    few = np.fmin(fourth / np.square(variances.sum(axis=2, keepdims=True)), 1)
    size = np.abs(out)
    terms = np.minimum(alike, _REPEATED).sum(axis=2, keepdims=True) + _PADDING
    drift = certain + _LEAN * terms * swing + _WITHIN_STRETCH * np.sqrt(shares.shape[2]) * spread
    # What all values have in common is never averaged out. Under a slow slope, all P may round one way.
    drift += u * np.maximum(size - 3 * spread, 0)
    shared = u * np.minimum(2.5 * np.sqrt(few), 1) * size
    return Rounding(dtype, u * np.sqrt((1 + 2 * few) / 3) * spread, drift, shared)


def with_score_noise(
    model: Rounding, below: Array, above: Array, alike: Array, squares: Array, out: Array
) -> Rounding:
    """Adds the deviations of the softmax's weights, as they stand `below` and `above` the fraction's bar."""
    gain = np.abs(out) * np.sqrt(
        (np.square(below).sum(axis=2) + np.vecdot(np.square(above), alike))[..., None]
    )
    noise = np.sqrt((np.square(above) * alike) @ squares) + gain
    return replace(model, noise=np.hypot(model.noise, noise), shared=model.shared + gain)
