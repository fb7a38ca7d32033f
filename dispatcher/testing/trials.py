"""Finds calls that a backend serves, and that have a given option.

Refusing one thing must not hide that another is ignored: a backend that serves only bf16 gets its softcap
tried in bf16.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args, get_origin

import numpy as np
from pydantic import ValidationError

from dispatcher import Dispatcher, setup_dispatcher
from dispatcher.core.call.request import Request
from dispatcher.core.contract.lenient import alternatives
from dispatcher.errors import InputError
from dispatcher.plugin import Call, Device, Op, Option

NO_OPTION = Option("typical calls")


@dataclass(frozen=True)
class Trial:
    """A valid call."""

    dispatcher: Dispatcher
    inputs: dict[str, Any]
    call: Call[Any, Any]
    background: Option

    def __str__(self) -> str:
        shown = {name: getattr(value, "shape", value) for name, value in self.call.arguments.items()}
        return f"{self.dispatcher.config!r} on {shown}"

    def is_served(self) -> bool:
        return self.dispatcher.explain(**self.inputs).variant is not None


def choices(op: Op[Any, Any]) -> dict[str, list[Any]]:
    """The values of each enumerated field of the op's config."""
    found: dict[str, list[Any]] = {}
    for name, field in op.config_type.model_fields.items():
        for kind in alternatives(field.annotation):
            if name != "op" and (kind is bool or get_origin(kind) is Literal):
                found.setdefault(name, []).extend(get_args(kind) or (False, True))
        if name in found and field.default is None:
            found[name].insert(0, None)
    return found


def options_of(op: Op[Any, Any]) -> list[Option]:
    """Each value of each enumerated field, and the op's own options, which replace their namesakes."""
    listed = [
        Option(f"{name}={value}", {name: value}) for name, values in choices(op).items() for value in values
    ]
    options = {option.name: option for option in (NO_OPTION, *listed, *op.options())}
    return list(options.values())


def backgrounds(op: Op[Any, Any], configs: Sequence[Mapping[str, Any]], device: Device) -> list[Option]:
    """A few typical calls that the device serves. Between them they have every size and value that it does.

    The first is the plainest call, served or not.
    """
    fields = choices(op)
    changes = [dict(zip(fields, values, strict=True)) for values in itertools.product(*fields.values())]
    # One switch at a time: their product would cost minutes for an op that the device refuses whole.
    changes = [change for change in changes if sum(value is True for value in change.values()) <= 1]
    candidates = [
        Option("", {**config, **change}, sizes)
        for config in (*configs, {"op": op.name})
        for sizes in op.typical_sizes
        for change in ({}, *changes)
    ]
    found, seen = candidates[:1], set[str]()
    for candidate in candidates:
        traits = {repr(candidate.sizes), *map(repr, candidate.config.items())}
        if not traits <= seen and any(trial.is_served() for trial in trials(NO_OPTION, [candidate], device)):
            seen |= traits
            found += [] if candidate is found[0] else [candidate]
    return found


def trials(option: Option, backgrounds: Sequence[Option], device: Device) -> Iterator[Trial]:
    """The option on each background that the op allows it on."""
    for background in backgrounds:
        try:
            dispatcher = setup_dispatcher({**background.config, **option.config}, target=device.target)
            sizes = {**background.sizes, **option.sizes}
            inputs = dispatcher.op.sample_inputs(dispatcher.config, np.random.default_rng(0), **sizes)
            inputs = {name: x for name, x in {**inputs, **option.operands(inputs)}.items() if x is not None}
            request = Request(dispatcher.op, dispatcher.config, (), inputs, None)
            request.checked_inputs()
        except (InputError, ValidationError):
            continue
        yield Trial(dispatcher, inputs, request.call, background)
