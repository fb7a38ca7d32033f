"""The steps of a diagnosis. Whatever goes wrong in one, the check's verdict stands."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from time import monotonic
from typing import Any

import numpy as np

from dispatcher.core.check.bounds import error_ratio, sharpened
from dispatcher.core.check.diagnosis.causes import Evidence, Fit
from dispatcher.core.check.diagnosis.error_map import WRONG, ErrorMap
from dispatcher.core.check.diagnosis.findings import Diagnosis, HeatMap
from dispatcher.core.check.diagnosis.places import place_of
from dispatcher.core.check.verdict import Check
from dispatcher.core.contract.dtypes import Array
from dispatcher.core.contract.mistake import Axis, Mistake
from dispatcher.core.contract.op import Call, Expected, Op, Sample
from dispatcher.core.contract.spec import TensorSpec
from dispatcher.hardware.architecture import Architecture
from dispatcher.support.workers import usable_cores

SECONDS = 10.0
"""After these, no further part of any reference is begun."""
_WRONG_ROWS = 8
_ROUNDS, _ALONG_AXIS = 2, 64
_THREADS, _THREADS_BYTES = 4, 2**30


class _OverdueError(Exception):
    pass


def diagnosed(
    check: Check,
    errors: ErrorMap,
    op: Op[Any, Any],
    call: Call[Any, Any],
    inputs: Mapping[str, Any],
    arch: Architecture | None,
    seconds: float = SECONDS,
) -> Check:
    """The check with its diagnosis, if it has failed. `errors` is the map that it filled in."""
    if check.passed or check.inconclusive:
        return check
    with np.errstate(all="ignore"):
        return replace(check, diagnosis=_Inquiry(check, errors, op, call, inputs).run(arch, seconds))


class _Inquiry:
    def __init__(
        self,
        check: Check,
        errors: ErrorMap,
        op: Op[Any, Any],
        call: Call[Any, Any],
        inputs: Mapping[str, Any],
    ) -> None:
        self._check, self._errors, self._op, self._call, self._inputs = check, errors, op, call, inputs
        self._worst = str(check.worst_output)
        self._notes: list[str] = []
        self._deadline = 0.0
        work = op.work(call)
        # The guards count one reference's memory. Further ones may take as much as a copy of the tensors.
        further = int(min(work.bytes, _THREADS_BYTES) / max(work.working_bytes, 1))
        # A user's reference need not be safe for threads.
        self._threads = 1 if op.untrusted else min(usable_cores(), _THREADS, 1 + further)

    def run(self, arch: Architecture | None, seconds: float) -> Diagnosis:
        start, errors = monotonic(), self._errors
        axes: dict[str, Sequence[Axis]] = {
            name: [f"axis {at}" for at in range(array.ndim)] for name, array in errors.outputs.items()
        }
        shares: dict[str, float] = {}
        places: tuple[str, ...] = ()
        maps: tuple[HeatMap, ...] = ()
        with self._step("naming the axes"):
            for name, named in self._op.axes(self._call).items():
                axes[name] = [axis or unnamed for axis, unnamed in zip(named, axes[name], strict=True)]
        if self._check.failures:
            with ThreadPoolExecutor(self._threads) as pool:
                self._deadline = start + seconds * 2 / 3
                with self._step("trying the usual mistakes"):
                    self._try_mistakes(shares, pool)
                self._deadline = start + seconds
                with self._step("checking more rows"):
                    cleared = errors.cleared_by_screen(self._worst)
                    for _ in range(_ROUNDS):
                        self._look_further(cleared, pool)
        with self._step("summing up the errors"):
            names = [axis if isinstance(axis, str) else axis[0] for axis in axes[self._worst]]
            maps = errors.heat_maps(self._worst, names)
            if self._check.failures and sum(output.size for output in errors.outputs.values()) > 1:
                filled = [name for name, output in errors.outputs.items() if output.size]
                filled.sort(key=lambda name: name != self._worst)
                places = tuple(place_of(n, errors.outputs[n], errors.levels[n], axes[n]) for n in filled)
        with self._step("asking for a hint"):
            if arch is not None and (hint := self._op.hint(self._call, arch)):
                self._notes.append(hint)
        return Diagnosis(_best(shares), places, maps, notes=tuple(self._notes))

    @contextmanager
    def _step(self, name: str) -> Iterator[None]:
        try:
            yield
        except _OverdueError:
            self._notes.append(f"time ran out while {name}")
        except Exception as error:
            self._notes.append(f"{name} raised {error!r}")

    def _try_mistakes(self, shares: dict[str, float], pool: Executor) -> None:
        """Enters those that match, each with its share of the rows."""
        mistakes = iter(self._op.mistakes(self._call, self._inputs))
        if not (batch := list(itertools.islice(mistakes, self._threads))):
            return
        suspects = {name: _some_wrong(levels) for name, levels in self._errors.levels.items()}

        @cache
        def evidence(only_suspects: bool) -> Evidence:
            # A mistake that matches takes as long again, and each other one a part of that.
            limit = monotonic() + (self._deadline - monotonic()) / 8
            parts = self._reference(suspects, None, only_suspects)
            return Evidence(self._errors.outputs, parts, lambda: monotonic() > limit)

        def fit_of(mistake: Mistake, only_suspects: bool) -> Fit:
            truth = evidence(only_suspects)  # If the true reference raises, no mistake is to blame.
            try:
                with np.errstate(all="ignore"):
                    return truth.fit(self._reference(suspects, mistake, only_suspects))
            except _OverdueError:
                raise
            except Exception as error:
                self._notes.append(f"trying whether {mistake.description} raised {error!r}")
                return Fit()

        evidence(True)  # Once, and not in each thread.
        while batch:
            quick_fits = list(pool.map(partial(fit_of, only_suspects=True), batch))
            for mistake, quick in zip(batch, quick_fits, strict=True):
                # Most explain none of the wrong rows, and are spared the larger sample.
                if quick.matched and (fit := fit_of(mistake, False)):
                    shares[mistake.description] = fit.share
            batch = list(itertools.islice(mistakes, self._threads))

    def _look_further(self, cleared: Array, pool: Executor) -> None:
        """Where only a sample was checked, follows each axis through the worst element."""
        errors, worst = self._errors, self._check.worst_index or ()
        suspects = {name: np.zeros((0, levels.ndim), np.int64) for name, levels in errors.levels.items()}
        for axis in range(len(worst)):
            through: tuple[int | slice, ...] = (*worst[:axis], slice(None), *worst[axis + 1 :])
            line = errors.levels[self._worst][through]
            line[cleared[through] & (line == 0)] = 1
            found = [(*worst[:axis], at, *worst[axis + 1 :]) for at in _in_doubt(line)]
            suspects[self._worst] = np.vstack([suspects[self._worst], *found])
        rows = suspects[self._worst]
        # Each batch or head on a line may cost as much as all the rows of one.
        count = min(self._threads, -(-len(rows) // _THREADS))
        shares = [suspects | {self._worst: rows[first::count]} for first in range(count)]
        for part, ratio in itertools.chain.from_iterable(pool.map(self._judged, shares)):
            errors.add(part, ratio)

    def _judged(self, suspects: Mapping[str, Array]) -> list[tuple[Expected, Array]]:
        outputs = self._errors.outputs
        with np.errstate(all="ignore"):
            parts = map(sharpened, self._reference(suspects, only_suspects=True))
            return [(it, error_ratio(np.asarray(outputs[it.output][it.index]), it)[1]) for it in parts]

    def _reference(
        self, suspects: Mapping[str, Array], mistake: Mistake | None = None, only_suspects: bool = False
    ) -> Iterator[Expected]:
        """A small sample with these rows, the same one each time."""
        call, inputs, expected = self._call, self._inputs, mistake and mistake.expected
        if mistake is not None:
            inputs = {name: x for name, x in {**inputs, **mistake.inputs}.items() if x is not None}
            given = {**call.arguments, **TensorSpec.in_place_of_arrays(mistake.inputs)}
            arguments = {name: given[name] for name in inputs}
            call = replace(call, config=mistake.config or call.config, arguments=arguments)
        self._keep_time()
        sample = Sample(np.random.default_rng(0), suspects, True, only_suspects)
        for part in (expected or self._op.expected)(call, inputs, sample):
            yield part
            self._keep_time()

    def _keep_time(self) -> None:
        if monotonic() > self._deadline:
            raise _OverdueError


def _best(shares: Mapping[str, float]) -> tuple[str, ...]:
    best = max(shares.values(), default=0)
    partly = "" if best == 1 else f" (in {int(100 * best)}% of the rows that this would change)"
    return tuple(description + partly for description, share in shares.items() if share == best)


def _some_wrong(levels: Array) -> Array:
    """[n, ndim] indices of wrong elements, from all over the output."""
    if levels.ndim < 2:
        return _spread(np.argwhere(levels >= WRONG), _WRONG_ROWS)
    rows = _spread(np.argwhere(levels.max(axis=-1, initial=0) >= WRONG), _WRONG_ROWS)
    return np.array([(*row, levels[tuple(row)].argmax()) for row in rows], np.int64).reshape(-1, levels.ndim)


def _in_doubt(line: Array) -> Array:
    """Some unchecked places: those between a wrong one and a right one, or else any."""
    checked, unchecked = np.flatnonzero(line), np.flatnonzero(line == 0)
    changes = np.diff(line[checked] >= WRONG, prepend=False, append=False)
    between = unchecked[changes[np.searchsorted(checked, unchecked)]]
    return _spread(between if between.size and unchecked.size > _ALONG_AXIS else unchecked, _ALONG_AXIS)


def _spread(items: Array, count: int) -> Array:
    chosen: Array = items[np.linspace(0, len(items) - 1, min(count, len(items))).astype(np.int64)]
    return chosen
