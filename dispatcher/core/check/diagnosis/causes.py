"""Holds wrong rows against an op's mistakes.

A mistake is named only on evidence. Nearly every wrong row must be within the bounds of its reference, and
most rows that it would change must be wrong; the few others are those at a tile's edge. The match must also
be no chance. An element that is off by 2^n of those bounds, and yet within them, counts for n bits.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from dispatcher.core.check.bounds import error_ratio, sharpened
from dispatcher.core.contract.dtypes import Array
from dispatcher.core.contract.op import Expected
from dispatcher.core.contract.spec import flat_indices

_BITS, _BITS_OF_ONE = 16, 12
_UNEXPLAINED, _SPARED = 1 / 16, 1 / 2
"""For each row that matches."""
_MOST_ELEMENTS = 2**20


@dataclass
class Fit:
    """Counts of rows."""

    matched: int = 0
    unexplained: int = 0
    """Wrong, and not by this mistake."""
    spared: int = 0
    """Right, though this mistake would show."""
    bits: float = 0

    @property
    def share(self) -> float:
        return self.matched / (self.matched + self.unexplained + self.spared)

    def __bool__(self) -> bool:
        few = self.unexplained <= _UNEXPLAINED * self.matched and self.spared <= _SPARED * self.matched
        return few and self.bits >= _BITS


class Evidence:
    """The errors of some rows, in the outputs that are wrong there."""

    def __init__(
        self, outputs: Mapping[str, Array], parts: Iterable[Expected], enough: Callable[[], bool]
    ) -> None:
        self._outputs = outputs
        found, size = defaultdict(list), 0
        for part, flat, _, error, ratio in self._compared(parts):
            found[part.output].append((flat, error, ratio > 1))
            if (size := size + flat.size) > _MOST_ELEMENTS or enough():
                break
        self._known = {}
        for name, pieces in found.items():
            flat, error, wrong = (np.concatenate(each, axis=None) for each in zip(*pieces, strict=True))
            if wrong.any():
                flat, order = np.unique(flat, return_index=True)
                self._known[name] = flat, error[order], wrong[order]

    def fit(self, parts: Iterable[Expected]) -> Fit:
        """Of a mistake's reference, which is read only for as long as it may match."""
        fit, left = Fit(), sum(flat.size for flat, _, _ in self._known.values())
        wrong_left = sum(int(np.count_nonzero(wrong)) for _, _, wrong in self._known.values())
        for part, flat, got, _, ratio in self._compared(parts):
            if part.output not in self._known:
                continue
            places, errors, wrongs = self._known[part.output]
            at = np.minimum(np.searchsorted(places, flat), len(places) - 1)
            known = places[at] == flat
            wrong = known & wrongs[at]
            rows = flat // math.prod(self._outputs[part.output].shape[-1:])
            wrong_rows, missed_rows = np.unique(rows[wrong]), np.unique(rows[known & (ratio > 1)])
            unexplained = np.intersect1d(wrong_rows, missed_rows).size
            fit.matched += wrong_rows.size - unexplained
            fit.unexplained += unexplained
            fit.spared += missed_rows.size - unexplained
            # Many faults end in 0 or NaN, so those tell nothing.
            telling = wrong & ~np.isin(rows, missed_rows) & np.isfinite(got) & (got != 0)
            bits = np.log2(errors[at] / part.bound)
            fit.bits += float(np.nan_to_num(bits[telling]).clip(0, _BITS_OF_ONE).sum())
            left -= int(np.count_nonzero(known))
            wrong_left -= int(np.count_nonzero(wrong))
            if left <= 0 or fit.unexplained > max(fit.matched, 2) or (wrong_left <= 0 and not fit.matched):
                break
        return fit

    def _compared(self, parts: Iterable[Expected]) -> Iterator[tuple[Expected, Array, Array, Array, Array]]:
        """Each part, with its flat indices, the output there, the errors and their ratios."""
        for part in map(sharpened, parts):
            output = self._outputs[part.output]
            got = np.asarray(output[part.index])
            yield part, flat_indices(output.shape, part.index), got, *error_ratio(got, part)
