"""Holds outputs against an op's reference: all of them, or a sample and the suspects."""

from __future__ import annotations

import math
import secrets
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from dispatcher.core.check.bounds import error_ratio, is_unbounded, is_weak, sharpened
from dispatcher.core.check.diagnosis.error_map import ErrorMap
from dispatcher.core.check.suspects import suspects_of
from dispatcher.core.check.trends import Trends
from dispatcher.core.check.verdict import Check
from dispatcher.core.contract.dtypes import Array, element_type
from dispatcher.core.contract.op import Call, Expected, Op, Sample
from dispatcher.core.contract.work import Work
from dispatcher.errors import InputError
from dispatcher.support.spelling import nearest

_MODES = ("auto", "full", "sample", "off")
_FULL_SECONDS = 1.0
_COMPARED, _WEAK, _UNBOUNDED = 1, 2, 3  # An element's state; 0 where the reference has not been.

_Worst = tuple[str | None, tuple[int, ...] | None, float, float, float]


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
    screen: Callable[[], Mapping[str, Array]],
    errors: ErrorMap | None = None,
) -> Check:
    """`screen` gives the distances of the op's screen, or nothing where none can run."""
    if mode == "full" or (mode == "auto" and work.reference_seconds <= _FULL_SECONDS):
        return judge(outputs, op.expected(call, inputs, None), errors=errors)
    seed = secrets.randbits(32) if seed is None else int(seed)
    distances = screen()
    if errors is not None:
        errors.distances = distances
    screened = {name: float(np.mean(rows >= 0)) for name, rows in distances.items() if rows.size}
    suspects = suspects_of(outputs, distances)
    whole = all(screened.get(name) == 1 for name, array in outputs.items() if array.size)
    sample = Sample(np.random.default_rng(seed), suspects, whole)
    return judge(outputs, op.expected(call, inputs, sample), "sample", seed, suspects, screened, errors)


def judge(
    outputs: Mapping[str, Array],
    parts: Iterable[Expected],
    mode: str = "full",
    seed: int | None = None,
    suspects: Mapping[str, Array] | None = None,
    screened: Mapping[str, float] | None = None,
    errors: ErrorMap | None = None,
) -> Check:
    """The verdict on `outputs`, by name, given parts of their reference, which must cover the `suspects`.

    `screened` is the share of each output that a screen has looked at. `errors` is filled in.
    """
    tally = _Tally(outputs, errors)
    for part in parts:
        tally.add(sharpened(part))
    seen = {name: int(np.count_nonzero(states)) for name, states in tally.states.items()}
    total, reached = sum(array.size for array in outputs.values()), sum(seen.values())
    if reached < total and (mode == "full" or not reached):
        raise RuntimeError(
            f"the op's reference covers {reached / total:.2%} of its outputs in a {mode} check"
        )
    for name, indices in (suspects or {}).items():
        if not tally.failures and not all(tally.states[name][tuple(index)] for index in indices):
            raise RuntimeError(
                f"the op's sampled reference leaves out a NaN, an infinity or a nominated row in {name}"
            )
    looked_at = sum(max(seen[name], (screened or {}).get(name, 0) * outputs[name].size) for name in outputs)
    unbounded = sum(int(np.count_nonzero(tally.states[name] == _UNBOUNDED)) for name in tally.doubtful)
    weak = any(_is_mostly_weak(tally.states[name], (suspects or {}).get(name)) for name in tally.doubtful)
    trend = tally.trends.strongest()
    return Check(
        not (tally.failures or weak or (trend and trend.ratio > 1)),
        tally.max_abs,
        max(tally.max_ratio, 0.0),
        (reached - unbounded) / total if total else 1.0,
        *tally.worst,
        failures=tally.failures,
        mode=mode,
        seed=seed,
        unbounded=unbounded,
        compared=reached - unbounded,
        screened=looked_at / total if total else 1.0,
        trend=trend,
        estimated=tally.estimated,
    )


def _is_mostly_weak(states: Array, suspects: Array | None) -> bool:
    """The suspects' rows were chosen for being odd, so they count only where the sample has no others."""
    seen, weak = np.count_nonzero(states), np.count_nonzero(states >= _WEAK)
    if suspects is not None and suspects.size:
        odd = states[tuple(np.unique(suspects[:, : max(states.ndim - 1, 1)], axis=0).T)]
        if np.count_nonzero(odd) < seen:
            seen, weak = seen - np.count_nonzero(odd), weak - np.count_nonzero(odd >= _WEAK)
    return bool(2 * weak > seen)


class _Tally:
    """What the parts of a reference have shown so far."""

    def __init__(self, outputs: Mapping[str, Array], errors: ErrorMap | None) -> None:
        self._outputs, self._errors = outputs, errors
        self.states = {name: np.zeros(array.shape, np.uint8) for name, array in outputs.items()}
        self.doubtful: set[str] = set()
        """The outputs with a weak or an unbounded element."""
        self.max_abs, self.max_ratio, self.failures = 0.0, -1.0, 0
        self.worst: _Worst = (None, None, math.nan, math.nan, math.nan)
        self.trends = Trends()
        self.estimated = False

    def add(self, part: Expected) -> None:
        output = self._outputs[part.output]
        got = np.asarray(output[part.index])
        got = got.view(np.uint8) if got.dtype == bool else got  # Or poison would count as true.
        if not got.size:
            return
        error, ratio = error_ratio(got, part)
        if self._errors is not None:
            self._errors.add(part, ratio)
        state = np.where(is_weak(got, part), np.uint8(_WEAK), np.uint8(_COMPARED))
        if np.any(part.bound >= element_type(got.dtype).largest):
            # Even there, NaN or an unwritten element may fail.
            state[is_unbounded(part.value, part.bound, got.dtype) & (ratio <= 1)] = _UNBOUNDED
        if state.max() > _COMPARED:
            self.doubtful.add(part.output)
        self.states[part.output][part.index] = state
        self.trends.add(got, part)
        self.estimated |= part.estimated
        self.max_abs = max(self.max_abs, float(error.max()))
        self.failures += int(np.count_nonzero(ratio > 1))
        at = np.unravel_index(ratio.argmax(), ratio.shape)
        if ratio[at] > self.max_ratio:
            self.max_ratio = float(ratio[at])
            axes: tuple[Array, ...] = np.indices(output.shape, sparse=True)
            index = tuple(int(np.broadcast_to(axis, output.shape)[part.index][at]) for axis in axes)
            value, bound = (float(np.broadcast_to(each, got.shape)[at]) for each in (part.value, part.bound))
            self.worst = (part.output, index, float(got[at]), value, bound)
