"""`dispatcher run`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from dispatcher.cli.arguments import Sizes, name_arguments, parse_sizes, read_inputs, read_pairs, read_values
from dispatcher.cli.common import FAILED, ConfigArgument, Json, Targets, print_json, read_config, say
from dispatcher.cli.tensor_files import check_suffix, write_tensors
from dispatcher.core.backend import KernelDevice
from dispatcher.core.check import expect_mode
from dispatcher.core.config import OpConfig
from dispatcher.core.dispatcher import Dispatcher, setup_dispatcher
from dispatcher.core.files import check_destinations
from dispatcher.core.result import Result
from dispatcher.core.samples import sample_inputs
from dispatcher.core.targets import choose_target, device_for, get_device, read_target
from dispatcher.errors import InputError, MismatchError

_LISTED_NAMES = 12


def command(
    config: ConfigArgument,
    inputs: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="A .safetensors or .npz file of the op's arguments. Default: random."
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write the first target's outputs to a .safetensors or .npz file."),
    ] = None,
    target: Targets = None,
    size: Sizes = None,
    tensor: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ARGUMENT=NAME", help="Take an argument from the tensor of another name. Repeatable."
        ),
    ] = None,
    operands: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="ARGUMENT=VALUE", help="A scalar argument, as scale=0.1. Repeatable."),
    ] = None,
    variant: Annotated[str | None, typer.Option(metavar="NAME", help="Force one variant.")] = None,
    check: Annotated[str, typer.Option(metavar="MODE", help="auto, full, sample or off.")] = "auto",
    seed: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help="Of the random inputs (default 0) and of a sampled check."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Run one config on random inputs or on a file, and check the result."""
    loaded = read_config(config)
    check = check.strip().lower()
    expect_mode(check, seed)
    if output is not None:
        check_suffix(output)
        check_destinations([output], inputs=[inputs])
    targets = _targets(loaded, target or ())
    dispatchers = [setup_dispatcher(loaded, name, variant) for name in targets]

    scalars = name_arguments(loaded, "--set", read_values("--set", operands))
    unused: list[str] = []
    if inputs is None:
        if tensor:
            raise InputError("--tensor names a tensor of the --inputs file, and there is none")
        sizes = parse_sizes(size)
        _refuse_twice("--size", sizes, scalars)
        arguments = sample_inputs(loaded, sizes, seed or 0, _emulators(targets))
    else:
        if size:
            raise InputError("--size shapes random inputs; with --inputs the file's tensors have the sizes")
        renamed = name_arguments(loaded, "--tensor", read_pairs("--tensor", tensor))
        _refuse_twice("--tensor", renamed, scalars)
        arguments, unused = read_inputs(loaded, inputs, renamed, scalars)
    arguments |= scalars
    if not as_json:
        _say_arguments(loaded.op, arguments, unused)

    results = []
    for dispatcher in dispatchers:
        # An op that works in place must not change the next target's inputs.
        own = arguments if dispatcher is dispatchers[-1] else _copy(arguments)
        results.append(_run(dispatcher, own, check, seed))
        if not as_json:
            say(_line(results[-1]), "" if _passed(results[-1]) else "red")
    passed = all(map(_passed, results))
    if output is not None:
        write_tensors(output, results[0].outputs)
    if as_json:
        reports = [result.to_json() for result in results]
        verdict = None if check == "off" else passed
        print_json(
            {"op": loaded.op, "passed": verdict, "results": reports, "unused": unused, "output": output}
        )
    elif output is not None:
        say(f"wrote {', '.join(results[0].outputs)} from {results[0].target} to {output}")
    if not passed:
        raise typer.Exit(FAILED)


def _targets(config: OpConfig, given: Sequence[str]) -> list[str | None]:
    """None stands for the best device."""
    named = dict.fromkeys(map(read_target, given))
    for name in named:
        get_device(name)  # A wrong last target is told before the first one runs.
    return [*named] if named else [choose_target(config.target)]


def _emulators(targets: Sequence[str | None]) -> list[str]:
    devices = [device_for(target) for target in targets]
    return [device.target for device in devices if isinstance(device, KernelDevice) and device.emulated]


def _refuse_twice(option: str, given: Mapping[str, Any], scalars: Mapping[str, Any]) -> None:
    if both := sorted(given.keys() & scalars.keys()):
        raise InputError(f"{both[0]} is given by both {option} and --set; keep one")


def _run(dispatcher: Dispatcher, arguments: Mapping[str, Any], check: str, seed: int | None) -> Result:
    try:
        return dispatcher.run(**arguments, check=check, seed=seed)
    except MismatchError as error:
        failed: Result = error.result
        return failed


def _passed(result: Result) -> bool:
    return result.check is None or result.check.passed


def _copy(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: np.copy(value) if isinstance(value, np.ndarray) else value for name, value in arguments.items()
    }


def _say_arguments(op: str, arguments: Mapping[str, Any], unused: Sequence[str]) -> None:
    say(f"{op}: {', '.join(_describe(name, value) for name, value in arguments.items())}")
    if unused:
        more = ", ..." if len(unused) > _LISTED_NAMES else ""
        say(f"not used: {', '.join(unused[:_LISTED_NAMES])}{more}", "dim")


def _describe(name: str, value: object) -> str:
    if isinstance(value, np.ndarray):
        return f"{name} {value.dtype.name}{list(value.shape)}"
    return f"{name}={value}"


def _line(result: Result) -> str:
    speed = "emulated"
    if not math.isnan(result.time_ms):
        speed = f"{result.time_ms:.4g} ms, {result.tflops:.4g} TFLOP/s, {result.gbps:.4g} GB/s"
    verdict = "not checked" if result.check is None else result.check
    return f"{result.target} ({result.variant}, {speed}) {verdict}"
