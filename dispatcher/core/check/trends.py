"""Tests the errors of many rows together, which shows faults far below any one element's bound.

Each error is divided by its standard deviation under honest rounding. Such scores have a root mean square of
at most 1, and lean neither one way nor with the output's sign. How far chance moves those figures depends on
how many scores are independent: repeated inputs have equal errors. The scores themselves tell. A matrix of
effective rank r counts as r^2 / 2 independent ones, so repeats never add up to evidence.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from dispatcher.core.check.bounds import DEVIATIONS
from dispatcher.core.check.verdict import Trend
from dispatcher.core.contract.dtypes import Array, DType, element_type
from dispatcher.core.contract.op import Expected, Rounding

_POOL_ELEMENTS = 2**16
"""Enough for chance to count little, and few enough for a fault in some heads to stand out."""
_FEWEST = 8
"""Rows and columns. With fewer, the thresholds are little below an element's own."""


class Trends:
    """Pools the parts of a reference as they come."""

    def __init__(self) -> None:
        self._pools: dict[tuple[str, int, DType], list[Array]] = defaultdict(list)
        self._sizes: dict[tuple[str, int, DType], int] = defaultdict(int)
        self._found: list[Trend] = []

    def add(self, got: Array, part: Expected) -> None:
        model = part.rounding
        if model is None or not got.ndim or got.shape[-1] < _FEWEST:
            return
        key = part.output, got.shape[-1], model.dtype
        noise = np.where(part.bound < np.inf, model.noise, np.nan)
        fields = np.broadcast_arrays(got.astype(np.float64), part.value, noise, model.drift, model.shared)
        self._pools[key].append(np.stack(fields).reshape(len(fields), -1, got.shape[-1]))
        self._sizes[key] += got.size
        if self._sizes[key] >= _POOL_ELEMENTS:
            self._test(key)

    def strongest(self) -> Trend | None:
        for key in list(self._pools):
            self._test(key)
        return max(self._found, key=lambda trend: trend.ratio, default=None)

    def _test(self, key: tuple[str, int, DType]) -> None:
        output, _, dtype = key
        pool = np.concatenate(self._pools.pop(key), axis=1)
        del self._sizes[key]
        with np.errstate(all="ignore"):
            # The rows with the least noise apart too: under a mask they have the longest sums.
            quiet = np.argsort(pool[2].sum(axis=1))[: pool.shape[1] // 2]
            for got, value, *model in (pool, pool[:, quiet]):
                if len(got) >= _FEWEST:
                    self._found += _trends(output, got, value, Rounding(dtype, *model))


def _trends(output: str, got: Array, value: Array, model: Rounding) -> Iterator[Trend]:
    kind = element_type(model.dtype)
    binade = (value.view(np.int64) & 0x7FF << 52).view(np.float64)
    step = np.maximum(np.maximum(binade, kind.smallest_normal) * (2 * kind.unit_roundoff), 2.0**-125)

    def rounded(exact: Array) -> Array:
        nearest: Array = np.rint(exact / step) * step
        return nearest

    # The last rounding is uniform, unless a row's values crowd between steps, as means of integers do.
    off_grid = np.nan_to_num(np.square((rounded(value) - value) / step)).mean(axis=1, keepdims=True)
    last = np.maximum(off_grid, 1 / 12) * np.square(step)
    deviation = np.sqrt(np.square(model.noise) + np.square(model.drift) + last)
    error = got - value
    scores = error / deviation
    reach = model.drift + model.shared
    used = np.isfinite(scores + reach)
    if not (count := np.count_nonzero(used)):
        return
    if count < used.size:
        scores, value, error, reach = (np.where(used, each, 0.0) for each in (scores, value, error, reach))
    weights = np.where(used, 1 / deviation, 0.0)
    scaled = value * weights
    # Without its bias and its gain, which have a low rank, and would pass for repeats.
    rest, along = (np.where(used, each - each.sum() / count, 0.0) for each in (scores, scaled))
    rest -= along * (np.vdot(along, rest) / (np.vdot(along, along) or 1))
    chance = DEVIATIONS / _effective_rank(rest)

    spread = math.sqrt(np.vdot(rest, rest) / count)
    yield Trend(output, "noise", spread, spread / (1 + chance))

    def leaning(signs: Array | float) -> float:
        """The mean of the scores times `signs`, over the most that drift and chance explain."""
        mean = np.sum(scores * signs) / count
        pushed = signs * math.copysign(1, mean)
        on_grid = np.where(used, (rounded(value + pushed * reach) - value) * pushed, 0.0)
        explained = np.maximum(np.vdot(weights, reach), np.vdot(weights, on_grid)) / count
        return float(abs(mean) / (explained + math.sqrt(2) * chance))

    gain = 1 + np.vdot(scaled, scores) / (np.vdot(scaled, scaled) or 1)
    yield Trend(output, "gain", float(gain), leaning(np.sign(value)))
    yield Trend(output, "bias", float(np.vdot(weights, scores) / np.vdot(weights, weights)), leaning(1.0))


def _effective_rank(scores: Array) -> float:
    """The squared sum of the squared singular values, over the sum of their squares. At least 1."""
    tall = (scores if scores.shape[0] >= scores.shape[1] else scores.T).clip(-1e6, 1e6).astype(np.float32)
    gram = (tall.T @ tall).astype(np.float64)
    return max(float(np.trace(gram) ** 2 / (np.vdot(gram, gram) or 1)), 1.0)
