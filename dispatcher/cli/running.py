"""The steps of `dispatcher run`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np

from dispatcher.cli.arguments import parse_sizes, read_pairs, read_values
from dispatcher.cli.common import say
from dispatcher.core.call.dispatcher import Dispatcher
from dispatcher.core.call.result import Result
from dispatcher.core.call.samples import name_arguments, sample_inputs
from dispatcher.core.contract.config import OpConfig
from dispatcher.core.plugins.registry import registry
from dispatcher.core.plugins.targets import (
    choose_target,
    device_for,
    emulates_kernels,
    get_device,
    read_target,
)
from dispatcher.core.tensors.files import TensorFile
from dispatcher.errors import InputError, MismatchError

_LISTED_NAMES = 12


def choose_targets(config: OpConfig, file: str, given: Sequence[str]) -> list[str | None]:
    """None stands for the best device."""
    named = dict.fromkeys(map(read_target, given))
    for name in named:
        get_device(name)  # A wrong last target is told before the first one runs.
    return [*named] if named else [choose_target(None, config.target, file)]


def random_arguments(
    config: OpConfig,
    size: Sequence[str] | None,
    operands: Sequence[str] | None,
    seed: int,
    targets: Sequence[str | None],
) -> dict[str, Any]:
    scalars, sizes = _scalars(config, operands), parse_sizes(config, size)
    _refuse_twice("--size", sizes, scalars)
    emulators = [device.target for device in map(device_for, targets) if emulates_kernels(device)]
    return sample_inputs(config, sizes, seed, emulators) | scalars


def file_arguments(
    config: OpConfig, path: Path, tensor: Sequence[str] | None, operands: Sequence[str] | None
) -> tuple[dict[str, Any], list[str]]:
    """The arguments, and the names of the file's other tensors."""
    from dispatcher.validation.inputs import read_argument

    scalars = _scalars(config, operands)
    renamed = name_arguments(config, "--tensor", read_pairs("--tensor", tensor))
    _refuse_twice("--tensor", renamed, scalars)
    file = TensorFile(path)
    hint = "--tensor {0}=NAME, or give a number with --set {0}=VALUE"
    found = file.find(*registry().op(config.op).parameters(config), renamed, scalars, hint)
    arguments = {argument: read_argument(file, name) for argument, name in found.items()}
    return arguments | scalars, [name for name in file.names if name not in found.values()]


def _scalars(config: OpConfig, operands: Sequence[str] | None) -> dict[str, Any]:
    return name_arguments(config, "--set", read_values("--set", operands))


def _refuse_twice(option: str, given: Mapping[str, Any], scalars: Mapping[str, Any]) -> None:
    if both := sorted(given.keys() & scalars.keys()):
        raise InputError(f"{both[0]} is given by both {option} and --set; keep one")


def run_each(
    dispatchers: Sequence[Dispatcher], arguments: Mapping[str, Any], check: str, seed: int | None
) -> Iterator[Result]:
    for dispatcher in dispatchers:
        # An op that works in place must not change the next target's inputs.
        own = arguments if dispatcher is dispatchers[-1] else deepcopy(arguments)
        try:
            yield dispatcher.run(**own, check=check, seed=seed)
        except MismatchError as error:
            yield error.result


def passed(result: Result) -> bool:
    return result.check is None or result.check.passed


def say_arguments(op: str, arguments: Mapping[str, Any], unused: Sequence[str]) -> None:
    say(f"{op}: {', '.join(_describe(name, value) for name, value in arguments.items())}")
    if unused:
        more = ", ..." if len(unused) > _LISTED_NAMES else ""
        say(f"not used: {', '.join(unused[:_LISTED_NAMES])}{more}", "dim")


def _describe(name: str, value: object) -> str:
    if isinstance(value, np.ndarray):
        return f"{name} {value.dtype.name}{list(value.shape)}"
    return f"{name}={value}"


def say_result(result: Result) -> None:
    speed = "emulated"
    if not math.isnan(result.time_ms):
        speed = f"{result.time_ms:.4g} ms, {result.tflops:.4g} TFLOP/s, {result.gbps:.4g} GB/s"
    verdict = "not checked" if result.check is None else result.check
    say(f"{result.target} ({result.variant}, {speed}) {verdict}", "" if passed(result) else "red")
