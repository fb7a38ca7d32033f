"""Where in an output the errors lie."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

import numpy as np

from dispatcher.core.check.bounds import error_ratio, sharpened
from dispatcher.core.check.verdict import Check
from dispatcher.core.contract.dtypes import Array
from dispatcher.core.contract.op import Expected
from dispatcher.validation.elements import flat_indices
from dispatcher.validation.report import HeatMap

_ROWS, _COLUMNS = 48, 32


def heat_map(outputs: Mapping[str, Array], parts: Iterable[Expected], check: Check) -> HeatMap:
    """Of the output that holds the worst element of a failed check."""
    name = str(check.worst_output)
    output = outputs[name]
    rows, columns = math.prod(output.shape[:-1]), math.prod(output.shape[-1:])
    down, across = math.ceil(rows / _ROWS), math.ceil(columns / _COLUMNS)
    worst = np.full((math.ceil(rows / down), math.ceil(columns / across)), -1.0)

    def mark(flat: Array, ratio: Array | float) -> None:
        np.maximum.at(worst, (flat // columns // down, flat % columns // across), ratio)

    for part in parts:
        if part.output == name:
            ratio = error_ratio(np.asarray(output[part.index]), sharpened(part))[1]
            ratio[np.isinf(part.bound) & (ratio == 0)] = -1  # Not checked.
            mark(flat_indices(output.shape, part.index).ravel(), ratio.ravel())
    # The worst element may lie outside a sample.
    mark(flat_indices(output.shape, check.worst_index or ()).ravel(), check.max_ratio)
    levels = np.where(worst < 0, ".", np.digitize(worst, HeatMap.LEVELS, right=True).astype(str))
    return HeatMap(name, output.shape, down, across, ["".join(row) for row in levels])
