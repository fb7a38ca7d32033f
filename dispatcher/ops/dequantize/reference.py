"""The rows in float64. A kernel rounds each weight to float32 once, and then to the output's type."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from dispatcher.ops.common.quantized.formats import FORMATS, Format
from dispatcher.ops.dequantize.problem import DequantizeCall
from dispatcher.plugin import Expected, Sample, rounding_bound

_CHUNK = 2**18


def expected(
    call: DequantizeCall, inputs: Mapping[str, Any], sample: Sample | None, format: Format | None = None
) -> Iterator[Expected]:
    """A mistake gives a `format` of its own."""
    format, dtype = format or FORMATS[call.config.weight_format], call.outputs["rows"].dtype
    shape = call.problem.chosen
    if sample is None or not shape:
        places = np.arange(math.prod(shape))
    else:
        suspects = sample.suspects.get("rows", np.zeros((0, len(shape)), np.int64))[:, : len(shape)]
        places = sample.rows(math.prod(shape), include=np.ravel_multi_index(tuple(suspects.T), shape))
    step = max(_CHUNK // call.problem.length, 1)
    for some in np.split(places, range(step, len(places), step)):
        index = np.unravel_index(some, shape) if shape else (None,)
        with np.errstate(invalid="ignore", over="ignore"):
            value, _ = format.terms(inputs["weight"][inputs["indices"][index]])
            error = 0.0 if dtype == np.float32 else np.abs(value) * 2.0**-24
            bound = rounding_bound(value, error, dtype)
        yield Expected("rows", index, value, bound)
