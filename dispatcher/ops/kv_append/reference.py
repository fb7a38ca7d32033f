"""An append in float64, some rows at a time. A row is all the heads of a token, new or in a cache."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from dispatcher.ops.common.kv_scales import FP8, scales_of
from dispatcher.ops.common.rotary.reference import rotations, turned
from dispatcher.ops.kv_append.places import Places, places_of
from dispatcher.ops.kv_append.problem import OUTPUTS, AppendCall, arranged
from dispatcher.plugin import Array, Expected, Sample, element_type, rounding_bound

_PART_ELEMENTS = 2**18
_SAMPLED_TOKENS = 64
_DIVISION_ERROR = 2.0**-22
_EXACT = np.zeros(())


def expected(call: AppendCall, inputs: Mapping[str, Any], sample: Sample | None) -> Iterator[Expected]:
    problem, places = call.problem, places_of(call, inputs)
    for name in (name for name, heads in problem.heads.items() if heads):
        output, axes = OUTPUTS[name], problem.axes_of(name)
        outer, length = (problem.batch, problem.seqlen) if name == "q" else (problem.pages, problem.page_size)
        targets = np.arange(places.slots.size) if name == "q" else places.slots
        tokens, others = np.arange(targets.size), np.arange(outer * length)
        if sample is not None:
            found = sample.suspects.get(output, np.zeros((0, len(axes)), np.int64))
            suspects = found[:, axes.index("s")] + (found[:, 0] * length if "b" in axes else 0)
            tokens = sample.rows(targets.size, _SAMPLED_TOKENS, np.flatnonzero(np.isin(targets, suspects)))
            # A stray write most likely hits a neighbour.
            others = sample.rows(others.size, include=[*suspects, *targets[tokens] - 1, *targets[tokens] + 1])
        others = others[~np.isin(others, targets)]
        step = max(_PART_ELEMENTS // (problem.heads[name] * call.config.columns(name)), 1)
        for part in (tokens[start : start + step] for start in range(0, tokens.size, step)):
            yield Expected(
                output, _rows(axes, targets[part], length), *_new(call, inputs, name, places, part)
            )
        for start in range(0, others.size, step):
            index = _rows(axes, others[start : start + step], length)
            old = _EXACT if name == "q" else inputs[f"{name}_cache"][index].astype(np.float64)
            yield Expected(output, index, old, _EXACT)


def _rows(axes: str, flat: Array, length: int) -> tuple[Any, ...]:
    """In every layout, NumPy gives this index the shape [rows, heads, columns]."""
    return arranged(axes, *np.divmod(flat, length), slice(None), slice(None))


def _new(
    call: AppendCall, inputs: Mapping[str, Any], name: str, places: Places, tokens: Array
) -> tuple[Array, Array]:
    """What is written for these tokens, and its bound."""
    config, problem = call.config, call.problem
    rows = inputs[name][_rows(problem.new_axes, tokens, problem.seqlen)]
    value, bound = rows.astype(np.float64), _EXACT
    if config.rope and name != "v":
        value, bound = turned(config, rows, *rotations(config, inputs, places.positions[tokens]))
    if name == "q" or not config.fp8_cache:
        return value, bound
    scales, largest = (
        scales_of(inputs, f"{name}_scale", np.arange(rows.shape[1]))[:, None],
        element_type(FP8).largest,
    )
    stored = (value / scales).clip(-largest, largest)
    # Far beyond the range, no error brings a value back into it.
    error = np.where(np.abs(value) - bound < largest * scales, bound / scales, 0.0)
    return stored, rounding_bound(stored, error + _DIVISION_ERROR * np.abs(stored), FP8)
