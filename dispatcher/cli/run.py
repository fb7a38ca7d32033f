"""`dispatcher run`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from dispatcher.cli.arguments import Sizes, name_arguments, parse_sizes, read_inputs, read_pairs, read_values
from dispatcher.cli.common import FAILED, ConfigArgument, Json, Targets, print_json, read_config, say
from dispatcher.cli.tensor_files import check_suffix, write_tensors
from dispatcher.core.backend import KernelDevice
from dispatcher.core.check import expect_mode
from dispatcher.core.dispatcher import setup_dispatcher
from dispatcher.core.loading import read_target
from dispatcher.core.output import check_destinations
from dispatcher.core.result import Result
from dispatcher.core.samples import sample_inputs
from dispatcher.core.targets import get_device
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
    targets = list(dict.fromkeys(map(read_target, target or ())))
    for name in targets:
        get_device(name)  # A wrong last target is told before the first one runs.
    dispatchers = [setup_dispatcher(loaded, name, variant) for name in targets]
    dispatchers = dispatchers or [setup_dispatcher(loaded, None, variant)]

    scalars = name_arguments(loaded, "--set", read_values("--set", operands))
    unused: list[str] = []
    if inputs is None:
        if tensor:
            raise InputError("--tensor names a tensor of the --inputs file, and there is none")
        devices = [dispatcher._settle(None) for dispatcher in dispatchers]
        emulators = [each.target for each in devices if isinstance(each, KernelDevice) and each.emulated]
        sizes = parse_sizes(size)
        if both := sorted(sizes.keys() & scalars.keys()):
            raise InputError(f"{both[0]} is given by both --size and --set; keep one")
        arguments = sample_inputs(loaded, sizes, seed or 0, emulators)
    elif size:
        raise InputError("--size shapes random inputs; with --inputs the file's tensors have the sizes")
    else:
        renamed = name_arguments(loaded, "--tensor", read_pairs("--tensor", tensor))
        if both := sorted(renamed.keys() & scalars.keys()):
            raise InputError(f"{both[0]} is given by both --tensor and --set; keep one")
        arguments, unused = read_inputs(loaded, inputs, renamed, scalars)
    arguments |= scalars
    if not as_json:
        say(f"{loaded.op}: {', '.join(_describe(name, value) for name, value in arguments.items())}")
        if unused:
            say(
                f"not used: {', '.join(unused[:_LISTED_NAMES])}{', ...' * (len(unused) > _LISTED_NAMES)}",
                "dim",
            )

    results = []
    for dispatcher in dispatchers:
        try:
            # An op that works in place must not change the next target's inputs.
            result = dispatcher.run(
                **(_copy(arguments) if targets[1:] else arguments), check=check, seed=seed
            )
        except MismatchError as error:
            result = error.result
        results.append(result)
        if not as_json:
            say(_line(result), "red" if result.check is not None and not result.check.passed else "")
    passed = all(result.check is None or result.check.passed for result in results)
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


def _copy(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: np.copy(value) if isinstance(value, np.ndarray) else value for name, value in arguments.items()
    }


def _describe(name: str, value: object) -> str:
    return (
        f"{name} {value.dtype.name}{list(value.shape)}"
        if isinstance(value, np.ndarray)
        else f"{name}={value}"
    )


def _line(result: Result) -> str:
    speed = "emulated"
    if not math.isnan(result.time_ms):
        speed = f"{result.time_ms:.4g} ms, {result.tflops:.4g} TFLOP/s, {result.gbps:.4g} GB/s"
    verdict = "not checked" if result.check is None else result.check
    return f"{result.target} ({result.variant}, {speed}) {verdict}"
