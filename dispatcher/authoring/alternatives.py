"""Constants with several values, among which `dispatcher tune` chooses."""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import product
from typing import Any

from dispatcher.authoring.config import Definition, KernelConfig, wanted
from dispatcher.errors import InputError
from dispatcher.plugin import Architecture, Call, Constant, Offer, tuned_choice

MAX_COMBINATIONS = 1024


def check_alternatives(own: Definition) -> None:
    if (count := math.prod(map(len, own.alternatives.values()))) > MAX_COMBINATIONS:
        raise InputError(f"constants has {count} combinations; expected at most {MAX_COMBINATIONS}")
    shaping = {axis for axes in (*own.inputs.values(), *own.outputs.values()) for axis in axes}
    known = dict.fromkeys([*own.sizes, *own.fixed_sizes])
    for name, size in own.out_sizes.items():
        shaping.update(wanted(name, size, known) if callable(size) else ())
    for name, values in own.alternatives.items():
        if len({type(_word(value)) for value in values}) > 1:
            raise InputError(f"the constant {name} has values of several types; expected one")
        if name in shaping:
            raise InputError(f"the constant {name} decides a tensor's shape, so it can have only one value")


def tuned_definition(call: Call[KernelConfig, Any], arch: Architecture) -> Definition:
    own = call.config.definition
    by_word = {name: {_word(each): each for each in values} for name, values in own.alternatives.items()}

    def offer() -> Offer:
        first, *others = (dict(zip(by_word, words, strict=True)) for words in product(*by_word.values()))
        return Offer("constants", [first], others)

    if (picked := tuned_choice(arch, offer)) is None:
        return own
    return replace(own, constants={**own.constants, **{name: by_word[name][picked[name]] for name in picked}})


def _word(value: Constant) -> int | float | str:
    return value if isinstance(value, int | float) else value.name
