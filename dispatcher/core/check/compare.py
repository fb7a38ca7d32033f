"""Holds outputs against an op's reference, element by element."""

from __future__ import annotations

import math
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dispatcher.core.contract.dtypes import Array, DType, element_type, is_float, is_poison
from dispatcher.core.contract.op import Call, Expected, Op, Sample
from dispatcher.core.contract.work import Work
from dispatcher.errors import InputError
from dispatcher.support.json_values import jsonable
from dispatcher.support.spelling import nearest

NO_BOUND = (
    "no element of an output has a finite error bound, so any values would pass; on these inputs a float32 "
    "kernel may overflow, divide by zero or cancel every digit"
)

_MODES = ("auto", "full", "sample", "off")
_FULL_SECONDS = 1.0
_SUSPECTS = 16
_COMPARED, _UNBOUNDED = 1, 2  # An element's state; 0 where the reference has not been.

_Worst = tuple[str | None, tuple[int, ...] | None, float, float, float]


@dataclass(frozen=True)
class Check:
    """The verdict on the outputs of one call. The worst element is the furthest out for its own bound."""

    passed: bool
    """False if an element is out of bounds, and also where the check is `inconclusive`."""
    max_abs: float
    """The largest error, the `unbounded` elements' included. NaN in place of a number is infinitely far."""
    max_ratio: float
    """The largest error over its bound; above 1 the check fails."""
    coverage: float
    """The share of the elements that were compared, from 0 to 1. The `unbounded` ones were not."""
    worst_output: str | None
    worst_index: tuple[int, ...] | None
    worst_value: float
    worst_expected: float
    worst_bound: float
    failures: int
    """How many of the compared elements are out of bounds."""
    mode: str = "full"
    seed: int | None = None
    """Of a sample; passing it as `seed=` draws the same one."""
    unbounded: int = 0
    """How many elements, of the whole output or of the sample, have a bound that any number would meet."""
    compared: int = 0
    """How many elements were held against a bound."""

    @property
    def inconclusive(self) -> bool:
        """Nothing is out of bounds, but of some output not one element could be compared."""
        return not self.passed and not self.failures

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        scope = f"{self.coverage:.2%} of the elements"
        if self.mode == "sample":
            scope += f", seed {self.seed}"
        elif not self.unbounded:
            scope = "every element"
        if self.unbounded:
            scope += f"; {self.unbounded} have no finite bound, and were not compared"
        if self.inconclusive:
            return f"inconclusive: {NO_BOUND}. Errors of up to {self.max_abs:.3g} went unjudged ({scope})"
        if self.passed:
            return f"passed: at most {self.max_ratio:.2f} of the bound, {self.max_abs:.3g} absolute ({scope})"
        worst = f"{self.worst_output}{list(self.worst_index or ())}"
        partly = "" if self.coverage == 1 else f" compared ({scope})"
        return (
            f"failed at {self.failures} of {self.compared} elements{partly}: {worst} is "
            f"{self.worst_value:.6g}; expected {self.worst_expected:.6g} within {self.worst_bound:.3g}"
        )

    def to_json(self) -> dict[str, Any]:
        """Plain JSON values, with None for NaN and the infinities."""
        return dict(jsonable(self))


def expect_mode(check: str, seed: int | None, allow_off: bool = True) -> None:
    modes = _MODES if allow_off else _MODES[:-1]
    if not isinstance(check, str) or check not in modes:
        raise InputError(f"check is {check!r}{nearest(check, modes)}")
    if seed is not None and (isinstance(seed, bool) or not isinstance(seed, int | np.integer) or seed < 0):
        raise InputError(f"seed is {seed!r}; expected an integer from 0 up")


def check_outputs(
    op: Op[Any, Any],
    call: Call[Any, Any],
    inputs: Mapping[str, Any],
    outputs: Mapping[str, Array],
    work: Work,
    mode: str,
    seed: int | None,
) -> Check:
    if mode == "full" or (mode == "auto" and work.reference_seconds <= _FULL_SECONDS):
        return judge(outputs, op.expected(call, inputs, None))
    seed = secrets.randbits(32) if seed is None else int(seed)
    suspects = {name: _suspects(array) for name, array in outputs.items()}
    sample = Sample(np.random.default_rng(seed), suspects)
    return judge(outputs, op.expected(call, inputs, sample), "sample", seed, suspects)


def error_ratio(got: Array, expected: Expected) -> tuple[Array, Array]:
    """Each element's absolute error, and that error over its bound."""
    value = np.broadcast_to(expected.value, got.shape)
    with np.errstate(all="ignore"):
        wide = got.astype(np.float64)
        error = np.asarray(np.abs(wide - value))
        ratio = np.asarray(error / expected.bound)
        odd = ~np.isfinite(ratio)
        if odd.any():
            there, want, bound = wide[odd], value[odd], np.broadcast_to(expected.bound, got.shape)[odd]
            same = (there == want) | (np.isnan(there) & np.isnan(want))
            free = _is_unbounded(want, bound, got.dtype)
            # A result beyond the type's range rounds to infinity.
            same |= np.isinf(there) & (np.sign(there) * want + np.where(free, 0, bound) > _largest(got.dtype))
            excused = free & (np.isfinite(there) | np.broadcast_to(expected.may_overflow, got.shape)[odd])
            error[odd] = np.where(same, 0, np.nan_to_num(error[odd], nan=np.inf, posinf=np.inf))
            ratio[odd] = np.where(same | (excused & ~is_poison(got[odd])), 0, np.inf)
    return error, ratio


def judge(
    outputs: Mapping[str, Array],
    parts: Iterable[Expected],
    mode: str = "full",
    seed: int | None = None,
    suspects: Mapping[str, Array] | None = None,
) -> Check:
    """The verdict on `outputs`, by name, given parts of their reference, which must cover the `suspects`."""
    states = {name: np.zeros(array.shape, np.uint8) for name, array in outputs.items()}
    max_abs, max_ratio, failures = 0.0, -1.0, 0
    worst: _Worst = (None, None, math.nan, math.nan, math.nan)
    for part in parts:
        output = outputs[part.output]
        got = np.asarray(output[part.index])
        if not got.size:
            continue
        error, ratio = error_ratio(got, part)
        state: Array | int = _COMPARED
        if np.any(part.bound >= _largest(got.dtype)):  # Even then, NaN or an unwritten element may fail.
            free = _is_unbounded(part.value, part.bound, got.dtype)
            state = np.where(free & (ratio <= 1), _UNBOUNDED, _COMPARED)
        states[part.output][part.index] = state
        max_abs = max(max_abs, float(error.max()))
        failures += int(np.count_nonzero(ratio > 1))
        at = np.unravel_index(ratio.argmax(), ratio.shape)
        if ratio[at] > max_ratio:
            max_ratio = float(ratio[at])
            axes: tuple[Array, ...] = np.indices(output.shape, sparse=True)
            index = tuple(int(np.broadcast_to(axis, output.shape)[part.index][at]) for axis in axes)
            value, bound = (
                float(np.broadcast_to(array, got.shape)[at]) for array in (part.value, part.bound)
            )
            worst = (part.output, index, float(got[at]), value, bound)
    total = sum(array.size for array in states.values())
    seen = sum(int(np.count_nonzero(array)) for array in states.values())
    if seen < total and (mode == "full" or not seen):
        raise RuntimeError(f"the op's reference covers {seen / total:.2%} of its outputs in a {mode} check")
    for name, indices in (suspects or {}).items():
        if not failures and not all(states[name][tuple(index)] for index in indices):
            raise RuntimeError(f"the op's sampled reference leaves out a NaN or an infinity in {name}")
    marked = [array for array in states.values() if array.max(initial=0) == _UNBOUNDED]
    unbounded = sum(int(np.count_nonzero(array == _UNBOUNDED)) for array in marked)
    passed = not failures and all(_COMPARED in array for array in marked)
    compared = seen - unbounded
    coverage = compared / total if total else 1.0
    max_ratio = max(max_ratio, 0.0)
    return Check(passed, max_abs, max_ratio, coverage, *worst, failures, mode, seed, unbounded, compared)


def _largest(dtype: DType) -> float:
    return element_type(dtype).largest


def _is_unbounded(value: Array, bound: Array, dtype: DType) -> Array:
    """Where every number of `dtype` is in bounds. A reference that is not finite must be met exactly."""
    unbounded: Array = (bound >= _largest(dtype) + np.abs(value)) & np.isfinite(value)
    return unbounded


def _suspects(array: Array) -> Array:
    """Some indices of the whole output that hold NaN or infinity; the unwritten ones first."""
    if is_float(array.dtype):
        words = array.view(f"u{array.dtype.itemsize}")
        exponent = np.array(np.inf, array.dtype).view(words.dtype)
        odd = np.flatnonzero(words & exponent == exponent)
    else:
        odd = np.flatnonzero(is_poison(array))
    found = array.flat[odd]
    chosen = []
    # Each kind apart, so that many rightful ones, such as the -inf of empty rows, hide no other kind.
    for kind in (odd[is_poison(found)], odd[found != found], odd[found == np.inf], odd):
        chosen.append(kind[:: max(len(kind) // _SUSPECTS, 1)][:_SUSPECTS])
    flat = np.array(list(dict.fromkeys(np.concatenate(chosen).tolist())), np.int64)
    if not array.ndim:
        return np.zeros((len(flat), 0), np.int64)
    return np.stack(np.unravel_index(flat, array.shape), axis=-1)
