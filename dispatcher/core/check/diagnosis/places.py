"""Sums up an output's wrong elements along each of its axes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dispatcher.core.check.diagnosis.error_map import WRONG
from dispatcher.core.contract.dtypes import Array, is_poison
from dispatcher.core.contract.mistake import Axis

_LISTED = 4
_ORDINALS = {2: "second", 3: "third", 4: "fourth", 5: "fifth", 6: "sixth", 7: "seventh", 8: "eighth"}
_ORDINALS |= {16: "16th", 32: "32nd", 64: "64th", 128: "128th", 256: "256th"}


def place_of(name: str, output: Array, levels: Array, axes: Sequence[Axis]) -> str:
    if levels.max() < WRONG:
        return f"{name} is right" + ("" if levels.all() else " where checked")
    # The box around the wrong elements, which spares many passes over a large output.
    box = _box(levels)
    wrong, phrases = levels[box] >= WRONG, []
    for at, axis in enumerate(axes):
        if levels.shape[at] > 1:
            # Only lines through a wrong element count: a sample may miss a wrong head at a wrong token.
            through = levels[(*box[:at], slice(None), *box[at + 1 :])]
            lines = np.moveaxis(through, at, -1)[wrong.any(axis=at)].max(axis=0)
            phrases.append(summary(lines >= WRONG, lines > 0, axis))
    phrases.sort(key=lambda phrase: not phrase.startswith("only"))
    state = f"{name} {_state(output[box][wrong])}"
    return f"{state} in {'; '.join(phrases)}" if phrases else state.rstrip(",")


def _box(levels: Array) -> tuple[slice, ...]:
    box: list[slice] = []
    for at in range(levels.ndim):
        others = tuple(other for other in range(levels.ndim) if other != at)
        found = np.flatnonzero(levels[tuple(box)].max(axis=others) >= WRONG)
        box.append(slice(found[0], found[-1] + 1))
    return tuple(box)


def _state(values: Array) -> str:
    if is_poison(values).all():
        return "is unwritten, or made from unwritten memory,"
    if (values != values).all():
        return "is NaN"
    return "is wrong" if values.any() else "is wrongly 0"


def summary(wrong: Array, checked: Array, axis: Axis) -> str:
    """Of one axis, given which of its indices have a wrong element, and which a checked one."""
    one, many, along = ("index", "indices", f" along {axis}") if isinstance(axis, str) else (*axis, "")
    places = np.flatnonzero(checked)
    scope = "" if len(places) == len(checked) else f" ({len(places)} of {len(checked)} checked)"
    pattern, comma, start = _pattern(places, wrong[places], len(checked), one, many).partition(", from")
    return pattern + along + comma + start + scope


def _pattern(places: Array, wrong: Array, extent: int, one: str, many: str) -> str:
    bad, good = _runs(places, wrong), _runs(places, ~wrong)
    count = int(np.count_nonzero(wrong))
    if not good:
        return f"every {one}" if count > 1 else f"{one} {places[0]}"
    if len(good) < _LISTED and 16 * (len(places) - count) < count:
        return f"every {one} but {_listed(good)}"
    if len(bad) == 1 and count > 1:
        first, last = bad[0]
        if first == 0:
            return f"only the first {last + 1} {many}"
        if last == extent - 1:
            return f"only the last {extent - first} {many}, from {first}"
    if len(bad) > 2 and (periodic := _periodic(places, wrong, one, many)):
        return periodic
    if len(bad) <= _LISTED:
        return f"only {many if count > 1 else one} {_listed(bad)}"
    if len(good) <= _LISTED:
        return f"every {one} but {_listed(good)}"
    only = "only " if 2 * count < len(places) else ""
    return f"{only}{count} scattered {many}, from {bad[0][0]} to {bad[-1][1]}"


def _periodic(places: Array, wrong: Array, one: str, many: str) -> str | None:
    for period, ordinal in _ORDINALS.items():
        seen = np.bincount(places % period, minlength=period)
        bad = np.bincount(places[wrong] % period, minlength=period)
        if seen.min() > 1 and ((bad == 0) | (bad == seen)).all():
            runs = _runs(np.arange(period), bad > 0)
            if np.count_nonzero(bad) == 1:
                return f"only every {ordinal} {one}, from {runs[0][0]}"
            if len(runs) <= _LISTED:
                return f"only {many} {_listed(runs)} of every {period}"
    return None


def _runs(places: Array, marked: Array) -> list[tuple[int, int]]:
    """The first and the last place of each stretch of marked ones."""
    edges = np.flatnonzero(np.diff(marked, prepend=False, append=False))
    return list(zip(places[edges[::2]].tolist(), places[edges[1::2] - 1].tolist(), strict=True))


def _listed(runs: list[tuple[int, int]]) -> str:
    *others, last = (f"{a}" if a == b else f"{a} to {b}" for a, b in runs)
    return f"{', '.join(others)} and {last}" if others else last
