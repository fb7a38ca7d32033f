"""The float64 answer of a GEMV, with the worst error of a correct kernel and its likely one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial, reduce
from typing import Any

import numpy as np

from dispatcher.ops.common.partial_sums import product_and_swing
from dispatcher.ops.common.quantized.formats import FORMATS, INT8, Format
from dispatcher.ops.gemv.affine import ZERO_POINT_LIMIT, affine_values
from dispatcher.ops.gemv.problem import EXACT_VECTORS, GemvCall
from dispatcher.ops.gemv.rounded_weights import rounded_blocks, rounded_terms, rounding_errors
from dispatcher.plugin import Array, Expected, Rounding, Sample, rounding_bound

MIN_CHUNK_VECTORS = 8
"""How many vectors are held at once, however long they are."""
_CHUNK = 2**18
_UNSAMPLED_VECTORS = 64
_FLOAT = 2.0**-24
_SMALLEST = 2.0**-126
_LARGEST = float(np.finfo(np.float32).max)
_SMALLEST_HALF = 2.0**-14
_ALIGNMENT_UNITS = 5
"""AMD's WMMA cuts the terms of a step to units of 2^-24 of its largest product, and takes a subnormal factor
for the smallest normal one in that. RDNA3 loses up to three such units in a step, and RDNA4 five."""
_GROUP_ROUNDINGS = 256
"""Covers the sum within a group and the sums across waves. The former is up to six products of the matrix
unit, each of 17 terms that it may truncate, which counts twice."""


def expected(
    call: GemvCall, inputs: Mapping[str, Any], sample: Sample | None, format: Format | None = None
) -> Iterator[Expected]:
    """A mistake gives a `format` of its own."""
    problem, format = call.problem, format or FORMATS[call.config.weight_format]
    rows, vectors, shape = np.arange(problem.rows), np.arange(problem.vectors), problem.vector_shape
    if sample is not None:
        *of_vectors, of_rows = sample.suspects.get("y", np.zeros((0, len(shape) + 1), np.int64)).T
        rows = sample.rows(problem.rows, include=of_rows)
        vectors = sample.rows(
            problem.vectors, include=np.ravel_multi_index(of_vectors, shape) if shape else ()
        )
        if problem.vectors <= _UNSAMPLED_VECTORS or not sample.screened:
            vectors = np.arange(problem.vectors)
    x = inputs["x"].reshape(problem.vectors, problem.length)
    dtype = call.outputs["y"].dtype
    solve = _integer if problem.integer else partial(_floating, format)
    step = max(_CHUNK // max(problem.length, 512), 1)
    for some_vectors in _chunks(vectors, MIN_CHUNK_VECTORS * step):
        some_x = x[some_vectors].astype(np.int64 if problem.integer else np.float64)
        for some_rows in _chunks(rows, step):
            with np.errstate(invalid="ignore", over="ignore"):
                found = solve(call, inputs, some_rows, some_vectors, some_x)
                value, error, *likely = found if shape else (each[0] for each in found)
                bound = rounding_bound(value, error, dtype)
            index = (*(np.unravel_index(some_vectors[:, None], shape) if shape else ()), some_rows)
            rounding = Rounding(dtype, *likely) if likely else None
            yield Expected("y", index, value, bound, np.isinf(error), rounding=rounding)


def _chunks(indices: Array, step: int) -> Iterator[Array]:
    return (indices[first : first + step] for first in range(0, len(indices), step))


def _integer(
    call: GemvCall, inputs: Mapping[str, Any], rows: Array, vectors: Array, x: Array
) -> tuple[Array, ...]:
    """The sum is exact. The scales are applied in float64, and the result passes through float32."""
    weight = inputs["weight"][rows] - affine_values(inputs, "weight_zero_point", rows).astype(np.int64)
    sums = (x - affine_values(inputs, "input_zero_point", vectors).astype(np.int64)) @ weight.T
    scales = affine_values(inputs, "input_scale", vectors) * affine_values(inputs, "weight_scale", rows).T
    value = scales * sums
    return value, np.abs(value) * (2.0**-50 + (0 if call.config.data_type == "fp32" else _FLOAT))


def _floating(
    format: Format, call: GemvCall, inputs: Mapping[str, Any], rows: Array, _: Array, x: Array
) -> tuple[Array, ...]:
    """Products are exact, though many vectors may meet rounded weights. Sums are in float32: within groups of
    16 or 32, then across them in any order.

    Gives the value, its worst error, and the noise and the drift of `Rounding`. The error is infinite where a
    sum may overflow.
    """
    problem, dtype = call.problem, call.outputs["y"].dtype
    many = problem.vectors > EXACT_VECTORS
    rounds = many and dtype.itemsize == 2 and problem.length > 0
    raw = inputs["weight"][rows]
    if format is INT8:
        scale = affine_values(inputs, "weight_scale", rows)
        zero = affine_values(inputs, "weight_zero_point", rows)
        # The kernel takes the zero point apart, and unsigned bytes as signed ones.
        middle = 128.0 if raw.dtype == np.uint8 else 0.0
        unscaled = np.abs(raw - middle) + np.abs(zero - middle)
        weight, sizes = (raw - zero) * scale, unscaled * np.abs(scale)
    else:
        weight, sizes = format.terms(raw)
    # Where a whole row is summed in the matrix unit, that may truncate every term.
    roundings, magnitudes = _GROUP_ROUNDINGS + problem.length / (1 if rounds else 16), np.abs(x)
    growth = np.expm1(roundings * _FLOAT)
    (value, swing), total = product_and_swing(x, weight.T), magnitudes @ sizes.T
    # Additions across groups round to nearest, which makes a random walk. A sum of every other group averages
    # `total / 4` at most. Where the terms repeat, so do the roundings, and `drift` has their worst case.
    noise = np.sqrt(problem.length / 16 / 3) * _FLOAT * (total / 4 + swing)
    drift = _GROUP_ROUNDINGS * _FLOAT * total + growth * swing
    # Below float32's normal range, hardware may flush a part of x, or any sum, to zero.
    lost = 4 * _SMALLEST * (sizes.sum(axis=1) + roundings)
    error = growth * total
    if many and format is not INT8:
        # The same goes for a small weight, which WMMA also aligns as a larger one.
        least = _ALIGNMENT_UNITS * _FLOAT * _SMALLEST_HALF if dtype == np.float16 else 4 * _SMALLEST
        lost = lost + least * magnitudes.sum(axis=1, keepdims=True)
    if rounds:
        if format is INT8:
            rounded = rounded_terms(raw - middle, 1.0, middle - zero, dtype) * scale
        else:
            rounded = rounded_blocks(format, raw, dtype)
        worst, more_noise, more_drift = rounding_errors(x, weight, rounded, dtype)
        error = np.where(np.isfinite(worst), error + worst, np.inf)
        noise, drift = np.hypot(noise, more_noise), drift + more_drift
    # Sums come before their scale: an int8 row's is applied at the end, and a group's after that group.
    if (magnitudes.sum(axis=1) * (ZERO_POINT_LIMIT + 256) * (1 + growth) >= _LARGEST).any():
        before_scale = magnitudes @ unscaled.T if format is INT8 else _largest_group(format, raw, magnitudes)
        total = np.fmax(total, before_scale)
    error[total * (1 + growth) >= _LARGEST] = np.inf
    if call.config.data_type == "fp16":
        # In place, since x may be vast.
        subnormal = np.less(magnitudes, _SMALLEST_HALF, out=magnitudes, where=x != 0)
        if subnormal.any():
            lost = lost + _ALIGNMENT_UNITS * _FLOAT * _SMALLEST_HALF * (subnormal @ sizes.T)
    return np.where(np.isfinite(value), value, np.nan), error + lost, noise, drift + lost


def _largest_group(format: Format, raw: Array, magnitudes: Array) -> Array:
    """[vectors, rows]: the largest sum of |code x| over a group, or of |x|, which an offset multiplies."""
    blocks = np.ascontiguousarray(raw).reshape(-1, format.block_bytes)
    codes = np.abs(format.values(blocks).astype(np.float64)).reshape(len(raw), -1)
    if len(format.halves) > 1:
        codes = np.maximum(codes, 1)
    groups = (np.s_[:, first : first + format.group] for first in range(0, codes.shape[1], format.group))
    largest: Array = reduce(np.fmax, (magnitudes[group] @ codes[group].T for group in groups))
    return largest
