"""Reduces a failing case to the fewest options and the smallest sizes that still fail."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from dispatcher.core.config.loading import load_config
from dispatcher.validation.case import Case, set_fields

_Place: TypeAlias = tuple[str, int | None]
"""A size or a config field, and the index where it is a list."""


def shrink(case: Case, fails: Callable[[Case], bool]) -> Case:
    """A case that `fails`, and that no longer does with one option less or with one number lower."""
    return _Search(case, fails).run()


class _Search:
    def __init__(self, case: Case, fails: Callable[[Case], bool]) -> None:
        self._best, self._fails = case, fails
        self._verdicts = {case.key: True}

    def run(self) -> Case:
        # Spelt out, no size follows another one down.
        self._try(lambda case: replace(case, sizes=case.extents() | case.sizes))
        before = None
        while before is not self._best:
            before = self._best
            # Sizes come first: they compile nothing, and make the later trials quick.
            for name in [name for name in before.sizes if name not in before.extents()]:
                self._try(partial(_without_size, name))
            self._shorten_lists()
            for place in _numbers(self._best):
                if place[0] in self._best.sizes:
                    self._lower(place)
            for name in [name for name in set_fields(self._best.config) if name != "op"]:
                self._try(partial(_without_field, name))
            for place in _numbers(self._best):
                if place[0] not in self._best.sizes:
                    self._lower(place)
        return self._best

    def _try(self, change: Callable[[Case], Case]) -> bool:
        try:
            case = change(self._best)
            case.work()
        except Exception:  # A plugin may refuse odd sizes with any error.
            return False
        if (key := case.key) not in self._verdicts:
            self._verdicts[key] = self._fails(case)
        # Configs are equal whether or not they spell a default out.
        is_new = (set_fields(case.config), case.sizes) != (set_fields(self._best.config), self._best.sizes)
        if self._verdicts[key] and is_new:
            self._best = case
            return True
        return False

    def _shorten_lists(self) -> None:
        lengths = [len(value) for value in self._best.sizes.values() if isinstance(value, list)]
        for index in reversed(range(max(lengths, default=0))):
            any(self._try(partial(_without_item, index, count)) for count in (None, *self._best.sizes))

    def _lower(self, place: _Place) -> None:
        """From below, since small cases are quick, and a fault often needs a ragged or a whole tile."""
        numbers = _numbers(self._best)
        high = numbers[place]
        # Some must stay equal, as the lengths under a causal mask do.
        equals = [other for other, value in numbers.items() if value == high]

        def fails_at(value: int) -> bool:
            groups = [[place], *([equals] if len(equals) > 1 else [])]
            return any(self._try(partial(_with_number, group, value)) for group in groups)

        high = next(filter(fails_at, _ladder(high)), high)
        low = high // 2
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if fails_at(middle) else (middle, high)


def _ladder(end: int) -> Iterator[int]:
    """1, 2, 3, 4, 5, 8, 9, 16, 17 and so on."""
    steps = {2**power + more for power in range(end.bit_length()) for more in (0, 1)}
    return (step for step in sorted(steps) if step < end)


def _numbers(case: Case) -> dict[_Place, int]:
    """The whole numbers among the sizes, and those of the config that are options, such as a window."""
    fields = type(case.config).model_fields
    options = {name: value for name, value in set_fields(case.config).items() if fields[name].default is None}
    places: dict[_Place, Any] = {}
    for name, value in (case.sizes | options).items():
        items = enumerate(value) if isinstance(value, list) else [(None, value)]
        places |= {(name, index): item for index, item in items}
    return {place: value for place, value in places.items() if type(value) is int}


def _with_number(places: list[_Place], value: int, case: Case) -> Case:
    sizes, update = dict(case.sizes), {}
    for name, index in places:
        if name not in sizes:
            update[name] = value
        else:
            sizes[name] = value if index is None else [*sizes[name][:index], value, *sizes[name][index + 1 :]]
    return replace(case, sizes=sizes, config=case.config.model_copy(update=update))


def _without_size(name: str, case: Case) -> Case:
    return replace(case, sizes={key: value for key, value in case.sizes.items() if key != name})


def _without_field(name: str, case: Case) -> Case:
    config = load_config({key: value for key, value in set_fields(case.config).items() if key != name})
    value, default = getattr(case.config, name), getattr(config, name)
    is_size = type(value) is int and type(config).model_fields[name].default is not None
    return case if is_size and default > value else replace(case, config=config)


def _without_item(index: int, count: str | None, case: Case) -> Case:
    """Takes it from every list, and one from the size that may `count` the items."""
    sizes: dict[str, Any] = {
        name: [*value[:index], *value[index + 1 :]] if isinstance(value, list) else value
        for name, value in case.sizes.items()
    }
    if sizes == case.sizes or (count is not None and type(sizes[count]) is not int):
        return case
    return replace(case, sizes=sizes if count is None else sizes | {count: sizes[count] - 1})
